"""`train_minutes`: time a few steps before the first, and fix the run's length from their speed.

The steps that were timed are undone, so the run equals one that was given that length in steps.
"""

import math
import time

from lm.console import say
from lm.training.learner import Learner
from lm.training.progress import Progress
from lm.training.schedule import validation_steps

TIMED_SHARE, MOST_TIMED_SECONDS = 0.04, 20.0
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


def set_length(learner: Learner, progress: Progress, validates: bool) -> None:
    """A run that has one keeps it; new minutes change it in proportion."""
    config = learner.config
    if not config.train_minutes:
        return
    if progress.steps_a_minute is None:
        began, budget = time.perf_counter(), 60 * config.train_minutes
        say("Measuring the speed, for train_minutes")
        before = learner.replicas.broadcast(learner.training_state())
        step = step_seconds(learner, min(MOST_TIMED_SECONDS, TIMED_SHARE * budget))
        learner.restore(before)
        validation = validation_seconds(learner) if validates else 0.0
        spent = learner.replicas.from_chief(lambda: time.perf_counter() - began)
        # Most of a very short time would go on compiling.
        left = max(budget * (1 - SPARE_SHARE) - SPARE_SECONDS - spent - validation, budget / 2)
        for at in validation_steps(config, learner.steps_per_epoch, int(left / step)):
            left -= validation if at * step + validation < left else 0
        progress.steps_a_minute = left / step / config.train_minutes
    steps = math.ceil(progress.steps_a_minute * config.train_minutes)
    has_other_length = config.max_steps or config.num_epochs
    learner.total_steps = min(steps, learner.total_steps) if has_other_length else steps
    progress.total_steps = learner.total_steps
