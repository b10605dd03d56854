"""Files over HTTP, through `requests`, which honours the proxy variables.

Neither fsspec's HTTP nor pooch takes up a download that has broken off, and fsspec asks by HEAD, which
signed links refuse.
"""

import email.message
import gzip
import html.parser
import mimetypes
import shutil
from collections.abc import Iterator
from pathlib import Path, PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote, urldefrag, urljoin, urlsplit

import requests
import urllib3

from lm.storage import atomic_file
from lm.util.console import progress

SILENT_SECONDS = 60
"""A download may take any time, but not be silent for longer."""
RETRY = urllib3.Retry(
    4, backoff_factor=0.5, status_forcelist=(429, 500, 502, 503, 504), raise_on_status=False
)
STALLS = 3
"""A broken download is taken up again until this many tries in a row have brought nothing new."""
MAX_DEPTH = 8


class WebFile(NamedTuple):
    url: str
    name: str
    """As the server gives it; its suffix says what kind of file it is."""
    stamp: list[str]
    is_page: bool


class NotFound(OSError):
    """The server has no such file, or will not say that it has none."""


def _get(url: str, **headers: str) -> requests.Response:
    with requests.Session() as session:
        for scheme in ("http://", "https://"):
            session.mount(scheme, requests.adapters.HTTPAdapter(max_retries=RETRY))
        headers |= {"User-Agent": "lstm-lm", "Accept-Encoding": "identity"}
        response = session.get(url, headers=headers, stream=True, timeout=SILENT_SECONDS)
    if not response.ok:
        response.close()
        kind = NotFound if response.status_code in (403, 404) else OSError
        raise kind(f"the server answered {response.status_code} {response.reason}")
    return response


def stat_url(url: str) -> WebFile:
    with _get(url) as response:  # Not HEAD, which signed links refuse.
        headers = email.message.Message()
        for key, value in response.headers.items():
            headers[key] = value
    kind = headers.get_content_type()
    in_urls = [PurePosixPath(unquote(urlsplit(each).path)).name for each in (url, response.url)]
    names = [PurePosixPath(headers.get_filename() or "").name, *in_urls]
    named = [name for name in names if "." in name and not name.endswith((".php", ".aspx", ".cgi"))]
    name = named[0] if named else in_urls[0] + (mimetypes.guess_extension(kind) or "")
    stamp = [headers.get(key, "") for key in ("Content-Length", "ETag", "Last-Modified")]
    is_page = kind == "text/html" and (not named or urlsplit(response.url).path.endswith("/"))
    return WebFile(url, name, stamp, is_page)


def exists(url: str) -> bool:
    try:
        _get(url).close()
    except NotFound:
        return False
    return True


class _Links(html.parser.HTMLParser):
    def __init__(self, page: str) -> None:
        super().__init__()
        self.found: list[str] = []
        self.feed(page)

    def handle_starttag(self, tag: str, attrs: list[tuple[str, str | None]]) -> None:
        self.found += [value for key, value in attrs if (tag, key) == ("a", "href") and value]


def listed(folder: str, depth: int = 0) -> Iterator[str]:
    """The files below an index page, by their paths from it. Its other links, such as those that
    sort it, are left out."""
    with _get(folder) as response:
        links = _Links(response.text).found
        base = response.url.partition("?")[0].rstrip("/") + "/"
    for url in dict.fromkeys(urldefrag(urljoin(base, link)).url for link in links):
        if not url.startswith(base) or url == base or "?" in url:
            continue
        if not url.endswith("/"):
            yield url.removeprefix(base)
        elif depth < MAX_DEPTH:
            yield from (url.removeprefix(base) + path for path in listed(url, depth + 1))


def _undo_gzip(path: Path, name: str) -> None:
    """Servers say `Content-Encoding: gzip` both when they compress a file and when it is a .gz."""
    with gzip.open(path) as content:
        if name.lower().endswith((".gz", ".tgz")) and content.peek(2)[:2] != b"\x1f\x8b":
            return
        with atomic_file(path) as out:
            shutil.copyfileobj(content, out)


def _rest_of(url: str, broken: requests.Response, start: int) -> requests.Response:
    """From `start` on, or all of it if the file has changed."""
    tag, date = (broken.headers.get(name, "") for name in ("ETag", "Last-Modified"))
    headers = {"Range": f"bytes={start}-"}
    if version := date if tag.startswith("W/") else tag or date:  # If-Range takes no weak tag.
        headers["If-Range"] = version
    response = _get(url, **headers)
    is_partial = response.status_code == requests.codes.partial_content
    if is_partial and response.headers.get("ETag", tag) != tag:
        response.close()
        return _get(url)
    return response


def download(url: str, path: Path, name: str) -> None:
    """`path` is whole only if this returns."""
    response = _get(url)
    furthest = 0
    stalls = 0
    size = int(response.headers.get("Content-Length", 0)) or None
    with path.open("wb") as out, progress(name, size) as update:
        while True:
            try:
                with response:
                    while block := response.raw.read1(1 << 20, decode_content=False):
                        out.write(block)
                        update(out.tell())
                if out.tell() >= (size or 0):
                    break
            except urllib3.exceptions.HTTPError:
                pass
            stalls = 0 if out.tell() > furthest else stalls + 1
            furthest = max(furthest, out.tell())
            if stalls == STALLS:
                raise OSError(f"the download was cut off after {furthest:,} bytes")
            response = _rest_of(url, response, out.tell())
            if response.status_code != requests.codes.partial_content:  # It starts again.
                size = int(response.headers.get("Content-Length", 0)) or None
                out.truncate(out.seek(0))
    if response.headers.get("Content-Encoding") in ("gzip", "x-gzip"):
        _undo_gzip(path, name)
