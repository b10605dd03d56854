"""Pieces and words, over an engine that is a table of bigrams and so needs no training."""

import collections
import json
import math
import random
import tracemalloc
import unicodedata

import numpy as np
import pytest
import sentencepiece
from hypothesis import given

import lm
from lm.data.text import pieces
from lm.data.text.tokenizer import word_of_each_token
from lm.evaluation.perplexity import file_text
from lm.inference import score
from lm.inference.score import _cell, as_json
from tests.bigrams import (
    KINDS,
    LINES,
    corpus_of,
    model_of,
    results,
    sentences,
    table,
)


@pytest.fixture(scope="module", params=KINDS)
def corpus(request, tmp_path_factory):
    return corpus_of(sentences(), tmp_path_factory.mktemp("pieces"), **KINDS[request.param])


def only_for(*kinds):
    return pytest.mark.parametrize("corpus", kinds, indirect=True)


WITHIN_WORDS = [kind for kind in KINDS if kind != "across spaces"]


@given(LINES)
def test_the_table_has_a_row_for_each_word_and_they_sum_to_the_score(corpus, line):
    rows = table(corpus, line)
    assert [row[2] for row in rows] == [*map(_cell, line.split()), "<eos>"]
    bits = -model_of(corpus).score(line).log_prob / math.log(2)
    assert sum(float(row[3]) for row in rows) == pytest.approx(bits, abs=1e-4 * len(rows))
    assert not any(row[2].startswith(tuple('=+-@"')) for row in rows)


@only_for(*WITHIN_WORDS)
def test_each_token_goes_with_the_word_that_it_spells(corpus):
    line, tokenizer = "Alice\u00a0said  the x-ray\twent", corpus.tokenizer
    spelt = collections.defaultdict(list)
    for token, word in zip(
        tokenizer.split(line + "\n"), word_of_each_token(tokenizer, line), strict=True
    ):
        spelt[word].append(token)
    found = ["".join(tokenizer.join(tokens).split()) for tokens in spelt.values()]
    assert found == [*line.split(), ""]
    assert list(spelt) == sorted(spelt) and spelt[5] == ["<eos>"]


@only_for(*(kind for kind in WITHIN_WORDS if kind != "char"))
@pytest.mark.parametrize("prompt", ["and the Mock", "and the Mock "])
def test_a_prompts_last_space_does_not_change_the_next_word(corpus, prompt):
    generated = model_of(corpus).generate(prompt, temperature=0, max_tokens=8)
    assert generated.startswith("and the Mock Turtle")


@pytest.mark.parametrize("prompt", ["and the Mock", "and the Mock "])
def test_a_prompts_last_space_ends_its_word(corpus, prompt):
    model = model_of(corpus)
    assert model.generate("Ali ", max_tokens=3).startswith(("Ali ", "Ali\n"))
    probs, tokenizer = model.next_token_probs(prompt), corpus.tokenizer
    assert probs.sum() == pytest.approx(1, abs=1e-5)
    if tokenizer.begins_word.any() and not tokenizer.whitespace_as_suffix:
        assert (probs[~tokenizer.begins_word].sum() == 0) == prompt.endswith(" ")


def test_a_space_at_a_lines_end_costs_nothing_unless_the_corpus_had_them(corpus, tmp_path):
    plain, spaced = model_of(corpus).score(["and the Queen", "and the Queen "])
    assert (spaced.log_prob, spaced.text) == (plain.log_prob, "and the Queen ")
    plain, spaced = model_of(corpus_of(sentences(" \n"), tmp_path)).score(
        ["and the Queen", "and the Queen "]
    )
    assert spaced.log_prob > plain.log_prob + 5


def test_a_model_of_text_without_spaces_keeps_one(tmp_path):
    rng = random.Random(0)
    text = "".join("".join(rng.choices("一丁七万丈三", k=9)) + "\n" for _ in range(300))
    tokenizer = corpus_of(text, tmp_path).tokenizer
    assert [tokenizer.decode(tokenizer.encode(x)) for x in ("一 丁", "一\u2581丁")] == [
        "一 丁",
        "一\u2581丁",
    ]
    assert word_of_each_token(tokenizer, "一 丁").tolist() == [0, 1, 1, 2]
    # Stored models may lack the piece, and keep their tokens.
    lossless = {"normalization_rule_name": "identity", "add_dummy_prefix": False}
    tokenizer = corpus_of(
        text, tmp_path, {"byte_fallback": True, "vocab_size": 300, **lossless}
    ).tokenizer
    assert (len(tokenizer.encode("一 丁")), tokenizer.decode(tokenizer.encode("一 丁"))) == (
        5,
        "一 丁",
    )


def test_new_pieces_compose_accents_and_others_keep_their_ids(tmp_path):
    line = "un été à Hà Nội 한국"
    apart = unicodedata.normalize("NFD", line)
    corpora = []
    for name, each in (("composed", line), ("apart", apart)):
        (tmp_path / name).mkdir()
        text = "".join(f"{each} {number}\n" for number in range(200))
        corpora.append(corpus_of(text, tmp_path / name))
    assert corpora[0].fingerprint == corpora[1].fingerprint
    one, other = model_of(corpora[0]).score([line, apart])
    assert one.tokens == other.tokens
    figures = [
        model_of(corpora[0]).evaluate(input=tmp_path / x / "text") for x in ("composed", "apart")
    ]
    assert figures[0]["bits_per_byte"] == figures[1]["bits_per_byte"]
    assert len({next(results(corpora[0], x)).scores["bits_per_byte"] for x in (line, apart)}) == 1
    assert file_text("", [apart], corpora[0].tokenizer).size.bytes == len(line.encode())
    former = {"normalization_rule_name": "identity", "unk_piece": pieces.LEGACY_UNKNOWN}
    for options in (former, {"normalization_rule_name": "identity"}):
        tokenizer = corpus_of(text, tmp_path, options).tokenizer
        own = sentencepiece.SentencePieceProcessor(model_proto=tokenizer.piece_model)
        assert tokenizer.split(apart) == own.encode(apart, out_type=str) != tokenizer.split(line)


def test_a_rare_letter_gets_a_piece(tmp_path):
    assert "Z" in corpus_of("ZOO\n" + sentences().upper(), tmp_path).tokenizer.tokens


@only_for(*WITHIN_WORDS)
def test_a_long_line_is_cut_into_the_same_tokens_and_scored_in_little_memory(corpus, monkeypatch):
    line = sentences(" ").strip() * 3
    expected, owners = (
        corpus.tokenizer.split(line + "\n"),
        word_of_each_token(corpus.tokenizer, line),
    )
    monkeypatch.setattr(pieces, "RUN_CHARACTERS", 2000)
    monkeypatch.setattr(score, "PIECE_TOKENS", 100)
    found = json.loads("".join(as_json(results(corpus, line), True)))
    assert [each["token"] for each in found["tokens"]] == expected
    assert np.array_equal(word_of_each_token(corpus.tokenizer, line), owners)
    lazy = results(corpus, line)
    tracemalloc.start()
    collections.deque(as_json(lazy, True), 0)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < 80 * len(expected)


@pytest.mark.parametrize(("kind", "how"), [("word", "unknown"), ("sentencepiece", "single bytes")])
def test_text_in_another_case_gets_a_warning(kind, how, tmp_path, capsys):
    corpus = corpus_of(sentences().upper(), tmp_path, kind=kind)
    for use in (
        lm.LanguageModel.score,
        lm.LanguageModel.generate,
        lm.LanguageModel.next_token_probs,
    ):
        use(model_of(corpus), "AND THE QUEEN")
        assert "Warning" not in capsys.readouterr().err
        use(model_of(corpus), "and the queen")
        err = capsys.readouterr().err
        assert how in err and "in upper case" in err and "%" in err
