import numpy as np
import pytest

from benchmarks.numpy_batches import cluster_members
from lm import Config
from lm.kernels import softmax
from lm.kernels.native import NativeSoftmax
from lm.kernels.softmax import (
    AutodiffHead,
    SoftmaxIndices,
    TensorFlowSoftmax,
    Tokens,
    loss_and_grads,
)
from lm.model.spec import model_spec
from lm.util.framework import tf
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
        model_spec(model, VOCABULARY),
        weights,
        hidden,
        random.integers(VOCABULARY, size=(time, 3)),
    )


@pytest.mark.parametrize("time", [5, 13], ids=["one chunk", "uneven chunks"])
@pytest.mark.parametrize(
    "kernel",
    [TensorFlowSoftmax(), TensorFlowSoftmax(whole_in_xla=False), None, "the equations"],
    ids=repr,
)
@pytest.mark.parametrize("softmax", ["full", "adaptive", "sampled"])
def test_head_matches_the_reference(softmax, kernel, time, monkeypatch, request):
    kernel = kernel or NativeSoftmax(request.getfixturevalue("library"))
    monkeypatch.setattr("lm.kernels.softmax.MAX_LOGITS", 1)
    monkeypatch.setattr("lm.kernels.softmax.MIN_CHUNK", 16)
    spec, weights, hidden, targets = setting(softmax, time)
    hidden, targets = tf.reshape(hidden, [-1, 8]), targets.ravel()
    negatives, probs = np.arange(0, 48, 4), np.linspace(1, 0.1, 12)
    sample = tf.constant(negatives), tf.constant(np.log(probs), tf.float32)
    tokens = Tokens(hidden, tf.constant(targets), tf.fill(targets.shape, 0.25))
    clusters = [cluster_members(targets[None], cluster, 8)[0] for cluster in spec.layout.tail]

    # As in a training step, the clusters' sizes are not known when it is traced.
    @tf.function(input_signature=[tf.TensorSpec([None], tf.int64)] * len(clusters), autograph=False)
    def head(*clusters):
        chosen = SoftmaxIndices(sample if softmax == "sampled" else None, clusters)
        if kernel == "the equations":
            return AutodiffHead(spec)(weights, tokens, chosen)
        return loss_and_grads(kernel, spec.layout, weights, tokens, chosen)

    result = head(*clusters)

    w, h = reference.doubled(weights), tf.Variable(tf.cast(hidden, tf.float64))
    with tf.GradientTape() as tape:
        expected = reference.losses(w, h, targets)
        if softmax == "sampled":
            assert np.isin(targets, negatives).any()
            shares = np.zeros((*targets.shape, VOCABULARY))
            shares[..., negatives] = 1 / probs
            np.put_along_axis(shares, targets[..., None], 1, -1)
            expected += tf.math.log(tf.reduce_sum(tf.exp(reference.log_probs(w, h)) * shares, -1))
        total = 0.25 * tf.reduce_sum(expected)
    gradients, d_hidden = tape.gradient(total, (w, h))
    assert_close([result.losses, result.d_hidden], [expected, d_hidden])
    assert_close(result.gradients, gradients)


# Eight divides no cluster evenly.
@pytest.mark.parametrize(
    "kernel", [lambda spec: softmax.RunningSoftmax(spec.layout, 8, 2), softmax.PlainLogProbs]
)
@pytest.mark.parametrize("softmax", ["full", "adaptive"])
def test_exact_probabilities_match_the_reference_and_sum_to_one(softmax, kernel):
    spec, weights, hidden, _ = setting(softmax, 7)
    hidden = 5 * hidden.numpy().reshape(-1, 8)
    targets = np.tile(np.arange(VOCABULARY), len(hidden))
    tokens = np.arange(len(hidden)).repeat(VOCABULARY)
    score, found = kernel(spec), np.zeros(len(targets))
    for turn in score.softmax_batches(np.arange(len(targets)), targets):
        vectors = tf.constant(hidden[tokens[turn.tokens]])
        terms = score(weights, turn.cluster, vectors, tf.constant(turn.targets))
        found[turn.tokens[: turn.real]] += terms.numpy()[: turn.real]
    found = found.reshape(len(hidden), VOCABULARY)
    assert_close(
        found, reference.log_probs(reference.doubled(weights), tf.cast(hidden, tf.float64))
    )
    assert_close(np.exp(found).sum(1), np.ones(len(hidden)))
