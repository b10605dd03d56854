"""Scores that keep their record."""

import csv
import datetime
import itertools
import json
import math

import pyarrow.parquet
import pytest

import lm
from tests.bigrams import Bigrams, corpus_of, model_of

ROWS = [
    {"Item": "1", "Condition": 'a "b", c', "Sentence": 'w0 "w3", w24', "word": "=1+1", "note": ""},
    {
        "Item": "007",
        "Condition": "",
        "Sentence": "w1 w10\nw5",
        "word": "x\ty",
        "note": "two\nlines",
    },
    dict.fromkeys(["Item", "Condition", "Sentence", "word", "note"], ""),
    {"Item": "-2.5", "Condition": "b ", "Sentence": "w2", "word": "", "note": "é"},
]


@pytest.fixture(scope="module")
def model(spoken_run):
    return lm.load(spoken_run / "export")


@pytest.fixture
def score(command, spoken_run):
    def score(path, *flags, code=0):
        done = command(
            f"--logdir={spoken_run / 'export'}",
            "--mode=score",
            f"--input={path}",
            *flags,
            code=code,
        )
        is_table = "--score.format=table" in flags
        if code or is_table:
            return done.err if code else list(csv.DictReader(done.out.splitlines(), delimiter="\t"))
        return list(map(json.loads, done.out.splitlines()))

    return score


@pytest.fixture(params=[(",", "utf-8", ""), (";", "utf-8-sig", ";;")], ids=["clean", "from Excel"])
def stimuli(request, tmp_path):
    delimiter, encoding, padding = request.param
    with (tmp_path / "stimuli.csv").open("w", newline="", encoding=encoding) as file:
        rows = csv.writer(file, delimiter=delimiter)
        rows.writerows(
            [*row, *[""] * len(padding)] for row in [ROWS[0], *(x.values() for x in ROWS)]
        )
    return tmp_path / "stimuli.csv"


def test_a_csv_comes_back_row_for_row(stimuli, score, model):
    found = score(stimuli, "--data.text_field=Sentence", "--score.tokens=false")
    for row, result in zip(ROWS, found, strict=True):
        text, lines = row["Sentence"], model.score(row["Sentence"].split("\n"))
        log_prob = sum(x.log_prob for x in lines)
        scores = {"log_prob": log_prob, "token_count": sum(len(x.tokens) for x in lines)}
        scores["bits_per_byte"] = -log_prob / math.log(2) / (len(text) + 1)
        scores["unknown_share"] = 0
        assert list(result) == [*row, "text", *scores]
        assert result == pytest.approx(row | {"text": text} | scores, abs=1e-4)
    assert list(model.score_records(ROWS, field="Sentence", tokens=False)) == found


def test_the_table_has_the_fields_on_each_words_row(stimuli, score):
    rows = score(stimuli, "--data.text_field=Sentence", "--score.format=table")
    second = [row for row in rows if row["line"] == "2"]
    assert [row["word"] for row in second] == ["w1", "w10", "<eos>", "w5", "<eos>"]
    kept = {tuple(row[x] for x in ("Item", "input_word", "note")) for row in rows}
    assert kept == {
        ("1", "\\=1+1", ""),
        ("\\007", "x\\ty", "two\\nlines"),
        ("", "", ""),
        ("-2.5", "", "é"),
    }
    bits = sum(float(row["surprisal_bits"]) for row in second)
    assert bits == pytest.approx(-float(second[0]["log_prob"]) / math.log(2), abs=1e-3)


def test_other_kinds_of_record_keep_their_fields_too(score, tmp_path):
    (tmp_path / "a.jsonl").write_text(
        '{"id": 7, "text": "w0", "tokens": [1]}\n{"text": "w1", "more": {"a": null}}\n'
    )
    first, second = score(tmp_path / "a.jsonl")
    assert (first["id"], first["input_tokens"], second["more"]) == (7, [1], {"a": None})
    assert len(first["tokens"]) == first["token_count"]
    last = score(tmp_path / "a.jsonl", "--score.format=table")[-1]
    assert (last["id"], last["more"]) == ("", '{\\"a\\": null}')
    columns = {"day": [datetime.date(2020, 1, 2)], "text": ["w0"]}
    pyarrow.parquet.write_table(pyarrow.table(columns), tmp_path / "a.parquet")
    (tmp_path / "a.trn").write_text("w0 (u-1)\n")
    assert (score(tmp_path / "a.parquet")[0]["day"], score(tmp_path / "a.trn")[0]["id"]) == (
        "2020-01-02",
        "u-1",
    )


def test_context_carries_across_a_records_lines_as_in_training_unless_told(_trained):
    model, record = lm.load(_trained), [{"text": "w0 w3\nw24"}]
    ids, state, carried = [model.eos_id, *model.encode("w0 w3\nw24\n")], model.initial_state(), 0
    for token, following in itertools.pairwise(ids):
        log_probs, state = model.step([token], state)
        carried += log_probs[0, following]
    apart = sum(x.log_prob for x in model.score(["w0 w3", "w24"]))
    found = [next(model.score_records(record, carry_state=x))["log_prob"] for x in (None, False)]
    assert found == pytest.approx([carried, apart], abs=1e-4) and abs(carried - apart) > 1e-3


def test_pairs_and_another_model(score, model, _trained, tmp_path):
    pairs = [("w0 w3 w24", "w24 w77 w0"), ("w88 w0 w91", "w0 w3"), ("w0", "W0!"), ("w1", "w1 w99")]
    (path := tmp_path / "a.csv").write_text("text,bad\n" + "".join(f"{a},{b}\n" for a, b in pairs))
    *results, last = score(path, "--score.pair=text,bad")
    assert [x["correct"] for x in results] == [True, False, False, True] and last["accuracy"] == 0.5
    assert results[1]["log_probs"] == pytest.approx(
        [x.log_prob for x in model.score(list(pairs[1]))], abs=1e-4
    )
    assert "no field 'worse'" in score(path, "--score.pair=text,worse", code=2)

    other = lm.load(_trained)
    for result in score(path, f"--score.against={_trained}"):
        theirs = next(other.score_records([{"text": result["text"]}]))["bits_per_byte"]
        assert result["difference"] == pytest.approx(result["bits_per_byte"] - theirs, abs=1e-4)


def test_the_probabilities_of_all_next_words_sum_to_1(tmp_path):
    """Without the correction, ab would count again within abb."""
    model = model_of(
        corpus := corpus_of("a ab b\nb a\nab b a a\nba b b\n" * 50, tmp_path, kind="char")
    )
    model._engine, model.config = Bigrams(corpus), lm.Config(score={"format": "table"})
    words = [
        "",
        *(" " + "".join(x) for n in range(1, 9) for x in itertools.product("ab", repeat=n)),
    ]
    (tmp_path / "lines").write_text("".join(f"ab a{word}\n" for word in words))
    rows = csv.DictReader(model.score_lines(tmp_path / "lines", None), delimiter="\t")
    probs = [2 ** -float(row["surprisal_bits"]) for row in rows if row["position"] == "3"]
    assert len(probs) == len(words) and sum(probs) == pytest.approx(1, abs=1e-3)
    plain = [
        math.exp(sum(x.log_prob for x in each.tokens[4:-1]))
        for each in model.score([f"ab a{x}" for x in words[1:]])
    ]
    assert abs(sum(plain) + probs[0] - 1) > 0.05


def test_both_engines_correct_alike(score, spoken_run, command, tmp_path):
    (tmp_path / "lines").write_text("w0 w3 w24 zebra\n")
    table = "--score.format=table"
    rows = (
        score(tmp_path / "lines", table),
        score(tmp_path / "lines", table, f"--logdir={spoken_run}"),
    )
    exported, stored = ([float(row["surprisal_bits"]) for row in each] for each in rows)
    assert exported == pytest.approx(stored, abs=1e-3)
