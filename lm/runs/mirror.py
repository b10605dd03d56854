"""`mirror`: a second copy of a run folder, kept up in the background, from which a run can go on.

The copy is itself a run folder. Its mirror.json says whose, so that no run overwrites another's.
"""

import ftplib
import io
import json
import posixpath
import tempfile
import threading
import time
import uuid
from collections.abc import Callable, Iterator
from concurrent.futures import Future
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, Any, NamedTuple

import fsspec

from lm.config import Config
from lm.data.corpus.files import errors_named, file_system
from lm.runs.checkpoints import by_step
from lm.runs.folder import MANIFEST, Continue, RunFolder
from lm.storage import PARTIAL, atomic_file, atomic_folder, check_format
from lm.util.console import say, warn
from lm.util.errors import UserError

BLOCK = 1 << 22


class Remote:
    """A run folder's files at an fsspec address. Names are relative to the folder."""

    def __init__(self, url: str, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called whenever a transfer gets on. Not every file system's `put_file` reports
        that, and it takes a path, which a newer checkpoint may replace during the copy."""
        self.filesystem, root = file_system(url)
        self.root = root.rstrip("/")
        self._heartbeat = heartbeat
        generic = type(self.filesystem).mv is fsspec.AbstractFileSystem.mv
        self._has_folders = not (generic or self.filesystem.async_impl)
        """Otherwise it is a store of objects, which cannot rename, and whose `mv` globs its source."""

    def _copy(self, source: IO[bytes], target: IO[bytes]) -> None:
        while block := source.read(BLOCK):
            target.write(block)
            self._heartbeat()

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


FORMAT = 1
OWNER, BEST, METRICS = "mirror.json", "checkpoints/best.npz", "metrics.jsonl"
SIDE_FILES = {".DS_Store", "Thumbs.db", "lost+found", ".keep"}
ANSWER_SECONDS = 60.0
"""A store that is silent for so long counts as down."""
RETRY_SECONDS = 10.0
FETCHED_CHECKPOINTS = 2


class MirrorState(NamedTuple):
    steps: dict[int, str]
    owner: str | None
    has_best: bool
    has_files: bool

    @property
    def has_a_model(self) -> bool:
        return bool(self.steps) or self.has_best

    @property
    def is_taken(self) -> bool:
        """A first copy that never got as far as a model has nothing to lose."""
        return self.has_a_model or (self.has_files and not self.owner)


def stored_config(url: str) -> Config | None:
    with errors_named(url), tempfile.TemporaryDirectory() as folder:
        if not (content := Remote(url, lambda: None).read(MANIFEST)):
            return None
        Path(folder, MANIFEST).write_bytes(content)
        return RunFolder(folder).config


class Mirror:
    def __init__(self, url: str, run: RunFolder, heartbeat: Callable[[], None]) -> None:
        """`heartbeat` is called while this process waits for the store."""
        self.url = url
        self.run = run
        self.id = uuid.uuid4().hex
        self._heartbeat = heartbeat
        self._last_progress = time.monotonic()
        self._is_ours = False
        self._sent = dict[str, object]()
        self.failure: str | None = None
        """Of the last copy."""
        self._wanted = threading.Event()
        self._ending = threading.Event()

    def _connect(self) -> Remote:
        def on_progress() -> None:
            self._last_progress = time.monotonic()
            if threading.current_thread().name != "mirror":
                self._heartbeat()

        return Remote(self.url, on_progress)

    def _read_state(self) -> MirrorState:
        remote = self._connect()
        owner = json.loads(remote.read(OWNER) or "{}")
        check_format(owner.get("format", FORMAT), FORMAT, Path(OWNER))
        files = set(remote.names()) - SIDE_FILES
        checkpoints = remote.names("checkpoints") if "checkpoints" in files else []
        has_best = "best.npz" in checkpoints
        return MirrorState(by_step(checkpoints), owner.get("id"), has_best, bool(files))

    def _in_background(self, work: Callable[[], Any]) -> "Future[Any]":
        """On a thread that a silent store cannot keep the process alive by."""
        result: Future[Any] = Future()

        def run() -> None:
            try:
                result.set_result(work())
            except Exception as error:
                result.set_exception(error)

        threading.Thread(target=run, name="mirror", daemon=True).start()
        return result

    def _wait_for(self, result: "Future[Any]", max_seconds: float) -> Any:
        self._last_progress = began = time.monotonic()
        while not result.done():
            now = time.monotonic()
            if now - self._last_progress > ANSWER_SECONDS or now - began > max_seconds:
                raise TimeoutError(f"no answer in {now - began:.0f} s")
            self._heartbeat()
            time.sleep(0.02)
        return result.result()

    def catch_up(
        self, continue_learning: Continue, check_empty: bool, remembered: dict[str, Any] | None
    ) -> None:
        """Before the run folder is read: fetch what the mirror has that is newer. `remembered` is the
        progress of a state that an elastic job has in memory."""
        run = self.run
        url = self.url
        path = url.removeprefix("file://")
        if "://" not in path and run.path.resolve() == Path(path).resolve():
            raise UserError("The mirror is the run folder itself. Choose another --mirror.")
        run.continues("auto" if continue_learning else False, check_empty)
        own = remembered or run.checkpoints.read_progress()
        self.id = (own and own.get("mirror_id")) or self.id
        try:
            answer = self._in_background(self._read_state)
            state: MirrorState = self._wait_for(answer, ANSWER_SECONDS)
        except (ImportError, ValueError) as error:
            raise UserError(f"The mirror {url} cannot be used: {error}") from None
        except UserError:
            raise
        except Exception as error:  # Each file system has errors of its own.
            if continue_learning and not own:
                raise UserError(
                    f"The mirror {url} cannot be reached ({error}), and {run.path} holds no run, so "
                    "it is not known whether there is one to go on with. Try again; to start a new "
                    "run, leave out --continue_learning."
                ) from None
            warn(f"The mirror {url} cannot be reached ({error}). It is tried again at each save.")
            return
        if state.is_taken and not state.has_a_model:
            raise UserError(
                f"The mirror {url} holds files that are no run's, and could be overwritten. Give "
                "--mirror a new or empty folder."
            )
        if state.has_a_model and (not continue_learning or (own and state.owner != self.id)):
            resume = "" if own else "Add --continue_learning to go on with it, or "
            raise UserError(
                f"The mirror {url} already holds another run. {resume}{'c' if resume else 'C'}hoose "
                "another --mirror."
            )
        self._is_ours = state.has_a_model
        self.id = (state.has_a_model and state.owner) or self.id
        newest = max(run.checkpoints.steps(), default=-1)
        newer = [name for step, name in state.steps.items() if step > newest]
        if newer or (state.has_best and not run.checkpoints.any()):
            say(f"Fetching {[*newer, BEST][0]} from {url}")
            with errors_named(url):
                self._fetch(newer[:FETCHED_CHECKPOINTS])

    def _fetch(self, checkpoints: list[str]) -> None:
        """The step checkpoints come last, so a fetch that is cut off is done again."""
        remote = self._connect()
        home = self.run.path
        remote.get(MANIFEST, home / MANIFEST)
        with atomic_folder(home / "corpus") as folder:
            for name in remote.names("corpus"):
                remote.get(f"corpus/{name}", folder / name)
        for name in (METRICS, BEST):
            if posixpath.basename(name) in remote.names(posixpath.dirname(name)):
                remote.get(name, home / name)
        for name in checkpoints:
            remote.get(f"checkpoints/{name}", home / "checkpoints" / name)

    def _send(self, keep: int) -> None:
        """What has changed, with the newest checkpoint last."""
        if not (steps := self.run.checkpoints.steps()):
            return
        home = self.run.path
        state = self._read_state()
        remote = self._connect()
        if state.is_taken and state.owner != self.id and not self._is_ours:
            raise UserError(f"it holds {'another run' if state.has_a_model else 'other files'}")
        if state.owner != self.id:
            self._sent.clear()
            remote.put(OWNER, io.BytesIO(json.dumps({"format": FORMAT, "id": self.id}).encode()))
        self._is_ours = False
        step, newest = next(iter(steps.items()))
        for path in [*(home / "corpus").iterdir(), home / MANIFEST, home / METRICS, home / BEST]:
            if path.exists():
                self._send_file(remote, path)
        self._send_file(remote, newest)
        for name in [name for older, name in state.steps.items() if older < step][keep - 1 :]:
            remote.remove(f"checkpoints/{name}")

    def _send_file(self, remote: Remote, path: Path) -> None:
        name = path.relative_to(self.run.path).as_posix()
        facts = path.stat()
        if self._sent.get(name) != (stamp := (facts.st_mtime_ns, facts.st_size)):
            with path.open("rb") as source:
                remote.put(name, source)
            self._sent[name] = stamp

    def _sync_loop(self, keep: int) -> None:
        """Until the end, which gets one last try, whose failure is raised."""
        failing = False
        while not self._ending.is_set():
            self._wanted.wait(RETRY_SECONDS if failing else None)
            self._wanted.clear()
            try:
                self._send(keep)
            except Exception as error:
                if not failing and not self._ending.is_set():
                    warn(f"Copying to the mirror {self.url} failed ({error}). It is tried again.")
                failing = True
            else:
                if failing:
                    say(f"The mirror {self.url} has caught up.")
                failing = False
        self._send(keep)

    @contextmanager
    def copying(self, keep: int, max_seconds: float) -> Iterator[None]:
        """Copy after each save. At the end, wait up to `max_seconds` for the last one."""
        self.run.checkpoints.after_write = self._wanted.set
        done = self._in_background(lambda: self._sync_loop(keep))
        try:
            yield
        finally:
            self._ending.set()
            self._wanted.set()
            try:
                self._wait_for(done, max_seconds)
            except Exception as error:
                self.failure = (
                    f"The mirror {self.url} lacks the last checkpoint ({error}). Keep {self.run.path}: "
                    "the same command with --continue_learning copies it again."
                )
