"""Which of a stored run's settings give way, and to what."""

from collections.abc import Collection, Mapping
from typing import Any

from lm.config.effects import is_of_task
from lm.config.overrides import override
from lm.config.roles import EXPORTED, FOR_USE, LENGTHS, TRAINED, Names
from lm.config.settings import LEGACY_SPLITS, Config, flatten
from lm.model.cells import CELL

Changes = Mapping[str, Any]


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
    own = "data.label_field score.*"
    if source.tokenizer.kind == "sentencepiece":  # New pieces are sized for the new text.
        own += " tokenizer.vocab_size tokenizer.hard_vocab_limit"
    if source.eval.carry_state:  # Then its validation does not depend on the window.
        own += " bptt"
    values = EXPORTED.of(source).items()
    return {k: v for k, v in values if k not in Names(own) and is_of_task(k, source.task)}


def with_splits_of(stored: Config, config: Config) -> Config:
    """A resumed run keeps the way in which its splits were made, unless the config names another."""
    unset = LEGACY_SPLITS.keys() - config.data.model_fields_set
    return override(config, {f"data.{name}": getattr(stored.data, name) for name in unset})


def with_network_of(source: Config, config: Config) -> Config:
    """With that run's word vectors, layers and cell, but not with how their first values were drawn."""
    of_the_cell = type(CELL.of(source.model)).model_fields.keys() - {"forget_bias"}
    keys = ["embedding_size", "layers", "cell", "residual", "input_scale", *of_the_cell]
    return override(config, {f"model.{key}": getattr(source.model, key) for key in keys})


def for_use(stored: Config, from_file: Config, in_file: Collection[str]) -> Config:
    """A trained run's settings, under those that a file gives for using it."""
    return override(stored, {k: v for k, v in FOR_USE.of(from_file).items() if k in in_file})


def overruled(stored: Config, from_file: Config, in_file: Collection[str]) -> list[str]:
    """Where a file describes another model than the trained one."""
    trained = TRAINED.of(stored)
    given = {k: v for k, v in TRAINED.of(from_file).items() if k in in_file}
    return sorted(name for name, value in given.items() if value != trained.get(name, value))
