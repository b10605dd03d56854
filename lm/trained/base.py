"""A trained model, opened from a run folder or an export. Every use goes through this."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Iterator, Mapping, Set
from contextlib import contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Self, cast

from lm.config import Config
from lm.config.overrides import override
from lm.inference.engines import Engine
from lm.model.spec import ModelSpec
from lm.runs import metrics
from lm.runs.exported import ExportFolder, ModelFolder
from lm.runs.folder import RunFolder, StoredModel
from lm.trained.arguments import checked
from lm.util import machine
from lm.util.errors import UserError
from lm.util.framework import exact_float32
from lm.util.tensors import Params

if TYPE_CHECKING:
    from lm.inference.checkpoint_engine import CheckpointEngine
    from lm.parallel.replicas import Replicas


class OpenModel(ABC):
    """Nothing is loaded until it is needed, so that a mistake in the input is told at once."""

    noun: ClassVar[str]
    modes: ClassVar[Set[str]]
    """Those that can use it."""
    other_uses: ClassVar[str]
    """Advice for whoever took it for another task's model."""

    def __init__(
        self, config: Config, folder: ModelFolder, refusal: UserError | None = None
    ) -> None:
        """`refusal` is why its weights may not run in TensorFlow. An export's ONNX model needs no trust."""
        self.config = config
        self.folder = folder
        self._tokenizer = folder.tokenizer
        self._saved: StoredModel | None = None
        self.refusal = refusal

    @abstractmethod
    def _from_checkpoint(self, weights: Mapping[str, Any], device: str) -> CheckpointEngine: ...

    @abstractmethod
    def infer_lines(self, prompt: str | None, input: str | Path | None) -> Iterator[str]:
        """What `--mode=infer` prints."""

    @abstractmethod
    def evaluate(self, split: str = "valid", *, input: str | Path | None = None) -> dict[str, Any]:
        """As `--mode=eval`: on a held-out split, or on the file `input`."""

    @checked
    def export(self, folder: str | Path | None = None, **settings: Any) -> dict[str, Any]:
        """As `--mode=export`, with `export.*` as keywords. Returns each format's path, size and check."""
        config = self._with("export", settings | ({"folder": str(folder)} if folder else {}))
        machine.require_tensorflow("Exports")
        from lm.export.writing import export

        saved = self._checkpoint()
        engine = self._from_checkpoint(self._weights, "/CPU:0")
        if "loss" not in saved.validation and isinstance(self.folder, RunFolder):
            from lm.tasks.choice import short_validation

            saved = saved._replace(validation=short_validation(self.folder, config, engine.params))
        return export(config, self.folder, engine, saved)

    def loaded(self) -> Self:
        _ = self._engine
        return self

    def _with(self, group: str, settings: Mapping[str, Any]) -> Config:
        given = {k: v for k, v in settings.items() if v is not None}
        plain = {k: str(v) if isinstance(v, Path) else v for k, v in given.items()}
        return override(self.config, {f"{group}.{name}": value for name, value in plain.items()})

    @cached_property
    def _onnx(self) -> StoredModel | None:
        if isinstance(self.folder, ExportFolder):
            return self.folder.onnx(self.config.use_int8)
        return None

    @property
    def _stored(self) -> StoredModel:
        """The model that `_engine` runs."""
        return self._onnx or self._checkpoint()

    def _checkpoint(self, replicas: Replicas | None = None) -> StoredModel:
        """The weights, read once. `replicas` validate a checkpoint, if that is needed to choose one."""
        if self.refusal:
            raise self.refusal
        if not self._saved:
            from lm.tasks.choice import for_use

            saved = for_use(self.folder, self.config, self.config.restore_best_checkpoint, replicas)
            self._saved = StoredModel(saved.step, saved.weights, saved.checksum, saved.validation)
        return self._saved

    @property
    def _weights(self) -> Mapping[str, Any]:
        return cast(Mapping[str, Any], self._checkpoint().model)

    @cached_property
    def _engine(self) -> Engine:
        if self._onnx:
            from lm.inference.onnx_engine import OnnxEngine

            path = cast(Path, self._onnx.model)
            return OnnxEngine(path, self._tokenizer, self.config.data.sentences)
        if self.config.use_int8:
            raise UserError(
                f"int8 is for an export folder, such as {self.folder.path / 'export'}, and this is a run's."
            )
        from lm.parallel import devices

        device = devices.for_local_rank(self.config, 0, 1)[0]  # Before TensorFlow runs anything.
        engine = self._from_checkpoint(self._weights, device)
        self._saved = self._checkpoint()._replace(model=engine.params)  # The host's copy can go.
        return engine

    @contextmanager
    def _on_replicas(
        self, config: Config, spec: ModelSpec
    ) -> Iterator[tuple[Replicas, list[Params]]]:
        from lm.parallel.replicas import replicate
        from lm.parallel.start import start

        with start(config) as replicas, exact_float32():
            # Only now: choosing a checkpoint may run TensorFlow, which fixes its devices.
            saved = self._checkpoint(replicas)
            spec.check_fits(self._weights)
            params = replicate(self._weights, replicas)
            self._saved = saved._replace(model=params[0])
            yield replicas, params

    def _evaluated(
        self, result: dict[str, Any], replicas: Replicas, is_the_test: bool
    ) -> dict[str, Any]:
        if is_the_test and replicas.is_chief:
            with suppress(OSError):  # A run folder may be read-only.
                record = {"step": self._stored.step, **result}
                metrics.append(self.folder.as_run("").metrics, record)
        return result | {"rank": replicas.rank}
