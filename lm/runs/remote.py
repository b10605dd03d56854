"""A run folder's files at an fsspec address. Names are relative to the folder."""

import ftplib
import posixpath
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import IO

import fsspec

from lm.data.corpus.files import file_system
from lm.storage import PARTIAL, atomic_file

BLOCK = 1 << 22


class Remote:
    def __init__(self, url: str, beat: Callable[[], None]) -> None:
        """`beat` is called whenever a transfer gets on. Not every file system's `put_file` reports
        that, and it takes a path, which a newer checkpoint may replace during the copy."""
        self.filesystem, root = file_system(url)
        self.root, self._beat = root.rstrip("/"), beat
        generic = type(self.filesystem).mv is fsspec.AbstractFileSystem.mv
        self._has_folders = not (generic or self.filesystem.async_impl)
        """Otherwise it is a store of objects, which cannot rename, and whose `mv` globs its source."""

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while block := source.read(BLOCK):
            target.write(block)
            self._beat()

    def _exists(self, path: str) -> bool:
        self.filesystem.invalidate_cache()
        return bool(self.filesystem.exists(path))

    def names(self, folder: str = "") -> list[str]:
        self.filesystem.invalidate_cache()
        path = f"{self.root}/{folder}".rstrip("/") or "/"
        try:
            paths = self.filesystem.ls(path, detail=False)
        except FileNotFoundError:
            return []
        except ftplib.error_perm as error:  # FTP says "550" of all that it will not list.
            if not str(error).startswith(("550", "501")):
                raise
            return []
        names = (posixpath.basename(x.rstrip("/")) for x in paths if x != f"{path}/")
        return [name for name in names if not name.endswith(PARTIAL)]

    def read(self, name: str) -> bytes | None:
        folder, last = posixpath.split(name)
        if last not in self.names(folder):
            return None
        return bytes(self.filesystem.cat_file(f"{self.root}/{name}"))

    def get(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with self.filesystem.open(f"{self.root}/{name}", "rb") as source, atomic_file(path) as out:
            self._copy(source, out)

    def put(self, name: str, source: IO[bytes]) -> None:
        """A reader never finds a part of a file."""
        path = f"{self.root}/{name}"
        if self._has_folders:  # On S3 this would make a misspelt bucket.
            self.filesystem.makedirs(posixpath.dirname(path), exist_ok=True)
        with self.filesystem.open(path + PARTIAL, "wb") as out:
            self._copy(source, out)
        if self._has_folders:
            self._rename(path + PARTIAL, path)
        else:
            self.filesystem.cp_file(path + PARTIAL, path)
            self.filesystem.rm_file(path + PARTIAL)

    def _rename(self, whole: str, path: str) -> None:
        """HDFS and some FTP servers do not rename onto a file, and fsspec's webhdfs does not say so."""
        with suppress(Exception):
            self.filesystem.mv(whole, path)
            if not self._exists(whole):
                return
        aside = f"{path}.old{PARTIAL}"
        if self._exists(aside):
            self.filesystem.rm_file(aside)
        self.filesystem.mv(path, aside)
        try:
            self.filesystem.mv(whole, path)
            if self._exists(whole):
                raise OSError(f"{path} could not be replaced")
        except Exception:
            self.filesystem.mv(aside, path)
            raise
        self.filesystem.rm_file(aside)

    def remove(self, name: str) -> None:
        self.filesystem.rm_file(f"{self.root}/{name}")
