"""TFRecords, Zstandard, texts that a program hands over, and the fast way to count words."""

import gzip
import io
import itertools
import shutil
import sys
import tarfile

import numpy as np
import pytest
from backports import zstd

import lm
from lm import UserError, resolve
from lm.data.corpus import given
from lm.data.corpus.prepare import prepare
from lm.data.corpus.vocabulary import TextEncoder
from lm.data.text.tokenizer import Tokenizer, nfc
from lm.util.framework import tf
from tests import support

SPLITS = ("train", "valid", "test")


def write_records(path, rows, options=None):
    def feature(value):
        if isinstance(value, int):
            return {"int64_list": {"value": [value]}}
        return {"bytes_list": {"value": [value.encode() if isinstance(value, str) else value]}}

    path.parent.mkdir(exist_ok=True)
    with tf.io.TFRecordWriter(str(path), options) as writer:
        for row in rows:
            features = {"feature": {name: feature(value) for name, value in row.items()}}
            writer.write(tf.train.Example(features=features).SerializeToString())
    return path


def lines_of(folder, split):
    return (folder / f"{split}.txt").read_text().splitlines()


def fingerprint(texts=None, **settings):
    return resolve.corpus_for(lm.Config(**settings), texts)[1].fingerprint


def test_one_text_as_a_file_as_records_and_as_a_dataset_gives_one_loss(text_folder, tmp_path):
    for split in SPLITS:
        rows = [{"body": line, "picture": b"\xff\xd8"} for line in lines_of(text_folder, split)]
        names = [f"{split}.tfrecord-0000{i}-of-00002" for i in range(2)]
        write_records(tmp_path / "records" / names[0], rows[:50], "GZIP")
        write_records(tmp_path / "records" / names[1], rows[50:])
    datasets = {x: tf.data.TextLineDataset(str(text_folder / f"{x}.txt")) for x in SPLITS}

    def loss(name, changes, **texts):
        return lm.train(support.config(changes, logdir=tmp_path / name), **texts)["loss"]

    expected = loss("file", {"data_root": text_folder})
    assert loss("tf", {"data_root": tmp_path / "records", "data.text_field": "body"}) == expected

    # A resume needs no dataset, and the config's own data_root does not come back.
    unread = {"data_root": "nowhere", "processed_data_folder": tmp_path / "ids"}
    loss("dataset", unread | {"max_steps": 20}, **datasets)
    assert loss("dataset", unread, continue_learning=True) == expected
    shutil.rmtree(tmp_path / "ids")
    with pytest.raises(UserError, match="the same text again"):
        loss("dataset", unread, continue_learning=True)
    assert loss("dataset", unread, continue_learning=True, **datasets) == expected


@pytest.mark.parametrize("kind", ["word", "sentencepiece"])
def test_any_iterable_is_read_once_and_held_out_as_a_file_is(kind, text_folder):
    path, lines = text_folder / "train.txt", lines_of(text_folder, "train")
    expected = fingerprint(data_root=path, tokenizer={"kind": kind})
    as_saved = ["\ufeff" + lines[0], *(f"{line}\r\n" for line in lines[1:])]
    for texts in (iter(lines), as_saved, np.array(lines), map(str.encode, lines)):
        assert fingerprint({"train": texts}, tokenizer={"kind": kind}) == expected


def test_labelled_records_and_pairs_equal_a_table(tmp_path):
    rows = [(text, support.CLASSES.index(label)) for text, label in support.labelled_rows(60)]
    (tmp_path / "a.csv").write_text("text,label\n" + "".join(f"{x},{y}\n" for x, y in rows))
    expected = fingerprint(task="classifier", data_root=tmp_path / "a.csv")
    write_records(
        tmp_path / "r/part-0.tfrecord.gz", [{"text": x, "label": y} for x, y in rows], "GZIP"
    )
    assert fingerprint(task="classifier", data_root=tmp_path / "r") == expected
    dataset = tf.data.Dataset.from_tensor_slices(tuple(map(list, zip(*rows, strict=True))))
    for pairs in (rows, dataset):
        assert fingerprint({"train": pairs}, task="classifier") == expected


def words():
    return tf.data.Dataset.from_tensor_slices(["a b", "c"])


@pytest.mark.parametrize(
    ("texts", "cause"),
    [
        (lambda: words().repeat(), "train= is endless.*without repeat"),
        (lambda: itertools.cycle(["a"]), "train= is endless"),
        (lambda: words().repeat().filter(lambda _: True), "seems endless.*only the first 2 held"),
        (lambda: (str(i) for i in itertools.count()), "seems endless: it has not ended"),
        (lambda: words().batch(2), "batches.*unbatch"),
        (lambda: tf.data.Dataset.range(3), "must hold strings, not int64"),
        (lambda: words().map(lambda x: {"text": x}), "must hold strings.*map"),
        (lambda: words().map(lambda x: (x, 1)), "must hold strings.*map"),
        (lambda: "book.txt", "For a path, set data_root"),
        (lambda: {"a", "b"}, "in order, and is a set"),
        (lambda: ["a", None], "item 2: 'text' is None, not text"),
        (lambda: [b"caf\xe9"], "item 1.*not text"),
        (lambda: [], "is empty"),
    ],
)
def test_what_is_endless_or_no_text_is_refused_with_the_cause(texts, cause, tmp_path, monkeypatch):
    monkeypatch.setattr(given, "STALE_TEXTS", 1000)
    monkeypatch.setattr(given, "MAX_TEXTS", 5000)
    config = support.config(logdir=tmp_path / "run", processed_data_folder=tmp_path / "ids")
    with pytest.raises(UserError, match=cause):
        lm.train(config, train=texts())
    assert not [x for x in tmp_path.rglob("*") if x.is_file() and x.suffix != ".lock"]


def test_damaged_records_are_named(tmp_path):
    whole = write_records(
        tmp_path / "a.tfrecord", [{"text": f"w{i}"} for i in range(9)]
    ).read_bytes()
    with tf.io.TFRecordWriter(str(tmp_path / "a.tfrecord")) as writer:
        writer.write(b"plain text")
    for number, (content, cause) in enumerate(
        [
            (whole[:-3], "record 9 is cut off or damaged"),
            (whole + whole[:5], "record 10 is cut off or damaged"),
            (whole.replace(b"w4", b"w5"), "record 5 is cut off or damaged"),
            (gzip.compress(whole)[:-12], "cut off or damaged"),
            (b"some text, and more\n", "is no TFRecord file"),
            ((tmp_path / "a.tfrecord").read_bytes(), "record 1 is not a tf.train.Example"),
        ]
    ):
        (path := tmp_path / f"{number}.tfrecord").write_bytes(content)
        with pytest.raises(UserError, match=f"{path.name}.*{cause}"):
            prepare(lm.Config(data_root=path))


def test_zstandard_files_and_archives(text_folder, tmp_path):
    packed = io.BytesIO()
    with tarfile.open(fileobj=packed, mode="w") as tar:
        tar.add(text_folder, "text")
    (tmp_path / "all.tar.zst").write_bytes(zstd.compress(packed.getvalue()))
    (tmp_path / "files").mkdir()
    for split in SPLITS:
        content = (text_folder / f"{split}.txt").read_bytes()
        long = {zstd.CompressionParameter.window_log: 30}
        with zstd.open(path := tmp_path / f"files/{split}.txt.zst", "wb", options=long) as file:
            file.write(content[:100])
        path.write_bytes(path.read_bytes() + zstd.compress(content[100:]))
    expected = fingerprint(data_root=text_folder)
    assert {fingerprint(data_root=tmp_path / x) for x in ("files", "all.tar.zst")} == {expected}
    path.write_bytes(path.read_bytes()[:-9])
    with pytest.raises(UserError, match=r"test\.txt\.zst is cut off"):
        fingerprint(data_root=tmp_path / "files")


def test_words_are_cut_in_threads_as_the_tokenizer_cuts_them(monkeypatch):
    monkeypatch.setattr("lm.data.corpus.vocabulary.BYTES_PER_CHUNK", 3000)
    letters = [chr(i) for i in range(1, 0x3100)] + ["\ufeff", chr(sys.maxunicode)]
    assert sum(map(str.isspace, letters)) == sum(chr(i).isspace() for i in range(sys.maxunicode))
    blocks = ["a".join(letters[i : i + 50]) + "\n" for i in range(0, len(letters), 50)]
    blocks += [" \u2003", "\n", " a  b ", "c\u00a0\n"]
    expected = [token for block in blocks for token in Tokenizer("word").split(block)]
    encoder = TextEncoder(Tokenizer("word", sorted(set(expected))))
    assert [encoder.tokenizer.tokens[i] for ids in encoder(blocks) for i in ids] == expected
    assert (encoder.size.tokens, encoder.size.bytes) == (
        len(expected),
        len(nfc("".join(blocks)).encode()),
    )
