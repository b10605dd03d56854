"""Word completion, against every word up to some length."""

import itertools
import json
import random
from unittest import mock

import numpy as np
import pytest

import lm
from lm.inference import complete
from tests.bigrams import KINDS, Bigrams, corpus_of, model_of, sentences

FEW_LETTERS = ["a", "ab", "abba", "b", "ba", "bab", "a'b", "b-a", "ab,", "bé", "(ba)"]


def prob_of(model, before, word):
    """Plainly: of the tokens of the text with the word, and then of a token that is no part of a word."""
    ids, state, total = [model.eos_id, *model.encode(before + word)], model.initial_state(), 0.0
    for token, following in zip(ids, [*ids[1:], None], strict=True):
        (log_probs,), state = model.step([token], state)
        total += 0 if following is None else float(log_probs[following])
    texts = [chr(int(x[3:5], 16)) if x[:3] == "<0x" else x for x in model.vocabulary]
    goes_on = [
        x[0].isalnum() or x in "'-" or (y[:3] == "<0x" and x > "\x7f")
        for x, y in zip(texts, model.vocabulary, strict=True)
    ]
    return np.exp(total) * np.exp(log_probs)[~np.array(goes_on)].sum()


def assert_exhaustive(model, text, candidates, k):
    before, start = text[: text.rfind(" ") + 1], text.rpartition(" ")[2]
    probs = {x: prob_of(model, before, x) for x in candidates if x.startswith(start)}
    expected, found = sorted(probs, key=probs.get, reverse=True)[:k], model.complete(text, k)
    assert [x.word for x in found] == expected
    ratios = [x.probability / probs[x.word] for x in found]
    assert (
        ratios == pytest.approx([ratios[0]] * k, rel=1e-3)
        and sum(x.probability for x in found) <= 1
    )


@pytest.mark.parametrize(
    "tokenizer", [{"kind": "char"}, {}, {"algorithm": "bpe", "vocab_size": 270}], ids=str
)
def test_the_words_are_those_of_exhaustive_search(tokenizer, tmp_path):
    rng = random.Random(0)
    lines = (rng.choices(FEW_LETTERS, range(20, 9, -1), k=5) for _ in range(300))
    model = model_of(
        corpus := corpus_of("".join(f"{' '.join(x)}\n" for x in lines), tmp_path, **tokenizer)
    )
    model._engine = Bigrams(corpus, smoothing=0.01)
    spelt = ("".join(x) for n in range(1, 6) for x in itertools.product("abé'-", repeat=n))
    words = [x for x in spelt if all(x.replace("'", "-").split("-"))]
    for text in ("", "ab ", "ba a", "a b", "b ab", "a a'"):
        assert_exhaustive(model, text, words, 2 if "'" in text else 4)


@pytest.fixture(scope="module")
def model(spoken_run):
    return lm.load(spoken_run / "export")


def test_so_are_an_lstms_from_a_run_and_from_its_export(model, spoken_run):
    words = [
        "w",
        *(f"w{x}" for n in (1, 2) for x in map("".join, itertools.product("0123456789", repeat=n))),
    ]
    for text in ("w1 w0 ", "w0 w3 w2", "w"):
        assert_exhaustive(model, text, words, 5)
    assert_exhaustive(lm.load(spoken_run), "w0 w3 w", words, 3)


def test_a_word_models_are_its_likeliest_tokens(_trained):
    model = lm.load(_trained)
    probs = dict(zip(model.vocabulary, model.next_token_probs("w5 w0").tolist(), strict=True))
    for start in ("", "w2"):
        own = {x: p for x, p in probs.items() if x.startswith(start)}
        best = sorted((x for x in own if x[0] == "w"), key=own.get, reverse=True)[:20]
        found = {x.word: x.probability for x in model.complete(f"w5 w0 {start}", 20)}
        assert list(found) == best
        assert found == pytest.approx({x: own[x] / sum(own.values()) for x in best}, rel=1e-4)


@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "across spaces"])
def test_every_tokenizer_and_a_blocked_word_never_appears(kind, tmp_path):
    text = sentences().replace("Queen\n", "Queen.\n").replace("Alice", "QUEEN")
    model = model_of(corpus_of(text, tmp_path, **KINDS[kind]))

    def words(text, **more):
        return [x.word for x in model.complete(text, **more)]

    if kind != "char":  # Bigrams of characters cannot spell.
        assert words("and the Mock ")[0] == words("said\r\nMock Tu")[0] == "Turtle"
        assert {"Queen", "QUEEN"} <= set(words("the Q"))
        assert ("x" if "rewritten" in kind else "x-ray") in words(
            "the x"
        )  # Those rules cut at hyphens.
    found = words("the Q", k=9, block=["queen"]) + words("the x", k=9, block="RAY")
    assert not {"Queen", "QUEEN", "x-ray"} & set(found)
    assert words("the " + "a" * 99) == [] and all(x.startswith("zq") for x in words("the zq"))


def words_after(model, text, k=3, block=()):
    return [x.word for x in model.complete(text, k, block)]


@pytest.fixture(scope="module", params=["word", "char", "sentencepiece"])
def chat(request, tmp_path_factory):
    text = "un b'x\ngo to z\nok 👨\u200d🍳\nk\u200dq\nso \u3164 \u200d\nم\u200cی\n" * 99
    return model_of(corpus_of(text, tmp_path_factory.mktemp("chat"), kind=request.param))


def test_a_word_is_blocked_beside_an_apostrophe(chat):
    assert words_after(chat, "un b")[0] == "b'x"
    for entry in ("x", "B", "b’x", '"x",', "\u200bx\u00a0"):
        assert "b'x" not in words_after(chat, "un b", block=[entry])
    assert words_after(chat, "un b", block=["x$$", "bx"])[0] == "b'x"
    assert complete.is_blocked("l’X-ray's", frozenset(["x-ray"]))
    with pytest.raises(lm.UserError, match="block must"):
        chat.complete("un", block=[None])


def test_a_phrase_is_not_completed_and_its_words_are_still_offered(chat, tmp_path, capsys):
    (tmp_path / "block").write_text("rude\n\nGo to  z\n")
    block = complete.read_block_list(str(tmp_path / "block"), "utf-8")
    assert "line 3: 'Go to  z' is not a single word" in capsys.readouterr().err
    for text, word in (("g", "go"), ("go t", "to"), ("to z", "z")):
        assert word in words_after(chat, text, block=block)
    assert "z" in words_after(chat, "go to z")
    assert "z" not in words_after(chat, "go to z", block=block)


def test_an_empty_block_list_gets_a_warning(tmp_path, capsys):
    (tmp_path / "block").write_text("\n")
    complete.read_block_list(str(tmp_path / "block"), "utf-8")
    assert "nothing is blocked" in capsys.readouterr().err


def test_a_gap_of_any_width_is_one_space(chat):
    assert chat.complete("go\u00a0to  ") == chat.complete("go to ")


def test_nothing_invisible_is_offered_but_a_joiner_within_a_word_stays(chat):
    for text in ("ok 👨", "ok 👨\u200d", "so ", "م"):
        found = words_after(chat, text, 9)
        assert not {x[end] for x in found for end in (0, -1)} & {*"\u200c\u200d\u3164"}
    assert words_after(chat, "so ")
    assert words_after(chat, "k")[0] == "k"
    assert words_after(chat, "م")[0] == words_after(chat, "م\u200c")[0] == "م\u200cی"


@pytest.mark.parametrize("kind", ["word", "char", "sentencepiece"])
@pytest.mark.parametrize(("usual", "rare"), ["'’", "’'"])
def test_either_apostrophe_gets_the_same_words(kind, usual, rare, tmp_path):
    text = f"we can{usual}t go\n" * 90 + f"we can{rare}t go\nI{rare}m up\n" * 9
    model = model_of(corpus_of(text, tmp_path, kind=kind))
    for mark in (usual, rare):
        assert words_after(model, f"we can{mark}")[0] == f"can{mark}t"
        if kind == "word":
            assert words_after(model, f"I{mark}") == [f"I{mark}m"]
            assert words_after(model, f"I{mark}m ")[0] == "up"
    assert model.complete("we can't ") == model.complete("we can’t ")
    assert f"can{rare}t" not in words_after(model, "we ca", 9)
    savings = []
    for mark in (usual, rare):
        (tmp_path / "typed").write_text(f"we can{mark}t go\n")
        savings.append(model.evaluate(input=tmp_path / "typed", keystrokes=3)["keystroke_saving"])
    assert savings[0] == savings[1] > 0


def test_text_without_spaces_gets_its_next_tokens(tmp_path):
    model = model_of(corpus_of("今日は晴れ。\n" * 99, tmp_path, kind="char"))
    assert model.complete("今日", 1)[0].word == "は"
    assert model.evaluate(input=tmp_path / "text", keystrokes=1)["top_k_accuracy"] == 1


def test_what_is_typed_is_put_in_the_models_form(model):
    assert model.complete("W1, W0. W") == model.complete("w1 w0 w")
    assert model.complete("W1, W0. ") == model.complete("w1 w0 ") != model.complete("w1 w0")
    with pytest.raises(lm.UserError, match="k must be"):
        model.complete("w", 0)


def test_the_state_is_kept_between_keystrokes_and_changes_nothing(_trained, monkeypatch):
    model, text = lm.load(_trained), "w0 w3 w24 w5\nw38 w1 w10 " * 6
    monkeypatch.setattr(complete, "KEPT_TOKENS", 4)
    monkeypatch.setattr(model._engine, "step", step := mock.Mock(wraps=model._engine.step))
    for end in range(len(text) + 1):
        model.complete(text[:end])
    assert step.call_count == len(model.encode(text)) + 1
    for edited in (text[:-5], text[:30], text, "w7 " + text, ""):
        found, (word, *_) = (
            model.complete(edited, 1),
            complete.Completer(model._tokenizer, model._engine, False)(edited, 1, ()),
        )
        assert (found[0].word, found[0].probability) == (
            word.word,
            pytest.approx(word.probability, rel=1e-4),
        )
    probs = model.next_token_probs(text)
    assert model.complete(text, 1)[0].probability == pytest.approx(
        probs[model.encode(model.complete(text)[0].word)[0]], rel=1e-4
    )


def test_the_command_and_its_keystrokes(model, spoken_run, command, tmp_path):
    lines = ["w0 w3 w24 w71", "", "w1 w10 zz w5"]
    (tmp_path / "lines").write_text("\n".join(lines) + "\n")
    (tmp_path / "block").write_text("\ufeffW5\r\n")
    given = f"--input={tmp_path / 'lines'}"
    flags = [f"--logdir={spoken_run / 'export'}", "--mode=complete", "--complete.k=2"]
    out = command(*flags, given, f"--complete.block={tmp_path / 'block'}").out
    assert list(map(json.loads, out.splitlines())) == [
        [x.word for x in model.complete(line, 2, ["w5"])] for line in lines
    ]

    strokes, foreseen = 0, []
    for line in lines:
        text = ""
        for word in line.split():
            offers = [
                word in (x.word for x in model.complete(text + word[:n], 2))
                for n in range(len(word))
            ]
            foreseen.append(offers[0])
            text += f"{word} "
            strokes += (
                offers.index(True) + 1 if any(offers) else len(word) + (len(text) < len(line))
            )
    expected = {
        "keystroke_saving": 1 - strokes / len("".join(lines)),
        "top_k_accuracy": np.mean(foreseen),
    }
    run, export = (
        command(f"--logdir={x}", "--mode=eval", "--eval.keystrokes=2", given).result
        for x in (spoken_run, spoken_run / "export")
    )
    assert {name: run[name] for name in expected} == pytest.approx(expected) and all(
        expected.values()
    )
    assert export.pop("split") == run.pop("split") and export == pytest.approx(run, rel=1e-4)
