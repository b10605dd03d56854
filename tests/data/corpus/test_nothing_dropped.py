"""Input is read whole and as it was meant, or refused with the cause."""

import io
import json
import shutil

import numpy as np
import pytest

import lm
from lm import resolve, storage
from lm.data.corpus.prepare import prepare, stored_as
from lm.data.corpus.store import Corpus
from lm.inference import inputs
from lm.inference.score import _cell
from lm.runs.folder import RunFolder
from lm.tasks.classifier import examples, labelled
from tests.files import content, prepared, write, write_table


def test_a_classifier_reads_all_of_a_long_text(classifier_run, tmp_path):
    run = shutil.copytree(classifier_run, tmp_path / "run")
    settings = json.loads((run / "run.json").read_bytes())["config"]
    settings["classifier"]["max_tokens"] = 4
    storage.write_json(run / "run.json", 2, {"config": settings})
    texts = [f"w{cue} w20 w30 w40 w50 w20 w30" for cue in (0, 1)]
    first, second = lm.load(run).classify(texts)
    assert (first.label, second.label) == ("low", "mid")


def test_labels_that_differ_in_case_are_one_class(tmp_path):
    rows = [("a", label) for label in ("pos", "Pos", "pos", "NEG", "NEG", "neg")]
    write_table(tmp_path / "train.csv", rows)
    write_table(tmp_path / "valid.csv", [("a", "POS"), ("b", "Neg")])
    corpus = prepared(tmp_path)
    assert content(corpus, "train") == {("a", "pos"): 3, ("a", "NEG"): 3}
    given = labelled.from_input(
        tmp_path / "valid.csv", lm.Config(), corpus.tokenizer, ["neg", "Neg", "pos"]
    )
    assert given.labels.tolist() == [2, 1]


@pytest.mark.parametrize(
    "labels",
    [
        ["joy", "joy,fear"],
        ["a; b", "b;a"],
        ["1", "2", "1|2"],
        ["x", "['a', 'b']"],
    ],
)
def test_several_labels_in_a_cell_are_refused(labels, tmp_path):
    with pytest.raises(lm.UserError, match=r"line \d: .* holds several labels.* Keep one"):
        prepared(write_table(tmp_path / "a.csv", [("a", x) for x in labels * 2]))


def test_a_class_may_be_named_by_the_words_of_others(tmp_path, capsys):
    labels = ["history", "natural", "natural history"]
    corpus = prepared(write_table(tmp_path / "a.csv", [("a", x) for x in labels * 2]))
    assert list(corpus.classes) == labels
    assert "'natural history' is one class" in capsys.readouterr().err


def test_a_comma_or_a_space_may_be_part_of_a_class(tmp_path):
    labels = ["Arts, Crafts", "Sci/Tech", "joy", "joy+fear", "very good", "good"]
    assert (
        len(prepared(write_table(tmp_path / "a.csv", [("a", x) for x in labels * 2])).classes) == 6
    )


def texts_to_classify(name, config):
    return (x.text for x in examples.read(inputs.with_every_row(name), config, labelled=False))


@pytest.mark.parametrize("read", [texts_to_classify, inputs.items])
@pytest.mark.parametrize(
    ("name", "text", "expected"),
    [
        ("a.csv", 'text\na\n""\n\nb\n""\n\n', ["a", "", "", "b", ""]),
        ("a.csv", 'id,text\n1,"a\nb"\n\n,\n2,\n,\n', ["a\nb", "", ""]),
        ("a.csv", "Survey,\ntext,label\na,x\n", ["a"]),
        ("a.csv", "Survey\n\ntext\na\n", ["a"]),
        ("a.csv", "good,pos\nText,neg\npoor,neg\n", "line 2 could be its header"),
        ("a.tsv", 'text\n"good\na 5" x\npoor\n', ['"good', 'a 5" x', "poor"]),
        ("a.tsv", 'text\n"good\na screen of 5"\npoor\n', "line 2 opens a quotation mark"),
    ],
)
def test_each_row_gives_one_item_or_a_refusal(read, name, text, expected, tmp_path):
    items = read(str(write(tmp_path, {name: text}) / name), lm.Config())
    if isinstance(expected, list):
        assert list(items) == expected
    else:
        with pytest.raises(lm.UserError, match=expected):
            list(items)


@pytest.mark.parametrize("read", [texts_to_classify, inputs.items])
def test_json_lines_on_stdin_are_read_as_from_a_file(read, monkeypatch):
    def items(text):
        monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(text.encode())))
        return list(read(None, lm.Config()))

    assert items('{"id": 1, "text": "a b"}\n{"text": "c\\nd"}\n') == ["a b", "c\nd"]
    assert items("{a} b\n\nc") == ["{a} b", "", "c"]
    with pytest.raises(lm.UserError, match="stdin, line 1 has no field 'text'"):
        items('{"body": "a", "title": "b"}\n')


@pytest.mark.parametrize("read", [texts_to_classify, inputs.items])
def test_a_named_column_is_read_under_any_suffix(read, tmp_path, monkeypatch, capsys):
    def items(text, field="word"):
        path = write(tmp_path, {"a.tok": text}) / "a.tok"
        return list(read(str(path), lm.Config(data={"text_field": field})))

    table = "zone\tWord\n1\tIf,\n2\tyou\n"
    assert items(table) == items('"word";zone\nIf,;1\nyou;2\n') == ["If,", "you"]
    assert items("a word of prose\n") == ["a word of prose"] and not capsys.readouterr().err
    assert items(table, "wrod") == table.splitlines()
    assert "names no column 'wrod'" in capsys.readouterr().err
    monkeypatch.setattr("sys.stdin", io.TextIOWrapper(io.BytesIO(table.encode())))
    with pytest.raises(lm.UserError, match="stdin is a table"):
        list(read(None, lm.Config(data={"text_field": "word"})))


def test_ids_of_older_rules_outlast_a_new_preparation(tmp_path, monkeypatch):
    text = write(tmp_path / "text", {"train.txt": "u1 a b\nu2 b\nu3 c a\n", "valid.txt": "b a\n"})
    config = lm.Config(data_root=text, processed_data_folder=tmp_path / "ids")
    with monkeypatch.context() as older:
        older.setattr("lm.data.corpus.reuse.RULES", "3-")
        older.setattr("lm.data.corpus.transcripts.begin_with_ids", lambda _: False)
        own = Corpus(shutil.copytree(prepare(config).folder, tmp_path / "own"))
    assert "u1" in own.tokenizer.tokens and "u1" not in prepare(config).tokenizer.tokens
    assert np.array_equal(stored_as(own, config).ids("train"), own.ids("train"))


def test_books_and_logs_are_read_and_what_is_left_out_is_named(tmp_path, capsys):
    files = {"License to Wed.txt": "book\n", "Chat.log": "chat\n", "README_of_a_dog.txt": "dog\n"}
    files |= {"LICENSE.md": "no\n", "train.log": "no\n", ".git/HEAD": "no\n", "z.txt": "a b\n" * 99}
    tokens = prepare(lm.Config(data_root=write(tmp_path, files))).tokenizer.tokens
    assert {"book", "chat", "dog"} <= set(tokens) and "no" not in tokens
    assert "as no text to learn from: LICENSE.md, train.log." in capsys.readouterr().err


def test_an_older_run_goes_on_with_the_ids_that_it_began_with(trained, text_folder, tmp_path):
    """As if one of its files were read differently now."""
    text = shutil.copytree(text_folder, tmp_path / "text")
    settings = json.loads((trained / "run.json").read_bytes())["config"] | {"data_root": str(text)}
    storage.write_json(trained / "run.json", 1, {"config": settings})
    manifest = storage.read_json(trained / "corpus/corpus.json", 4) | {
        "origin": "0123",
        "seal": None,
    }
    storage.write_json(trained / "corpus/corpus.json", 1, manifest)
    (text / "train.txt").write_text("other\n" * 999)
    run = RunFolder(trained)
    ids = resolve.corpus_for(run.config)[1].ids("train")
    assert np.array_equal(ids, run.corpus.ids("train"))


def test_what_a_spreadsheet_would_convert_stays_text():
    values = (
        "007 1e5 3/4 1-2 12:30 9am 50% $5 (5) 1,000 .5 MARCH1 Sept-2 2024-01-02T03:04Z TRUE #N/A =a"
    )
    assert [_cell(word) for word in values.split()] == [f"\\{word}" for word in values.split()]
    words = "w0 May 1st B2B e true-blue . #hashtags-2 4x4"
    assert [_cell(word) for word in words.split()] == words.split()
