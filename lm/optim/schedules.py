"""How the learning rate moves in the course of a run: `schedule.kind`.

The warm-up, `schedule.max_lr` and the cuts on plateaus are applied around a schedule.
"""

import math
from abc import abstractmethod
from typing import Literal, NamedTuple, Self

from pydantic import NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt, model_validator

from lm.util.setting import Part, Rate, Slot


class Now(NamedTuple):
    step: int
    """How many are done."""
    total_steps: int
    steps_per_epoch: int
    warmup_steps: int
    peak: float
    """`optimizer.learning_rate`"""


class Schedule(Part):
    @abstractmethod
    def rate(self, now: Now) -> float:
        """For the next step. It must follow from `now` alone, or a resumed run would differ."""


class Constant(Schedule):
    def rate(self, now: Now) -> float:
        return now.peak


class Held(Schedule):
    """It stays at the peak for a while, and then falls to a floor."""

    hold_steps: NonNegativeInt = 0
    """The fall starts no earlier than this step"""
    hold_fraction: Rate = 0.0
    """The fall starts no earlier than this share of the run"""
    min_lr: NonNegativeFloat = 0.0
    """Where the fall ends"""

    def start(self, now: Now) -> int:
        return max(now.warmup_steps, self.hold_steps, int(self.hold_fraction * now.total_steps))

    def floor(self, now: Now) -> float:
        return min(self.min_lr, now.peak)


class InverseSqrt(Held):
    def rate(self, now: Now) -> float:
        share = math.sqrt(max(1, self.start(now)) / (now.step + 1))
        return max(self.floor(now), now.peak * min(1.0, share))


class Falling(Held):
    decay_steps: PositiveInt | None = None
    """Length of the fall, or exponential's period; unset, the rest of the run"""

    def elapsed(self, now: Now) -> float:
        """In lengths of the fall."""
        start = self.start(now)
        return max(0, now.step - start) / (self.decay_steps or max(1, now.total_steps - start))


class Cosine(Falling):
    def rate(self, now: Now) -> float:
        floor = self.floor(now)
        done = min(1.0, self.elapsed(now))
        return floor + (now.peak - floor) * (1 + math.cos(math.pi * done)) / 2


class Polynomial(Falling):
    power: PositiveFloat = 1.0
    """The polynomial's power; 1 is linear"""

    def rate(self, now: Now) -> float:
        floor = self.floor(now)
        done = min(1.0, self.elapsed(now))
        return float(floor + (now.peak - floor) * (1 - done) ** self.power)


class InversePolynomial(Polynomial):
    def rate(self, now: Now) -> float:
        slope = max(1.0, now.peak / max(self.floor(now), 1e-8)) ** (1 / self.power) - 1
        return float(now.peak / (1 + slope * self.elapsed(now)) ** self.power)


class Exponential(Falling):
    decay_rate: PositiveFloat = 0.1
    """The factor for each period"""
    staircase: bool = False
    """Fall only at the end of a period"""

    def rate(self, now: Now) -> float:
        periods = math.floor(self.elapsed(now)) if self.staircase else self.elapsed(now)
        return float(max(self.floor(now), now.peak * self.decay_rate**periods))


class Piecewise(Schedule):
    boundaries: tuple[NonNegativeFloat, ...] = ()
    """Where the rate changes"""
    boundary_unit: Literal["step", "epoch"] = "step"
    """What the boundaries count"""
    factors: tuple[NonNegativeFloat, ...] = ()
    """The factor on the learning rate past each boundary"""

    @model_validator(mode="after")
    def _a_factor_for_each_boundary(self) -> Self:
        if len(self.boundaries) != len(self.factors):
            raise ValueError("boundaries and factors must be equally long")
        return self

    def rate(self, now: Now) -> float:
        unit = now.steps_per_epoch if self.boundary_unit == "epoch" else 1
        passed = sum(now.step > boundary * unit for boundary in self.boundaries)
        return now.peak * (1.0, *self.factors)[passed]


SCHEDULE = Slot[Schedule](
    "schedule",
    "kind",
    Schedule,
    {
        "constant": Constant,
        "cosine": Cosine,
        "polynomial": Polynomial,
        "exponential": Exponential,
        "piecewise": Piecewise,
        "inverse_sqrt": InverseSqrt,
        "inverse_polynomial": InversePolynomial,
    },
)
