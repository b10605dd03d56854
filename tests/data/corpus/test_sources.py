"""However a corpus is saved or served, it gives the same ids, or a message with the cause."""

import bz2
import gzip
import hashlib
import io
import json
import lzma
from concurrent.futures import ThreadPoolExecutor

import fsspec
import pyarrow
import pyarrow.parquet
import pytest

from lm import Config, UserError
from lm.data.corpus import reading, wikitext
from lm.data.corpus.prepare import prepare
from tests.files import tarred, write, zipped
from tests.support import contents, free_port, web_server

TEXTS = {
    "train": "the café is open\n\nthe shop is shut\nthe end\n",
    "valid": "the shop is new\n",
    "test": "the end\n",
}


def each(name, change=str):
    return {name.format(split): change(content) for split, content in TEXTS.items()}


def json_lines(content, field="text", end="\n"):
    return "".join(json.dumps({"id": 1, field: line}) + end for line in content.splitlines())


def parquet(content):
    out = io.BytesIO()
    pyarrow.parquet.write_table(
        pyarrow.table({"text": [line and f"{line}\n" for line in content.splitlines()]}), out
    )
    return out.getvalue()


@pytest.fixture(scope="module")
def clean(tmp_path_factory):
    corpus = prepare(Config(data_root=write(tmp_path_factory.mktemp("clean"), each("{}.txt"))))
    assert corpus.tokenizer.tokens[:3] == ["<eos>", "the", "is"]
    assert corpus.tokenizer.decode(corpus.ids("train")) == TEXTS["train"]
    assert corpus.tokenizer.decode(corpus.ids("valid")) == "the shop is <unk>\n"
    return corpus.fingerprint


SIDE_FILES = {
    "__MACOSX/c/._train.txt": "\0",
    "c/._valid.txt": "\0",
    "c/.DS_Store": "\0",
    "c/README.md": "x",
}
SHARDS = {"train-2.txt": "the café is open\n\n", "train-10.txt": "the shop is shut\nthe end"}
FORMS = {
    "byte-order mark": (each("{}.txt", lambda t: "\ufeff" + t), {}),
    "CRLF": (each("{}.txt", lambda t: t.replace("\n", "\r\n")), {}),
    "CR": (each("{}.txt", lambda t: t.replace("\n", "\r")), {}),
    "tabs": (each("{}.txt", lambda t: t.replace(" ", "\t")), {}),
    "no final newline": (each("{}.txt", str.rstrip), {}),
    "UTF-16": (each("{}.txt", lambda t: t.encode("utf-16")), {"encoding": "utf-16"}),
    "cp1252": (each("{}.txt", lambda t: t.encode("cp1252")), {"encoding": "cp1252"}),
    "gz": (each("{}.txt.gz", lambda t: gzip.compress(t.encode())), {}),
    "bz2": (each("{}.bz2", lambda t: bz2.compress(t.encode())), {}),
    "xz": (each("{}.jsonl.xz", lambda t: lzma.compress(json_lines(t).encode())), {}),
    "JSON Lines": (
        each("{}.jsonl", lambda t: "\ufeff" + json_lines(t, "body", "\r\n\r\n")),
        {"data": {"text_field": "body"}},
    ),
    "JSON Lines named .txt": (each("{}.txt", json_lines), {}),
    "parquet": (each("{}-00000-of-00001.parquet", parquet), {}),
    "names": (
        dict(zip(["My_TRAIN.txt", "ptb.Dev.txt", "myTest.TXT"], TEXTS.values(), strict=True)),
        {},
    ),
    "folders": (each("{}/text.txt"), {}),
    "shards": ({**SHARDS, "validation.txt": TEXTS["valid"], "test.txt": TEXTS["test"]}, {}),
    "named": (
        dict(zip("abc", TEXTS.values(), strict=True)),
        {"data": {"train": "a", "valid": "b*", "test": "c"}},
    ),
    "zip": ({"c.zip": zipped(each("c/wiki.{}.tokens") | SIDE_FILES)}, {}),
    "tar": ({"c.tar.gz": tarred(each("./c/{}.txt") | SIDE_FILES)}, {}),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_ids(form, clean, tmp_path):
    files, settings = FORMS[form]
    before = contents(write(tmp_path, files))
    root = tmp_path / next(iter(files)) if len(files) == 1 else tmp_path
    assert prepare(Config(data_root=root, **settings)).fingerprint == clean
    assert contents(tmp_path) == before


@pytest.mark.parametrize(
    ("files", "message"),
    [
        ({"train.txt": "a"}, "no valid split"),
        (each("{}.txt") | {"valid.txt": "\n \n"}, "valid split .* is empty"),
        (each("{}.txt") | {"old.train.raw": "a"}, "ambiguous.*--data.train"),
        ({"valid.txt": "a", "test.txt": "b"}, "no train split.*test.txt, valid.txt"),
        (
            each("{}.txt") | {"train.txt": b"a\nb\ncaf\xe9\n"},
            "train.txt, line 3: byte 0xe9.*--encoding",
        ),
        (each("{}.txt", lambda t: t.encode("utf-16-le")), "--encoding"),
        (
            each("{}.jsonl", lambda t: json_lines(t, "body")),
            "line 1 has no field 'text', only: id, body",
        ),
        (each("{}.jsonl", lambda t: '{"text": "a"}\n{"text": '), "line 2 is not JSON"),
        (each("{}.jsonl", lambda t: '{"text": null}'), "line 1: 'text' is None"),
        (each("{}.jsonl", lambda t: json_lines("a\0")), "line 1: 'text' holds a NUL"),
        (each("{}.json", lambda t: '[{"text": "a"}]'), "one object a line"),
        (each("{}.gz", lambda t: gzip.compress(t.encode())[:-12]), "cut off"),
        (each("{}.pdf"), ".pdf files are not read"),
        (each("{}.txt", lambda t: "x" * 10_001), "limit of 10,000"),
        (
            each("{}.txt", lambda t: "".join(f"{'日本語' * 9}{i}{len(t)}\n" for i in range(50))),
            "sentencepiece",
        ),
    ],
)
def test_bad_corpora_name_the_cause_and_leave_nothing(files, message, tmp_path):
    with pytest.raises(UserError, match=message):
        prepare(
            Config(
                data_root=write(tmp_path / "text", files), processed_data_folder=tmp_path / "ids"
            )
        )
    assert not list(tmp_path.glob("ids/*/"))


def test_an_archive_is_never_unpacked_by_its_own_paths(tmp_path, clean):
    archive = (
        write(tmp_path / "a", {"c.tar.gz": tarred(each("{}.txt") | {str(tmp_path / "out"): "x"})})
        / "c.tar.gz"
    )
    assert prepare(Config(data_root=archive)).fingerprint == clean
    assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("separator", ["\n", " "])
def test_a_single_file_is_split_whole_even_if_it_is_one_long_line(separator, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", 64)
    words = [f"é{i}" for i in range(1000, 3000)]
    text = write(tmp_path, {"train.txt": separator.join(words)}) / "train.txt"
    corpus = prepare(Config(data_root=text, tokenizer={"kind": "char"}))
    parts = [
        corpus.tokenizer.decode(corpus.ids(split)).split() for split in ("train", "valid", "test")
    ]
    assert sorted(word for part in parts for word in part) == words
    assert all(90 < len(part) < 110 for part in parts[1:])


def test_preparation_happens_once_and_again_after_a_change(tmp_path, capsys):
    config = Config(
        data_root=write(tmp_path, each("{}.txt")), processed_data_folder=tmp_path / "ids"
    )
    with ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(prepare, [config] * 4)
    assert capsys.readouterr().err.count("Preparing") == 1
    assert (
        prepare(Config(processed_data_folder=tmp_path / "ids")).fingerprint == others[0].fingerprint
    )
    (tmp_path / "test.txt").unlink()
    assert prepare(config).summary()["test_tokens"] == 0
    assert len(first.ids("test")) == 3  # A job that has it open keeps the old one.
    assert (
        prepare(Config(**config.model_dump() | {"tokenizer": {"min_count": 2}})).summary()[
            "vocab_size"
        ]
        == 4
    )


def test_http(clean, tmp_path):
    write(tmp_path, each("c/{}.txt") | {"c.zip": zipped(each("{}.txt"))})
    with web_server(tmp_path) as url:
        assert prepare(Config(data_root=f"{url}/c.zip")).fingerprint == clean
        assert prepare(Config(data_root=f"{url}/c/")).fingerprint == clean
        named = {split: f"{split}.txt" for split in TEXTS}
        assert prepare(Config(data_root=f"{url}/c", data=named)).fingerprint == clean
        with pytest.raises(UserError, match=r"nothing\.zip"):
            prepare(Config(data_root=f"{url}/nothing.zip"))
    with web_server(tmp_path, cut_off=True) as url, pytest.raises(UserError, match="cut off"):
        prepare(Config(data_root=f"{url}/c/train.txt"))


def test_runs_train_from_s3_and_from_http(text_folder, tiny, tmp_path, command, monkeypatch):
    port = free_port()
    server = pytest.importorskip("moto.server").ThreadedMotoServer("127.0.0.1", port, verbose=False)
    server.start()
    for name, value in [
        ("ACCESS_KEY_ID", "a"),
        ("SECRET_ACCESS_KEY", "b"),
        ("EC2_METADATA_DISABLED", "true"),
        ("ENDPOINT_URL", f"http://127.0.0.1:{port}"),
    ]:
        monkeypatch.setenv(f"AWS_{name}", value)
    try:
        s3 = fsspec.filesystem("s3")
        s3.mkdir("bucket")
        s3.put(f"{text_folder}/", "bucket/text/", recursive=True)
        command(tiny, "--data_root=s3://bucket/text", f"--logdir={tmp_path}", "--max_steps=2")
    finally:
        server.stop()
    with web_server(text_folder) as url:  # It can go on only if the corpus is the same.
        assert (
            command(
                tiny, f"--data_root={url}", f"--logdir={tmp_path}", "--continue_learning"
            ).result["step"]
            == 30
        )


@pytest.mark.parametrize("fault", [None, "checksum", "missing", "cut off", "other text"])
def test_wikitext_downloads(fault, clean, tmp_path, monkeypatch):
    archive = zipped(each("wikitext-2/wiki.{}.tokens"))
    served = each("wikitext-2-v1/{}-00000-of-00001.parquet", parquet)
    served = {name.replace("valid", "validation"): content for name, content in served.items()}
    served |= (
        {}
        if fault in ("missing", "other text")
        else {"wikitext-2-v1.zip": archive + b"x" * (fault == "checksum")}
    )
    monkeypatch.setenv("LSTM_LM_DATA", str(tmp_path / "data"))
    monkeypatch.setitem(wikitext.SHA256, "wikitext-2", hashlib.sha256(archive).hexdigest())
    tables = write(tmp_path / "served", served) / "wikitext-2-v1"
    known = {
        x: wikitext.text_sha256(list(tables.glob(f"{x}-*")))
        for x in ("train", "validation", "test")
    }
    if fault != "other text":
        monkeypatch.setitem(wikitext.TEXT_SHA256, "wikitext-2", known)
    config = Config(data_root="wikitext-2")
    with web_server(write(tmp_path / "served", served), cut_off=fault == "cut off") as url:
        monkeypatch.setattr(wikitext, "MIRROR", url)
        monkeypatch.setattr(wikitext, "HUB", url)
        if fault in ("cut off", "other text"):
            with pytest.raises(
                UserError,
                match=r"(cut off|text has the wrong SHA).*put it at .*data/wikitext-2-v1\.zip",
            ):
                prepare(config)
            assert not [path for path in (tmp_path / "data").iterdir() if path.suffix != ".lock"]
            write(tmp_path / "data", {"wikitext-2-v1.zip": archive})
        assert prepare(config).fingerprint == clean
    assert (tmp_path / "data/wikitext-2").is_dir() == (fault in ("checksum", "missing"))
    assert prepare(config).fingerprint == clean  # With the server gone.
