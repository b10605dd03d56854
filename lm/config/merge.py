"""Which of a stored run's settings give way, and to what."""

import operator
from collections.abc import Collection, Mapping
from typing import Any

from lm.config.overrides import defaults, flatten, override
from lm.config.settings import Config, named, settings_of
from lm.config.text import FORMER_SPLITS
from lm.parts.cells import CELL
from lm.setting import In, Is

Changes = Mapping[str, Any]
FINE_TUNING_SLOWDOWN = 16
"""A rate that suits random weights undoes what trained ones have learnt."""


def top_level(changes: Changes) -> Config:
    """Enough to find a run. A nested setting may be valid only beside that run's others."""
    return override(Config(), {key: value for key, value in changes.items() if "." not in key})


def for_fine_tuning(source: Config, changes: Changes) -> Config:
    """The settings of a run that starts from `source`'s weights."""
    config = override(source, defaults(Is.OWN) | dict(changes))
    first_rate, rate = source.optimizer.learning_rate, config.optimizer.learning_rate
    if "optimizer.learning_rate" not in changes and not source.load_model:
        rate = first_rate / FINE_TUNING_SLOWDOWN
    rates = {"optimizer.learning_rate": rate}
    for name in ("schedule.min_lr", "schedule.max_lr"):
        value = operator.attrgetter(name)(source)
        if value and first_rate and rate and name not in changes:  # The schedule keeps its shape.
            rates[name] = value * rate / first_rate
    return override(config, rates)


def with_splits_of(stored: Config, config: Config) -> Config:
    """A resumed run keeps the way in which its splits were made, unless the config names another."""
    unset = FORMER_SPLITS.keys() - config.data.model_fields_set
    return override(config, {f"data.{name}": getattr(stored.data, name) for name in unset})


def with_network_of(source: Config, config: Config) -> Config:
    """With that run's word vectors, layers and cell, but not with how their first values were drawn."""
    values, settings = flatten(source.model_dump()), settings_of(source)
    of_the_cell = (f"model.{key}" for key in type(CELL.of(source.model)).model_fields)
    names = [*named(Is.NETWORK), *(x for x in of_the_cell if settings[x].modes & In.USING)]
    return override(config, {name: values[name] for name in names})


def for_use(stored: Config, from_file: Config, in_file: Collection[str]) -> Config:
    """A trained run's settings, under those that a file gives for using it."""
    values = flatten(from_file.model_dump())
    return override(stored, {name: values[name] for name in named(Is.FOR_USE) if name in in_file})


def overruled(stored: Config, from_file: Config, in_file: Collection[str]) -> list[str]:
    """Where a file describes another model than the trained one."""
    ours, theirs = (flatten(each.model_dump()) for each in (stored, from_file))
    return sorted(x for x in named(Is.TRAINED_IN) if x in in_file and ours[x] != theirs[x])
