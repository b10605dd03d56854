"""A run folder. It holds all that is needed to use the model, by relative paths."""

from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Literal

from filelock import FileLock, Timeout
from pydantic import ValidationError

from lm.config import Config
from lm.config.merge import HARDWARE
from lm.config.overrides import explain, flatten
from lm.corpus.store import Corpus
from lm.errors import UserError
from lm.runs.checkpoints import Checkpoints
from lm.storage import PARTIAL, atomic_folder, read_json, write_json

FORMAT = 1
MANIFEST = "run.json"
LOCK = ".lock"
Continue = bool | Literal["auto"]
# A checkpoint's arrays follow these, so a run cannot be continued with other values.
FIXED_ON_RESUME = ("model.", "optimizer.kind", "optimizer.freeze", "averaging.kind")


class RunFolder:
    def __init__(self, path: str | Path | None) -> None:
        if not path:
            raise UserError("No run folder was given. Set --logdir.")
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = self.path / "metrics.jsonl"

    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @property
    def config(self) -> Config:
        """As it was trained, with this folder as logdir and without the trainer's hardware."""
        if not self.exists():
            why = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} is not a run folder: it {why}. Give a training's logdir.")
        settings = read_json(self.path / MANIFEST, FORMAT)["config"]
        settings = {name: value for name, value in settings.items() if name not in HARDWARE}
        try:
            return Config.model_validate(settings | {"logdir": self.path})
        except ValidationError as error:
            raise UserError(
                f"{self.path / MANIFEST} is damaged or from a newer lstm-lm: {explain(error)}"
            ) from None

    @cached_property
    def corpus(self) -> Corpus:
        if not (self.path / "corpus").is_dir():
            raise UserError(f"{self.path} has no corpus folder. Copy the run folder whole.")
        return Corpus(self.path / "corpus")

    @contextmanager
    def locked(self) -> Iterator[None]:
        self.path.mkdir(parents=True, exist_ok=True)
        lock = FileLock(self.path / LOCK)
        try:
            lock.acquire(timeout=0)
        except Timeout:
            raise UserError(
                f"Another job is training in {self.path}. Wait for it, or choose another --logdir."
            ) from None
        try:
            yield
        finally:
            lock.release()

    def resumes(self, continue_learning: Continue, check_empty: bool = True) -> bool:
        """Whether training goes on from a checkpoint here. Refuses what would overwrite anything."""
        if self.path.is_file():
            raise UserError(f"logdir {self.path} is a file. Choose another --logdir.")
        if self.exists():
            if not continue_learning:
                raise UserError(
                    f"{self.path} already holds a run. Add --continue_learning to go on with it, "
                    "or choose another --logdir."
                )
            return bool(self.checkpoints.steps())
        if continue_learning is True:
            raise UserError(
                f"{self.path} holds no run to continue. Check --logdir; "
                "--continue_learning=auto starts one if there is none."
            )
        others = [p for p in self.path.glob("*") if p.name != LOCK and p.suffix != PARTIAL]
        ours = {"corpus", "checkpoints", self.metrics.name} & {path.name for path in others}
        if others and (check_empty or ours):
            allow = "" if ours else ", or add --no_dir_check"
            raise UserError(
                f"{self.path} is not empty, and holds no run for --continue_learning to go on "
                f"with. Choose another --logdir{allow}."
            )
        return False

    def check_unchanged(self, config: Config, corpus: Corpus) -> list[str]:
        """Refuse to continue on another model or corpus. Returns the settings that may and do differ."""
        advice = (
            "To start a new run from this one's weights, use --load_model and another --logdir."
        )
        before, now = flatten(self.config.model_dump()), flatten(config.model_dump())
        changes = {
            key: f"{key} was {before[key]}, is {now[key]}"
            for key in now
            if before[key] != now[key] and key not in (*HARDWARE, "logdir")
        }
        if fixed := [change for key, change in changes.items() if key.startswith(FIXED_ON_RESUME)]:
            raise UserError(
                f"The model or its optimizer has changed since {self.path} was saved: "
                f"{'; '.join(fixed)}. Restore the old settings. {advice}"
            )
        if self.corpus.fingerprint != corpus.fingerprint:
            raise UserError(
                f"The corpus or its tokenizer has changed since {self.path} was saved. "
                f"Point --data_root at the same text. {advice}"
            )
        return list(changes.values())

    def write_config(self, config: Config) -> None:
        write_json(self.path / MANIFEST, FORMAT, {"config": config.model_dump(mode="json")})

    def create(self, config: Config, corpus: Corpus) -> None:
        self.write_config(config)
        with atomic_folder(self.path / "corpus") as folder:
            corpus.copy_for_evaluation(folder)
