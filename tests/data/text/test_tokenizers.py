import unicodedata

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from lm import Config, UserError
from lm.data.corpus import reading
from lm.data.corpus.prepare import prepare
from lm.data.text.tokenizer import Tokenizer

ODD = [
    "\u2581",
    " ",
    "  ",
    "\t",
    "\n",
    "<unk>",
    "<eos>",
    "<never>",
    "<0x41>",
    "w1",
    "\ufeff",
    "\u2028",
]
LINES = st.lists(
    st.sampled_from(ODD) | st.text(st.characters(codec="utf-8", exclude_characters="\0\r"))
).map("".join)


@pytest.fixture(scope="module", params=["unigram", "bpe"])
def pieces(request, text_folder):
    return prepare(
        Config(
            data_root=text_folder, tokenizer={"kind": "sentencepiece", "algorithm": request.param}
        )
    )


@given(LINES)
def test_sentencepiece_loses_nothing_but_the_form_of_accents(pieces, line):
    ids = pieces.tokenizer.encode(line)
    assert pieces.tokenizer.decode(ids) == unicodedata.normalize("NFC", line)
    assert (ids == pieces.tokenizer.eos).sum() == line.count("\n")


def test_pieces_are_ordered_by_frequency_and_a_model_can_be_given(pieces, text_folder):
    assert (np.diff(pieces.counts) <= 0).all()
    assert pieces.tokenizer.split("<unk>") == ["\u2581", "<unk>"]
    assert pieces.tokenizer.split("w1 w1") == 2 * pieces.tokenizer.split("w1")
    given = {"kind": "sentencepiece", "model": str(pieces.folder / "sentencepiece.model")}
    assert prepare(Config(data_root=text_folder, tokenizer=given)).fingerprint == pieces.fingerprint


@pytest.mark.parametrize(
    ("size", "message"), [(50_000, r"too large.*Set it to \d+ or less"), (100, r"\d+ or more")]
)
def test_a_size_that_does_not_suit_the_corpus(size, message, text_folder):
    with pytest.raises(UserError, match=message):
        prepare(
            Config(data_root=text_folder, tokenizer={"kind": "sentencepiece", "vocab_size": size})
        )


def test_word_options_and_sizes(text_folder, tmp_path, pieces):
    def corpus(**settings):
        return prepare(Config(data_root=text_folder, tokenizer=settings))

    words, capped, characters = corpus(), corpus(vocab_size=10), corpus(kind="char")
    assert set(capped.tokenizer.tokens) == {*words.tokenizer.tokens[:9], "<unk>"}
    (tmp_path / "words").write_text("w3 17\r\nunseen\r\n")
    assert set(corpus(vocabulary=str(tmp_path / "words")).tokenizer.tokens) == {
        "w3",
        "unseen",
        "<unk>",
        "<eos>",
    }
    valid = (text_folder / "valid.txt").read_text()
    assert characters.tokenizer.decode(characters.ids("valid")) == valid
    for each in (words, characters, pieces):
        assert (each.sizes["valid"].words, each.sizes["valid"].bytes) == (
            len(valid.split()) + 120,
            len(valid),
        )


@pytest.mark.parametrize("kind", ["word", "char"])
def test_an_accent_saved_apart_from_its_letter_makes_no_difference(kind, tmp_path):
    def corpus(name, word):
        (tmp_path / name).write_text(f"un caf\u00e9 , un {word}\n" * 99)
        return prepare(Config(data_root=tmp_path / name, tokenizer={"kind": kind}))

    assert corpus("mixed", "cafe\u0301").fingerprint == corpus("clean", "caf\u00e9").fingerprint
    listed_apart = Tokenizer(kind, ["<unk>", "e\u0301"])
    assert [listed_apart.encode(text).tolist() for text in ("e\u0301", "\u00e9")] == [[1], [1]]


@given(st.lists(st.text("ab \n", max_size=30)))
def test_blocks_lose_nothing(parts):
    whole = "".join(parts)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(reading, "BLOCK", 5)
        blocks = list(reading.in_blocks(parts))
    assert "".join(blocks) == (whole.removesuffix("\n") + "\n" if whole else "")
    assert list(reading.in_lines(parts)) == whole.splitlines()
