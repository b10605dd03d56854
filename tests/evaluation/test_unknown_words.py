"""A word that became <unk> also costs its spelling."""

import collections
import json
import math
import shutil

import numpy as np
import pytest

import lm
from lm.data.corpus.prepare import prepare
from lm.data.corpus.store import MANIFEST, Corpus
from lm.data.text import unknown
from lm.evaluation.perplexity import split_text
from lm.evaluation.segments import PerToken, measures
from lm.runs.folder import RunFolder
from lm.storage import read_json, write_json
from tests.bigrams import corpus_of, model_of, sentences
from tests.files import write

VALID = "w0 zebra w3 <unk>\nw1, ёжик zebra\n"
NEW = ["zebra", "w1,", "ёжик", "zebra"]


def plainly(vocabulary, word):
    """Witten-Bell, a byte at a time."""
    padding, after = b"\xff" * (unknown.ORDER - 1), collections.defaultdict(collections.Counter)

    def steps(token):
        text = padding + token.encode() + b"\xff"
        for place in range(len(padding), len(text)):
            yield [text[place - n : place] for n in range(unknown.ORDER)], text[place]

    for contexts, byte in (step for token in vocabulary for step in steps(token)):
        for context in contexts:
            after[context][byte] += 1
    total = 0
    for contexts, byte in steps(word):
        probability = 1 / 256
        for seen in filter(None, (after[x] for x in contexts)):
            probability = (seen[byte] + len(seen) * probability) / (seen.total() + len(seen))
        total += math.log(probability)
    return total


def test_the_spelling_model_is_witten_bell_and_sums_to_1(monkeypatch):
    monkeypatch.setattr(unknown, "BYTES_PER_CHUNK", 7)
    vocabulary, words = ["banana", "band", "a", "ёж", "nab"], ["bandana", "x", "ёжик", "a\0" * 20]
    model = unknown.SpellingModel(vocabulary)
    assert model.log_probs(words) == pytest.approx([plainly(vocabulary, x) for x in words])
    for context in (b"\xff\xff\xff\xff", b"\xffban", b"anan", b"zzan", b"zzzz"):
        following = int.from_bytes(context) * 256 + np.arange(256)
        assert np.exp(model._of_bytes(following)).sum() == pytest.approx(1)


@pytest.mark.parametrize(
    ("settings", "new"),
    [
        ({"kind": "word"}, ["жук", "Alize"]),
        ({"kind": "char"}, [*"жукz"]),
        ({"foreign": {}}, ["жук", "z"]),
    ],
    ids=str,
)
def test_records_and_files_pay_for_what_is_unknown(settings, new, tmp_path):
    model = model_of(corpus_of(sentences(), tmp_path, **settings))
    line = "the жук said Alize"
    (tmp_path / "line").write_text(f"{line}\n")
    (record,) = model.score_records([{"text": line}])
    assert [x["token"] for x in record["tokens"] if x.get("unknown")] == new
    assert record["log_prob"] == pytest.approx(sum(x["log_prob"] for x in record["tokens"]))
    nats = -record["log_prob"] - sum(plainly(model.vocabulary, x) for x in new)
    result = model.evaluate(input=tmp_path / "line")
    for found in (record, result):
        assert found["bits_per_byte"] == pytest.approx(nats / math.log(2) / 22)
        assert found["unknown_share"] == len(new) / record["token_count"]
    assert result["word_perplexity"] == pytest.approx(math.exp(nats / 5))
    assert result["loss"] == pytest.approx(-record["log_prob"] / record["token_count"])


@pytest.fixture(scope="module")
def rare_words(tmp_path_factory):
    """A model to which <unk> is the likeliest word."""
    text = "".join(f"the rare{i} said {'Alice' if i % 5 == 0 else f'x{i}'}\n" for i in range(400))
    return model_of(corpus_of(text, tmp_path_factory.mktemp("rare"), kind="word", min_count=2))


def test_a_literal_unk_is_a_known_word(rare_words):
    (record,) = rare_words.score_records([{"text": "the <unk>"}])
    assert record["bits_per_byte"] == pytest.approx(-record["log_prob"] / math.log(2) / 10)
    assert record["unknown_share"] == 0 and "unknown" not in record["tokens"][1]


def test_against_does_not_prefer_what_the_model_has_never_seen(rare_words, tmp_path):
    other = model_of(corpus_of(sentences(), tmp_path, kind="word"))
    records = [{"text": "the rare7 said Alice"}, {"text": "Queen went Mock Turtle"}]
    own, theirs = rare_words.score_records(records, against=other)
    assert own["difference"] < 0 < theirs["difference"]


def test_pairs_pay_too_and_ties_are_counted(rare_words, tmp_path):
    pairs = [("Alice", "Alize"), ("Alize", "qqqqq"), ("qqqqq", "Alize"), ("Alice", "Alice")]
    (tmp_path / "a.csv").write_text("a,b\n" + "".join(f"said {a},said {b}\n" for a, b in pairs))
    model = lm.LanguageModel(lm.Config(score={"pair": ["a", "b"]}), rare_words.folder)
    model._engine = rare_words._engine
    *results, last = map(json.loads, model.score_lines(tmp_path / "a.csv", None))
    assert results[0]["log_probs"][0] < results[0]["log_probs"][1]
    assert [x["correct"] for x in results] == [True, True, False, False]
    assert last == {"pairs": 4, "accuracy": 0.5, "ties": 3, "unknown_share": 5 / 24}


@pytest.fixture
def text(text_folder, tmp_path):
    return write(shutil.copytree(text_folder, tmp_path / "text"), {"valid.txt": VALID})


def forget(folder):
    """As a corpus of format 3 is."""
    manifest = read_json(folder / MANIFEST, 4)
    del manifest["seal"]
    for path in folder.glob("*-unknown.txt"):
        del manifest["files"][path.name]
        path.unlink()
    write_json(folder / MANIFEST, 3, manifest)
    return Corpus(folder)


def test_a_split_pays_as_its_file_does_and_is_typed_as_written(text, trained):
    """It has the tokenizer of another text, as a fine-tune does."""
    run = RunFolder(trained)
    corpus = prepare(lm.Config(data_root=text), run.tokenizer)
    shutil.rmtree(trained / "corpus")
    RunFolder(trained).write(run.config, corpus)
    model = lm.load(trained)
    result = model.evaluate(keystrokes=100)
    nats = 9 * result["loss"] - sum(plainly(model.vocabulary, x) for x in NEW)
    assert result["bits_per_byte"] == pytest.approx(nats / math.log(2) / len(VALID.encode()))
    assert result["unknown_share"] == 4 / 9
    # One keystroke gives each of w0, w3 and w1, and the space after it.
    assert result["keystroke_saving"] == 6 / len(VALID.replace("\n", ""))
    assert model.evaluate(input=text / "valid.txt", keystrokes=100) | {"split": "valid"} == result

    forget(trained / "corpus")
    lost = [
        "word_perplexity",
        "bits_per_byte",
        "unknown_share",
        "keystroke_saving",
        "top_k_accuracy",
    ]
    assert lm.load(trained).evaluate(keystrokes=100) == result | dict.fromkeys(lost)
    RunFolder(trained).write(run.config, corpus)  # As a resume does.
    assert RunFolder(trained).corpus.checked().oov_tokens("valid") == corpus.oov_tokens("valid")


def test_a_file_is_typed_before_the_replacements(tmp_path):
    rules = [(",", " ,")]
    model = model_of(corpus_of("yes, indeed\n" * 99, tmp_path, kind="word", replacements=rules))
    (tmp_path / "line").write_text("yes, indeed\n")
    assert model.evaluate(input=tmp_path / "line", keystrokes=1)["keystroke_saving"] == 8 / 11


def test_each_source_of_a_mix_and_each_start_has_its_own_words(text, tmp_path):
    write(shutil.copytree(text, tmp_path / "other"), {"valid.txt": "w0 w0 okapi gnu\n"})
    config = lm.Config(data_root=tmp_path, data={"mix": {"text": 1, "other": 1}})
    corpus = prepare(config)

    def words(corpus, most):
        found = split_text(corpus, "valid", lm.Config(data={"max_valid_tokens": most}))
        return [x.oov_tokens for _, x in found.sources]

    assert words(corpus, None) == [["zebra", "<unk>", *NEW[1:]], ["okapi", "gnu"]]
    assert words(corpus, 3) == [["zebra"], ["okapi"]]
    older = forget(shutil.copytree(corpus.folder, tmp_path / "older"))
    assert words(older, 2) == [None, []] and older.fingerprint == corpus.fingerprint


def test_damage_to_the_words_shows(text, tmp_path):
    corpus = prepare(lm.Config(data_root=text, processed_data_folder=tmp_path / "prepared"))
    (corpus.folder / "valid-unknown.txt").write_text("a\n" * 5)
    with pytest.raises(lm.UserError, match=r"valid-unknown\.txt is damaged"):
        corpus.oov_tokens("valid")
    assert Corpus.if_intact(corpus.folder) is None


def test_wikitext_pays_nothing_even_as_it_was_stored_earlier(corpora, tmp_path):
    corpus = prepare(lm.Config(data_root=corpora / "wikitext-2"))
    for each in (corpus, forget(shutil.copytree(corpus.folder, tmp_path / "older"))):
        text = split_text(each, "valid", lm.Config())
        mean = PerToken.of(4.0 * len(text.ids), text.size, text.oov_tokens, each.tokenizer)
        result = measures("valid", len(text.ids), mean)
        assert text.oov_tokens and result["unknown_share"] == 0
        assert result["word_perplexity"] == result["perplexity"]
