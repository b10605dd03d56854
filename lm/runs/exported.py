"""An export folder, opened as a model."""

import hashlib
from collections.abc import Iterable, Mapping
from contextlib import suppress
from functools import cached_property
from pathlib import Path
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray
from pydantic import ValidationError

from lm import packages
from lm.config import Config
from lm.config.effects import is_of_task
from lm.config.overrides import explain, flatten
from lm.config.settings import named
from lm.data.corpus.store import COUNTS, Corpus
from lm.data.text.tokenizer import PIECE_MODEL, UNK, WORD_FILTER, WORD_LIST, Tokenizer
from lm.errors import Damaged, UserError
from lm.runs import folder
from lm.runs.folder import RunFolder, Stored
from lm.runs.upgrade import upgraded
from lm.setting import Is
from lm.storage import PARTIAL, digest, read_versioned, seal_holds, sealed, sha256, write_json

FORMAT = 4
"""Format 2 adds classifiers. 3 has a filter in place of the list of words, and see `upgraded`.
4 adds the model's fingerprint, and a checksum of its checkpoint and of every format."""
MANIFEST = "export.json"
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
TOKENIZER_FILES = ("tokenizer.json", PIECE_MODEL, WORD_FILTER, WORD_LIST)
NAMES = (*MODEL_FILES.values(), *TOKENIZER_FILES, COUNTS, folder.TUNED_WEIGHTS, MANIFEST)
"""All that an export may hold, with the manifest last."""
SWAP = f".export{PARTIAL}"
"""In the export folder during a swap. It holds `new`, `old`, and once the old files are out, `incoming`,
which lists the new ones."""


def _settings(config: Config, also: Iterable[str]) -> dict[str, Any]:
    """An export is handed on, so it holds only those that its use needs, and no path."""
    values, kept = flatten(config.model_dump(mode="json")), dict[str, Any]()
    for name in [*(x for x in named(Is.EXPORTED, config) if is_of_task(x, config.task)), *also]:
        group, _, key = name.rpartition(".")
        (kept.setdefault(group, {}) if group else kept)[key] = values[name]
    return kept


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
    text = [
        tokenizer.kind,
        tokenizer.tokens,
        tokenizer.spoken.stored(),
        bool(tokenizer.replacements),
    ]
    return digest([values, text, config.model.model_dump(mode="json"), config.data.sentences])


def formats_of(model: str, path: Path) -> dict[str, str]:
    """The checksums of the undamaged formats in `path`, if that is an export of the model with this
    fingerprint."""
    with suppress(UserError):
        manifest = read_versioned(path / MANIFEST, FORMAT)[1]
        if manifest.get("model") == model and seal_holds(manifest):
            found = {x: _checksum(path / x) for x in MODEL_FILES.values() if (path / x).exists()}
            return {x: found[x] for x in found if found[x] == manifest["sha256"].get(x)}
    return {}


def describe(
    work: Path,
    config: Config,
    corpus: Corpus,
    tokenizer: Tokenizer,
    saved: Stored,
    state_size: int,
    more_settings: Iterable[str],
    model: str,
    kept: Mapping[str, str],
) -> None:
    """Write the tokenizer, its counts and the manifest beside the models. `model` is the fingerprint, and
    `kept` has the checksums of the formats that stay from an earlier export."""
    tokenizer.save(work)
    corpus.counts.astype("<i8").tofile(work / COUNTS)
    names = (*TOKENIZER_FILES, COUNTS, *MODEL_FILES.values())
    manifest = {
        "step": saved.step,
        "checkpoint": saved.checksum,
        "model": model,
        "vocab_size": len(tokenizer),
        "state_size": state_size,
        "eos_id": tokenizer.eos,
        "unk_id": tokenizer.index[UNK],
        "config": _settings(config, more_settings),
        "sha256": {**kept, **{x: _checksum(work / x) for x in names if (work / x).exists()}},
    }
    more = {"classes": corpus.classes} if corpus.classes else {}
    write_json(work / MANIFEST, FORMAT, sealed(manifest | more))


class ExportFolder:
    """The counts, and the manifest's config and checksums, are optional: the first release wrote none."""

    is_export = True

    def __init__(self, path: Path) -> None:
        self.path = path
        self._version, self._manifest = read_versioned(path / MANIFEST, FORMAT)
        if "step" not in self._manifest or not seal_holds(self._manifest):
            raise self._damaged(MANIFEST)
        self.step: int = self._manifest["step"]
        self.classes: list[str] = self._manifest.get("classes", [])

    @staticmethod
    def at(logdir: str | None) -> "ExportFolder | None":
        path = Path(logdir or "").expanduser()
        if logdir and (path / SWAP).exists() and not (path / MANIFEST).exists():
            raise Damaged(f"An export to {path} was killed, or is not yet complete. Export again.")
        found = logdir and (path / MANIFEST).is_file() and not (path / folder.MANIFEST).exists()
        return ExportFolder(path) if found else None

    def _damaged(self, name: str) -> Damaged:
        return Damaged(f"{self.path / name} is missing or damaged. Copy it again, or export again.")

    def _checked(self, name: str) -> Path:
        path, expected = self.path / name, self._manifest.get("sha256", {}).get(name)
        if expected and not (path.is_file() and sha256(path) == expected):
            raise self._damaged(name)
        return path

    @cached_property
    def config(self) -> Config:
        settings = self._manifest.get("config", {})
        try:
            settings = upgraded(settings) if self._version < 3 else settings
            return Config.model_validate(settings | {"logdir": self.path})
        except ValidationError as error:
            raise Damaged(f"{self.path} is from a newer lstm-lm: {explain(error)}") from None

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for name in TOKENIZER_FILES:
            self._checked(name)
        tokenizer = Tokenizer.load(self.path)
        if not tokenizer.has_its_pieces():
            raise self._damaged(PIECE_MODEL)
        return tokenizer

    @cached_property
    def counts(self) -> NDArray[np.int64] | None:
        """Of each token in training."""
        path = self._checked(COUNTS)
        return np.fromfile(path, "<i8") if path.exists() else None

    def as_run(self, purpose: str) -> NoReturn:
        raise UserError(f"{purpose} needs a run folder, and {self.path} is an export.")

    def stored(self, config: Config) -> Stored:
        """A folder that has only the int8 model needs no setting to use it."""
        packages.require("Running an export", "onnx", "onnxruntime")
        kinds = ["onnx_int8"] if config.use_int8 else ["onnx", "onnx_int8"]
        for kind in kinds:
            if (self.path / MODEL_FILES[kind]).exists():
                path = self._checked(MODEL_FILES[kind])
                return Stored(self.step, path, self._manifest.get("checkpoint"))
        raise UserError(
            f"{self.path} has no {MODEL_FILES[kinds[0]]}. Export again, with {kinds[0]} in --export.formats."
        )


ModelFolder = RunFolder | ExportFolder
