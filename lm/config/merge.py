"""Which of a stored run's settings give way, and to what."""

from collections.abc import Collection, Mapping
from typing import Any

from lm.config.data import FORMER_SPLITS
from lm.config.effects import is_of_task
from lm.config.overrides import flatten, override
from lm.config.settings import Config, named, settings_of
from lm.model.cells import CELL
from lm.util.setting import In, Is

Changes = Mapping[str, Any]
LENGTHS = {"max_steps", "num_epochs", "train_minutes"}


def top_level(changes: Changes) -> Config:
    """Enough to find a run. A nested setting may be valid only beside that run's others."""
    return override(Config(), {key: value for key, value in changes.items() if "." not in key})


def given_in(config: Config) -> dict[str, Any]:
    """The settings that a file, a flag or a program has set, if only to their defaults."""
    return flatten(config.model_dump(exclude_unset=True))


def for_resuming(stored: Config, changes: Changes) -> Config:
    """A length that is given again leaves the run's other limits on its length as they are."""
    changes = {name: value for name, value in changes.items() if name != "derive"}
    config = override(stored, changes)
    given = {name: getattr(config, name) for name in LENGTHS & changes.keys()}
    before = {name: getattr(stored, name) for name in LENGTHS}
    is_repeated = all(value == before[name] for name, value in given.items() if value)
    return override(config, before) if is_repeated and any(given.values()) else config


def inherited(source: Config) -> dict[str, Any]:
    """What a fine-tune takes from a run or an export: the settings that describe the model and its use."""
    values = flatten(source.model_dump())
    own = named(Is.OWN, source)
    if source.tokenizer.kind == "sentencepiece":  # New pieces are sized for the new text.
        own += ["tokenizer.vocab_size", "tokenizer.hard_vocab_limit"]
    if source.eval.carry_state:  # Then its validation does not depend on the window.
        own.append("bptt")
    names = (x for x in named(Is.EXPORTED, source) if x not in own and is_of_task(x, source.task))
    return {name: values[name] for name in names}


def with_splits_of(stored: Config, config: Config) -> Config:
    """A resumed run keeps the way in which its splits were made, unless the config names another."""
    unset = FORMER_SPLITS.keys() - config.data.model_fields_set
    return override(config, {f"data.{name}": getattr(stored.data, name) for name in unset})


def with_network_of(source: Config, config: Config) -> Config:
    """With that run's word vectors, layers and cell, but not with how their first values were drawn."""
    values = flatten(source.model_dump())
    settings = settings_of(source)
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
