"""Labelled text in each form that people keep it in."""

import gzip
import json
import shutil
from collections import Counter

import pyarrow
import pyarrow.parquet
import pytest

import lm
from lm.data.corpus import sources
from lm.data.text.tokenizer import Tokenizer
from lm.tasks.classifier.examples import encode_document
from lm.util.errors import Damaged
from tests.files import content, prepared, write_table

ROWS = [(f'a "b", c{i % 5}\nd', [1, 2, 10][i % 3]) for i in range(30)]
EXPECTED = Counter((" ".join(text.split()), str(label)) for text, label in ROWS)


def write_folders(root, rows):
    for number, (text, label) in enumerate(rows):
        (root / str(label)).mkdir(parents=True, exist_ok=True)
        (root / str(label) / f"{number}_{number % 4}.txt").write_text(text.replace("\n", "<br />"))
    return root


def test_every_form_gives_the_same_examples(tmp_path):
    records = [{"idx": i, "review": text, "label": float(x)} for i, (text, x) in enumerate(ROWS)]
    (tmp_path / "a.jsonl.gz").write_bytes(
        gzip.compress("\n".join(map(json.dumps, records)).encode())
    )
    pyarrow.parquet.write_table(pyarrow.Table.from_pylist(records), tmp_path / "a.parquet")
    spreadsheet = [(f" {label}.0 ", text) for text, label in ROWS]
    for path in [
        write_table(tmp_path / "a.csv", ROWS),
        write_table(tmp_path / "b.csv", spreadsheet, ("Label", "Sentence"), delimiter=";"),
        write_table(tmp_path / "a.tsv", ROWS, delimiter="\t"),
        tmp_path / "a.jsonl.gz",
        tmp_path / "a.parquet",
        write_folders(tmp_path / "folders", ROWS),
    ]:
        corpus = prepared(path)
        assert (corpus.classes, content(corpus)) == (["1", "2", "10"], EXPECTED), path
    named = write_table(
        tmp_path / "c.csv", [(*row, "x") for row in ROWS], ("Body", "Stars", "label")
    )
    assert content(prepared(named, text_field="Body", label_field="Stars")) == EXPECTED


def test_imdbs_layout_in_a_folder_and_in_its_archive(tmp_path, monkeypatch, capsys):
    root = tmp_path / "aclImdb"
    write_folders(root / "train", [*ROWS, ("no label", "unsup")])
    write_folders(root / "test", ROWS[:4])
    for name in ("README", "imdb.vocab", "train/urls_pos.txt", "train/1/.DS_Store"):
        (root / name).write_text("stray")
    monkeypatch.setattr(sources, "MAX_PACKED_FILES", 10)
    for place in (root, shutil.make_archive(tmp_path / "all", "gztar", tmp_path, "aclImdb")):
        corpus = prepared(place)
        assert content(corpus, "train", "valid") == EXPECTED
        assert content(corpus, "test").total() == 4
        assert "3 of the files" in capsys.readouterr().err
    assert prepared(root, label_pattern=r"_(\d)\.txt").classes == ["0", "1", "2", "3"]
    assert content(prepared(root, train="train"), "train", "valid") == EXPECTED


def test_a_share_of_each_class_is_held_out_and_always_the_same(tmp_path):
    rows = [
        (f"w{i % 9} w{i // 9}", "many" if i < 200 else "few" if i < 220 else "one")
        for i in range(221)
    ]
    first, second = (prepared(write_table(tmp_path / x, rows)) for x in ("a.csv", "b.csv"))
    assert Counter(label for _, label in content(first, "valid")) == {"many": 20, "few": 2}
    assert first.fingerprint == second.fingerprint and list(first.sizes) == ["train", "valid"]
    assert not content(first, "valid") & content(first, "train")
    assert content(prepared(tmp_path / "a.csv", valid_share=0.5), "valid").total() == 110


@pytest.mark.parametrize(
    ("train", "valid", "message"),
    [
        ("a,x\nb,\nc,y", "a,x", r"train.csv, line 3 has no label"),
        ("a,x\nb\nc,y", "a,x", r"train.csv, line 3 has no label"),
        ("a,x\nb,y", "a,x\n\nb, ", r"valid.csv, line 4 has no label"),
        ("a,x\nb,x", "a,x", r"train.csv, line 2 on, every training text has the label 'x'"),
        ("a,x\nb,y", "a,x\nb,z", r"valid.csv, line 3 has the label 'z', which no .* 'x', 'y'"),
        ("a, b,x\nb,y", "a,x", r"train.csv, line 2 has 3 cells"),
        ("a,x\nb,y", "", r"valid.csv yields no text"),
        ("", "a,x", r"train.csv yields no text"),
        (",x\n ,y", "a,x", r"train split is empty"),
    ],
)
def test_a_bad_row_is_named(train, valid, message, tmp_path):
    (tmp_path / "train.csv").write_text(f"text,label\n{train}")
    (tmp_path / "valid.csv").write_text(f"text,label\n{valid}")
    with pytest.raises(lm.UserError, match=message):
        prepared(tmp_path)


def test_what_has_no_labels_or_is_ambiguous_is_refused(tmp_path, text_folder):
    with pytest.raises(lm.UserError, match=r"train.txt is plain text, and has no labels"):
        prepared(text_folder)
    two = write_table(tmp_path / "a.csv", [("a", "b", "x")], ("title", "body", "label"))
    with pytest.raises(lm.UserError, match=r"only: title, body, label.*--data.text_field"):
        prepared(two)
    (tmp_path / "a.jsonl").write_text('{"text": "a", "label": [1, 2]}')
    with pytest.raises(lm.UserError, match=r"line 1: \[1, 2\] is not one class"):
        prepared(tmp_path / "a.jsonl")


def test_a_test_split_with_hidden_labels_is_left_out(tmp_path, capsys):
    write_table(tmp_path / "train.tsv", ROWS, delimiter="\t")
    write_table(tmp_path / "test.tsv", [(0, "a")], ("index", "text"), delimiter="\t")
    assert list(prepared(tmp_path).sizes) == ["train", "valid"]
    assert "test.tsv: no labels" in capsys.readouterr().err


def test_labels_that_may_be_one_get_a_warning(tmp_path, capsys):
    corpus = prepared(
        write_table(tmp_path / "a.csv", [("a", x) for x in ("yes", "Yes.", "no") * 2])
    )
    assert len(corpus.classes) == 3 and "'Yes.' and 'yes' are taken as" in capsys.readouterr().err


def test_damaged_labels_are_noticed(tmp_path):
    corpus = prepared(write_table(tmp_path / "a.csv", ROWS))
    (corpus.folder / "valid-labels.bin").write_bytes(bytes(48))
    with pytest.raises(Damaged, match=r"valid-labels.bin is damaged"):
        corpus.examples("valid")
    assert content(prepared(tmp_path / "a.csv")) == EXPECTED


def test_an_unknown_word_is_tried_in_parts_and_in_lower_case():
    words = Tokenizer("word", ["<eos>", "<unk>", "do", "n't", "it", "'s", ",", "U.S.", "Do"])
    ids = encode_document("DON'T, It's<br />U.S. Do zzz", words)
    assert words.decode(ids) == "do n't , it 's U.S. Do <unk>\n"
    assert words.decode(encode_document(" \n", words)) == "\n"
