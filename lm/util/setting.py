"""How a setting is declared. All that is known of it stands in its annotation:

    momentum: Annotated[Rate, In.STEPS, Is.FIXED, when("optimizer.nesterov")] = 0.0
    "The string under it is its help text"

A group's facts hold for all its settings, but a setting's own `In` replaces the group's.
"""

import enum
import functools
import operator
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Annotated, Any, NamedTuple, TypeVar

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
)
from pydantic.fields import FieldInfo

T = TypeVar("T")


class In(enum.Flag):
    """The modes that read a setting."""

    NONE = 0
    PREPARE, TRAIN, TRAIN_EVAL, BENCHMARK = 1, 2, 4, 8
    EVAL, INFER, SCORE, RESCORE, EXPORT, COMPLETE = 16, 32, 64, 128, 256, 512
    TRAINING = TRAIN | TRAIN_EVAL
    STEPS = TRAINING | BENCHMARK
    PREPARING = STEPS | PREPARE
    VALIDATING = TRAIN_EVAL | EVAL
    SCORING = SCORE | RESCORE
    IN_THE_RUNTIME = EVAL | INFER | SCORING | COMPLETE
    USING = IN_THE_RUNTIME | EXPORT
    ON_DEVICES = STEPS | IN_THE_RUNTIME
    ALL = PREPARING | USING

    def has(self, mode: str) -> bool:
        return In[mode.upper()] in self


class Is(enum.Flag):
    PLAIN = 0
    COMMON = enum.auto()
    """`--help` shows it first."""
    FIXED = enum.auto()
    """A run cannot be resumed with another value."""
    FREE = enum.auto()
    """It can, although the rest of its group is fixed."""
    FOR_USE = enum.auto()
    """A config file may give it for a run that is already trained."""
    TRAINED_IN = enum.auto()
    """It describes the trained model, so the run's own value wins over a config file's."""
    NETWORK = enum.auto()
    """It describes the word vectors and the layers, which another task can take over."""
    UNSHAPED = enum.auto()
    """It changes what the same weights compute, and their shapes do not show it."""
    OWN = enum.auto()
    """It belongs to one run, and is not passed on to a run that starts from its weights."""
    LOCAL = enum.auto()
    """The ranks of a job may differ in it. How the text is read shows in the corpus's fingerprint."""
    UNSTORED = enum.auto()
    """A run folder never passes it on."""
    ADDRESS = enum.auto()
    """It may be a URL, with a password or a signature in it."""
    FILES = enum.auto()
    """It says which files the text is in."""
    READING = enum.auto()
    """It says how a file is read."""
    EXPORTED = enum.auto()
    """An export keeps it. No path is."""
    UNEXPORTED = enum.auto()
    """Although the rest of its group is."""
    FOR_CHECKPOINTS = enum.auto()
    """It has no effect on the use of an export."""
    HARDWARE = UNSTORED | FOR_USE | LOCAL


@dataclass(frozen=True)
class Needs:
    """What else must hold for a setting to act."""

    what: str
    met: Callable[[Any], object]
    """Of the whole config."""
    modes: In = In.ALL


def when(name: str, *values: object, modes: In = In.ALL) -> Needs:
    """Another setting must have one of `values`, or without any, a true one."""
    value_in = operator.attrgetter(name)
    if not values:
        return Needs(name, value_in, modes)
    shown = " or ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in values)
    return Needs(f"{name}={shown}", lambda config: value_in(config) in values, modes)


@dataclass(frozen=True)
class OneOf:
    """Giving one of the settings that have the same `group` clears the others."""

    group: str


@dataclass(frozen=True)
class Unless:
    """These flags outrank it."""

    flags: tuple[str, ...]


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Setting(NamedTuple):
    field: FieldInfo
    modes: In = In.STEPS
    traits: Is = Is.PLAIN
    needs: tuple[Needs, ...] = ()

    def facts(self, kind: type[T]) -> list[T]:
        """Those in its own annotation."""
        return [fact for fact in self.field.metadata if isinstance(fact, kind)]

    def child(self, field: FieldInfo) -> "Setting":
        """A member of this group."""
        own = Setting(field)
        traits = functools.reduce(operator.or_, own.facts(Is), self.traits)
        traits &= ~Is.FIXED if Is.FREE in traits else traits
        traits &= ~Is.EXPORTED if Is.UNEXPORTED in traits else traits
        return Setting(
            field, [self.modes, *own.facts(In)][-1], traits, (*self.needs, *own.facts(Needs))
        )


def walk(group: type[Group], above: Setting, prefix: str = "") -> Iterator[tuple[str, Setting]]:
    """Each setting by its dotted name, and each group by its name and a dot."""
    for name, field in group.model_fields.items():
        setting = above.child(field)
        if isinstance(field.default, Group):
            yield f"{prefix}{name}.", setting
            yield from walk(type(field.default), setting, f"{prefix}{name}.")
        else:
            yield prefix + name, setting


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Regex = Annotated[str, AfterValidator(_compiles)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
NEW_WEIGHTS = Needs(
    "new weights, not load_model's", lambda c: not (c.load_model and c.keep_tokenizer), In.STEPS
)

MAX_VOCABULARY = 5_000_000
FOR_TOKENS = when("task", "language_model")
