"""One file of a corpus, wherever it lies."""

import lzma
import posixpath
import sys
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import IO, TYPE_CHECKING, Any

from lm.storage import explain
from lm.util.errors import Unreadable, UserError

if TYPE_CHECKING:  # It is slow to import, and scoring stdin has no use for it.
    from fsspec import AbstractFileSystem

DAMAGED = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
KALDI_FILES = ("wav.scp", "utt2spk", "spk2utt", "feats.scp", "segments")
"""Beside one of these, a file named `text` holds a Kaldi or ESPnet data folder's transcripts."""


@dataclass(frozen=True)
class File:
    filesystem: "AbstractFileSystem | None"
    """None for a URL on the web."""
    path: str
    name: str
    """The path below the corpus's root."""
    is_transcript: bool = False
    """Each line begins with an utterance's id."""
    is_plain: bool = False
    """It is text that was read already, and has no form left to find."""
    has_blank_rows: bool = False
    """A table's empty rows count, and all its columns, as each row is to have its result."""
    is_pipe: bool = False
    """Its writer may wait for an answer, so a read takes what has come, and waits for no more."""

    @staticmethod
    def at(filesystem: "AbstractFileSystem", path: str, name: str) -> "File":
        folder, last = posixpath.split(path)
        others = (posixpath.join(folder, each) for each in KALDI_FILES)
        return File(filesystem, path, name, last == "text" and any(map(filesystem.exists, others)))

    @staticmethod
    def on_disk(path: Path, name: str) -> "File":
        from fsspec.implementations.local import LocalFileSystem

        return File.at(LocalFileSystem(), str(path), name)

    @property
    def is_stdin(self) -> bool:
        return not self.path

    def open(self) -> IO[bytes]:
        if self.is_pipe:
            source = sys.stdin.fileno() if self.is_stdin else self.path
            return open(source, "rb", buffering=0, closefd=not self.is_stdin)
        if self.is_stdin:
            return sys.stdin.buffer
        assert self.filesystem, "A file on the web is downloaded first."
        file: IO[bytes] = self.filesystem.open(self.path, "rb")
        return file


STDIN = File(None, "", "stdin")


def no_text(name: str, what_it_has: str) -> UserError:
    return UserError(f"{name} yields no text: it has {what_it_has}. Mend it, or leave it out.")


def file_system(url: str) -> tuple["AbstractFileSystem", str]:
    """And the path within it. fsspec's webhdfs checks the status of a name node's answer, but gives
    whatever a data node answers as the file's content."""
    import fsspec

    filesystem, path = fsspec.url_to_fs(url, skip_instance_cache=True)
    store = getattr(filesystem, "fs", filesystem)  # A cache lies around it.

    def check(response: Any, **_: Any) -> None:
        is_checked = response.url.startswith(store.url) and "op=OPEN" not in response.url
        if not (response.ok or is_checked):
            raise OSError(f"the server answered {response.status_code} {response.reason}")

    if "webhdfs" in store.protocol:
        store.session.hooks["response"].append(check)
    return filesystem, path


@contextmanager
def errors_named(name: str) -> Iterator[None]:
    """Name the file in whatever its file system or decompressor raises."""
    try:
        yield
    except (UserError, MemoryError):
        raise
    except DAMAGED as error:
        raise UserError(f"{name} is cut off or damaged ({error}). Fetch it again.") from None
    except ImportError as error:
        raise UserError(f"Reading {name} needs another package: {error}") from None
    except OSError as error:
        raise Unreadable(f"Cannot read {name}: {explain(error)}") from None
    except Exception as error:  # Each remote file system has errors of its own.
        raise Unreadable(f"Cannot read {name}: {type(error).__name__}: {error}") from None
