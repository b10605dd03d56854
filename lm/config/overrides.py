"""Settings by dotted name: list them, change them, and explain what is wrong with them."""

import ast
import difflib
import json
import operator
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Mapping
from types import NoneType
from typing import Any, get_args, get_origin

from pydantic import ValidationError
from pydantic.fields import FieldInfo

from lm.config.roles import ADDRESSES, EXCLUSIVE, Names
from lm.config.settings import FIELDS, SLOTS, Config
from lm.util.errors import UserError
from lm.util.setting import GroupWithParts, Slot
from lm.util.urls import redact


def defaults(names: Names) -> dict[str, Any]:
    return {name: field.default for name, field in FIELDS.items() if name in names}


def may_belong_to_a_part(key: str) -> bool:
    """A user's part has settings that we do not know."""
    return key.count(".") == 1 and any(key.startswith(f"{x.group}.") for x in SLOTS.values())


def unknown_key(key: str, also: Iterable[str] = ()) -> str:
    names = [*FIELDS, *also]
    leaf = key.rpartition(".")[2]
    close = [name for name in names if name.endswith(f".{leaf}") or name == leaf]
    close = close or difflib.get_close_matches(key, names, n=2, cutoff=0.7)
    close = close or [name for name in names if name.startswith(f"{key}.")][:3]
    close = close or [
        name for name in names if difflib.get_close_matches(leaf, name.split(".")[-1:], cutoff=0.8)
    ]
    hint = f"Did you mean {' or '.join(close[:3])}?" if close else "--help lists every setting."
    return f"Unknown setting '{key}'. {hint}"


def explain(error: ValidationError, prefix: str = "") -> str:
    problems: dict[str, str] = {}
    for problem in error.errors():
        key = (prefix + ".".join(map(str, problem["loc"]))).rstrip(".")
        message = problem["msg"].removeprefix("Value error, ")
        if problem["type"] == "extra_forbidden":
            problems[key] = unknown_key(key)
        elif name := next((name for name in FIELDS if f"{key}.".startswith(f"{name}.")), None):
            bad = f"Bad value {problem['input']!r} for {name}: {message}."
            problems.setdefault(name, f"{bad} ({FIELDS[name].description}.)")
        else:
            problems[key] = f"Bad settings{f' in {key}' if key else ''}: {message}."
    return "\n".join(problems.values())


def _holds(kind: type, annotation: Any) -> bool:
    return get_origin(annotation) is kind or any(_holds(kind, x) for x in get_args(annotation))


def _from_json(text: str, name: str, field: FieldInfo) -> Any:
    def once_each(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
        if twice := [key for key, count in Counter(key for key, _ in pairs).items() if count > 1]:
            raise UserError(f"{name} has {twice[0]} twice. Give it once.")
        return dict(pairs)

    try:
        return json.loads(text, object_pairs_hook=once_each)
    except ValueError:
        raise UserError(
            f"Bad value {text} for {name}: it is not JSON. In a shell, put single quotes around it "
            f"all. ({field.description}.)"
        ) from None


def _from_text(text: str, name: str, field: FieldInfo) -> Any:
    """Read None, lists and dicts; pydantic converts the scalars."""
    annotation = field.annotation
    if text.lower() in ("none", "null", "") and NoneType in get_args(annotation):
        return None
    if _holds(dict, annotation):
        return _from_json(text, name, field)
    if not _holds(tuple, annotation):
        return text
    try:
        value = ast.literal_eval(text)
    except (ValueError, SyntaxError):
        return [item.strip() for item in text.strip("[]").split(",") if item.strip()]
    return value if isinstance(value, list | tuple) else [value]


def _without_the_part(group: GroupWithParts, slot: Slot[Any]) -> dict[str, Any]:
    """For another part to take its place: defaults that were stored must not outrank that one's own."""
    ours = slot.ours.get(getattr(group, slot.key))
    fields = type(group).model_fields | (ours.model_fields if ours else {})
    values = group.model_dump(exclude_unset=True)
    stale = [x for x in group.of_parts & values.keys() if values[x] == fields[x].default]
    return {k: v for k, v in values.items() if k not in stale and (ours or k in fields)}


def override(config: Config, changes: Mapping[str, Any]) -> Config:
    """A copy of `config` with `changes`: dotted names to values, or to their command-line text."""
    settings = config.model_dump(exclude_unset=True)
    for name, slot in SLOTS.items():
        if name in changes and changes[name] != operator.attrgetter(name)(config):
            settings[slot.group] = _without_the_part(getattr(config, slot.group), slot)
    for key, value in changes.items():
        if key not in FIELDS and not may_belong_to_a_part(key):
            raise UserError(unknown_key(key))
        if key in FIELDS and isinstance(value, str):
            value = _from_text(value, key, FIELDS[key])
        *parents, name = key.split(".")
        group = settings
        for parent in parents:
            group = group.setdefault(parent, {})
        group[name] = value
        for rivals in EXCLUSIVE:
            if key in rivals and value is not None:
                settings |= {x: None for x in rivals if x not in changes}
    try:
        return Config.model_validate(settings)
    except ValidationError as error:
        raise UserError(explain(error)) from None


def with_users_parts(config: Config, groups: Collection[str]) -> Config:
    """Import those of the `groups`, check their settings, and enter their defaults."""
    changes: dict[str, Any] = {}
    chosen = {slot: name for slot, name in config.users_parts.items() if slot.group in groups}
    for slot, name in chosen.items():
        group = getattr(config, slot.group)
        fields = slot.find(name).model_fields
        texts = {k: v for k, v in group.model_extra.items() if k in fields and isinstance(v, str)}
        values = {k: _from_text(v, f"{slot.group}.{k}", fields[k]) for k, v in texts.items()}
        try:
            part = slot.of(group.model_copy(update=values))
        except ValidationError as error:
            raise UserError(explain(error, f"{slot.group}.")) from None
        changes |= {f"{slot.group}.{k}": v for k, v in part.model_dump(mode="json").items()}
    for slot in chosen:
        for key in getattr(config, slot.group).model_extra:
            if f"{slot.group}.{key}" not in changes:
                raise UserError(unknown_key(f"{slot.group}.{key}", changes))
    return override(config, changes) if changes else config


def without_secrets(config: Config, mask: Callable[[str], str] = redact) -> Config:
    """For all that is stored or shown: its addresses lose their passwords and signatures."""
    values = ADDRESSES.of(config)
    changes: dict[str, Any] = {}
    for name, value in values.items():
        if isinstance(value, dict):
            changes[name] = {mask(source): share for source, share in value.items()}
        elif value:
            changes[name] = mask(value)
    return override(config, {k: v for k, v in changes.items() if v != values[k]})
