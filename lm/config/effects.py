"""Notes on the settings that have no effect, so that none is ignored in silence."""

from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from lm.config import Config
from lm.config.overrides import flatten
from lm.config.settings import SETTINGS
from lm.util.setting import In


def not_default(config: Config) -> list[str]:
    values = flatten(config.model_dump())
    return [name for name, each in SETTINGS.items() if values[name] != each.field.default]


def where(mode: str) -> str:
    return "with --benchmark" if mode == "benchmark" else f"in --mode={mode}"


def outside_mode(names: Iterable[str], mode: str) -> Iterator[str]:
    """On those that `mode` does not read. A training run keeps its settings, so those for using a
    model still act later."""
    idle = [name for name in names if not SETTINGS[name].modes.has(mode)]
    kept = [name for name in idle if In.TRAINING.has(mode) and SETTINGS[name].modes & In.USING]
    if kept:
        yield f"{', '.join(kept)}: no effect {where(mode)}, but kept with the run for later modes."
    if lost := [name for name in idle if name not in kept]:
        yield f"{', '.join(lost)}: no effect {where(mode)}."


def unmet(names: Iterable[str], config: Config, mode: str) -> Iterator[str]:
    """On those that `mode` reads, but that other settings leave idle."""
    idle: dict[str, list[str]] = {}
    for name in names:
        needs = SETTINGS[name].needs if SETTINGS[name].modes.has(mode) else ()
        if lacking := [x.what for x in needs if x.modes.has(mode) and not x.met(config)]:
            idle.setdefault(lacking[0], []).append(name)
    return (f"{', '.join(each)}: no effect without {what}." for what, each in idle.items())


def acts(name: str, config: Config) -> bool:
    """In training."""
    return all(x.met(config) for x in SETTINGS[name].needs if x.modes & In.TRAINING)


def is_of_task(name: str, task: str) -> bool:
    """Whether that task can have a use for the setting."""
    needs = SETTINGS[name].needs if name in SETTINGS else ()
    return all(x.met(SimpleNamespace(task=task)) for x in needs if x.what.startswith("task="))
