"""A prepared corpus is built once, by one process, and found again afterwards."""

import tempfile
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.console import say, warn
from lm.data.corpus.store import Corpus, Writer
from lm.errors import Damaged
from lm.storage import atomic_folder, digest

RULES = "4-"
"""Begins a corpus's origin. It changes when the same files would be read in another way."""


def _keep_for_its_runs(earlier: Corpus, new: Corpus) -> None:
    """Ids that were read by other rules cannot be made again, and a run resumes only on its own."""
    aside = earlier.folder.with_name(f"{earlier.folder.name}-{digest(earlier.fingerprint)}")
    if earlier.fingerprint != new.fingerprint and not aside.exists():
        earlier.folder.rename(aside)


def cached(folder: Path, origin: Any, build: Callable[[Path, Path], Writer]) -> Corpus:
    """The corpus in `folder`, built first unless it came from the same `origin`. `build` gets a
    folder to fill, and one to work in.

    The lock lies beside the folder, so one process for each file system builds while others wait.
    """
    origin = RULES + digest(origin)

    def current() -> Corpus | None:
        with suppress(Damaged):
            if (corpus := Corpus(folder)).origin == origin:
                return corpus.checked()
        return None

    if corpus := current():
        return corpus
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another process to prepare {folder}")
        lock.acquire()
    try:
        if corpus := current():
            return corpus
        earlier = Corpus.if_whole(folder)
        if folder.exists() and not earlier:
            warn(f"{folder} is damaged, and is prepared again.")
        with atomic_folder(folder) as partial:
            with tempfile.TemporaryDirectory(dir=partial) as work:
                writer = build(partial, Path(work))
            writer.finish(origin)
            if earlier and not earlier.origin.startswith(RULES):
                _keep_for_its_runs(earlier, Corpus(partial))
        return Corpus(folder).checked()
    finally:
        lock.release()
