"""Corpora that come without splits, as tables, or from a speech toolkit."""

import gzip

import pytest

from lm import Config, UserError
from lm.data.corpus.prepare import prepare
from tests.files import tarred, write

BOOKS = {
    f"{title}.txt": f"in {i} the end\n" * 40
    for i, title in enumerate(["A 2", "A 10", "The Great Train Robbery", "Zed"])
}


def texts(root, **data):
    corpus = prepare(Config(data_root=root, data=data, tokenizer={"kind": "char"}))
    return {split: corpus.tokenizer.decode(corpus.ids(split)) for split in corpus.sizes}


def test_books_are_held_out_as_one_file_is(tmp_path):
    expected = texts(write(tmp_path, {"all": "".join(BOOKS.values())}) / "all")
    assert list(expected) == ["train", "valid", "test"]
    write(
        tmp_path / "books",
        BOOKS | {"README": "x", "runs/a/run.json": '{\n "format": 1}', "runs/a/b.txt": "x"},
    )
    write(tmp_path, {"books.tgz": tarred(BOOKS)})
    assert [texts(tmp_path / root) for root in ("books", "books/*.txt", "books.tgz")] == [
        expected
    ] * 3
    assert texts(tmp_path / "books", train="[A-Z]*.txt") == expected

    articles = (
        f'<doc id="{i}" url="u" title="t">\n{text}</doc>\n' for i, text in enumerate(BOOKS.values())
    )
    write(
        tmp_path / "wiki",
        dict(zip(["AA/wiki_00", "AA/wiki_01", "AB/wiki_00", "AB/wiki_01"], articles, strict=True)),
    )
    assert texts(tmp_path / "wiki") == expected

    write(tmp_path / "books", {"dev.txt": "the end\n"})
    assert texts(tmp_path / "books") == {"train": "".join(BOOKS.values()), "valid": "the end\n"}


def test_files_that_are_left_out_are_named(tmp_path, capsys):
    texts(
        write(
            tmp_path,
            {k.replace(" ", "_"): v for k, v in BOOKS.items()} | {"a_val.txt": "the end\n"},
        )
    )
    assert "3 of the files" in capsys.readouterr().err


def test_a_validation_file_beside_a_single_file(tmp_path, monkeypatch):
    text = "".join(BOOKS.values())
    root = write(tmp_path, {"a/text": text, "a/held": "the 1\n", "b/held": "the 2\n"}) / "a/text"
    monkeypatch.chdir(tmp_path)
    assert texts(root, valid="held", test="b/held") == {
        "train": text,
        "valid": "the 1\n",
        "test": "the 2\n",
    }
    found = texts(root, test=str(tmp_path / "b/held"))
    assert sorted((found["train"] + found["valid"]).splitlines()) == sorted(text.splitlines())
    assert found["test"] == "the 2\n"
    for data, cause in [({"valid": "nothing"}, "is no file"), ({"train": "held"}, "names another")]:
        with pytest.raises(UserError, match=cause):
            texts(root, **data)


LINES = 'a, b\n"c" d\ne\nf\n'
TABLES = {
    "plain.csv": 'id,text\n1,"a, b"\n2,"""c"" d"\n3,"e\nf"\n',
    "excel.csv": '\ufeffsep=;\r\nid;Text ;\r\n1;a, b;\r\n;;\r\n2;"""c"" d";\r\n3;"e\r\nf";\r\n',
    "titled.csv": 'My sentences\n\n"text"\n"a, b"\n"""c"" d"\n\ne\nf',
    "quoted.tsv": 'text\tid\na, b\t1\n"""c"" d"\t2\n"e\nf"\t3\n',
    "raw.tsv": 'id\ttext\n1\ta, b\n2\t"c" d\n3\te\n4\tf\n',
    "packed.csv.gz": gzip.compress(b'text\n"a, b"\n"""c"" d"\ne\nf\n'),
}


@pytest.mark.parametrize("name", TABLES)
def test_a_tables_column(name, tmp_path):
    assert texts(write(tmp_path, {name: TABLES[name]}), train=name, valid=name)["train"] == LINES


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("id,body\n1,a\n", "no column 'text'.*id,body.*--data.text_field"),
        ("id,text\n1,a\n2,b, c\n", "line 3 has 3 cells.*double quotes"),
        ('id,text\n1,"a\n2,b\n', "line 2: a quotation mark"),
        ("text,Text\na,b\n", "several columns"),
    ],
)
def test_a_bad_table_is_refused(content, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        texts(write(tmp_path, {"a.csv": content}) / "a.csv")


def test_kaldi_folders_give_their_transcripts_without_the_ids(tmp_path, trained, command):
    folder = {
        "text": "u1 w0 w3\nu2\tw1\n",
        "wav.scp": "u1 a.wav\n",
        "utt2spk": "u1 s\n",
        "split2/1/text": "u1 w0 w3\n",
        "split2/1/utt2spk": "u1 s\n",
    }
    files = {
        f"{split}/{name}": text for split in ("train_960", "dev") for name, text in folder.items()
    }
    write(tmp_path / "data", files | {"lang/words.txt": "w0 1\n", "local/train.txt": "x\n"})
    write(tmp_path, {"data.tgz": tarred(files)})
    expected = {"train": "w0 w3\nw1\n", "valid": "w0 w3\nw1\n"}
    assert texts(tmp_path / "data") == texts(tmp_path / "data.tgz") == expected
    assert (
        texts(tmp_path / "data/train_960/text", valid=str(tmp_path / "data/dev/text")) == expected
    )
    assert texts(tmp_path / "data/train_960", valid=str(tmp_path / "data/dev/text")) == expected
    assert (
        command(
            "--mode=eval", f"--logdir={trained}", f"--input={tmp_path / 'data/dev/text'}"
        ).result["tokens"]
        == 5
    )
