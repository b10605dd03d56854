"""Error rates that are right whatever form the lists and the references take."""

import errno
import itertools
import json
import random
import shutil
import tracemalloc
from dataclasses import replace
from types import SimpleNamespace
from unittest import mock

import numpy as np
import pytest
from rapidfuzz.distance import Levenshtein

import lm
from lm.data.corpus.transcripts import marked
from lm.data.text.tokenizer import Tokenizer
from lm.data.text.unknown import WordFilter
from lm.inference import nbest
from lm.inference.nbest import error_summary, errors_of, read_references
from lm.inference.rescore import (
    DEFAULT_WEIGHTS,
    read_tuned,
    save_tuned,
    truecaser,
    tuned_for_export,
    tuned_now,
)
from tests.bigrams import corpus_of, model_of
from tests.files import write


def json_lines(*rows):
    names = ("id", "text", "acoustic_score")
    return "".join(json.dumps(dict(zip(names, row, strict=False))) + "\n" for row in rows)


def rates(folder, files, given="lists", references="references"):
    found = nbest.read_lists(write(folder, files) / given, "utf-8")
    errors = errors_of(found, read_references(folder / references, "utf-8", found))
    return error_summary(errors, errors.groups.starts)


@pytest.fixture
def rescore(spoken_run, command, tmp_path):
    """With a copy of an export, which is quick to open."""
    export = shutil.copytree(spoken_run / "export", tmp_path / "export")

    def rescore(files, *flags, code=0):
        write(tmp_path, files)
        given = [f"--{name.replace('lists', 'input')}={tmp_path / name}" for name in files]
        return command("--mode=rescore", f"--logdir={export}", *given, *flags, code=code)

    return rescore


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("references", "a it's the CAFE\u0301, Mr. Roß!\nb “well-lit” sizes <UNK>\n"),
        ("references", "\ufeffIT’S THE CAFÉ MR ROSS (a)\r\n\r\n<s> WELL LIT ROOMS </s> (b)"),
        ("all.trn", "it's the café mr ross (a)\nwell lit sizes (b)\n"),
        ("references", json_lines(("a", "It's the café, Mr. Ross."), ("b", "Well-lit\nrooms"))),
    ],
)
def test_references_in_any_form_give_one_rate(name, text, tmp_path):
    heard = json_lines(("a", "IT'S THE CAFÉ MR ROSS", 0), ("b", "WELL LIT <UNK> ROOM", 0))
    found = rates(tmp_path, {"lists": heard, name: text}, references=name)
    assert (found["words"], found["wer_before"]) == (8, 12.5)


def test_text_without_spaces_is_measured_and_tuned_by_characters(rescore):
    heard = json_lines(
        ("a", "今天天汽很好", -1),
        ("a", "今天 天气 很好啊", -2),
        ("b", "早安", 0),
        ("a", "今天天气很好", -1.1),
    )
    result = rescore({"lists": heard, "references": "a 今天天气很好。\nb 早安\n"}, "--tune").result
    assert (result["characters"], result["cer_before"], result["cer_oracle"]) == (8, 12.5, 0)
    assert result["cer_after"] <= 12.5 and "wer_before" not in result


def test_the_recognisers_own_first_is_the_baseline(tmp_path):
    files = {"references": "u right\n"}
    for rank, (text, score) in enumerate([("right", -9), *[("wrong", -1)] * 9], 1):
        files |= {
            f"lists/{rank}best_recog/text": f"u {text}\n",
            f"lists/{rank}best_recog/score": f"u {score}\n",
        }
    assert rates(tmp_path, files)["wer_before"] == 0
    kaldi = {
        "text": "u-10 wrong\nu-1 right\n",
        "acwt": "u-10 1\nu-1 9\n",
        "lmwt": "u-10 0\nu-1 0\n",
    }
    assert rates(tmp_path, {f"kaldi/{k}": v for k, v in kaldi.items()}, "kaldi")["wer_before"] == 0


def test_kaldis_graph_cost_is_summed_from_its_parts_or_asked_for(tmp_path):
    write(tmp_path, {"words_text": "u-1 a\n", "acwt": "u-1 10\n", "lmwt.nolm": "u-1 2\n"})
    with pytest.raises(lm.UserError, match=r"lacks the graph's cost.*--score.graph_weight=0"):
        nbest.read_lists(tmp_path, "utf-8")
    assert nbest.read_lists(tmp_path, "utf-8", needs_graph=False) == {"u": [("a", -1, 0, None)]}
    write(tmp_path, {"lmwt.lmonly": "u-1 3\n"})
    assert nbest.read_lists(tmp_path, "utf-8") == {"u": [("a", -1, -5, None)]}


@pytest.mark.parametrize(
    "files",
    [
        {"1best_recog/text": "u a\n", "1best_recog/score": "u 1\n"},
        {"text": "u-1 a\n", "ac_cost": "u-1 1\n", "lm_cost": "u-1 1\n"},
    ],
)
def test_two_decodings_are_not_pooled(files, tmp_path):
    write(
        tmp_path,
        {f"{home}/{name}": text for home in ("greedy", "wide") for name, text in files.items()},
    )
    with pytest.raises(lm.UserError, match=r"greedy.* and .*wide.* two decodings"):
        nbest.read_lists(tmp_path, "utf-8")


def test_one_long_list_pads_no_other(rescore):
    heard = json_lines(
        *((f"u{i}", "w1", 0) for i in range(600)), *(("long", "w2", -i) for i in range(5000))
    )
    tracemalloc.start()
    try:
        rescore({"lists": heard, "references": "long w2\nu1 w1\n"})
        assert tracemalloc.get_traced_memory()[1] < 30e6  # Padded, the scores alone take 144 MB.
    finally:
        tracemalloc.stop()


def test_lists_are_scored_in_the_models_case_and_printed_as_written(trained, command, tmp_path):
    model = lm.load(trained)
    best = max(["w0 w3 w24", "w0 w9 w77"], key=lambda text: model.score(text).log_prob).upper()
    write(tmp_path, {"lists": json_lines(("u", "W0 W9 W77", 0), ("u", "W0 W3 W24", -0.01))})
    flags = [f"--logdir={trained}", f"--input={tmp_path / 'lists'}"]
    assert best == "W0 W3 W24" and command(*flags, "--mode=rescore").out == f"u {best}\n"
    assert command(*flags, "--mode=rescore", "--score.format=json").result["text"] == best


@pytest.mark.parametrize(
    ("tokens", "heard", "expected"),
    [
        ("THE CAT <unk>", "the <unk> Cat", "THE <unk> CAT"),
        ("the in Rome The", "IN THE ROME", "in the Rome"),
        ("the I i", "i the", "I the"),
        ("the in Rome The", "The Rome", "The Rome"),
        ("你 好", "Hi", "Hi"),
    ],
)
def test_the_models_case(tokens, heard, expected):
    tokenizer = Tokenizer("word", tokens.split())
    fold = truecaser(SimpleNamespace(tokenizer=tokenizer), np.ones(len(tokenizer)), [heard])
    assert fold(heard) == expected


@pytest.mark.parametrize("is_export", [False, True])
@pytest.mark.parametrize("kind", ["word", "char", "sentencepiece"])
def test_a_cased_model_keeps_its_names_in_text_of_one_case(kind, is_export, tmp_path):
    """Training saw i and So too, but seldom."""
    line = "so I saw Anna O'Neil at the BBC"
    whole_words = {"algorithm": "bpe"} if kind == "sentencepiece" else {}
    corpus = corpus_of("So i saw\n" + f"{line}\n" * 99, tmp_path, kind=kind, **whole_words)
    if is_export and (words := corpus.tokenizer.word_list.split()):
        corpus.tokenizer = replace(corpus.tokenizer, word_list="", word_filter=WordFilter.of(words))
    model = model_of(corpus)
    expected = pytest.approx(model.score(line).log_prob, abs=1e-4)
    for heard in (line.lower(), line.upper()):
        (best,) = model.rescore([{"id": 1, "text": heard, "acoustic_score": 0}]).best
        assert (best["text"], best["log_prob"]) == (heard, expected)

        labels = ["", *sorted(set(heard))]
        frames = np.eye(len(labels))[[i for x in heard for i in (labels.index(x), 0)]]
        (found,) = model._decoder([frames], labels, None, 4, {})([frames])
        assert found[heard].terms[:3] == (expected, 8, 0)

        scorer = model.for_pyctcdecode()
        history = scorer.get_start_state()
        for number, word in enumerate(heard.split(), 1):
            assert scorer.score_partial_token(word[:3]) == 0
            _, history = scorer.score(history, word, number == 8)
        assert history.terms[:3] == (expected, 8, 0)


def test_a_reference_without_a_hypothesis_counts_as_deleted(tmp_path):
    files = {
        "lists": json_lines(("a", "x y", 0), ("a", "x z", -1)),
        "references": "a x z\nb p q r\n",
    }
    expected = {"utterances": 2, "words": 5, "wer_before": 80, "wer_after": 80, "wer_oracle": 60}
    assert rates(tmp_path, files) == expected


def test_a_config_files_weights_count_even_if_they_were_the_defaults(rescore, tmp_path):
    source = "import lm\nconfig = lm.Config(score={'lm_weight': 1.0, 'unknown_penalty': 0.0})"
    files = {"lists": json_lines(("u", "w1", 0)), "references": "u w1\n", "config_file": source}
    weights = rescore(files).result["weights"]
    assert (weights["lm_weight"], weights["unknown_penalty"], weights["graph_weight"]) == (1, 0, 1)


def test_tuning_that_cannot_be_trusted_or_kept_fails_and_leaves_the_weights(
    rescore, tmp_path, monkeypatch
):
    files = {
        "lists": json_lines(("u", "w1 w2", 0), ("u", "w1 w10", -1)),
        "references": "u w1 w10\n",
    }
    rescore(files, "--tune")
    before = read_tuned(tmp_path / "export")
    assert (
        "cannot be what was said"
        in rescore(files | {"references": "u a b\n"}, "--tune", code=2).err
    )

    def full(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr("lm.inference.rescore.write_json", full)
    err = rescore(files, "--tune", code=2).err
    assert "could not be kept: No space" in err and "score.lm_weight=" in err
    assert read_tuned(tmp_path / "export") == before


def test_only_weights_that_were_tuned_for_the_model_are_used_and_exported(trained, command):
    model = lm.load(trained)
    own, records = model._stored, [{"id": 0, "text": "w1", "acoustic_score": 0}]

    def exported():
        command(f"--logdir={trained}", "--mode=export", "--export.formats=savedmodel")
        tuned = read_tuned(trained / "export")
        return tuned and tuned.weights.lm_weight

    def tune(folder, weight, saved):
        tuned = tuned_now(DEFAULT_WEIGHTS._replace(lm_weight=weight), None, saved)
        save_tuned(folder, tuned, folder != trained)

    for saved, expected in [
        (own, 0.1),
        (own._replace(checksum=None), 0.1),
        (own._replace(checksum=None, step=100), DEFAULT_WEIGHTS.lm_weight),
        (
            own._replace(checksum="of the same step, trained again"),
            DEFAULT_WEIGHTS.lm_weight,
        ),
    ]:
        tune(trained, 0.1, saved)
        assert model.rescore(records).weights["lm_weight"] == expected
    assert exported() is None
    tune(trained, 0.1, own)
    tune(trained / "export", 0.7, own)
    assert exported() == 0.7
    tune(trained, 0.3, own)
    assert tuned_for_export(trained, trained / "export", own, True).weights.lm_weight == 0.3
    tune(trained / "export", 0.7, own._replace(checksum="of another run"))
    assert tuned_for_export(trained, trained / "export", own, True).weights.lm_weight == 0.3


def test_the_bigram_discount_is_the_models_own_after_one_token(_trained, monkeypatch):
    model, texts = lm.load(_trained), ["w0 w3 w24", "", "w9 w3 w5 w0"]
    monkeypatch.setattr(model._engine, "max_rows", 2)
    records = [{"id": i, "text": x, "acoustic_score": 0} for i, x in enumerate(texts)]
    best = model.rescore(records, lm_weight=0, frequency_discount=0, bigram_discount=1).best
    for text, record in zip(texts, best, strict=True):
        ids = model.encode(f"\n{text}\n")
        log_probs, _ = model.step(ids[:-1], model.initial_state(len(ids) - 1))
        assert record["total_score"] == pytest.approx(
            -log_probs[range(len(ids) - 1), ids[1:]].sum(), abs=1e-4
        )


def test_a_beam_drops_only_what_the_guess_puts_behind(_trained, monkeypatch):
    model, prob = lm.load(_trained), random.Random(0)
    texts = [" ".join(f"w{prob.randrange(30)}" for _ in range(5)) for _ in range(200)]
    records = [
        {"id": i // 10, "text": x, "acoustic_score": -prob.uniform(0, 9)}
        for i, x in enumerate(texts)
    ]
    weights = {"lm_weight": 2, "bigram_discount": 0.5, "frequency_discount": 0}
    exact = model.rescore(records, **weights).best
    assert model.rescore(records, beam=1000, **weights).best == [
        pytest.approx(x, abs=1e-4) for x in exact
    ]

    alone = [x | {"id": i} for i, x in enumerate(records)]
    predictions = model.rescore(alone, **weights | {"lm_weight": 0, "bigram_discount": -1.5}).best
    totals = model.rescore(alone, **weights).best
    expected, tokens = [], 0
    for first in range(0, 200, 10):
        guessed = {i: predictions[i]["total_score"] for i in range(first, first + 10)}
        kept = [i for i, x in guessed.items() if x >= max(guessed.values()) - 2 * 1.5]
        expected.append(max((totals[i] for i in kept), key=lambda x: x["total_score"]))
        tokens += 6 * len(kept)
    monkeypatch.setattr(model._engine, "score", score := mock.Mock(wraps=model._engine.score))
    found = model.rescore(records, beam=1.5, **weights).best
    assert found == [pytest.approx(x | {"id": x["id"] // 10}, abs=1e-4) for x in expected]
    assert len(score.call_args.args[0]) == tokens < 600


@pytest.mark.parametrize(
    ("heard", "errors", "words"),
    [
        ("um we are going uh home", 0, 6),
        ("we're going home", 0, 4),
        ("uh we're going er home", 1, 5),
        ("we going home now", 2, 4),
    ],
)
def test_sclites_choices_and_optional_words_are_no_errors(heard, errors, words, tmp_path):
    reference = "{ um / uh / @ } {we are/we're} going (uh) home (u1)\n;; a comment\n"
    found = rates(tmp_path, {"lists": json_lines(("u1", heard, 0)), "references": reference})
    assert (found["words"], found["wer_before"]) == (words, pytest.approx(100 * errors / words))


def test_errors_against_choices_are_the_fewest_against_any_of_their_texts():
    generator = random.Random(0)

    def phrase(longest):
        return " ".join(generator.choices("abc", k=generator.randint(0, longest)))

    for _ in range(100):
        choices = [[phrase(2) for _ in range(generator.randint(2, 3))] for _ in range(3)]
        text = " ".join("{ " + " / ".join(x or "@" for x in each) + " }" for each in choices)
        heard = phrase(6)
        found = errors_of({"u": [nbest.Hypothesis(heard, 0)]}, {"u": marked(f"a {text}", "u")})
        truths = [" ".join(["a", *x]).split() for x in itertools.product(*choices)]
        expected = min((Levenshtein.distance(x, heard.split()), len(x)) for x in truths)
        assert (found.counts[0], found.lengths[0]) == expected
