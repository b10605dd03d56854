"""Find a corpus's files in a folder, archive, file, glob or URL."""

import dataclasses
import glob
import posixpath
import re
import shutil
import tarfile
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple
from urllib.parse import quote, unquote

import fsspec
from fsspec.implementations.local import LocalFileSystem

from lm.data.corpus import splits, web, wikitext
from lm.data.corpus.files import File, errors_named, file_system
from lm.data.corpus.formats import decompressed
from lm.data.corpus.splits import SPLITS, WHOLE, Splits
from lm.storage import digest
from lm.util.errors import UserError
from lm.util.urls import is_http

ARCHIVES = (".zip", ".tar", ".tgz", ".tar.gz", ".tar.bz2", ".tar.xz", ".tar.zst")
STAMP_KEYS = (
    "size",
    "mtime",
    "ETag",
    "LastModified",
    "Last-Modified",
    "modificationTime",
    "md5Hash",
)
MAX_PACKED_FILES = 200
"""A tar archive with more is unpacked: to reach a file within it, all before it must be read."""


class SplitPatterns(NamedTuple):
    """How files are shared out among the splits: by the settings' globs, and then by `assign`."""

    train: str | None = None
    valid: str | None = None
    test: str | None = None
    assign: Callable[[list[File], Splits, str], Splits] = splits.assign


@dataclass(frozen=True)
class Source:
    location: str
    files: Splits
    """An archive is under WHOLE, and is not listed until `opened` reads it."""
    stamps: list[Any]
    """Changes when the content does."""


def stamp_of(file: File) -> list[str]:
    with errors_named(file.path):
        if not file.filesystem:
            stamp = web.stat_url(file.path).stamp
            # From a server that says nothing of the file, only the very same address is the same file.
            return [file.name, *stamp, *([] if any(stamp) else [digest(file.path)])]
        info = file.filesystem.info(file.path)
    return [file.name, *(str(info[key]) for key in STAMP_KEYS if key in info)]


def _below(filesystem: fsspec.AbstractFileSystem, root: str, paths: list[str]) -> list[File]:
    root = root.rstrip("/") + "/"
    paths = [path for path in paths if path.startswith(root) and not path.endswith("/")]
    return [File(filesystem, path, path.removeprefix(root)) for path in paths]


def _by_glob(filesystem: fsspec.AbstractFileSystem, pattern: str) -> list[File]:
    """A folder that matches stands for all that is in it."""
    root = posixpath.dirname(re.split(r"[*?\[]", pattern)[0])
    matches = filesystem.glob(pattern)
    found = dict.fromkeys(path for match in matches for path in filesystem.find(match))
    return [File.at(filesystem, x.path, x.name) for x in _below(filesystem, root, list(found))]


def _outside(pattern: str, beside: str) -> list[File]:
    """Files that are not below data_root: named from the working folder, or from `beside`."""
    if is_http(pattern):
        return [File(None, pattern, web.stat_url(pattern).name)]
    for place in [pattern] if "://" in pattern else [pattern, posixpath.join(beside, pattern)]:
        if is_http(place):
            return _outside(place, beside)
        filesystem, path = file_system(place)
        if filesystem.isfile(path):
            return [File.at(filesystem, path, posixpath.basename(path))]
        if glob.has_magic(path) and (found := _by_glob(filesystem, path)):
            return splits.in_order(found)
    return []


def _given(files: list[File], settings: SplitPatterns, location: str) -> Splits:
    given = {}
    for split in SPLITS:
        if pattern := getattr(settings, split):
            with errors_named(pattern):
                beside = posixpath.dirname(location)
                given[split] = splits.matching(pattern, files) or _outside(pattern, beside)
            if not given[split]:
                raise UserError(
                    f"data.{split}={pattern} is no file, and matches nothing in {location}, which "
                    f"holds {splits.listing(files)}."
                )
    return given


def _assigned(files: list[File], settings: SplitPatterns, location: str) -> Splits:
    files = splits.in_order(splits.with_transcripts(files))
    assigned = settings.assign(files, _given(files, settings, location), location)
    if not settings.train:
        splits.note_skipped_files(files, assigned, location)
    return assigned


def _is_archive(files: Splits) -> bool:
    return len(files.get(WHOLE, ())) == 1 and files[WHOLE][0].name.lower().endswith(ARCHIVES)


def _single(file: File, settings: SplitPatterns, location: str) -> Splits:
    if _is_archive({WHOLE: [file]}):
        return {WHOLE: [file]}
    given = _given([file], settings, location)
    if given.pop("train", [file]) != [file]:
        raise UserError(
            f"data_root {location} is one file, and data.train names another. Drop one of them."
        )
    return {WHOLE: [file]} | given


def _on_the_web(url: str, settings: SplitPatterns) -> Splits:
    root = url.rstrip("/")
    named = [name for split in SPLITS if (name := getattr(settings, split))]
    # A web server need not list its folders; then the files are named outright.
    may_be_folder = "?" not in url and not url.lower().endswith(ARCHIVES)
    if may_be_folder and settings.train and not any(map(glob.has_magic, named)):
        names = [name for name in named if "://" not in name]
        files = [File(None, f"{root}/{quote(name)}", name) for name in names]
        return _assigned(files, settings, url)
    found = web.stat_url(url)
    if not found.is_page:
        return _single(File(None, url, found.name), settings, url)
    paths = [] if "?" in url and "/?" not in url else list(web.listed(url))
    if not paths:
        raise UserError(
            f"{url} is a web page, and lists no files. Give the address of the file itself."
        )
    root = url.partition("?")[0].rstrip("/")
    return _assigned([File(None, f"{root}/{path}", unquote(path)) for path in paths], settings, url)


def _in_a_file_system(
    location: str, settings: SplitPatterns, skip: Path | None, setting: str
) -> Splits:
    if "://" in location:
        filesystem, root = file_system(location)
    else:
        filesystem = LocalFileSystem()
        root = location
    if filesystem.isfile(root):
        return _single(File.at(filesystem, root, posixpath.basename(root)), settings, location)
    if filesystem.exists(root):
        files = _below(filesystem, root, filesystem.find(root.rstrip("/") + "/"))
    elif not (glob.has_magic(root) and (files := _by_glob(filesystem, root))):
        raise UserError(
            f"{setting} {location} does not exist. Give a folder, a file, a glob, an archive, a URL "
            f"or one of {', '.join(wikitext.SHA256)}."
        )
    ours = f"{skip.absolute().as_posix()}/" if skip else "\0"
    if not f"{root}/".startswith(ours):
        files = [file for file in files if not file.path.startswith(ours)]
    return _assigned(_without_our_folders(files), settings, location)


def _without_our_folders(files: list[File]) -> list[File]:
    """A run folder or a prepared corpus that lies among the books is no book."""
    homes = []
    for file in files:
        if file.name.endswith(("/run.json", "/corpus.json", "/export.json")):
            with file.open() as manifest:
                if manifest.read(12) == b'{\n "format":':
                    homes.append(posixpath.dirname(file.name) + "/")
    return [file for file in files if not file.name.startswith(tuple(homes))]


def location_of(data_root: str) -> str:
    """A URL or an absolute path. WikiText is downloaded."""
    if data_root in wikitext.SHA256 and not Path(data_root).exists():
        data_root = str(wikitext.fetch(data_root))
    return data_root if "://" in data_root else Path(data_root).absolute().as_posix()


def find(
    data_root: str, settings: SplitPatterns, skip: Path | None = None, setting: str = "data_root"
) -> Source:
    """List `data_root`, leaving out what lies under `skip`. No text is read."""
    location = location_of(data_root)
    with errors_named(location):
        if is_http(location):
            files = _on_the_web(location, settings)
        else:
            files = _in_a_file_system(location, settings, skip, setting)
    stamps = [[split, *stamp_of(file)] for split, group in files.items() for file in group]
    return Source(location, files, stamps)


def local_copy(file: File, target: Path) -> File:
    if isinstance(file.filesystem, LocalFileSystem):
        return file
    with errors_named(file.path):
        if not file.filesystem:
            web.download(file.path, target, file.name)
        else:
            expected = file.filesystem.size(file.path) or 0
            file.filesystem.get_file(file.path, str(target))
            if target.stat().st_size < expected:
                raise UserError(f"The download of {file.path} was cut off. Run the command again.")
    return dataclasses.replace(file, filesystem=LocalFileSystem(), path=str(target))


def _unpacked(archive: File, folder: Path) -> list[File]:
    """Each goes to a file with a number, so that no name in the archive can lead anywhere."""
    folder.mkdir()
    files = {}
    with (
        archive.open() as raw,
        decompressed(raw, archive.name) as (content, _),
        tarfile.open(fileobj=content) as tar,
    ):
        for number, member in enumerate(tar):
            if member.isfile() and (source := tar.extractfile(member)):
                with (path := folder / str(number)).open("wb") as out:
                    shutil.copyfileobj(source, out)
                name = posixpath.normpath(member.name).lstrip("/")
                files[name] = File(LocalFileSystem(), str(path), name)
    return list(files.values())


def _archive_filesystem(archive: File) -> fsspec.AbstractFileSystem | None:
    """None for Zstandard, of which fsspec reads only some."""
    name = archive.name.lower()
    if name.endswith(".zst"):
        return None
    options = {"fo": archive.open(), "skip_instance_cache": True}
    if name.endswith(".zip"):
        return fsspec.filesystem("zip", **options)
    packed = fsspec.utils.infer_compression(name.replace(".tgz", ".gz"))
    return fsspec.filesystem("tar", compression=packed, **options)


def opened(source: Source, settings: SplitPatterns, work: Path) -> Splits:
    """The source's files, readable here: remote ones fetched into `work`, archives looked into."""
    files = source.files
    inside = None
    if _is_archive(files):
        archive = local_copy(files[WHOLE][0], work / "archive")
        with errors_named(source.location):
            inside = _archive_filesystem(archive)
            paths = inside.find("") if inside else []
            members = [File(inside, path, path.removeprefix("./")) for path in paths]
            if not inside or (inside.protocol == "tar" and len(members) > MAX_PACKED_FILES):
                members = _unpacked(archive, work / "unpacked")
        files = _assigned(members, settings, source.location)
    return {
        split: [
            file
            if inside and file.filesystem is inside
            else local_copy(file, work / f"{split}-{i}")
            for i, file in enumerate(group)
        ]
        for split, group in files.items()
    }
