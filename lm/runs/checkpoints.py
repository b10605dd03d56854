"""Checkpoints: one .npz file each, written atomically, with a checksum for every array."""

import json
import re
import zipfile
from collections.abc import Callable, Iterable
from concurrent import futures
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.model.weights import HostParams
from lm.storage import PARTIAL, atomic_file, check_format, digest, explain
from lm.util.console import warn
from lm.util.errors import Damaged, UserError

FORMAT = 1
Arrays = dict[str, NDArray[Any]]
Selection = Callable[[list[str]], dict[str, str]]
"""From a file's keys: those to read, under the names to give them."""


class Checkpoint(NamedTuple):
    progress: dict[str, Any]
    arrays: Arrays
    checksum: str = ""
    """Of one that was read: see `SavedModel`."""


class SavedModel(NamedTuple):
    progress: dict[str, Any]
    weights: HostParams
    checksum: str
    """Of the weights. A step's number does not tell a model: a run can reach it again."""
    is_best: bool = False

    @property
    def step(self) -> int:
        return int(self.progress["step"])

    @property
    def validation(self) -> dict[str, Any]:
        """Its own result, if training validated it."""
        last: dict[str, Any] = self.progress.get("last_validation", {})
        return last if last.get("step") == self.step else {}


def as_model(weights: HostParams) -> Arrays:
    """Under the keys of the weights to use, where those differ from the ones being trained."""
    return {f"model/{name}": value for name, value in weights.items()}


def weights_in(arrays: Arrays) -> HostParams:
    return HostParams({name: arrays[key] for name, key in _model_keys(list(arrays)).items()})


def _model_keys(keys: list[str]) -> dict[str, str]:
    """Each weight's key: under model/ if it is there, else under weights/."""
    scopes = ("weights/", "model/")
    return {key.removeprefix(x): key for x in scopes for key in keys if key.startswith(x)}


def _training_keys(keys: list[str]) -> dict[str, str]:
    return {key: key for key in keys if key != "progress" and not key.startswith("model/")}


def _read_file(path: Path, select: Selection) -> Checkpoint:
    with zipfile.ZipFile(path) as file:

        def array(key: str) -> NDArray[Any]:
            with file.open(f"{key}.npy") as member:
                value = np.lib.format.read_array(member, allow_pickle=False)
                if member.read():  # The checksum is compared only at the end.
                    raise ValueError(f"{key} has the wrong size")
            return value

        # The list of members has no checksum, and a wrong one would hide arrays.
        for member in file.infolist():
            file.open(member).close()
            if member.comment:
                raise ValueError("its list of arrays is cut short")
        progress = json.loads(array("progress").tobytes())
        check_format(progress.pop("format"), FORMAT, path)
        keys = [name.removesuffix(".npy") for name in file.namelist()]
        arrays = {name: array(key) for name, key in select(keys).items()}
        sums = {name: file.getinfo(f"{key}.npy").CRC for name, key in _model_keys(keys).items()}
        return Checkpoint(progress, arrays, digest(sums))


def _first_intact(paths: list[Path], select: Selection, warns: bool = True) -> Checkpoint | None:
    for path in paths:
        try:
            return _read_file(path, select)
        except (UserError, PermissionError, MemoryError):
            raise
        except Exception as error:  # zipfile and NumPy have a dozen ways to say so.
            if warns:
                warn(f"{path} is damaged ({error}), and is passed over.")
    return None


def _as_saved(found: Checkpoint, is_best: bool = False) -> SavedModel:
    return SavedModel(found.progress, HostParams(found.arrays), found.checksum, is_best)


def by_step(names: Iterable[str]) -> dict[int, str]:
    """Those that are step checkpoints, newest first."""
    matches = filter(None, (re.fullmatch(r"step-(\d+)\.npz", name) for name in names))
    return dict(sorted(((int(match[1]), match[0]) for match in matches), reverse=True))


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.best = folder / "best.npz"
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []
        self.after_write: Callable[[], None] = lambda: None

    def steps(self) -> dict[int, Path]:
        """Newest first."""
        found = by_step(path.name for path in self.folder.glob("*"))
        return {step: self.folder / name for step, name in found.items()}

    def any(self) -> bool:
        return self.best.exists() or bool(self.steps())

    def read_training_state(self) -> Checkpoint:
        if checkpoint := _first_intact(list(self.steps().values()), _training_keys):
            return checkpoint
        other_way = (
            ", or start a new run from best.npz with --load_model" if self.best.exists() else ""
        )
        raise Damaged(
            f"{self.folder} has no intact checkpoint to resume from. Restore one from a copy{other_way}."
        )

    def read_progress(self) -> dict[str, Any] | None:
        """Of the newest that is intact."""
        paths = [*self.steps().values(), *self.folder.glob(self.best.name)]
        found = _first_intact(paths, lambda _: {})
        return found and found.progress

    def read_best(self) -> SavedModel | None:
        found = _first_intact([self.best], _model_keys) if self.best.exists() else None
        return found and _as_saved(found, is_best=True)

    def read_latest(self) -> SavedModel | None:
        found = _first_intact(list(self.steps().values()), _model_keys)
        return found and _as_saved(found)

    def read_unvalidated(self, after: int) -> SavedModel | None:
        """The latest, if it is of a later step and training did not validate it."""
        paths = [path for step, path in self.steps().items() if step > after]
        newest = _first_intact(paths, lambda _: {}, warns=False)
        if newest and _as_saved(newest).validation:
            return None
        found = _first_intact(paths, _model_keys)
        return _as_saved(found) if found and not _as_saved(found).validation else None

    def _write(self, name: str, checkpoint: Checkpoint, keep: int | None) -> None:
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(f"*{PARTIAL}"):
            leftover.unlink()
        progress = json.dumps({"format": FORMAT, **checkpoint.progress}).encode()
        arrays: dict[str, Any] = {"progress": np.frombuffer(progress, np.uint8)}
        arrays |= checkpoint.arrays
        with atomic_file(self.folder / name) as out:
            np.savez(out, **arrays)
        if keep:  # A later step can only be a damaged one, which must not push out an intact one.
            saved = checkpoint.progress["step"]
            earlier = [path for step, path in self.steps().items() if step <= saved]
            for path in earlier[keep:]:
                path.unlink()
        self.after_write()

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Write in the background. The arrays must be copies that nothing else changes."""
        name = f"step-{checkpoint.progress['step']:08}.npz"
        self._pending.append(self._writer.submit(self._write, name, checkpoint, keep))

    def save_best(self, checkpoint: Checkpoint) -> None:
        self._pending.append(self._writer.submit(self._write, self.best.name, checkpoint, None))

    def wait_quietly(self) -> None:
        """For when something else has gone wrong, or all has been told already."""
        futures.wait(self._pending)

    def wait(self, leave: int = 0) -> None:
        """Until at most `leave` writes are unfinished. Raises what went wrong in finished ones."""
        while self._pending and (len(self._pending) > leave or self._pending[0].done()):
            try:
                self._pending.pop(0).result()
            except OSError as error:
                raise UserError(
                    f"Could not write a checkpoint in {self.folder}: {explain(error)} The earlier "
                    "ones are intact, and --continue_learning resumes from them."
                ) from None
