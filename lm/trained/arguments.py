"""The one check of what a program passes to the public API: each argument against its annotation.

pydantic's `validate_call` is either strict, and refuses NumPy's numbers, or lax, and takes bytes for text.
"""

import functools
import inspect
import numbers
import operator
import os
import reprlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from types import NoneType, UnionType
from typing import Any, Literal, NamedTuple, ParamSpec, TypeVar, Union, get_args, get_origin

import numpy as np
from numpy.typing import ArrayLike

from lm.util.errors import UserError

P = ParamSpec("P")
R = TypeVar("R")


class Validator(NamedTuple):
    one: str
    many: str
    """What is wanted, in words."""
    fits: Callable[[Any], bool]
    convert: Callable[[Any, str], Any] = lambda value, _: value
    """From a value that fits, and its name, to what the function is given. It may still refuse."""

    def apply(self, value: Any, name: str) -> Any:
        if not self.fits(value):
            raise UserError(f"{name} must be {self.one}, and is {reprlib.repr(value)}.")
        return self.convert(value, name)


def _is_a(kind: Any) -> Callable[[Any], bool]:
    return lambda value: isinstance(value, kind)


def _text(value: str, name: str) -> str:
    try:
        value.encode()
    except UnicodeEncodeError as error:
        raise UserError(
            f"{name} holds half a surrogate pair at index {error.start}, which is not text. "
            "Decode its bytes with their own encoding, and cut it only between characters."
        ) from None
    return value


def _is_path(value: Any) -> bool:
    with suppress(TypeError, UnicodeError):
        return isinstance(os.fspath(value), str) and b"\0" not in os.fsencode(value)
    return False


def _is_whole(value: Any) -> bool:
    with suppress(TypeError):
        return not isinstance(value, bool) and operator.index(value) >= 0
    return False


def _is_array(value: Any) -> bool:
    with suppress(TypeError, ValueError):
        return np.can_cast(np.asarray(value).dtype, np.float64, "same_kind")
    return False


def _has_items(value: Any) -> bool:
    """A string's letters, a dict's keys and a table's column names are never what is meant."""
    if isinstance(value, str | bytes | Mapping) or hasattr(value, "columns"):
        return False
    is_iterable = isinstance(value, Iterable) or hasattr(value, "__getitem__")
    return is_iterable and getattr(value, "ndim", 1) != 0


DICT = Validator("a dict", "dicts", _is_a(Mapping))
VALIDATORS: dict[Any, Validator] = {
    Any: Validator("anything", "anything", lambda _: True),
    NoneType: Validator("None", "None", _is_a(NoneType)),
    str: Validator("a string", "strings", _is_a(str), _text),
    Path: Validator("a path", "paths", _is_path, lambda x, _: x if isinstance(x, str) else Path(x)),
    bool: Validator(
        "a bool",
        "bools",
        lambda x: isinstance(x, numbers.Integral | np.bool_) and x in (0, 1),
        lambda x, _: bool(x),
    ),
    int: Validator(
        "a whole number from 0 up", "whole numbers", _is_whole, lambda x, _: operator.index(x)
    ),
    float: Validator("a number", "numbers", _is_a(numbers.Real), lambda x, _: float(x)),
    dict: DICT,
    Mapping: DICT,
    Callable: Validator("a function", "functions", callable),
}


def _any_of(options: Sequence[Any]) -> Validator:
    # Beside Path, a string is a file's name, which need not be text.
    validators = [_validator(x) for x in options if x is not str or Path not in options]
    return Validator(
        " or ".join(validator.one for validator in validators),
        " or ".join(validator.many for validator in validators),
        lambda value: any(validator.fits(value) for validator in validators),
        lambda value, name: next(x for x in validators if x.fits(value)).convert(value, name),
    )


def _items_of(validator: Validator, is_lazy: bool) -> Validator:
    """A stream's items are checked as they are read."""

    def convert(values: Iterable[Any], name: str) -> Iterable[Any]:
        items = (validator.apply(x, f"Item {n} of {name}") for n, x in enumerate(values, 1))
        return items if is_lazy and not isinstance(values, list | tuple) else list(items)

    many = validator.many
    return Validator(f"a list of {many}", f"lists of {many}", _has_items, convert)


def _validator(annotation: Any) -> Validator:
    kind = get_origin(annotation) or annotation
    inner = get_args(annotation)
    if annotation is ArrayLike:
        return Validator("an array of numbers", "arrays", _is_array)
    if kind in VALIDATORS:
        return VALIDATORS[kind]
    if kind in (Union, UnionType):
        return _any_of(inner)
    if kind is Literal:
        words = " or ".join(map(repr, inner))
        return Validator(words, words, lambda value: isinstance(value, str) and value in inner)
    if annotation == Iterable[Any]:  # A dataset must stay one, and its reader checks it.
        return VALIDATORS[Any]
    if kind in (Iterable, Sequence, list):
        return _items_of(_validator(inner[0]), is_lazy=kind is Iterable)
    return Validator(f"an lm.{kind.__name__}", f"lm.{kind.__name__}s", _is_a(kind))


def checked(function: Callable[P, R]) -> Callable[P, R]:
    """Raise `UserError` for an argument that is not what its annotation says. An `int` is never negative."""
    signature = inspect.signature(function)

    @functools.cache
    def validator_of(name: str) -> Validator:
        # Not `get_type_hints`, as what a function returns may be imported only for mypy.
        annotation = signature.parameters[name].annotation
        if annotation is inspect.Parameter.empty:
            return VALIDATORS[Any]
        is_deferred = isinstance(annotation, str)
        return _validator(eval(annotation, function.__globals__) if is_deferred else annotation)

    @functools.wraps(function)
    def call(*args: P.args, **kwargs: P.kwargs) -> R:
        bound = signature.bind(*args, **kwargs)
        for name, value in bound.arguments.items():
            if signature.parameters[name].kind is inspect.Parameter.VAR_KEYWORD:
                check = validator_of(name).apply
                bound.arguments[name] = {k: check(v, k) for k, v in value.items()}
            else:
                bound.arguments[name] = validator_of(name).apply(value, name)
        return function(*bound.args, **bound.kwargs)

    return call
