"""What recognisers hand to `decode_ctc`: their labels, their numbers, and mistakes."""

import ml_dtypes
import numpy as np
import pytest

import lm

LETTERS = ["<pad>", "|", *"abcdefghijklmnopqrstuvwxyz0123"]
BYTES = [f"<0x{x:02X}>" for x in range(256)]


@pytest.fixture(scope="module")
def model(spoken_run):
    return lm.load(spoken_run / "export")


def heard(said, columns, blank=0):
    """Log-probabilities of these labels, with a blank after each."""
    path = [x for label in said for x in (columns.index(label), blank)]
    return np.where(np.eye(len(columns))[path], 0.0, -30.0)


SAID = heard("we|met", LETTERS)


@pytest.mark.parametrize(
    ("labels", "blank", "said", "text"),
    [
        (["<pad>", "<s>", "</s>", "<unk>", *"|NO"], 0, [*"NO|", "<unk>", *"ON"], "NO ON"),
        (["<blank>", "<unk>", "<space>", *"no", "<sos/eos>"], 0, [*"no", "<space>", "o"], "no o"),
        (["<blk>", "<sos/eos>", "<unk>", "▁n", "o", "▁"], 0, ["▁n", "o", "▁", "o"], "no o"),
        (["[PAD]", "[CLS]", "n", "##o", "on"], 0, ["[CLS]", "n", "##o", "on"], "no on"),
        ([*"no _"], 3, "no on", "no on"),
        (["", *"no _"], 0, "n_o on", "n_o on"),
        (["", *"no|\xa0"], 0, "no\xa0on", "no on"),
        (["", "▁", "n", "##o"], 0, ["n", "▁", "##o", "##o"], "n oo"),
        (["", " n", "o"], 0, [" n", "o", " n"], "no n"),
        (["", "▁n", *BYTES], 0, ["▁n", "<0xC3>", "<0xA9>", "<0x20>", "<0x6F>"], "né o"),
        (["", "▁n", *BYTES], 0, ["▁n", "<0xC3>"], "n\ufffd"),
        (["", "你", *BYTES[128:]], 0, ["你", "<0xE5>", "<0xA5>", "<0xBD>", "你"], "你好你"),
    ],
)
def test_each_toolkits_marks(labels, blank, said, text, model):
    assert model.decode_ctc(heard(said, labels, blank), labels) == text


def test_labels_that_are_not_one_for_each_column(model):
    nemo = ["<unk>", "▁n", "o"]
    assert model.decode_ctc(heard(["▁n", "o", "o"], [*nemo, ""], 3), nemo) == "noo"
    ids = {x: i for i, x in reversed(list(enumerate([*LETTERS, "<s>", "</s>"])))}
    icefall = dict(enumerate(["<blk>", *LETTERS[1:], "#0", "#1"]))
    for labels in (ids, icefall, np.array(LETTERS)):
        assert model.decode_ctc(SAID, labels) == "we met"


@pytest.mark.parametrize(
    ("labels", "blank"),
    [
        (["-", *LETTERS[1:]], "-"),
        (["<unk>", *LETTERS[1:]], 0),
        (["<nothing>", *LETTERS[1:]], np.int64(-len(LETTERS))),
        ([*LETTERS[1:-1], "<pad>"], 0),
    ],
)
def test_blank_settles_a_doubt(labels, blank, model):
    with pytest.raises(lm.UserError, match="blank="):
        model.decode_ctc(SAID, labels)
    assert model.decode_ctc(SAID, labels, blank=blank) == "we met"


@pytest.mark.parametrize(
    "labels",
    [
        *([" ", x] for x in ("<noise>", "[laughter]", "no</w>", "n@@", "no▁", "n 7", "n\n")),
        ["▁n", "##o"],
        ["n", "_no"],
        ["n", "_"],
        ["|", "Ā", "Ã", "Ġno"],
        ["▁n", *map(chr, range(0x100, 0x180))],
    ],
)
def test_a_mark_that_is_not_understood_is_refused(labels, model):
    with pytest.raises(lm.UserError, match="not understood") as refusal:
        model.decode_ctc(np.eye(len(labels) + 1), ["", *labels])
    assert any(repr(x) in str(refusal.value) for x in labels[1:])


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16])
def test_any_scale_precision_and_padding(dtype, model):
    p = np.where(SAID == 0, 0.95, 0.05 / (len(LETTERS) - 1))
    for x in (p, p.round(3), p.round(1), np.log(p), np.log(p) + 20):
        padded = [
            np.pad(x, [(2, 9), (0, 0)], constant_values=value) for value in (0, -100, -np.inf)
        ]
        utterances = [each.astype(dtype) for each in (x, *padded)]
        assert model.decode_ctc(utterances, LETTERS) == ["we met"] * 4


def test_the_advice_for_an_unknown_mark_leaves_the_blank_where_it_was(model):
    frames = heard(["n", "<noise>", "o"], ["_", "<noise>", *"no "])
    with pytest.raises(lm.UserError, match='write "<unk>"'):
        model.decode_ctc(frames, ["_", "<noise>", *"no "])
    assert model.decode_ctc(frames, ["_", "<unk>", *"no "]) == "no"


def test_lengths_cut_off_whatever_follows(model):
    batch = np.stack([SAID] * 3)
    batch[2] = np.nan
    lengths = np.array([12, 4, 0])
    assert model.decode_ctc(batch, LETTERS, lengths=lengths) == ["we met", "we", ""]
    assert model.decode_ctc(SAID, LETTERS, lengths=4) == "we"
    labels = ["-", *LETTERS[1:]]
    weights = model.tune_ctc(batch, labels, ["we met", "we", ""], lengths=lengths, blank=0)
    assert model.decode_ctc(SAID, LETTERS, **weights) == "we met"


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        *(
            ({"log_probs": x}, "log_probs must be")
            for x in (iter([SAID]), None, 3, "a.npy", {"a": SAID}, [None], [[0, 1], [0]], SAID[0])
        ),
        *(({"log_probs": x}, "log_probs must be") for x in (SAID * 1j, [SAID, SAID[:, 1:]])),
        ({"log_probs": 0.5 + SAID / 100}, "far from 1"),
        *(({"labels": x}, "labels must be") for x in (None, [], iter(LETTERS), {"a": 1}, [1])),
        *(({"lengths": x}, "lengths") for x in ([1.0], [1, 2], [-1], [13], "all", iter([1]))),
        *(({"blank": x}, "blank must be") for x in (99, "?", 0.5, [0])),
        ({"beam": None}, "beam"),
        ({"lm_weight": "high"}, "lm_weight"),
    ],
)
def test_bad_arguments(arguments, cause, model):
    given = {"log_probs": [SAID], "labels": LETTERS} | arguments
    with pytest.raises(lm.UserError, match=cause):
        model.decode_ctc(**given)
    with pytest.raises(lm.UserError, match=cause):
        model.tune_ctc(**given, references=["we met"])


def test_bad_references(model):
    for references in (None, "w", [None], iter(["we"]), {"id": "we"}, [], ["we", "met"]):
        with pytest.raises(lm.UserError, match="reference"):
            model.tune_ctc([SAID], LETTERS, references)
    with pytest.raises(lm.UserError, match="one or more"):
        model.tune_ctc([], LETTERS, [])
