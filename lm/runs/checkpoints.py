"""Checkpoints: one .npz file each, written atomically, with a checksum for every array."""

import json
import re
import zipfile
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.console import warn
from lm.errors import UserError
from lm.spec.params import HostParams
from lm.storage import PARTIAL, atomic_file, check_format

FORMAT = 1
BEST = "best.npz"
Arrays = dict[str, NDArray[Any]]
DAMAGE = (zipfile.BadZipFile, ValueError, EOFError, KeyError, OSError, NotImplementedError)


class Checkpoint(NamedTuple):
    progress: dict[str, Any]
    arrays: Arrays


class SavedModel(NamedTuple):
    progress: dict[str, Any]
    weights: HostParams


def as_model(weights: HostParams) -> Arrays:
    """Under the keys of the weights to use, where those differ from the ones being trained."""
    return {f"model/{name}": value for name, value in weights.items()}


def weights_in(arrays: Arrays) -> HostParams:
    return HostParams({name: arrays[key] for name, key in _model_names(list(arrays)).items()})


def _model_names(names: list[str]) -> dict[str, str]:
    """Each weight's key: under model/ if it is there, else under weights/."""
    return {
        name.removeprefix(prefix): name
        for prefix in ("weights/", "model/")
        for name in names
        if name.startswith(prefix)
    }


def _training_names(names: list[str]) -> dict[str, str]:
    return {name: name for name in names if name != "progress" and not name.startswith("model/")}


class Checkpoints:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self._writer = ThreadPoolExecutor(1)
        self._pending: list[Future[None]] = []

    def steps(self) -> dict[int, Path]:
        """Newest first."""
        matches = (re.fullmatch(r"step-(\d+)\.npz", path.name) for path in self.folder.glob("*"))
        found = {int(match[1]): self.folder / match[0] for match in matches if match}
        return dict(sorted(found.items(), reverse=True))

    def _read(self, paths: list[Path], select: Callable[[list[str]], dict[str, str]]) -> Checkpoint:
        for path in paths:
            try:
                with (
                    path.open("rb") as stream,
                    np.lib.npyio.NpzFile(stream, allow_pickle=False) as file,
                ):
                    progress = json.loads(file["progress"].tobytes())
                    check_format(progress.pop("format"), FORMAT, path)
                    return Checkpoint(progress, {k: file[v] for k, v in select(file.files).items()})
            except DAMAGE as error:
                warn(f"{path} is damaged ({error}); trying the checkpoint before it.")
        raise UserError(
            f"{self.folder} has no {'whole ' * bool(paths)}checkpoint. Train until one is saved, "
            "or restore one from a copy."
        )

    def read_training_state(self) -> Checkpoint:
        return self._read(list(self.steps().values()), _training_names)

    def read_model(self, best: bool) -> SavedModel:
        paths = [*self.folder.glob(BEST), *self.steps().values()]
        progress, arrays = self._read(
            paths if best else [*self.steps().values()] or paths, _model_names
        )
        return SavedModel(progress, HostParams(arrays))

    def _write(self, name: str, checkpoint: Checkpoint, keep: int | None) -> None:
        self.folder.mkdir(exist_ok=True)
        for leftover in self.folder.glob(f"*{PARTIAL}"):
            leftover.unlink()
        progress = json.dumps({"format": FORMAT, **checkpoint.progress}).encode()
        arrays: dict[str, Any] = {
            "progress": np.frombuffer(progress, np.uint8),
            **checkpoint.arrays,
        }
        with atomic_file(self.folder / name) as out:
            np.savez(out, **arrays)
        if keep:  # A later step can only be a damaged one, which must not push out a whole one.
            earlier = [
                path for step, path in self.steps().items() if step <= checkpoint.progress["step"]
            ]
            for path in earlier[keep:]:
                path.unlink()

    def save(self, checkpoint: Checkpoint, keep: int) -> None:
        """Write in the background. The arrays must be copies that nothing else changes."""
        name = f"step-{checkpoint.progress['step']:08}.npz"
        self._pending.append(self._writer.submit(self._write, name, checkpoint, keep))

    def save_best(self, checkpoint: Checkpoint) -> None:
        self._pending.append(self._writer.submit(self._write, BEST, checkpoint, None))

    def wait(self, leave: int = 0) -> None:
        """Until at most `leave` writes are unfinished. Raises what went wrong in finished ones."""
        while self._pending and (len(self._pending) > leave or self._pending[0].done()):
            try:
                self._pending.pop(0).result()
            except OSError as error:
                raise UserError(
                    f"Could not write a checkpoint in {self.folder}: {error.strerror}. The earlier "
                    "ones are whole. Free some space, then add --continue_learning."
                ) from None
