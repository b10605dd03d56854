import numpy as np
import pytest

from lm import Config
from lm.model.spec import initial_params, model_spec
from lm.model.spelling import spelling_of
from tests import reference

COUNTS = np.array([49, 29, 9, 4, 2, 1])
ADAPTIVE = {"softmax": "adaptive", "cutoffs": [2, 4]}


def spec(**model):
    return model_spec(
        Config(model={"embedding_size": 8, "layers": [6], **model}).model, len(COUNTS)
    )


@pytest.mark.parametrize("softmax", [{}, ADAPTIVE], ids=["full", "adaptive"])
def test_the_first_biases_give_the_unigram_distribution(softmax):
    w = reference.doubled(initial_params(spec(**softmax), COUNTS, 0))
    found = np.exp(reference.log_probs(w, np.zeros((1, 8))))
    assert found[0] == pytest.approx([0.5, 0.3, 0.1, 0.05, 0.03, 0.02])


@pytest.mark.parametrize("cell", ["lstm", "gru", "mogrifier", "layer_norm"])
def test_the_forget_gate_alone_starts_with_a_bias(cell):
    weights = initial_params(spec(cell=cell, forget_bias=3), COUNTS, 0)
    bias = weights["layer_0/norm_bias" if cell == "layer_norm" else "layer_0/bias"]
    assert bias.ravel().tolist() == [0] * 6 + [3] * 6 + [0] * (bias.size - 12)
    assert np.all(weights.get("layer_0/norm_gain", 1) == 1)


@pytest.mark.parametrize("cell", ["lstm", "gru", "layer_norm"])
def test_a_third_of_the_units_start_with_long_memories(cell):
    model = spec(cell=cell, layers=[9], forget_bias=1, longest_memory=50)
    weights = initial_params(model, COUNTS, 0)
    lets_in, keeps, *others = weights.get("layer_0/bias", weights.get("layer_0/norm_bias")).reshape(
        -1, 9
    )
    assert np.exp(keeps) == pytest.approx([2, 10, 50] + [np.e] * 6)
    assert np.exp(-lets_in) == pytest.approx([1] * 9 if cell == "gru" else [2, 10, 50] + [1] * 6)
    assert not np.any(others)


def test_which_words_share_spelling_vectors():
    """Stored runs resume on these very numbers."""
    words = ["walking", "talking", "Walked", "1999", "2001", "猫"]
    vectors, shares = spelling_of(words, np.array([300, 0, 0, 0, 0, 0]), 9)
    assert np.where(shares > 0, vectors, -1).tolist() == [
        [-1, 0, 1, 2, -1],
        [3, 0, 1, -1, -1],
        [-1, -1, -1, 2, -1],
        [4, -1, -1, -1, -1],
        [4, -1, -1, -1, -1],
        [3, -1, -1, -1, -1],
        [-1] * 5,
    ]
    assert shares.max(1) == pytest.approx([0.15] + [0.3] * 5 + [0])
    assert (spelling_of(words, np.zeros(6, int), 1).shares > 0).sum() == 3


def test_which_pieces_share_spelling_vectors():
    """Stored runs resume on these very numbers."""
    pieces = ["▁Walking", "walkies", "▁wag", "ing"]
    vectors, shares = spelling_of(pieces, np.array([3000, 0, 1, 7]), 9, "subword")
    assert np.where(shares > 0, vectors, -1)[:, 5:].tolist() == [
        [-1, 0, 1, 2],
        [-1, 0, -1, -1],
        [-1, -1, 1, 2],
        [-1] * 4,
        [-1] * 4,
    ]
    assert shares.max(1) == pytest.approx([0.15, 0.3, 0.3, 0, 0], abs=1e-3)


def test_matrices_start_within_their_limits():
    weights = initial_params(spec(layers=[400], embedding_size=300, init_scale=0.3), COUNTS, 0)
    limits = {
        "layer_0/kernel": 0.05,
        "layer_0/recurrent": 0.05,
        "projection/kernel": 0.05,
        "output/table": 0.3,
    }
    assert {name: -weights[name].min() for name in limits} == pytest.approx(limits, rel=0.01)
    assert {name: weights[name].max() for name in limits} == pytest.approx(limits, rel=0.01)


@pytest.mark.parametrize(
    ("softmax", "head"),
    [
        ({}, 6 * 8),
        ({"softmax": "sampled", "num_sampled": 3}, 3 * 8),
        # The shortlist and two entries; then 13 and 3 tokens in 94 meet a projection and two words.
        (ADAPTIVE, 4 * 8 + 13 / 94 * (8 * 4 + 2 * 4) + 3 / 94 * (8 * 2 + 2 * 2)),
    ],
)
def test_flops_by_hand(softmax, head):
    layer, projection = (8 + 6) * 4 * 6, 6 * 8
    assert spec(**softmax).flops_per_token(COUNTS) == pytest.approx(6 * (layer + projection + head))


def test_cutoffs_and_samples_past_a_small_vocabulary_are_dropped():
    for softmax, size, clusters in [("sampled", 99, 1), ("adaptive", 99, 1), ("adaptive", 5000, 2)]:
        found = model_spec(Config(model={"softmax": softmax}).model, size).layout
        assert (found.num_sampled, len(found.clusters), bool(found.note)) == (0, clusters, True)
