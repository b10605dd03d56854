"""best.npz is only ever replaced by a better model, whatever became of the run in between."""

import dataclasses
import math
from typing import Any

from lm.console import say
from lm.parallel.replicas import on_each_device
from lm.runs.checkpoints import Arrays, Checkpoint, Checkpoints, as_model
from lm.tasks import task_of
from lm.tasks.choice import VALIDATED_WITH
from lm.training.kept import Kept
from lm.training.learner import Learner
from lm.training.progress import Progress


class Best:
    def __init__(self, learner: Learner, checkpoints: Checkpoints, kept: Kept) -> None:
        self.learner, self.checkpoints, self._kept = learner, checkpoints, kept
        self.validation: dict[str, Any] = {}
        """Its step and its result, under this job's settings."""
        self._settings = task_of(learner.config).validation_settings()

    @property
    def loss(self) -> float:
        return float(self.validation.get("loss", math.inf))

    @property
    def step(self) -> int:
        return int(self.validation.get("step", 0))

    def take_over(self) -> None:
        """Set the bar from the file itself. It may be newer than the checkpoint that the run goes on
        from, or have been measured in another way."""
        replicas, weights = self.learner.replicas, Arrays()

        def read() -> tuple[int, dict[str, Any]] | None:
            if not (found := self.checkpoints.read_best()):
                return None
            weights.update(found.weights)
            is_comparable = found.progress.get(VALIDATED_WITH) == self._settings
            return found.step, found.validation if is_comparable else {}

        if not (found := replicas.from_chief(read)):
            return
        step, validation = found
        if not validation:
            say("The best checkpoint was measured in another way, so it is validated again.")
            params = on_each_device(replicas.broadcast(weights), replicas)
            validation = {"step": step, **self.learner.task.validate(params)}
        self.validation = validation if math.isfinite(validation["loss"]) else {}

    def offer(self, progress: Progress) -> None:
        """The learner's present model, which has just been validated."""
        if (loss := progress.last_validation["loss"]) < self.loss:
            self.validation = progress.last_validation
            replicas = self.learner.replicas
            if replicas.is_chief or replicas.is_elastic:
                facts = {"best_loss": loss, VALIDATED_WITH: self._settings}
                model = as_model(self.learner.model_on_host())
                best = Checkpoint(dataclasses.asdict(progress) | facts, model)
                self._kept.best = best if replicas.is_elastic else None
                if replicas.is_chief:
                    self.checkpoints.save_best(best)
        progress.best_loss = self.loss if math.isfinite(self.loss) else None
