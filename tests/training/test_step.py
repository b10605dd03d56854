import numpy as np
import pytest

from benchmarks.numpy_batches import BatchBuilder
from lm import UserError
from lm.data.corpus.prepare import prepare
from lm.model.spec import SPELLING
from lm.model.spelling import spelling_of
from lm.parallel.start import start
from lm.runs.checkpoints import weights_in
from lm.training.learner import Learner
from lm.training.reporting import bytes_exchanged
from lm.training.schedule import Progress
from lm.training.state import Controls, initial_state
from lm.util.framework import tf
from lm.util.tensors import map_leaves, traced
from tests import reference, support


@pytest.fixture(scope="module")
def build(text_folder):
    def build(replicas=1, **settings):
        rows = 6 // replicas // settings.get("iter_size", 1)
        config = support.config(
            data_root=text_folder, num_gpus=replicas, batch_size_per_gpu=rows, **settings
        )
        with start(config) as started:
            return Learner(config, prepare(config), started)

    return build


def train(learner, first, last):
    rate = learner.config.optimizer.learning_rate
    return support.take_steps(learner, range(first, last), rate, averaging=True)


def validation_loss(learner):
    config, corpus = learner.config, learner.corpus
    ids = corpus.ids("valid")[:800].astype(np.int64).reshape(40, 20).T
    w = reference.doubled(learner.variables[0].model())
    return float(
        np.mean(reference.losses(w, reference.network(config.model, w, ids[:-1])[0], ids[1:]))
    )


def window(learner, step):
    return BatchBuilder.like(learner.config, learner.corpus, learner.spec.layout).window(step).T


def weights_of(state):
    return {name: value for name, value in state.to_host().items() if name.startswith("weights/")}


@pytest.mark.parametrize(("softmax", "replicas", "iter_size"), [("full", 2, 3), ("sampled", 3, 2)])
def test_replicas_and_accumulation_agree(build, softmax, replicas, iter_size):
    """test_global_batch.py has the adaptive softmax."""
    single = build(model={"softmax": softmax})
    before, expected = validation_loss(single), validation_loss(train(single, 0, 30))
    assert expected < before - 0.1
    learner = train(build(replicas, model={"softmax": softmax}, iter_size=iter_size), 0, 30)
    assert validation_loss(learner) == pytest.approx(expected, abs=1e-3)
    np.testing.assert_equal(weights_of(learner.variables[0]), weights_of(learner.variables[-1]))


METHODS = {
    "awd": {
        "model": {"softmax": "adaptive", "layers": [16, 16], "residual": True},
        "dropout": {"activation_penalty": 2, "temporal_penalty": 1},
        "optimizer": {"kind": "sgd", "learning_rate": 2, "momentum": 0.5, "weight_decay": 1e-3},
        "averaging": {"kind": "asgd"},
    },
    "spelling": {
        "model": {"softmax": "sampled", "spelling_vectors": 8, "batch_negatives": True},
        "optimizer": {"kind": "adamw"},
        "averaging": {"kind": "moving"},
    },
    "mogrifier": {
        "model": {
            "softmax": "sampled",
            "cell": "mogrifier",
            "mogrifier_rounds": 2,
            "mogrifier_rank": 4,
            "tied": False,
        },
        "optimizer": {"kind": "muon", "weight_decay": 0.1},
        "averaging": {"kind": "moving"},
        "data": {"sentences": True},
    },
}


@pytest.mark.slow
@pytest.mark.parametrize("method", METHODS)
def test_methods_agree_after_a_resume_and_on_two_replicas_in_float16(build, method):
    settings = METHODS[method]
    single = train(build(**settings), 0, 15)
    saved = single.snapshot()
    before, expected = validation_loss(single), validation_loss(train(single, 15, 30))
    ended = single.snapshot()
    saved = {name: value for name, value in saved.items() if not name.startswith("model/")}
    single.restore(saved)
    np.testing.assert_equal(train(single, 15, 30).snapshot(), ended)

    double = build(replicas=2, dtype="mixed", loss_scaling=128, **settings)
    double.restore(saved)
    assert validation_loss(train(double, 15, 30)) == pytest.approx(expected, abs=1e-3)
    assert abs(before - expected) > 0.01


@pytest.mark.slow
def test_sixteen_bit_modes_stay_near_float32(build):
    model = {"softmax": "sampled"}
    expected = validation_loss(train(build(model=model), 0, 30))
    for settings in [
        {"dtype": "mixed", "loss_scaling": "LogMax", "loss_scale": {"initial": 1024}},
        {"dtype": "mixed_bfloat16"},
        {"replicas": 2, "cluster": {"wire_dtype": "float16"}},
    ]:
        loss = validation_loss(train(build(model=model, **settings), 0, 30))
        assert loss == pytest.approx(expected, rel=0.01)
        assert loss != expected


def test_an_overflow_on_any_one_replica_skips_the_step_on_all(build):
    learner = train(
        build(
            replicas=3, dtype="mixed", model={"softmax": "sampled"}, loss_scale={"initial": 1024}
        ),
        0,
        1,
    )
    for step, victim in enumerate(learner.variables):
        before, counters = weights_of(victim), learner.read()
        state = victim.by_key["carried/h_0"]
        state.assign(tf.ones_like(state) * 1e6)  # Finite in float32, and not in float16.
        train(learner, 2 * step + 1, 2 * step + 2)
        for each in learner.variables:
            np.testing.assert_equal(weights_of(each), before)
            assert each.by_key["scaler/scale"] == counters.loss_scale / 2
        train(learner, 2 * step + 2, 2 * step + 3)  # The spoilt rows are reset, so this one counts.
        assert learner.read().updates == counters.updates + 1
    assert learner.read().skipped == 3


def test_clipping_comes_after_the_sum(build):
    learner = build(replicas=2, max_grad_norm=0.01, optimizer={"kind": "sgd", "learning_rate": 1})
    before = weights_of(learner.variables[0])
    after = weights_of(train(learner, 0, 1).variables[0])
    assert np.sqrt(sum(((after[k] - before[k]) ** 2).sum() for k in after)) == pytest.approx(
        0.01, rel=1e-3
    )


def test_a_gradient_within_the_limit_is_not_clipped(build):
    learner = build(max_grad_norm=1000, optimizer={"kind": "sgd", "learning_rate": 1})
    before = weights_of(learner.variables[0])
    after = weights_of(train(learner, 0, 1).variables[0])
    moved = np.sqrt(sum(((after[k] - before[k]) ** 2).sum() for k in after))
    assert moved == pytest.approx(learner.read().grad_norm, rel=1e-3)


def test_the_rate_follows_a_varied_windows_length(build):
    learner = build(bptt=10, data={"varied_windows": True}, optimizer={"learning_rate": 0.5})
    steps = range(learner.steps_per_epoch)
    found = {(learner.pipeline.shape_at(x), learner.controls(Progress(), x)[0]) for x in steps}
    assert dict(found) == pytest.approx({5: 0.25, 9: 0.45, 10: 0.5, 11: 0.55}) and len(found) == 4


def test_large_scales_keep_the_gradients_of_a_very_large_batch(build):
    """A step of 172,032 tokens gives each the weight that a scale of 60 / 172,032 gives here."""

    def gradient(dtype, scale):
        learner = build(dtype=dtype, loss_scaling=scale * 60 / 172_032)
        (batch,) = learner.pipeline.at(0)
        (_, found), _ = traced(learner.train_step.loss_and_grads)(learner.variables[0].state, batch)
        return found["layer_0/recurrent"].numpy() / learner.read().loss_scale

    expected = gradient("float32", 1)
    errors = [
        np.abs(gradient("mixed", 2.0**n) - expected).max() / np.abs(expected).max() for n in (4, 24)
    ]
    assert errors[1] < 0.005 < errors[0]


def test_only_touched_rows_move_and_frozen_variables_never(build):
    learner = build(model={"softmax": "sampled"}, optimizer={"freeze": "layer_0/(kernel|bias)"})
    first = weights_of(learner.variables[0])
    before = weights_of(train(learner, 0, 3).variables[0])
    after = weights_of(train(learner, 3, 4).variables[0])
    moved = np.flatnonzero((before["weights/output/table"] != after["weights/output/table"]).any(1))
    assert set(moved) <= set(learner.pipeline.at(3)[0].sample.touched.numpy())
    assert 20 <= len(moved) < learner.spec.layout.vocab_size - 20
    assert {k for k in first if np.array_equal(first[k], after[k])} == {
        "weights/layer_0/kernel",
        "weights/layer_0/bias",
    }
    with pytest.raises(UserError, match="matches none"):
        build(optimizer={"freeze": "encoder"})


@pytest.mark.parametrize("kind", ["moving", "asgd"])
def test_words_that_catch_up_equal_dense_decay_and_averaging(build, kind):
    settings = {
        "optimizer": {"kind": "sgd", "weight_decay": 0.05},
        "averaging": {"kind": kind, "decay": 0.7},
    }
    learner = build(model={"softmax": "sampled", "num_sampled": 4}, max_grad_norm=None, **settings)
    state, words = learner.variables[0], learner.spec.layout.vocab_size
    gradients = traced(learner.train_step.loss_and_grads)
    weights = {k.removeprefix("weights/"): v for k, v in weights_of(state).items()}
    average = dict(weights)
    inputs = learner.feed(range(25), lambda step: (1 - step / 30, step >= 10))
    for step, (batch,) in enumerate(learner.pipeline.batches(range(25), [0])):
        rate, block = 1 - step / 30, batch.sample.touched.numpy()
        rows = {k: v[block % words] if k.startswith("output") else v for k, v in weights.items()}
        (_, found), _ = gradients(state.state._replace(params=map_leaves(tf.constant, rows)), batch)
        kept = (
            min(0.7, (step + 1) / (step + 10))
            if kind == "moving"
            else max(0, step - 10) / max(1, step - 9)
        )
        for name, value in weights.items():
            gradient = found[name].numpy()
            if name.startswith("output"):
                gradient = tf.math.unsorted_segment_sum(gradient, block, words + 1).numpy()[:-1]
            weights[name] = value * (1 if "bias" in name else 1 - rate * 0.05) - rate * gradient
            average[name] = kept * average[name] + (1 - kept) * weights[name]
        learner.step(next(inputs))
    for name, value in state.model().items():
        np.testing.assert_allclose(value, average[name], atol=2e-5)


def test_steps_on_sentences_equal_the_reference_and_the_pure_step(build):
    """By plain SGD, with `gradient_scale`, and with the state carried into the second step."""
    off = dict.fromkeys(["input", "hidden", "output", "word", "weight"], 0)
    optimizer = {"kind": "sgd", "learning_rate": 0.5, "gradient_scale": 3}
    learner = build(data={"sentences": True}, dropout=off, optimizer=optimizer, max_grad_norm=None)
    config, eos = learner.config, learner.corpus.tokenizer.eos
    first = {name: value.numpy() for name, value in learner.variables[0].model().items()}
    w, state = reference.doubled(first), None
    pure = initial_state(config, learner.spec, first, learner.sharding)
    controls = Controls(tf.constant(0.5), tf.constant(0.0))
    for step, (batch,) in enumerate(learner.pipeline.batches(range(2), [0])):
        ids = window(learner, step)
        assert (ids[1:-1] == eos).any()
        with tf.GradientTape() as tape:
            hidden, _, state = reference.network(
                config.model, w, ids[:-1], state, 1.0 * (ids[:-1] != eos)
            )
            loss = tf.reduce_mean(reference.losses(w, hidden, ids[1:]))
        for name, gradient in tape.gradient(loss, w).items():
            w[name].assign_sub(0.5 * 3 * gradient)
        pure = traced(learner.train_step.__call__)(pure, batch, controls)
    reference.assert_close(train(learner, 0, 2).variables[0].model(), w)
    reference.assert_close(pure.params, w)


def test_spelling_vectors_learn_as_the_reference_does(build):
    off = dict.fromkeys(["input", "hidden", "output", "word", "weight"], 0)
    optimizer, model = {"kind": "sgd", "learning_rate": 2}, {"spelling_vectors": 8}
    learner = build(model=model, dropout=off, optimizer=optimizer, max_grad_norm=None)
    vectors, shares = spelling_of(learner.corpus.tokenizer.tokens, learner.corpus.counts, 8)
    mixture = (np.eye(8)[vectors] * shares[..., None]).sum(1)[:-1]
    w, state = reference.doubled(learner.variables[0].model()), None
    shared = tf.Variable(np.zeros((8, 16)))

    def plain():
        return w | {"output/table": w["output/table"] + mixture @ shared}

    for step in range(3):
        ids = window(learner, step)
        with tf.GradientTape() as tape:
            hidden, _, state = reference.network(learner.config.model, plain(), ids[:-1], state)
            loss = tf.reduce_mean(reference.losses(plain(), hidden, ids[1:]))
        trained = [shared, *w.values()]
        for weight, gradient in zip(trained, tape.gradient(loss, trained), strict=True):
            weight.assign_sub(2 * gradient)
    found = train(learner, 0, 3).snapshot()["spelling"]
    assert np.abs(found - shared.numpy()).max() < 1e-3 * np.abs(shared).max()
    reference.assert_close(learner.variables[0].model(), plain())
    reference.assert_close(weights_in(learner.snapshot()), plain())
    assert weights_in(learner.snapshot()).keys() == w.keys()


def test_the_touched_words_get_their_own_spelling(build):
    learner = build(model={"spelling_vectors": 8}, optimizer={"freeze": "output/table"})
    assert not train(learner, 0, 1).variables[0].to_host()["spelling"].any()
    spelling, words = learner.spelling, learner.spec.layout.vocab_size
    table, shared = (tf.random.stateless_normal([n, 16], [1, n]) for n in (words, 8))
    touched = tf.constant([70, 3, 41, words], tf.int64)  # The last is the padding row.
    some = tf.gather(table, touched % words)
    whole = spelling.folded({"output/table": table, SPELLING: shared})["output/table"]
    found = spelling.folded({"output/table": some, SPELLING: shared}, touched)["output/table"]
    reference.assert_close(found, tf.concat([tf.gather(whole, touched[:3]), some[3:]], 0))
    scattered = tf.scatter_nd(touched[:3, None], some[:3], table.shape)
    reference.assert_close(spelling.gradient(some, touched), spelling.gradient(scattered, None))


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "model": {"softmax": "sampled", "spelling_vectors": 8},
            "cluster": {"wire_dtype": "float16"},
            "optimizer": {"freeze": "layer_0/kernel"},
        },
    ],
)
def test_the_reported_bytes_are_those_that_are_summed(build, settings, monkeypatch):
    learner, sent = build(replicas=2, **settings), {}

    def all_reduce(flat, name):
        size = tf.size(flat) * flat.dtype.size
        tf.numpy_function(lambda x: sent.update({name: x}), [size], [], stateful=True)
        return flat

    monkeypatch.setattr(learner.replicas, "_all_reduce", all_reduce)
    learner.step(given := next(learner.feed([0], lambda _: (0, False))))
    assert bytes_exchanged(learner, given.touched) == sum(sent.values()) - 4  # Less the loss.
