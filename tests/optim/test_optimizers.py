"""Optimizers, loss scales, schedules and validation's decisions, against plain statements."""

import numpy as np
import pytest

from lm import Config
from lm.config.settings import Larc, OptimizerSettings
from lm.model.weights import Filled, Param
from lm.optim.optimizers import OPTIMIZER, Muon, Update
from lm.training.schedule import Progress, learning_rate, validation_steps
from lm.training.state import initial_scaler, loss_scale_of, next_scaler
from lm.training.step import with_l2, with_larc
from lm.util.framework import tf

OLD = tf.compat.v1.train
RULES = [
    ({"kind": "adam", "beta2": 0.9}, lambda: OLD.AdamOptimizer(0.1, beta2=0.9)),
    ({"kind": "sgd"}, lambda: OLD.GradientDescentOptimizer(0.1)),
    ({"kind": "sgd", "momentum": 0.8}, lambda: OLD.MomentumOptimizer(0.1, 0.8)),
    (
        {"kind": "sgd", "momentum": 0.8, "nesterov": True},
        lambda: OLD.MomentumOptimizer(0.1, 0.8, use_nesterov=True),
    ),
    (
        {"kind": "rmsprop", "beta2": 0.9, "momentum": 0.5},
        lambda: OLD.RMSPropOptimizer(0.1, momentum=0.5),
    ),
    ({"kind": "adagrad"}, lambda: OLD.AdagradOptimizer(0.1)),
]


def param(name, role="matrix"):
    return Param(name, (), role, Filled())


@pytest.mark.parametrize(("settings", "theirs"), RULES)
def test_rules_match_tensorflows_own(settings, theirs):
    rule, theirs = OPTIMIZER.of(OptimizerSettings(**settings)), theirs()
    weight, expected = tf.zeros([4, 3]), tf.Variable(tf.zeros([4, 3]))
    moments = {name: tf.zeros([4, 3]) for name in rule.moment_names(param("w"))}
    for count, gradient in enumerate(tf.random.stateless_normal([6, 4, 3], [1, 2]), 1):
        update = Update(param("w"), weight, gradient, moments, float(count))
        direction = rule.direction(update, moments := rule.next_moments(update))
        weight -= 0.1 * direction
        theirs.apply_gradients([(gradient, expected)])
    np.testing.assert_allclose(weight, expected, atol=1e-5)


def test_muon_keeps_the_singular_vectors_and_evens_the_values():
    gradient = tf.random.stateless_normal([24, 8], [1, 2]) * np.geomspace(1, 20, 8).astype(
        np.float32
    )
    rule, update = (
        Muon(muon_scale=24**-0.5),
        Update(param("w", "input_matrix"), None, gradient, {"mean": 0.0}, 1.0),
    )
    direction = rule.direction(update, rule.next_moments(update))
    u, values, v = np.linalg.svd(gradient, full_matrices=False)
    values /= np.linalg.norm(values)
    for _ in range(5):
        values = 3.4445 * values - 4.7750 * values**3 + 2.0315 * values**5
    assert 0.6 < values.min() <= values.max() < 1.25
    np.testing.assert_allclose(direction, u * values @ v, atol=1e-3)


def test_larc_and_l2():
    weight, gradient = tf.constant([3.0, 4.0]), tf.constant([0.0, 10.0])
    for mode, rate, factor in [("clip", 0.1, 0.05), ("clip", 0.001, 1), ("scale", 0.1, 0.005)]:
        found = with_larc(Larc(eta=0.01, mode=mode), gradient, weight, rate)
        np.testing.assert_allclose(found, gradient * factor, rtol=1e-5)
    settings = OptimizerSettings(l2=0.5, l2_variables="output")
    for each, added in [(param("output/w"), 1.5), (param("output/w", "bias"), 0), (param("w"), 0)]:
        assert with_l2(settings, each, gradient, weight)[0] == added


def scales(finites, largest=1.0, **settings):
    config = Config(dtype="mixed", **settings)
    state = initial_scaler(config)
    found = []
    for finite in finites:
        gradients = {"w": tf.constant([largest if finite else np.nan])}
        state = next_scaler(config, state, gradients, tf.constant(bool(finite)))
        found.append(float(loss_scale_of(config, state)))
    return found


def test_loss_scales():
    limits = {"initial": 4, "minimum": 2, "maximum": 8, "window": 2}
    assert scales([1, 1, 1, 1, 0, 1, 0, 0], loss_scale=limits) == [4, 8, 8, 8, 4, 4, 2, 2]
    assert scales([1, 0], loss_scaling=128) == [128, 128]
    # 2^16 / 0.1 is between 2^19 and 2^20; after an overflow LogMax does not go straight back.
    assert scales([1, 1, 0, 1], 0.1, loss_scaling="LogMax") == [2**19, 2**19, 2**18, 2**18]
    assert scales([1], 1e-9, loss_scaling="logmax") == [2**24]


@pytest.mark.parametrize(
    ("schedule", "rates"),
    [
        ({"warmup_steps": 4}, {0: 0.25, 3: 1, 99: 1}),
        ({"kind": "cosine", "min_lr": 0.2}, {0: 1, 50: 0.6, 100: 0.2}),
        ({"kind": "polynomial", "hold_fraction": 0.5}, {50: 1, 75: 0.5, 100: 0}),
        ({"kind": "polynomial", "power": 2, "decay_steps": 10}, {5: 0.25, 50: 0}),
        (
            {"kind": "exponential", "decay_steps": 10, "staircase": True, "min_lr": 0.005},
            {9: 1, 25: 0.01, 90: 0.005},
        ),
        (
            {
                "kind": "piecewise",
                "boundaries": [1, 2],
                "factors": [0.5, 0.1],
                "boundary_unit": "epoch",
            },
            {20: 1, 21: 0.5, 41: 0.1},
        ),
        ({"kind": "inverse_sqrt", "warmup_steps": 4, "max_lr": 0.9}, {1: 0.5, 3: 0.9, 15: 0.5}),
        ({"kind": "inverse_polynomial", "min_lr": 0.2}, {0: 1, 50: 1 / 3, 100: 0.2}),
    ],
)
def test_schedules(schedule, rates):
    config = Config(optimizer={"learning_rate": 1}, schedule=schedule)
    assert {step: learning_rate(config, step, 100, 20) for step in rates} == pytest.approx(rates)


def test_validations_grow_apart():
    assert list(validation_steps(Config(), 20, 60)) == [20, 40, 60]
    config = Config(eval_steps=10, eval_growth=0.5)
    assert list(validation_steps(config, 20, 200)) == [10, 20, 30, 50, 80, 120, 180]


def test_small_gains_count_only_once_they_add_up():
    config, progress, stale = Config(schedule={"stop_patience": 2, "min_gain": 0.1}), Progress(), []
    for loss in [5, 4.93, 4.86, 4.82, 4.78]:
        progress.on_validation(loss, config)
        stale.append(progress.stops_early(config))
    assert stale == [False, False, False, False, True]


def test_plateaus_early_stopping_and_the_averaging_trigger():
    schedule = {"plateau_patience": 2, "plateau_factor": 0.5, "stop_patience": 4}
    config = Config(schedule=schedule, averaging={"kind": "asgd", "patience": 2})
    progress, seen = Progress(), []
    for loss in [5, 4, 4.1, 3, 3.2, 3.1, 3.05, 3.3]:
        progress.on_validation(loss, config)
        seen.append((progress.rate_factor, progress.averaging, progress.stops_early(config)))
    assert seen[4:] == [
        (1, False, False),
        (0.5, False, False),
        (0.5, True, False),
        (0.25, True, True),
    ]
