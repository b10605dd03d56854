"""`train_minutes`: time a few steps before the first, and fix the run's length from their speed.

The steps that were timed are undone, so the run equals one that was given that length in steps.
"""

import math
import time
from typing import NamedTuple

from lm.console import say
from lm.training.learner import Learner
from lm.training.progress import Progress
from lm.training.schedule import learning_rate, total_steps, validation_steps

TIMED_SHARE, MOST_TIMED_SECONDS = 0.02, 20.0
SPARE_SHARE, SPARE_SECONDS = 0.03, 6.0
"""Left for an error in the timing, and for loading TensorFlow, saving and writing the report."""
TIMED_VALIDATION_TOKENS = 20_000
MOST_WARMING_STEPS = 200


def _seconds_for(learner: Learner, steps: list[int]) -> float:
    """As the chief measures them, so that all ranks decide alike."""
    began = time.perf_counter()
    for given in learner.feed(steps, lambda _: (0.0, False)):
        learner.step(given)
        learner.replicas.watchdog.beat()
    learner.read()
    return learner.replicas.from_chief(lambda: time.perf_counter() - began)


def step_seconds(learner: Learner, allowed: float) -> float:
    _seconds_for(learner, learner.first_of_each_shape(MOST_WARMING_STEPS))
    steps = [0, 1]
    # A round that takes a third of the time ends it. The earlier ones have met most padded sizes.
    while (seconds := _seconds_for(learner, steps)) < allowed / 3:
        steps = list(range(2 * len(steps)))
    return seconds / len(steps)


def validation_seconds(learner: Learner, tokens: int = TIMED_VALIDATION_TOKENS) -> float:
    task, params = learner.task, learner.models()
    task.validate(params, tokens)  # This one compiles.
    began = time.perf_counter()
    task.validate(params, tokens)
    scale = max(1, task.valid_tokens / tokens)
    return learner.replicas.from_chief(lambda: (time.perf_counter() - began) * scale)


class Deadline(NamedTuple):
    """Of a run that has just measured its speed."""

    time: float
    """By `perf_counter`: when its steps and scheduled validations should be done."""
    validation: float
    """The seconds that one takes."""

    def steps(self, learner: Learner, done: int, step: float, least_seconds: float) -> float:
        """The run's length, if each further step takes so many seconds."""
        left = learner.replicas.from_chief(lambda: self.time - time.perf_counter())
        left = max(left, least_seconds)
        for at in validation_steps(
            learner.config, learner.steps_per_epoch, done + int(left / step)
        ):
            if at > done and (at - done) * step + self.validation < left:
                left -= self.validation
        return done + left / step


def _length(learner: Learner, steps_a_minute: float) -> int:
    config = learner.config
    steps = math.ceil(steps_a_minute * (config.train_minutes or 0))
    if config.max_steps or config.num_epochs:
        return min(steps, total_steps(config, learner.steps_per_epoch))
    return steps


def set_length(learner: Learner, progress: Progress, validates: bool) -> Deadline | None:
    """A run that has one keeps it; new minutes change it in proportion."""
    if not (minutes := learner.config.train_minutes):
        return None
    deadline = None
    if progress.steps_a_minute is None:
        budget = 60 * minutes
        end = time.perf_counter() + budget * (1 - SPARE_SHARE) - SPARE_SECONDS
        say("Measuring the speed, for train_minutes")
        before = learner.replicas.broadcast(learner.training_state())
        step = step_seconds(learner, min(MOST_TIMED_SECONDS, TIMED_SHARE * budget))
        learner.restore(before)
        validation = validation_seconds(learner) if validates else 0.0
        deadline = Deadline(end - validation, validation)
        # Most of a very short time would go on compiling.
        progress.steps_a_minute = deadline.steps(learner, 0, step, budget / 2) / minutes
    learner.total_steps = progress.total_steps = _length(learner, progress.steps_a_minute)
    return deadline


def correct_length(learner: Learner, progress: Progress, deadline: Deadline) -> None:
    """By the speed of the steps so far, which a moment's load disturbs less than the first timing. It
    stays as it is if the schedule would have given those steps other rates."""
    config, done = learner.config, progress.step
    step = learner.replicas.from_chief(lambda: progress.seconds / done)
    steps_a_minute = deadline.steps(learner, done, step, step) / (config.train_minutes or 1)
    lengths = learner.total_steps, _length(learner, steps_a_minute)
    rates = {
        tuple(learning_rate(config, x, length, learner.steps_per_epoch) for x in range(done))
        for length in lengths
    }
    if len(rates) == 1 and lengths[0] != lengths[1]:
        progress.steps_a_minute = steps_a_minute
        learner.total_steps = progress.total_steps = lengths[1]
        say(f"At the speed so far, train_minutes comes to {learner.total_steps:,} steps.")
