"""An export in an archive or at a URL is used from a copy in the data folder.

It may come from anyone. So only the files that lstm-lm reads are copied, each under a name of ours,
and each is held to the manifest's checksum.
"""

import posixpath
import shutil
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path, PurePosixPath
from typing import IO, cast
from urllib.parse import urlsplit

from lm.data.corpus import sources, web
from lm.data.corpus.files import File, errors_named, file_system
from lm.data.corpus.formats import decompressed
from lm.data.corpus.reuse import work_folder
from lm.data.corpus.store import COUNTS
from lm.places import data_folder
from lm.runs import folder
from lm.runs.exported import MANIFEST, ONNX, ONNX_INT8, TOKENIZER_FILES, WEIGHTS, ExportFolder
from lm.storage import PARTIAL, atomic_folder, digest, sha256
from lm.util import urls
from lm.util.console import say, warn
from lm.util.errors import Damaged, Unreadable, UserError

MODELS = (WEIGHTS, ONNX, ONNX_INT8)
"""Whoever hands an export on may leave any of these out."""
READ = (*MODELS, *TOKENIZER_FILES, COUNTS)
UNLISTED = (MANIFEST, folder.TUNED_WEIGHTS)
"""The manifest has no checksum of these. Each carries its own."""
MAX_UNPACKED_BYTES = 64 << 30
Member = tuple[PurePosixPath, int, Callable[[], IO[bytes] | None]]
"""A plain file of an archive: its path there, its size, and how to open it."""


def _file(address: str) -> File:
    if urls.is_http(address):
        return File(None, address, posixpath.basename(urlsplit(address).path))
    if "://" not in address:
        path = Path(address).expanduser()
        return File.on_disk(path, path.name)
    with errors_named(address):
        filesystem, inside = file_system(address)
    return File(filesystem, inside, posixpath.basename(inside))


def _is_an_archive(address: str) -> bool:
    """A signed link need not say so, but cannot be a folder's."""
    is_signed = urls.is_http(address) and "?" in address
    return "://" not in address or is_signed or address.lower().endswith(sources.ARCHIVES)


def _exists(file: File) -> bool:
    """fsspec's own `exists` also says no when it cannot reach the store."""
    if not file.filesystem:
        return web.exists(file.path)
    try:
        file.filesystem.info(file.path)
    except FileNotFoundError:
        return False
    return True


def _fetch(address: str, names: tuple[str, ...], target: Path) -> None:
    """Those of a folder's files that are there."""
    for name in names:
        file = _file(f"{address.rstrip('/')}/{name}")
        with errors_named(address):
            if not _exists(file):
                continue
        if sources.local_copy(file, target / name) is file:  # It is local already.
            shutil.copyfile(file.path, target / name)


@contextmanager
def _members(archive: File) -> Iterator[list[Member]]:
    if zipfile.is_zipfile(archive.path):
        with zipfile.ZipFile(archive.path) as zipped:
            files = (x for x in zipped.infolist() if not x.is_dir())
            yield [(PurePosixPath(x.filename), x.file_size, partial(zipped.open, x)) for x in files]
        return
    with (
        archive.open() as raw,
        decompressed(raw, archive.name) as (content, _),
        tarfile.open(fileobj=content) as tar,
    ):
        plain = (x for x in tar if x.isfile())
        yield [(PurePosixPath(x.name), x.size, partial(tar.extractfile, x)) for x in plain]


def _unpack(address: str, archive: File, target: Path) -> None:
    with errors_named(address), _members(archive) as members:
        homes = [path.parent for path, _, _ in members if path.name == MANIFEST]
        if len(homes) != 1:
            raise UserError(
                f"{address} holds {len(homes)} exports. Pack one folder that --mode=export wrote."
            )
        wanted = [x for x in members if x[0].parent == homes[0] and x[0].name in READ + UNLISTED]
        if sum(size for _, size, _ in wanted) > MAX_UNPACKED_BYTES:
            raise UserError(f"{address} unpacks to over {MAX_UNPACKED_BYTES >> 30} GiB, the limit.")
        for path, _, opened in wanted:
            with (target / path.name).open("wb") as out:
                shutil.copyfileobj(cast(IO[bytes], opened()), out)


def _check(copy: Path, address: str) -> None:
    export = ExportFolder(copy, address)
    for name in READ:
        if export.checksums and name not in export.checksums:
            (copy / name).unlink(missing_ok=True)
        if name not in MODELS or (copy / name).exists():
            export.checked(name)


def _is_intact(copy: Path, address: str) -> bool:
    with suppress(Damaged):
        _check(copy, address)
        return True
    return False


def _current_copy(address: str, home: Path, work: Path) -> Path:
    """Each version has a folder in `home`, since an earlier one may still be in use."""
    if is_archive := _is_an_archive(address):
        version = sources.stamp_of(_file(address))
    else:
        _fetch(address, UNLISTED, work)
        if not (work / MANIFEST).exists():
            raise Unreadable(
                f"{address} has no {MANIFEST}, or may not be read. Give the address of a folder that "
                "--mode=export wrote, or of its archive."
            )
        version = [sha256(path) for path in sorted(work.iterdir())]
    if _is_intact(copy := home / digest(version), address):
        return copy
    say(f"Copying {address} to {copy}")
    with atomic_folder(copy) as draft:
        if is_archive:
            _unpack(address, sources.local_copy(_file(address), work / "archive"), draft)
        else:
            shutil.copytree(work, draft, dirs_exist_ok=True)
            listed = ExportFolder(draft, address).checksums or READ
            _fetch(address, tuple(name for name in READ if name in listed), draft)
        _check(draft, address)
    return copy


def cached_copy(address: str) -> Path:
    identity = urls.identity(address) if "://" in address else Path(address).expanduser().resolve()
    home = data_folder() / "models" / digest(identity)
    home.mkdir(parents=True, exist_ok=True)
    with work_folder(home) as work:
        try:
            return _current_copy(address, home, work)
        except Unreadable as error:
            copies = (x for x in home.iterdir() if x.suffix != PARTIAL and _is_intact(x, address))
            if not (latest := max(copies, key=lambda x: x.stat().st_mtime, default=None)):
                raise
            warn(f"{error}\nUsing the copy that was made of it earlier.")
            return latest
