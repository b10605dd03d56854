"""Find a corpus's files, and which split each belongs to, in a folder, archive, file or URL."""

import fnmatch
import lzma
import re
import tarfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePosixPath
from typing import IO, Any
from urllib.parse import urlsplit

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lm.config.groups import Data
from lm.corpus import wikitext
from lm.errors import UserError

SPLITS = ("train", "valid", "test")
WHOLE = "whole"  # A single file, which preparation splits itself.
SPLIT_NAMES = {
    "train": {"train", "training"},
    "valid": {"valid", "validation", "val", "dev"},
    "test": {"test", "testing"},
}
ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz")
NOT_CORPUS = re.compile(
    r"(^|/)(\.|__MACOSX/|~\$)"  # hidden files, and what macOS and Office leave behind
    r"|(^|/)(readme|licen[cs]e|thumbs\.db|desktop\.ini|dataset_infos?\.json)[^/]*$"
    r"|(~|\.(bak|py|sh|log|lock|ids|npy|npz|pkl|pt|md5|sha256))$",
    re.IGNORECASE,
)
DAMAGED = (EOFError, zlib.error, lzma.LZMAError, zipfile.BadZipFile, tarfile.TarError)
STAMP_KEYS = (
    "size",
    "mtime",
    "ETag",
    "LastModified",
    "Last-Modified",
    "modificationTime",
    "md5Hash",
)


@dataclass(frozen=True)
class File:
    filesystem: fsspec.AbstractFileSystem
    path: str
    name: str
    """The path below the corpus's root."""

    def open(self) -> IO[bytes]:
        file: IO[bytes] = self.filesystem.open(self.path, "rb")
        return file


@dataclass(frozen=True)
class Source:
    location: str
    files: dict[str, list[File]]
    """By split, or under WHOLE. An archive is not listed until `opened` reads it."""
    stamps: list[Any]
    """Changes when the content does."""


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
    except Exception as error:  # Each remote file system has errors of its own.
        raise UserError(f"Cannot read {name}: {type(error).__name__}: {error}") from None


def _natural(name: str) -> list[Any]:
    return [int(part) if i % 2 else part for i, part in enumerate(re.split(r"(\d+)", name))]


def _split_of(name: str) -> str | None:
    """Go by the file's own name, and failing that by the folders above it."""
    for part in reversed(PurePosixPath(name).parts):
        words = re.findall(r"[a-z]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", part).lower())
        splits = [split for word in words for split in SPLITS if word in SPLIT_NAMES[split]]
        if splits:
            return splits[-1]
    return None


def _listing(files: list[File]) -> str:
    return ", ".join([file.name for file in files[:6]] + ["..."] * (len(files) > 6)) or "no files"


def _shards_of(split: str, files: list[File], location: str) -> list[File]:
    """Files of one split must be shards: alike but for numbers, or in the split's own folder."""
    shards = [file for file in files if _split_of(file.name) == split]
    kinds = set()
    for file in shards:
        folder = str(PurePosixPath(file.name).parent)
        kinds.add(folder if _split_of(folder) else re.sub(r"\d+(?=[^/]*$)", "0", file.name))
    if len(kinds) > 1:
        raise UserError(
            f"{location} is ambiguous: the {split} split could be any of {_listing(shards)}. "
            f"Name the right files with --data.{split}=GLOB."
        )
    return shards


def assign_splits(files: list[File], settings: Data, location: str) -> dict[str, list[File]]:
    files = sorted(files, key=lambda file: _natural(file.name))
    splits: dict[str, list[File]] = {}
    for split in SPLITS:
        if pattern := getattr(settings, split):
            splits[split] = [
                file
                for file in files
                if any(fnmatch.fnmatchcase(file.name, glob) for glob in (pattern, f"*/{pattern}"))
                and not re.search(r"(^|/)(\._|__MACOSX/)", file.name)
            ]
            if not splits[split]:
                raise UserError(
                    f"data.{split}={pattern} matches nothing in {location}, which holds "
                    f"{_listing(files)}."
                )
    named = {file.name for group in splits.values() for file in group}
    rest = [file for file in files if file.name not in named and not NOT_CORPUS.search(file.name)]
    if not splits and len(rest) == 1 and not _split_of(rest[0].name):
        return {WHOLE: rest}
    for split in SPLITS:
        splits[split] = splits.get(split) or _shards_of(split, rest, location)
        if not splits[split] and split != "test":
            raise UserError(
                f"{location} has no {split} split: it holds {_listing(files)}. Put '{split}' in "
                f"a file's name, give --data.{split}=GLOB, or point --data_root at a single file "
                "to have it split."
            )
    return {split: splits[split] for split in SPLITS if splits[split]}


def _stamp(file: File) -> list[str]:
    info = file.filesystem.info(file.path)
    return [file.name, *(str(info[key]) for key in STAMP_KEYS if key in info)]


def _list(filesystem: fsspec.AbstractFileSystem, root: str) -> list[File]:
    root = root.rstrip("/")
    paths = [path for path in filesystem.find(root + "/") if path.startswith(root + "/")]
    return [File(filesystem, path, path[len(root) + 1 :]) for path in paths if path[-1] != "/"]


def find(data_root: str, settings: Data, skip: Path | None = None) -> Source:
    """List `data_root`, leaving out what lies under `skip`. No content is read."""
    if data_root in wikitext.SHA256 and not Path(data_root).exists():
        data_root = str(wikitext.fetch(data_root))
    with errors_named(data_root):
        if "://" in data_root:
            filesystem, root = fsspec.url_to_fs(data_root, skip_instance_cache=True)
        else:
            filesystem, root = LocalFileSystem(), Path(data_root).absolute().as_posix()
            data_root = root
        web = root.startswith(("http://", "https://"))
        name = PurePosixPath(urlsplit(root).path if web else root).name
        if (web and not root.endswith("/") and "." in name) or (
            not web and filesystem.isfile(root)
        ):
            files = {WHOLE: [File(filesystem, root, name)]}
        elif named := web and {split: getattr(settings, split) for split in SPLITS}:
            # A web server need not list its folders; then the files are named outright.
            if all(named[split] and "*" not in named[split] for split in ("train", "valid")):
                listed = [
                    File(filesystem, f"{root.rstrip('/')}/{n}", n) for n in named.values() if n
                ]
            else:
                listed = _list(filesystem, root)
            files = assign_splits(listed, settings, data_root)
        elif filesystem.exists(root):
            outside = f"{skip.absolute().as_posix()}/" if skip else "\0"
            listed = [
                file
                for file in _list(filesystem, root)
                if not file.path.startswith(outside) or f"{root}/".startswith(outside)
            ]
            files = assign_splits(listed, settings, data_root)
        else:
            raise UserError(
                f"data_root {data_root} does not exist. Give a folder, a file, an archive, a URL "
                f"or one of {', '.join(wikitext.SHA256)}."
            )
        stamps = [[split, *_stamp(file)] for split, group in files.items() for file in group]
    return Source(data_root, files, stamps)


def _local_copy(file: File, target: Path) -> File:
    if isinstance(file.filesystem, LocalFileSystem):
        return file
    with errors_named(file.path):
        expected = file.filesystem.size(file.path) or 0
        try:
            file.filesystem.get_file(file.path, str(target))
        finally:  # Some file systems raise an obscure error for this, and some none.
            if target.exists() and target.stat().st_size < expected:
                raise UserError(f"The download of {file.path} was cut off. Run the command again.")
    return File(LocalFileSystem(), str(target), file.name)


def opened(source: Source, settings: Data, work: Path) -> dict[str, list[File]]:
    """The source's files, readable here: remote ones fetched into `work`, archives looked into."""
    files = {
        split: [_local_copy(file, work / f"{split}-{i}") for i, file in enumerate(group)]
        for split, group in source.files.items()
    }
    if WHOLE in files and (archive := files[WHOLE][0]).name.lower().endswith(ARCHIVES):
        with errors_named(source.location):
            if archive.name.lower().endswith(".zip"):
                inside = fsspec.filesystem("zip", fo=archive.open(), skip_instance_cache=True)
            else:
                inside = fsspec.filesystem("tar", fo=archive.open(), skip_instance_cache=True)
            members = [File(inside, path, path.removeprefix("./")) for path in inside.find("")]
        return assign_splits(members, settings, source.location)
    return files
