from types import SimpleNamespace

import numpy as np
import pytest

import lm
from lm.data import subword_dropout
from lm.data.pipeline import WindowPipeline
from lm.data.subword_dropout import segmentations, splits_of
from lm.model.spec import model_spec

COUNTS = {"<eos>": 50, "<0x41>": 1, "▁walk": 30, "ing": 40, "▁walking": 2, "▁wal": 1, "king": 9}
COUNTS |= {"<": 5, "eos>": 5, "k": 3, "i": 3, "ng": 1}
TOKENS = list(COUNTS)
CORPUS = SimpleNamespace(
    counts=np.array(list(COUNTS.values())),
    tokenizer=SimpleNamespace(tokens=TOKENS, piece_model=b"pieces"),
)
IDS = np.random.default_rng(0).permutation(np.repeat(range(len(TOKENS)), CORPUS.counts))


def drawn(strength=2, seed=0):
    config = lm.Config(data={"subword_dropout": strength}, random_seed=seed)
    return segmentations(config, CORPUS, IDS.astype(np.uint16))


def test_a_piece_is_split_into_the_likeliest_that_spell_it():
    found = zip(TOKENS, splits_of(TOKENS, CORPUS.counts), strict=True)
    assert {x: [TOKENS[i] for i in ids] for x, ids in found if len(ids) > 1} == {
        "▁walk": ["▁wal", "k"],
        "ing": ["i", "ng"],
        "▁walking": ["▁walk", "ing"],
        "king": ["k", "ing"],
    }


def test_each_segmentation_spells_the_same_text_and_rare_pieces_are_split_the_most(monkeypatch):
    monkeypatch.setattr(subword_dropout, "MAX_SEGMENTATIONS", 500)
    ids = drawn()
    assert ids.dtype == np.uint16
    assert "".join(TOKENS[i] for i in ids) == "".join(TOKENS[i] for i in IDS) * 500
    kept = np.bincount(ids) / 500 / CORPUS.counts
    assert kept[TOKENS.index("▁walking")] == pytest.approx(1 - 2 / (2 + 2), abs=0.04)
    assert kept[TOKENS.index("king")] == pytest.approx(1 - 2 / (2 + 9), abs=0.02)


def test_the_seed_alone_decides():
    assert np.array_equal(drawn(), drawn()) and not np.array_equal(drawn(), drawn(seed=1))
    assert np.array_equal(drawn(0), IDS)


def test_memory_is_bounded_and_a_large_text_is_refused(monkeypatch):
    monkeypatch.setattr(subword_dropout, "MAX_TOKENS", 3 * len(IDS))
    assert (drawn() == TOKENS.index("<eos>")).sum() == 3 * COUNTS["<eos>"]
    monkeypatch.setattr(subword_dropout, "MAX_TOKENS", len(IDS) - 1)
    with pytest.raises(lm.UserError, match="subword_dropout=0"):
        drawn()


def test_the_epochs_read_the_versions_of_a_text_in_turn():
    config = lm.Config(batch_size_per_gpu=2, bptt=10, data={"random_offset": False})
    layout = model_spec(config.model, 3).layout
    versions = np.repeat(np.arange(3, dtype=np.uint16), 100)
    pipeline = WindowPipeline(config, layout, versions[:100], np.ones(3), 0, 1, lambda _: versions)
    assert pipeline.steps_per_epoch == 5
    read = [np.unique(x[0].microbatches.targets).tolist() for x in pipeline.batches(range(20), [0])]
    assert read == [[0]] * 5 + [[1]] * 5 + [[2]] * 5 + [[0]] * 5
