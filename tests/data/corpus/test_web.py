"""Web servers as they are. Each is started here."""

import gzip
import time

import pytest

from lm import Config, UserError
from lm.data.corpus import web
from lm.data.corpus.prepare import prepare
from tests.files import TEXT, serving, tarred, zipped


@pytest.fixture(autouse=True)
def _quick_and_direct(monkeypatch):
    monkeypatch.setattr(web, "RETRY", web.RETRY.new(backoff_factor=0))
    for name in ("http_proxy", "all_proxy", "no_proxy"):
        monkeypatch.delenv(name, raising=False)
        monkeypatch.delenv(name.upper(), raising=False)


def text_at(url):
    corpus = prepare(Config(data_root=url, data={"hold_out": "end"}, tokenizer={"kind": "char"}))
    return "".join(corpus.tokenizer.decode(corpus.ids(split)) for split in corpus.sizes).encode()


def test_an_index_pages_other_links_are_no_files():
    links = ["?C=N;O=D", "/", "../", "#top", "a%20b.txt", "a%20b.txt", "more/"]
    pages = {"/c/": links, "/c/more/": ["?C=M;O=A", "/c/", "z.txt"]}
    files = {
        "/c/a%20b.txt": TEXT[: TEXT.index(b"line 99")],
        "/c/more/z.txt": TEXT[TEXT.index(b"line 99") :],
    }

    def answer(path, _):
        if path in files:
            return 200, {}, files[path]
        page = "".join(f'<a href="{link}">x</a>' for link in pages[path])
        return 200, {"Content-Type": "text/html"}, page.encode()

    with serving(answer) as url:
        assert text_at(f"{url}/c/") == TEXT


@pytest.mark.parametrize(
    ("path", "headers", "body"),
    [
        ("/download?id=7", {"Content-Type": "text/plain"}, TEXT),
        (
            "/download?id=7",
            {"Content-Disposition": 'attachment; filename="a.zip"'},
            zipped({"a": TEXT}),
        ),
        ("/download.php?id=7", {"Content-Type": "application/zip"}, zipped({"a": TEXT})),
        ("/a.txt.gz", {"Content-Encoding": "gzip"}, gzip.compress(TEXT)),
        ("/a.txt.gz", {"Content-Encoding": "gzip"}, gzip.compress(gzip.compress(TEXT))),
        ("/a.tar.gz", {}, tarred({"a": TEXT.decode()})),
        ("/a.txt", {"Content-Encoding": "gzip"}, gzip.compress(TEXT)),
    ],
    ids=[
        "query",
        "named by a header",
        "typed by a header",
        "gz",
        "gz twice",
        "tar",
        "gzip on the way",
    ],
)
def test_one_file_however_it_is_served(path, headers, body):
    with serving(lambda *_: (200, headers, body)) as url:
        assert text_at(url + path) == TEXT


@pytest.mark.parametrize(
    ("status", "headers", "cause"),
    [
        (403, {}, "403 Forbidden"),
        (503, {}, "503"),
        (200, {"Content-Type": "text/html"}, "is a web page"),
    ],
)
def test_a_refusal_is_named(status, headers, cause):
    with (
        serving(lambda *_: (status, headers, b"<p>Sign in")) as url,
        pytest.raises(UserError, match=cause),
    ):
        text_at(f"{url}/download?id=7")


def test_a_download_outlasts_503s_and_goes_on_where_it_broke():
    asked = []

    def answer(_, headers):
        asked.append(int(headers.get("Range", "bytes=0-")[6:-1]))
        if len(asked) % 2:
            return 503, {}, b""
        rest = TEXT[asked[-1] :]
        return 206 if asked[-1] else 200, {"Content-Length": len(rest)}, [rest[:1000]]

    with serving(answer) as url:
        assert text_at(f"{url}/a.txt") == TEXT
    assert sorted(set(asked)) == list(range(0, len(TEXT), 1000))


@pytest.mark.parametrize("changes", [False, True])
def test_a_weak_tag_is_not_sent_and_still_shows_a_change(changes):
    asked, changed = [], TEXT.replace(b"line", b"LINE")

    def answer(_, headers):
        asked.append(start := int(headers.get("Range", "bytes=0-")[6:-1]))
        is_new = changes and any(asked)
        if headers.get("If-Range", "").startswith("W/"):
            return 400, {}, b""
        rest, tag = (changed if is_new else TEXT)[start:], {"ETag": f'W/"{is_new}"'}
        return (
            206 if start else 200,
            tag | {"Content-Length": len(rest)},
            [rest[: None if any(asked) else 1000]],
        )

    with serving(answer) as url:
        assert text_at(f"{url}/a.txt") == (changed if changes else TEXT)
    assert 1000 in asked


def test_only_silence_is_timed(monkeypatch):
    monkeypatch.setattr(web, "SILENT_SECONDS", 1)

    def slowly():
        for start in range(0, len(TEXT), 500):
            time.sleep(0.1)
            yield TEXT[start : start + 500]

    with serving(lambda *_: (200, {"Content-Length": len(TEXT)}, slowly())) as url:
        assert text_at(f"{url}/a.txt") == TEXT


def test_the_proxy_is_used(monkeypatch):
    with serving(lambda *_: (403, {}, b"")) as url, serving(lambda *_: (200, {}, TEXT)) as proxy:
        monkeypatch.setenv("http_proxy", proxy)
        assert text_at(f"{url}/a.txt") == TEXT
