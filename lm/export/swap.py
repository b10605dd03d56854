"""An export folder holds one whole export: the old one until the new one is complete and checked."""

import fcntl
import os
import shutil
import signal
import tempfile
import threading
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from lm.runs.exported import MANIFEST, NAMES, README, SWAP
from lm.storage import PARTIAL, write_text
from lm.util.console import say
from lm.util.errors import UserError

DRAFT = ".export-draft-"


@contextmanager
def _uninterrupted() -> Iterator[None]:
    held: list[int] = []
    in_main = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if in_main else ()
    before = {x: signal.signal(x, lambda number, _: held.append(number)) for x in numbers}
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, handler or signal.SIG_DFL)
        if held:
            signal.raise_signal(held[0])


@contextmanager
def _locked(folder: Path, waits: bool = True) -> Iterator[bool]:
    """Yield whether it got the lock: not every file system has them. The folder itself is locked, as a
    lock file would be handed on with the export."""
    handle = os.open(folder, os.O_RDONLY)
    try:
        is_locked = False
        with suppress(OSError):
            fcntl.flock(handle, fcntl.LOCK_EX | (0 if waits else fcntl.LOCK_NB))
            is_locked = True
        yield is_locked
    finally:
        os.close(handle)


@contextmanager
def _draft(run: Path | None) -> Iterator[Path]:
    """It lies in the run folder, which is not handed on. One that nobody locks is a killed export's."""
    home = run if run and os.access(run, os.W_OK) else Path(tempfile.gettempdir())
    with ExitStack() as stack:
        with _locked(home):
            for other in home.glob(f"{DRAFT}*{PARTIAL}"):
                with suppress(OSError), _locked(other, waits=False) as is_abandoned:
                    if is_abandoned:
                        shutil.rmtree(other)
            work = Path(tempfile.mkdtemp(PARTIAL, DRAFT, home))
            stack.enter_context(_locked(work))
            stack.callback(shutil.rmtree, work, ignore_errors=True)
        (work / "new").mkdir()
        yield work / "new"


def _present(folder: Path) -> list[str]:
    return [name for name in NAMES if (folder / name).exists()]


def _clean_up(folder: Path) -> None:
    """Undo a swap that did not reach its end. This too may be killed, and run again."""
    work = folder / SWAP
    if (work / "new" / MANIFEST).exists():
        if (work / "incoming").exists():
            for name in (work / "incoming").read_text().split():
                if (folder / name).exists():
                    (folder / name).rename(work / "new" / name)
            (work / "incoming").unlink()
        for name in _present(work / "old"):
            (work / "old" / name).rename(folder / name)
    for leftover in folder.glob(f".export*{PARTIAL}"):  # Earlier releases wrote their drafts here.
        if not leftover.name.startswith(DRAFT):
            shutil.rmtree(leftover)


def _swap(folder: Path, draft: Path, kept: Collection[str]) -> None:
    """The manifest goes first and comes last, so it marks a whole export."""
    work = folder / SWAP
    incoming = _present(draft)
    try:
        (work / "old").mkdir(parents=True)
        shutil.move(draft, work / "new")  # It copies, to another file system.
        for name in reversed(_present(folder)):
            if name not in kept:
                (folder / name).rename(work / "old" / name)
        write_text(work / "incoming", " ".join(incoming))
        for name in incoming:
            (work / "new" / name).rename(folder / name)
    finally:
        _clean_up(folder)


@contextmanager
def replacing(
    folder: Path, run: Path | None, is_ours: bool, finish: Callable[[Path], Collection[str]]
) -> Iterator[Path]:
    """Yield an empty draft, whose files then take the place of an earlier export's. `finish` completes
    the draft, while no other export changes `folder`, and names those of the earlier files that stay.
    Files of no export are left alone."""
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    with _locked(folder):
        _clean_up(folder)
        old = [name for name in _present(folder) if name != README]
        if old and MANIFEST not in old and not is_ours:
            raise UserError(
                f"{folder} holds {old[0]}, which is not of an earlier export and would be replaced. "
                "Choose another --export.folder."
            )
    try:
        with _draft(run) as draft:
            yield draft
            folder.mkdir(exist_ok=True)  # An export that failed meanwhile may have removed it.
            with _locked(folder):
                _clean_up(folder)
                kept = finish(draft)
                gone = [x for x in _present(folder) if x not in (*_present(draft), *kept)]
                with _uninterrupted():
                    _swap(folder, draft, kept)
        if formats := [name for name in kept if name != README]:
            say(f"Kept from the earlier export of this model: {', '.join(formats)}")
        if gone:
            say(f"Removed from the earlier export: {', '.join(gone)}")
    finally:
        if is_new:
            with suppress(OSError):
                folder.rmdir()  # Only if it is empty.
