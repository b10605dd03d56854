"""A prepared corpus is built once, by one process, and found again afterwards."""

import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.data.corpus.store import Corpus, Writer
from lm.storage import PARTIAL, atomic_folder, digest
from lm.util.console import say, warn
from lm.util.errors import Damaged

RULES = "4-"
"""Begins a corpus's origin. It changes when the same files would be read in another way."""


def _keep_for_its_runs(earlier: Corpus, new: Corpus) -> None:
    """Ids that were read by other rules cannot be made again, and a run resumes only on its own."""
    aside = earlier.folder.with_name(f"{earlier.folder.name}-{digest(earlier.fingerprint)}")
    if earlier.fingerprint != new.fingerprint and not aside.exists():
        earlier.folder.rename(aside)


@contextmanager
def _locked(path: Path) -> Iterator[None]:
    """The lock lies beside it, so one process for each file system works while others wait."""
    path.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(path.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another process to prepare {path}")
        lock.acquire()
    try:
        yield
    finally:
        lock.release()


@contextmanager
def work_folder(path: Path) -> Iterator[Path]:
    """For the one process that makes `path`. What a killed one left there is removed."""
    work = path.with_suffix(PARTIAL)
    with _locked(path):
        shutil.rmtree(work, ignore_errors=True)
        work.mkdir()
        try:
            yield work
        finally:
            shutil.rmtree(work, ignore_errors=True)


def cached(folder: Path, origin: Any, build: Callable[[Path, Path], Writer]) -> Corpus:
    """The corpus in `folder`, built first unless it came from the same `origin`. `build` gets a
    folder to fill, and one to work in."""
    origin = RULES + digest(origin)

    def current() -> Corpus | None:
        with suppress(Damaged):
            if (corpus := Corpus(folder)).origin == origin:
                return corpus.checked()
        return None

    if corpus := current():
        return corpus
    with _locked(folder):
        if corpus := current():
            return corpus
        earlier = Corpus.if_intact(folder)
        if folder.exists() and not earlier:
            warn(f"{folder} is damaged, and is prepared again.")
        with atomic_folder(folder) as partial:
            with tempfile.TemporaryDirectory(dir=partial) as work:
                writer = build(partial, Path(work))
            writer.finish(origin)
            if earlier and not earlier.origin.startswith(RULES):
                _keep_for_its_runs(earlier, Corpus(partial))
        return Corpus(folder).checked()
