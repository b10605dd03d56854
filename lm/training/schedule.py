"""What is decided between steps: the learning rate, when to validate, and what validations lead to."""

import math
from collections.abc import Iterator
from dataclasses import dataclass, field
from typing import Any

from lm.config import Config
from lm.optim.schedules import SCHEDULE, Now
from lm.util.console import say
from lm.util.errors import UserError


def validation_steps(config: Config, steps_per_epoch: int, last: int) -> Iterator[int]:
    """Those that are scheduled, up to `last`."""
    interval = config.eval_steps or steps_per_epoch
    step = interval
    while step <= last:
        yield step
        step += interval * max(1, math.ceil(config.eval_growth * step / interval))


def learning_rate(
    config: Config,
    step: int,
    total_steps: int,
    steps_per_epoch: int,
    plateau_factor: float = 1.0,
    window_share: float = 1.0,
) -> float:
    """The rate for the step that follows `step` finished ones. `plateau_factor` is the product of the cuts
    so far, and `window_share` the length of a varied window over `bptt`."""
    settings = config.schedule
    peak = config.optimizer.learning_rate
    now = Now(step, total_steps, steps_per_epoch, settings.warmup_steps, peak)
    rate = float(SCHEDULE.of(settings).rate(now))
    if not 0 <= rate < math.inf:
        raise UserError(
            f"schedule.kind={settings.kind} gives a learning rate of {rate} at step {step}."
        )
    rate *= min(1.0, (step + 1) / max(1, settings.warmup_steps))
    return min(rate, settings.max_lr or math.inf) * plateau_factor * window_share


def total_steps(config: Config, steps_per_epoch: int) -> int:
    return config.max_steps or math.ceil((config.num_epochs or 1) * steps_per_epoch)


@dataclass
class Progress:
    """How far a run has come, and what its validations have decided. It is saved with each checkpoint."""

    step: int = 0
    seconds: float = 0.0
    """Time in training steps, without validation and saving."""
    rate_factor: float = 1.0
    averaging: bool = False
    history: list[float] = field(default_factory=list)
    """Losses of the scheduled validations. One at an unscheduled stop decides nothing, so that a
    continued run equals one that never stopped."""
    best_loss: float | None = None
    last_validation: dict[str, Any] = field(default_factory=dict)
    steps_a_minute: float | None = None
    """What `train_minutes` measured."""
    total_steps: int | None = None
    """The length that this came to."""
    mirror_id: str | None = None
    """By which a mirror knows this run from another."""

    @property
    def is_validated(self) -> bool:
        return self.last_validation.get("step") == self.step

    def on_validation(self, loss: float, config: Config) -> None:
        """Take in a scheduled validation."""
        older = self.history[: -config.averaging.patience]
        if config.averaging.kind == "asgd" and not self.averaging and older and loss > min(older):
            self.averaging = True
            say("Validation has stopped improving: averaging begins.")
        self.history.append(loss if math.isfinite(loss) else math.inf)
        since_best = self._since_best(config)
        schedule = config.schedule
        if schedule.plateau_patience and since_best and since_best % schedule.plateau_patience == 0:
            self.rate_factor *= schedule.plateau_factor
            say(
                f"Validation is on a plateau: the rate is now {self.rate_factor:g} of the schedule's."
            )
        if self.stops_early(config):
            say(f"No new best in {since_best} validations: stopping early.")

    def stops_early(self, config: Config) -> bool:
        patience = config.schedule.stop_patience
        return patience is not None and self._since_best(config) >= patience

    def _since_best(self, config: Config) -> int:
        best = math.inf
        since = -1
        for loss in self.history:
            since += 1
            if loss < best - config.schedule.min_gain:
                best = loss
                since = 0
        return since

    def averages(self, config: Config, step: int) -> bool:
        start = config.averaging.start_step
        return self.averaging or (start is not None and step >= start)
