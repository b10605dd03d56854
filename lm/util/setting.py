"""What settings are made of: groups, common types, and the slots that choose a part.

A setting is a type, a default, and under them a sentence, which is its help text. A *slot* is a setting
that chooses a part: one of ours by its name, or a user's as `module:Class`. A part's fields are settings
of the slot's group, so `Mogrifier.mogrifier_rank` is given as `--model.mogrifier_rank`. Checking a config
never imports a user's code: only `Slot.find` does.
"""

import enum
import importlib
import os
import re
import sys
import traceback
from abc import ABC
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Annotated, Any, ClassVar, Generic, Self, TypeVar

import pydantic
from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from lm.util import framework
from lm.util.errors import UserError


def _compiles(pattern: str) -> str:
    try:
        re.compile(pattern)
    except re.error as error:
        raise ValueError(f"not a regular expression: {error}") from None
    return pattern


Regex = Annotated[str, AfterValidator(_compiles)]
Rate = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
MAX_VOCABULARY = 5_000_000
USERS_NAME = re.compile(r"\w+(\.\w+)*:\w+")
P = TypeVar("P", bound="Part")
G = TypeVar("G", bound="GroupWithParts")


class Group(BaseModel):
    model_config = ConfigDict(
        extra="forbid", frozen=True, allow_inf_nan=False, use_attribute_docstrings=True
    )


class Is(enum.Enum):
    """On a setting of a user's part: whether a run can be resumed with another value."""

    FREE = enum.auto()
    FIXED = enum.auto()


class Part(Group, ABC):
    """Frozen settings, with the methods that they steer."""


def is_users(name: str) -> bool:
    return ":" in name


def failure_in(file: str | None, error: Exception) -> str:
    """What went wrong in a user's code, and on which line."""
    frames = [x for x in traceback.extract_tb(error.__traceback__) if x.filename == file]
    line = f", line {frames[-1].lineno}" if frames else ""
    return f"{file}{line}: {type(error).__name__}: {error}"


@dataclass(frozen=True, eq=False)
class Slot(Generic[P]):
    group: str
    key: str
    base: type[Any]
    ours: Mapping[str, type[P]]

    @property
    def name(self) -> str:
        return f"{self.group}.{self.key}"

    def __get_pydantic_core_schema__(self, _source: Any, handler: Any) -> Any:
        return handler(Annotated[str, BeforeValidator(self._as_name)])

    def _as_name(self, value: Any) -> str:
        name = f"{value.__module__}:{value.__qualname__}" if isinstance(value, type) else str(value)
        if name not in self.ours and not USERS_NAME.fullmatch(name):
            raise ValueError(f"give one of {', '.join(self.ours)}, or your own as module:Class")
        return name

    def if_imported(self, name: str) -> type[P] | None:
        module, _, attribute = name.partition(":")
        found = self.ours.get(name) or getattr(sys.modules.get(module), attribute, None)
        return found if isinstance(found, type) and issubclass(found, self.base) else None

    def find(self, name: str) -> type[P]:
        """A user's module may be installed, on PYTHONPATH, or in the working folder."""
        if found := self.if_imported(name):
            return found
        module, _, attribute = name.partition(":")
        framework.load()  # Before the module's own import, which would not set it up.
        sys.path.append(here := os.getcwd())
        try:
            importlib.invalidate_caches()
            importlib.import_module(module)
        except Exception as error:
            if isinstance(error, ModuleNotFoundError) and f"{module}.".startswith(f"{error.name}."):
                raise UserError(
                    f"{self.name}={name}: there is no module {module}. Put it in the working "
                    "folder, or its folder on PYTHONPATH."
                ) from None
            frames = traceback.extract_tb(error.__traceback__)
            file = next((x.filename for x in frames if x.name == "<module>"), module)
            raise UserError(f"{self.name}={name}: {failure_in(file, error)}") from None
        finally:
            sys.path.remove(here)
        if not (found := self.if_imported(name)):
            raise UserError(
                f"{self.name}={name}: {module} has no class {attribute} that derives from "
                f"lm.parts.{self.base.__name__}."
            )
        if lacking := ", ".join(sorted(found.__abstractmethods__)):
            raise UserError(f"{self.name}={name}: {attribute} must define {lacking}.")
        return found

    def of(self, group: "GroupWithParts") -> P:
        """The part that `group` chooses. What the group leaves unset has the part's own default."""
        kind = self.find(getattr(group, self.key))
        given = group.model_fields_set | (type(group).model_fields.keys() - group.of_parts)
        return kind(**{name: getattr(group, name) for name in kind.model_fields.keys() & given})

    def owners(self, setting: str) -> list[str]:
        """Those of our parts that have this setting."""
        return [name for name, kind in self.ours.items() if setting in kind.model_fields]


class GroupWithParts(Group):
    model_config = ConfigDict(extra="allow")
    slots: ClassVar[tuple[Slot[Any], ...]] = ()
    of_parts: ClassVar[frozenset[str]] = frozenset()
    """The fields that came from our own parts."""

    @property
    def users_parts(self) -> dict[Slot[Any], str]:
        return {x: getattr(self, x.key) for x in self.slots if is_users(getattr(self, x.key))}

    @model_validator(mode="after")
    def _fits_its_parts(self) -> Self:
        if self.model_extra and not self.users_parts:
            problems: list[Any] = [
                {"type": "extra_forbidden", "loc": (name,), "input": value}
                for name, value in self.model_extra.items()
            ]
            raise ValidationError.from_exception_data(type(self).__name__, problems)
        for slot in self.slots:
            if slot not in self.users_parts:  # Two parts may differ in a setting's default.
                self.__dict__.update(slot.of(self))
        return self


def with_parts(group: type[G]) -> type[G]:
    """Add the settings of all our parts that the group's `slots` can choose."""
    fields: dict[str, Any] = {}
    for kind in (kind for slot in group.slots for kind in slot.ours.values()):
        for name, field in kind.model_fields.items():
            fields.setdefault(name, (field.annotation, field))
    whole = pydantic.create_model(
        group.__name__, __base__=group, __module__=group.__module__, **fields
    )
    whole.of_parts = frozenset(fields)
    return whole
