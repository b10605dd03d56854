import numpy as np
import pytest

from lm import Config
from lm.batches.builder import cluster_members
from lm.kernels.fused import Loop
from lm.model import decoding, dropout
from lm.model.cells import Cell
from lm.model.dropout import Noise
from lm.model.gradients import window_gradients
from lm.model.network import Network, within
from lm.runtime import tf
from lm.spec.layout import layout
from tests import reference
from tests.reference import VOCABULARY, assert_close

MODELS = {
    "lstm": {"layers": [12, 8]},
    "untied": {"layers": [12], "tied": False, "output_bias": False, "input_scale": 3},
    "residual": {"layers": [8, 8], "residual": True, "projection": True},
    "adaptive_inputs": {"layers": [12], "softmax": "adaptive", "cutoffs": [10, 30]},
    "layer_norm": {"layers": [12], "cell": "layer_norm"},
    "mogrifier": {"layers": [12], "cell": "mogrifier", "mogrifier_rounds": 3, "mogrifier_rank": 4},
}
RANDOM = np.random.default_rng(0)
IDS = RANDOM.integers(VOCABULARY, size=(7, 3))
NOISE = Noise(tf.constant(5, tf.int64), tf.range(3, dtype=tf.int64))


def run(config, noise=None, keep=None, ids=IDS):
    plan = layout(config.model, VOCABULARY)
    network = Network(config, plan, tf.float32, gpu=False)
    weights = reference.random_weights(config.model)
    random = np.random.default_rng(2)
    state = [
        tuple(tf.constant(random.normal(size=(2, ids.shape[1], n)), tf.float32))
        for n in config.model.layers
    ]
    batch = {"inputs": ids[:-1], "targets": ids[1:]} | ({} if keep is None else {"keep": keep})
    batch |= {
        k: v[0] for k, v in cluster_members(ids[None, 1:], plan, [4] * len(plan.clusters)).items()
    }
    batch = {name: tf.constant(value) for name, value in batch.items()}
    step = tf.function(
        lambda: window_gradients(network, weights, weights, batch, state, 0.5, noise),
        autograph=False,
    )
    return network, weights, state, step()


@pytest.mark.parametrize("name", MODELS)
def test_outputs_and_gradients_match_the_reference(name):
    config = Config(model={"embedding_size": 8, **MODELS[name]})
    keep = (
        (RANDOM.random((6, 3)) > 0.3).astype(np.float32)
        if name in ("untied", "mogrifier")
        else None
    )
    network, weights, state, (losses, gradients, output) = run(config, keep=keep)
    w = reference.doubled(weights)
    with tf.GradientTape() as tape:
        hidden, _, final = reference.network(config.model, w, IDS[:-1], state, keep)
        expected = reference.losses(w, hidden, IDS[1:])
        total = 0.5 * tf.reduce_sum(expected)
    assert_close([losses, output.hidden, output.state], [expected, hidden, final])
    assert_close(gradients, tape.gradient(total, w))

    flat = tf.concat(tf.nest.flatten(state), 1)
    log_probs, _ = decoding.step(network, weights, tf.constant(IDS[0]), flat)
    assert_close(
        log_probs, reference.log_probs(w, reference.network(config.model, w, IDS[:1], state)[0][0])
    )
    assert_close(tf.reduce_sum(tf.exp(log_probs), 1), np.ones(3))


@pytest.mark.parametrize("cell", ["lstm", "layer_norm"])
def test_joint_layers_on_halves_of_the_batch_match_the_plain_way(cell, monkeypatch):
    rates = {"hidden": 0.2, "output": 0.2, "weight": 0.2, "candidate": 0.2, "temporal_penalty": 1}
    config = Config(model={"embedding_size": 8, "layers": [12, 8], "cell": cell}, dropout=rates)
    random = np.random.default_rng(3)
    arguments = (
        Noise(NOISE.key, tf.range(32, dtype=tf.int64)),
        (random.random((6, 32)) > 0.3).astype(np.float32),
        random.integers(VOCABULARY, size=(7, 32)),
    )
    fast, _, _, found = run(config, *arguments)
    assert set(shapes_seen(fast)) == {("x", 16)}
    monkeypatch.setattr("lm.model.network.CPU_TILE", 64)
    plain, _, _, expected = run(config, *arguments)
    assert set(shapes_seen(plain)) == {("projected", 32)}
    assert_close(found, expected)


def shapes_seen(network):
    """The kind of input and the rows of each loop that was traced."""
    for trace in network.loop.forward._list_all_concrete_functions():
        inputs = trace.structured_input_signature[0][0]
        yield from ((k, v.shape[-1]) for k, v in inputs.items() if k in ("x", "projected"))


def test_candidate_dropout_matches_the_reference():
    model = Config(model={"embedding_size": 8, "layers": [8], "cell": "layer_norm"}).model
    weights = within(reference.random_weights(model), "layer_0")
    x, mask = RANDOM.normal(size=(4, 3, 8)), 2.0 * RANDOM.integers(2, size=(4, 3, 8))
    w, h, c = reference.doubled(weights), np.ones((3, 8)), np.ones((3, 8))

    @tf.function(autograph=False)
    def ours():
        state, masks = (tf.ones([3, 8]),) * 2, {"candidate_mask": tf.constant(mask, tf.float32)}
        with tf.GradientTape() as tape:
            tape.watch(weights)
            last = Loop(model)(tf.constant(x, tf.float32), weights, state, masks)[0][-1]
        return last, tape.gradient(last, weights)

    with tf.GradientTape() as tape:
        for t in range(4):
            h, c = reference.cell(model, w, x[t], h, c, mask[t])
    assert_close(ours(), (h, tape.gradient(h, w)))


def test_activation_penalties_match_the_paper():
    config = Config(
        model={"embedding_size": 8, "layers": [12]},
        dropout={"activation_penalty": 2, "temporal_penalty": 3},
    )
    _, weights, state, (_, gradients, output) = run(config, NOISE)
    w = reference.doubled(weights)
    with tf.GradientTape() as tape:
        hidden, h, _ = reference.network(config.model, w, IDS[:-1], state)
        penalty = 2 * tf.reduce_mean(h**2) + 3 * tf.reduce_mean((h[1:] - h[:-1]) ** 2)
        total = 0.5 * 18 * (tf.reduce_mean(reference.losses(w, hidden, IDS[1:])) + penalty)
    assert_close(output.penalty, penalty)
    assert_close(gradients, tape.gradient(total, w))


KINDS = [
    "input",
    "hidden",
    "last_hidden",
    "output",
    "word",
    "table",
    "weight",
    "input_weight",
    "candidate",
]
TWO_LAYERS = {"embedding_size": 8, "layers": [8, 8]}


@pytest.fixture(scope="module")
def undropped():
    return run(Config(model=TWO_LAYERS), NOISE)[3]


@pytest.mark.parametrize("kind", KINDS)
def test_each_regulariser_changes_outputs_and_gradients(kind, undropped):
    losses, gradients, _ = run(Config(model=TWO_LAYERS, dropout={kind: 0.5}), NOISE)[3]
    assert np.abs(losses - undropped[0]).max() > 1e-3
    assert np.abs(gradients["layer_0/recurrent"] - undropped[1]["layer_0/recurrent"]).max() > 1e-4


def test_no_regulariser_acts_outside_training(undropped):
    rates = dict.fromkeys([*KINDS, "activation_penalty", "temporal_penalty"], 0.5)
    assert_close(run(Config(model=TWO_LAYERS, dropout=rates))[3][:2], undropped[:2])


def test_masks_follow_the_global_row_and_are_fair():
    def draw(key, rows, place="input", locked=False):
        noise = Noise(tf.constant(key, tf.int64), tf.constant(rows, tf.int64))
        return dropout.drop(tf.ones([50, len(rows), 400]), noise, place, 0.3, locked).numpy()

    masks = draw(1, [0, 1, 2, 3])
    assert np.array_equal(masks[:, 2:], draw(1, [2, 3]))
    assert masks.mean() == pytest.approx(1, abs=0.01)
    for other in (
        draw(2, [0, 1, 2, 3]),
        draw(1, [1, 2, 3, 4]),
        draw(1, [0, 1, 2, 3], "output"),
        masks[::-1],
    ):
        assert abs(np.corrcoef(masks.ravel(), other.ravel())[0, 1]) < 0.02
    locked = draw(1, [0, 1], locked=True)
    assert (locked == locked[0]).all()


def test_layer_norm_stays_in_float32():
    model = Config(model={"embedding_size": 8, "layers": [8], "cell": "layer_norm"}).model
    weights = within(reference.random_weights(model), "layer_0")
    z = tf.constant(RANDOM.normal(size=(3, 32)) * 2000, tf.float16)  # Its square overflows float16.
    cell, c = Cell(model, axis=1), tf.zeros([3, 8])
    assert_close(cell.advance(z, c, weights), cell.advance(tf.cast(z, tf.float32), c, weights))
