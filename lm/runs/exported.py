"""An export folder: what it holds, and opening it as a model."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from lm.config import Config
from lm.config.effects import is_of_task
from lm.config.overrides import explain
from lm.config.roles import EXPORTED, Names
from lm.config.settings import FIELDS, flatten
from lm.data.corpus.store import COUNTS
from lm.data.text.tokenizer import (
    INHERITED_FILTERS,
    PIECE_MODEL,
    UNK,
    WORD_FILTER,
    WORD_LIST,
    Tokenizer,
)
from lm.model.weights import HostParams
from lm.runs import folder
from lm.runs.checkpoints import SavedModel
from lm.runs.folder import RunFolder, StoredModel, upgraded
from lm.storage import (
    PARTIAL,
    checksum_matches,
    digest,
    read_versioned,
    sha256,
    with_checksum,
    write_json,
)
from lm.util import machine
from lm.util.errors import Damaged, UserError

FORMAT = 4
"""Format 2 adds classifiers. 3 has a filter in place of the list of words, and see `upgraded`.
4 adds the weights, the model's fingerprint, and a checksum of its checkpoint and of every format."""
MANIFEST = "export.json"
WEIGHTS = "model.safetensors"
README, SPARE_CARD = "README.md", "model-card.md"
"""The model card has the second name where the user has written or edited a file of the first."""
ONNX, ONNX_INT8 = "model.onnx", "model-int8.onnx"
MODEL_FILES = {
    "savedmodel": "savedmodel",
    "keras": "model.keras",
    "litert": "model.tflite",
    "litert_int8": "model-int8.tflite",
    "onnx": ONNX,
    "onnx_int8": ONNX_INT8,
    "sherpa_offline": "sherpa-offline.onnx",
    "sherpa_online": "sherpa-online.onnx",
}
TOKENIZER_FILES = ("tokenizer.json", PIECE_MODEL, WORD_FILTER, INHERITED_FILTERS, WORD_LIST)
CHECKED = (*MODEL_FILES.values(), WEIGHTS, *TOKENIZER_FILES, COUNTS, README, SPARE_CARD)
NAMES = (*CHECKED, folder.TUNED_WEIGHTS, MANIFEST)
"""All that an export may hold, with the manifest last."""
SWAP = f".export{PARTIAL}"
"""In the export folder during a swap. It holds `new`, `old`, and once the old files are out, `incoming`,
which lists the new ones."""


def _nested(values: Mapping[str, Any]) -> dict[str, Any]:
    groups: dict[str, Any] = {}
    for name, value in values.items():
        group, _, key = name.rpartition(".")
        (groups.setdefault(group, {}) if group else groups)[key] = value
    return groups


def _settings(config: Config, also: Iterable[str]) -> dict[str, Any]:
    values = Names(" ".join(also)).of(config, "json") | EXPORTED.of(config, "json")
    return _nested({k: v for k, v in values.items() if is_of_task(k, config.task)})


def files_in(path: Path) -> list[Path]:
    """Of a format, which is a file or a folder."""
    return [each for each in (path, *sorted(path.rglob("*"))) if each.is_file()]


def _checksum(path: Path) -> str:
    if path.is_file():
        return sha256(path)
    return digest({each.relative_to(path).as_posix(): sha256(each) for each in files_in(path)})


def fingerprint(config: Config, tokenizer: Tokenizer, weights: Mapping[str, NDArray[Any]]) -> str:
    """Of all that the formats are written from. Replacements count only by whether there are any, or a
    guess at one that was left out could be tested."""
    values = {
        k: hashlib.sha256(np.ascontiguousarray(v).data).hexdigest() for k, v in weights.items()
    }
    has_rules = bool(tokenizer.replacements)
    text = [tokenizer.kind, tokenizer.tokens, tokenizer.spoken.stored(), has_rules]
    return digest([values, text, config.model.model_dump(mode="json"), config.data.sentences])


def formats_of(model: str, path: Path) -> dict[str, str]:
    """The checksums of the undamaged formats in `path`, if that is an export of the model with this
    fingerprint."""
    with suppress(UserError):
        manifest = read_versioned(path / MANIFEST, FORMAT)[1]
        if manifest.get("model") == model and checksum_matches(manifest):
            found = {x: _checksum(path / x) for x in MODEL_FILES.values() if (path / x).exists()}
            return {x: found[x] for x in found if found[x] == manifest["sha256"].get(x)}
    return {}


def users_files(path: Path) -> list[str]:
    """The names in an export folder that an export would use, but whose files it must leave alone."""
    if not (path / README).exists():
        return []
    with suppress(UserError):
        checksums = read_versioned(path / MANIFEST, FORMAT)[1].get("sha256", {})
        if checksums.get(README) == _checksum(path / README):
            return []
    return [README]


def describe(
    work: Path,
    config: Config,
    source: "ModelFolder",
    tokenizer: Tokenizer,
    saved: StoredModel,
    state_size: int,
    more_settings: Iterable[str],
    model: str,
    kept: Mapping[str, str],
) -> None:
    """Write the tokenizer, its counts and the manifest beside the models. `model` is the fingerprint, and
    `kept` has the checksums of the formats that stay from an earlier export."""
    tokenizer.save(work)
    assert source.counts is not None
    source.counts.astype("<i8").tofile(work / COUNTS)
    manifest: dict[str, Any] = {
        "step": saved.step,
        "checkpoint": saved.checksum,
        "model": model,
        "vocab_size": len(tokenizer),
        "state_size": state_size,
        "eos_id": tokenizer.eos,
        "unk_id": tokenizer.index[UNK],
        "seen_once": source.seen_once,
        "validation": saved.validation,
        "config": _settings(config, more_settings),
        "sha256": {**kept, **{x: _checksum(work / x) for x in CHECKED if (work / x).exists()}},
    }
    if source.classes:
        manifest["classes"] = source.classes
    if parts := {k: v for k, v in source.fingerprints.items() if k.startswith("model.")}:
        manifest["parts"] = parts
    write_json(work / MANIFEST, FORMAT, with_checksum(manifest))


class ExportFolder:
    """The counts, and the manifest's config and checksums, are optional: the first release wrote none."""

    is_export = True

    def __init__(self, path: Path, origin: str | None = None) -> None:
        """`origin` is the archive or URL of which `path` is the cached copy."""
        self.path = path
        self.origin = origin
        self._version, self._manifest = read_versioned(path / MANIFEST, FORMAT)
        if "step" not in self._manifest or not checksum_matches(self._manifest):
            raise self._damaged(MANIFEST)
        self.step: int = self._manifest["step"]
        self.classes: list[str] = self._manifest.get("classes", [])
        self.checksums: dict[str, str] = self._manifest.get("sha256", {})
        self.seen_once: int = self._manifest.get("seen_once", 0)
        self.fingerprints: dict[str, Any] = self._manifest.get("parts", {})

    @staticmethod
    def at(logdir: str | None) -> "ExportFolder | None":
        """The export in a folder, in an archive or at a URL. None for any other folder."""
        if logdir and ("://" in logdir or Path(logdir).expanduser().is_file()):
            from lm.runs.download import cached_copy

            return ExportFolder(cached_copy(logdir), logdir)
        path = Path(logdir or "").expanduser()
        if logdir and (path / SWAP).exists() and not (path / MANIFEST).exists():
            raise Damaged(f"An export to {path} was killed, or is not yet complete. Export again.")
        found = logdir and (path / MANIFEST).is_file() and not (path / folder.MANIFEST).exists()
        return ExportFolder(path) if found else None

    def _damaged(self, name: str) -> Damaged:
        place = f"{name} of {self.origin}" if self.origin else self.path / name
        return Damaged(f"{place} is missing or damaged. Copy it again, or export again.")

    def checked(self, name: str) -> Path:
        path = self.path / name
        expected = self.checksums.get(name)
        if expected and not (path.is_file() and sha256(path) == expected):
            raise self._damaged(name)
        return path

    @cached_property
    def config(self) -> Config:
        """It may come from anyone, so only the settings of its use are taken from it."""
        settings = self._manifest.get("config", {})
        settings = flatten(upgraded(settings) if self._version < 3 else settings)
        others = FIELDS.keys() - {"data.text_field", "score.ngram"}
        kept = {k: v for k, v in settings.items() if k in EXPORTED or k not in others}
        try:
            return Config.model_validate(_nested(kept) | {"logdir": self.path})
        except ValidationError as error:
            raise Damaged(f"{self.path} is from a newer lstm-lm: {explain(error)}") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for name in TOKENIZER_FILES:
            self.checked(name)
        tokenizer = Tokenizer.load(self.path)
        if not tokenizer.has_its_pieces():
            raise self._damaged(PIECE_MODEL)
        return tokenizer

    @cached_property
    def counts(self) -> NDArray[np.int64] | None:
        """Of each token in training."""
        path = self.checked(COUNTS)
        return np.fromfile(path, "<i8") if path.exists() else None

    def as_run(self, purpose: str) -> NoReturn:
        raise UserError(f"{purpose} needs a run folder, and {self.path} is an export.")

    def onnx(self, int8: bool) -> StoredModel | None:
        """None if its weights are to run in TensorFlow. A folder that has only the int8 model needs no
        setting to use it."""
        kinds = ["onnx_int8"] if int8 else ["onnx", "onnx_int8"]
        names = [MODEL_FILES[x] for x in kinds if (self.path / MODEL_FILES[x]).exists()]
        has_weights = (self.path / WEIGHTS).exists()
        has_other_way = not int8 and has_weights and machine.installed("tensorflow")
        if has_other_way and not (names and machine.installed("onnxruntime")):
            return None
        machine.require("Running an export", "onnx", "onnxruntime")
        if not names:
            raise UserError(
                f"{self.origin or self.path} has no {MODEL_FILES[kinds[0]]}. Export again, with "
                f"{kinds[0]} in --export.formats."
            )
        return StoredModel(self.step, self.checked(names[0]), self._manifest.get("checkpoint"))

    def check_has_weights(self) -> None:
        if WEIGHTS not in self.checksums:
            raise UserError(
                f"{self.origin or self.path} is from before exports held {WEIGHTS}, which this needs. "
                "Use its run, or export that again."
            )

    def read_model(self) -> SavedModel:
        self.check_has_weights()
        from safetensors import SafetensorError
        from safetensors.numpy import load_file

        try:
            weights = HostParams(load_file(self.checked(WEIGHTS)))
        except SafetensorError:
            raise self._damaged(WEIGHTS) from None
        validation = self._manifest.get("validation", {}) | {"step": self.step}
        progress = {"step": self.step, "last_validation": validation}
        return SavedModel(progress, weights, self._manifest["checkpoint"])


ModelFolder = RunFolder | ExportFolder


def model_folder(address: str) -> ModelFolder:
    return ExportFolder.at(address) or RunFolder(address)
