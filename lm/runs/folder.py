"""A run folder. It holds all that is needed to use the model, by relative paths."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import cached_property
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray
from pydantic import ValidationError

from lm.config import Config
from lm.config.overrides import explain, without_secrets
from lm.config.roles import UNSTORED, is_fixed
from lm.config.settings import LEGACY_SPLITS, flatten
from lm.data.corpus.store import Corpus
from lm.data.text.tokenizer import OPENSEQ2SEQ_REPLACEMENTS, Tokenizer
from lm.runs import metrics
from lm.runs.checkpoints import Checkpoints, SavedModel
from lm.storage import (
    PARTIAL,
    atomic_folder,
    checksum_matches,
    read_json,
    read_versioned,
    with_checksum,
    write_json,
)
from lm.util.console import warn
from lm.util.errors import Damaged, UserError

# A run folder or an export lists every setting, so an older one's pass through here as they are read.


LEGACY_WEIGHTS = {
    **dict.fromkeys(["lm_weight", "graph_weight"], 1.0),
    **dict.fromkeys(["length_bonus", "unknown_penalty", "ngram_weight", "frequency_discount"], 0.0),
}


def upgraded(settings: dict[str, Any]) -> dict[str, Any]:
    """From run.json's format 1 and export.json's 1 and 2, which stored these defaults as if chosen."""
    score = {k: v for k, v in settings.get("score", {}).items() if v != LEGACY_WEIGHTS.get(k)}
    score["format"] = "table" if score.get("format") == "table" else None
    best: bool | str = True
    replacements = settings.get("tokenizer", {}).get("replacements")
    if replacements == list(map(list, OPENSEQ2SEQ_REPLACEMENTS)):
        best = "always" if settings.get("restore_best_checkpoint") else False
    return settings | {"score": score, "restore_best_checkpoint": best}


def with_legacy_splits(settings: dict[str, Any]) -> dict[str, Any]:
    """From run.json's formats 1 and 2, so that the corpus can be prepared again as it was."""
    return settings | {"data": settings.get("data", {}) | LEGACY_SPLITS}


FORMAT = 3
"""`upgraded` reads the earlier ones. Format 3 adds the fingerprints of a user's parts."""
MANIFEST = "run.json"
LOCK = ".lock"
TUNED_WEIGHTS = "rescoring.json"
NAMES = (
    *(MANIFEST, LOCK, "corpus", "checkpoints", "export", "logs", "tensorboard", "report.html"),
    *("metrics.jsonl", "tuning.json", "choice.json", TUNED_WEIGHTS, "mirror.json"),
)
Continue = bool | Literal["auto"]
RESTORE_CORPUS = (
    "Keep that folder, which holds the model's tokenizer. Restore the file from a copy, or run the "
    "training command with --continue_learning, which writes it again from the same text."
)


class StoredModel(NamedTuple):
    """The model that a folder holds: a checkpoint's weights, or an ONNX file."""

    step: int
    model: Mapping[str, Any] | Path
    checksum: str | None = None
    """Of the checkpoint's weights, where it is known."""
    validation: Mapping[str, Any] = {}
    """Its result, if it was validated."""


class RunFolder:
    is_export = False

    def __init__(self, path: str | Path | None) -> None:
        if not path:
            raise UserError("No run folder was given. Set --logdir.")
        if "://" in str(path):
            raise UserError(
                f"A run needs a local folder, and {path} is a URL. To keep a copy there, give --mirror."
            )
        self.path = Path(path).expanduser()
        self.checkpoints = Checkpoints(self.path / "checkpoints")
        self.metrics = self.path / "metrics.jsonl"
        self.tuning = self.path / "tuning.json"
        self.choice = self.path / "choice.json"

    def exists(self) -> bool:
        return (self.path / MANIFEST).is_file()

    @cached_property
    def config(self) -> Config:
        """As it was trained, with this folder as logdir and without the hardware of its training."""
        path = self.path / MANIFEST
        if not self.exists():
            if self.checkpoints.any():
                raise Damaged(
                    f"{path} is missing. Restore it from a copy: the checkpoints need it."
                )
            why = f"has no {MANIFEST}" if self.path.exists() else "does not exist"
            raise UserError(f"{self.path} is not a run folder: it {why}. Give a training's logdir.")
        version, content = read_versioned(path, FORMAT)
        if not isinstance(content.get("config"), dict):
            raise Damaged(f"{path} is damaged: it holds no settings.")
        if not checksum_matches(content):
            warn(
                f"{path} was edited or damaged after it was written. Its settings are used as they are."
            )
        settings = {name: x for name, x in content["config"].items() if name not in UNSTORED}
        try:
            settings = upgraded(settings) if version < 2 else settings
            settings = with_legacy_splits(settings) if version < 3 else settings
            return Config.model_validate(settings | {"logdir": self.path})
        except (AttributeError, TypeError):
            raise Damaged(f"{path} is damaged.") from None
        except ValidationError as error:
            raise Damaged(f"{path} is damaged or from a newer lstm-lm: {explain(error)}") from None

    @property
    def fingerprints(self) -> dict[str, Any]:
        """Of the user's parts that it was trained with, by the setting that names each."""
        return dict(read_json(self.path / MANIFEST, FORMAT).get("parts", {}))

    @cached_property
    def corpus(self) -> Corpus:
        if not (self.path / "corpus").is_dir():
            raise Damaged(f"{self.path / 'corpus'} is missing. Copy the run folder whole.")
        return Corpus(self.path / "corpus", RESTORE_CORPUS)

    @property
    def counts(self) -> NDArray[np.int64]:
        """Of each token in training."""
        return self.corpus.counts

    @property
    def tokenizer(self) -> Tokenizer:
        return self.corpus.tokenizer

    @property
    def classes(self) -> list[str]:
        return self.corpus.classes

    @property
    def seen_once(self) -> int:
        return self.corpus.seen_once

    def as_run(self, purpose: str) -> "RunFolder":
        return self

    def read_model(self, best: bool) -> SavedModel:
        """The best checkpoint's or the latest one's; with a warning, whichever there is."""
        checkpoints = self.checkpoints
        if best and (found := checkpoints.read_best()):
            return found
        found = checkpoints.read_latest() or (None if best else checkpoints.read_best())
        if not found:
            state = "Every checkpoint is damaged" if checkpoints.any() else "There is no checkpoint"
            raise Damaged(
                f"{state} in {checkpoints.folder}. Restore one from a copy, or train again."
            )
        step = found.progress["step"]
        reached = max((record["step"] for record in metrics.read(self.metrics)), default=step)
        if best and found.progress.get("best_loss") is not None:
            warn(f"{checkpoints.best} is missing or damaged; using the checkpoint of step {step}.")
        elif not best and step not in checkpoints.steps():
            warn(
                f"{checkpoints.folder} has no intact step checkpoint; using best.npz, of step {step}."
            )
        elif reached > step:
            warn(
                f"The run reached step {reached}, but its newest intact checkpoint is of step {step}."
            )
        return found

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

    def continues(self, continue_learning: Continue, check_empty: bool = True) -> bool:
        """Whether training goes on with a model that is here. Refuses what would overwrite one."""
        if self.path.is_file():
            raise UserError(f"logdir {self.path} is a file. Choose another --logdir.")
        if self.checkpoints.any():
            _ = self.config
        if self.exists():
            # A start that failed before it saved anything has left nothing to lose.
            results = [self.path / name for name in ("export", "report.html")]
            if not continue_learning and (self.checkpoints.any() or any(map(Path.exists, results))):
                raise UserError(
                    f"{self.path} already holds a run. Add --continue_learning to go on with it, "
                    "or choose another --logdir."
                )
            return self.checkpoints.any()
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

    def _has_corpus(self, corpus: Corpus) -> bool:
        """By its manifest; if that is damaged, by the tokenizer, which is what the model needs."""
        try:
            return self.corpus.fingerprint == corpus.fingerprint
        except Damaged:
            stored, ours = (x / "tokenizer.json" for x in (self.path / "corpus", corpus.folder))
            if stored.exists() and stored.read_bytes() == ours.read_bytes():
                return True
            raise

    def check_unchanged(self, config: Config, corpus: Corpus) -> dict[str, str]:
        """Refuse to continue on another model or corpus. Returns the settings that may and do differ."""
        advice = (
            "To start a new run from this one's weights, use --load_model and another --logdir."
        )
        before, now = (flatten(without_secrets(x).model_dump()) for x in (self.config, config))
        changed = (key for key in now if before.get(key) != now[key] and key not in UNSTORED)
        changes = {key: f"{key} was {before.get(key)}, is {now[key]}" for key in changed}
        if fixed := [change for key, change in changes.items() if is_fixed(key, config)]:
            raise UserError(
                f"The model or its optimizer has changed since {self.path} was saved: "
                f"{'; '.join(fixed)}. Restore the old settings, or leave out --config_file to take "
                f"the run's own. {advice}"
            )
        if not self._has_corpus(corpus):
            raise UserError(
                f"The corpus or its tokenizer has changed since {self.path} was saved. "
                f"Point --data_root at the same text. {advice}"
            )
        return changes

    def write(
        self, config: Config, corpus: Corpus, fingerprints: Mapping[str, Any] | None = None
    ) -> None:
        """The settings, and the copy of the corpus unless it is there and intact."""
        settings = without_secrets(config).model_dump(mode="json")
        parts = {"parts": fingerprints} if fingerprints else {}
        write_json(self.path / MANIFEST, FORMAT, with_checksum({"config": settings, **parts}))
        stored = Corpus.if_intact(self.path / "corpus")
        if stored and stored.fingerprint == corpus.fingerprint:
            stored.copy_oov_tokens(corpus)
            return
        if self.checkpoints.any() and (self.path / "corpus").exists():
            warn(f"{self.path / 'corpus'} was damaged, and is written again.")
        with atomic_folder(self.path / "corpus") as folder:
            corpus.copy_for_evaluation(folder)
