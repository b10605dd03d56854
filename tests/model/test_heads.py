import numpy as np
import pytest

from lm import Config
from lm.batches.builder import cluster_members
from lm.batches.negatives import Sampler
from lm.evaluation import exact
from lm.model import heads
from lm.runtime import tf
from lm.spec import layout as layouts
from tests import reference
from tests.reference import VOCABULARY, assert_close


def setting(softmax, time):
    model = Config(
        model={
            "embedding_size": 8,
            "layers": [8],
            "softmax": softmax,
            "cutoffs": [10, 30],
            "num_sampled": 12,
        }
    ).model
    weights = {k: v for k, v in reference.random_weights(model).items() if k.startswith("output")}
    random = np.random.default_rng(0)
    hidden = tf.constant(random.normal(size=(time, 3, 8)), tf.float32)
    return (
        layouts.layout(model, VOCABULARY),
        weights,
        hidden,
        random.integers(VOCABULARY, size=(time, 3)),
    )


@pytest.mark.parametrize("time", [5, 13], ids=["one chunk", "uneven chunks"])
@pytest.mark.parametrize("gpu", [True, False], ids=["whole", "apart"])
@pytest.mark.parametrize("softmax", ["full", "adaptive", "sampled"])
def test_head_matches_the_reference(softmax, gpu, time, monkeypatch):
    monkeypatch.setattr(heads, "MAX_LOGITS", 1)
    monkeypatch.setattr(heads, "MIN_CHUNK", 16)
    monkeypatch.setattr(heads, "CPU_APART_LOGITS", 1)
    layout, weights, hidden, targets = setting(softmax, time)
    negatives, chances = np.arange(0, 48, 4), np.linspace(1, 0.1, 12)
    batch = {"targets": targets, "target_slots": targets, "negative_slots": negatives}
    batch |= {
        k: v[0]
        for k, v in cluster_members(targets[None], layout, [8] * len(layout.clusters)).items()
    }
    batch = {k: tf.constant(v) for k, v in batch.items()} | {
        "log_chances": tf.constant(np.log(chances), tf.float32)
    }
    # As in a training step, the clusters' sizes are not known when it is traced.
    types = {
        k: tf.TensorSpec([None] if "cluster" in k else v.shape, v.dtype) for k, v in batch.items()
    }
    result = tf.function(
        lambda batch: heads.head(layout, weights, hidden, batch, tf.constant(0.25), gpu),
        input_signature=[types],
        autograph=False,
    )(batch)

    w, h = reference.doubled(weights), tf.Variable(tf.cast(hidden, tf.float64))
    with tf.GradientTape() as tape:
        expected = reference.losses(w, h, targets)
        if softmax == "sampled":
            assert np.isin(targets, negatives).any()
            shares = np.zeros((*targets.shape, VOCABULARY))
            shares[..., negatives] = 1 / chances
            np.put_along_axis(shares, targets[..., None], 1, -1)
            expected += tf.math.log(tf.reduce_sum(tf.exp(reference.log_probs(w, h)) * shares, -1))
        total = 0.25 * tf.reduce_sum(expected)
    gradients, d_hidden = tape.gradient(total, (w, h))
    assert_close([result.losses, result.d_hidden], [expected, d_hidden])
    assert_close(result.gradients, gradients)


@pytest.mark.parametrize("softmax", ["full", "adaptive", "sampled"])
def test_exact_probabilities_match_the_reference_and_sum_to_one(softmax, monkeypatch):
    monkeypatch.setattr(exact, "CPU_WORDS", 8)  # Divides no band evenly.
    layout, weights, hidden, _ = setting(softmax, 7)
    hidden = 5 * hidden.numpy().reshape(-1, 8)
    targets = np.tile(np.arange(VOCABULARY), len(hidden))
    found = exact.target_log_probs(
        layout,
        weights,
        tf.constant(hidden),
        np.arange(len(hidden)).repeat(VOCABULARY),
        targets,
        gpu=False,
    )
    found = found.reshape(len(hidden), VOCABULARY)
    assert_close(
        found, reference.log_probs(reference.doubled(weights), tf.cast(hidden, tf.float64))
    )
    assert_close(np.exp(found).sum(1), np.ones(len(hidden)))


def test_negatives_are_distinct_and_drawn_with_their_stated_chances():
    random = np.random.default_rng(0)
    counts = random.permutation(10_000 // np.arange(1, 301))  # In no order of frequency.
    sampler = Sampler(counts, 60, 0.75)
    draws = np.array([sampler.draw(random) for _ in range(4000)])
    assert all(len(set(draw)) == 60 for draw in draws)
    chances = np.exp(sampler.log_chances)
    assert chances[counts.argmax()] == 1
    np.testing.assert_allclose(np.bincount(draws.ravel(), minlength=300) / 4000, chances, atol=0.03)


def test_cutoffs_and_samples_past_a_small_vocabulary_are_dropped():
    for softmax, size, becomes, bands in [
        ("sampled", 99, "full", 1),
        ("adaptive", 99, "full", 1),
        ("adaptive", 5000, "adaptive", 2),
    ]:
        layout = layouts.layout(Config(model={"softmax": softmax}).model, size)
        assert (layout.softmax, len(layout.bands), bool(layout.note)) == (becomes, bands, True)
