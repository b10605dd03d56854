import numpy as np
import pytest

from benchmarks.numpy_batches import cluster_members, split_at_eos
from lm import Config
from lm.data.batches import Microbatch
from lm.kernels.backward import WindowPass
from lm.kernels.plan import plan_for
from lm.model.dropout import Dropout
from lm.model.network import join_state, token_by_token
from lm.model.spec import model_spec
from lm.util.framework import tf
from lm.util.tensors import map_leaves, traced
from tests import reference
from tests.reference import VOCABULARY, assert_close

MODELS = {
    "lstm": {"layers": [12, 8]},
    "untied": {"layers": [12], "tied": False, "output_bias": False, "input_scale": 3},
    "residual": {"layers": [8, 8], "residual": True, "projection": True},
    "adaptive_inputs": {"layers": [12], "softmax": "adaptive", "cutoffs": [10, 30]},
    "projected": {"layers": [12, 10], "recurrent_projection": 5, "residual": True},
    "gru": {"layers": [12, 8], "cell": "gru"},
    "layer_norm": {"layers": [12], "cell": "layer_norm"},
    "mogrifier": {"layers": [12], "cell": "mogrifier", "mogrifier_rounds": 3, "mogrifier_rank": 4},
}
IDS = np.random.default_rng(0).integers(VOCABULARY, size=(7, 3))
RESETS = np.random.default_rng(1).random((1, 6, 3)) < 0.3


def run(config, resets=False, training=False):
    spec = model_spec(config.model, VOCABULARY)
    plan = plan_for("/CPU:0", config, spec, "train")
    weights, state = reference.random_weights(config.model), reference.random_state(config.model, 3)
    clusters = tuple(cluster_members(IDS[None, 1:], cluster, 8) for cluster in spec.layout.tail)
    lines = split_at_eos(RESETS, True) if resets else None
    parts = Microbatch(IDS[None, :-1], IDS[None, 1:], np.arange(3)[None], None, clusters, lines)
    part = map_leaves(lambda x: tf.constant(x[0]), parts)
    dropout = (
        Dropout(config.dropout, tf.constant(5, tf.int64), part.global_rows)
        if training
        else Dropout()
    )
    objective = WindowPass(spec, plan, list(weights))
    return (
        spec,
        weights,
        state,
        traced(lambda: objective(weights, part, None, state, dropout, 0.5))(),
    )


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_the_reference(name):
    config = Config(model={"embedding_size": 8, **MODELS[name]})
    resets = name in ("untied", "mogrifier")
    spec, weights, state, (losses, gradients, _, output) = run(config, resets)
    w, keep = reference.doubled(weights), 1.0 - RESETS[0] if resets else None
    with tf.GradientTape() as tape:
        hidden, _, final = reference.network(config.model, w, IDS[:-1], state, keep)
        expected = reference.losses(w, hidden, IDS[1:])
        total = 0.5 * tf.reduce_sum(expected)
    assert_close([losses, output.hidden, output.state], [expected, hidden, final])
    assert_close(gradients, tape.gradient(total, w))

    stepped = token_by_token(spec).forward(weights, tf.constant(IDS[0]), state)
    log_probs, after = spec.log_probs(weights, stepped.hidden), join_state(stepped.state)
    hidden, _, final = reference.network(config.model, w, IDS[:1], state)
    assert_close(
        [log_probs, after],
        [reference.log_probs(w, hidden[0]), tf.concat(tf.nest.flatten(final), 1)],
    )
    assert_close(tf.reduce_sum(tf.exp(log_probs), 1), np.ones(3))


def test_activation_penalties_match_the_paper():
    config = Config(
        model={"embedding_size": 8, "layers": [12]},
        dropout={"activation_penalty": 2, "temporal_penalty": 3},
    )
    _, weights, state, (_, gradients, _, output) = run(config, training=True)
    w = reference.doubled(weights)
    with tf.GradientTape() as tape:
        hidden, h, _ = reference.network(config.model, w, IDS[:-1], state)
        penalty = 2 * tf.reduce_mean(h**2) + 3 * tf.reduce_mean((h[1:] - h[:-1]) ** 2)
        total = 0.5 * 18 * (tf.reduce_mean(reference.losses(w, hidden, IDS[1:])) + penalty)
    assert_close(output.penalty, penalty)
    assert_close(gradients, tape.gradient(total, w))
