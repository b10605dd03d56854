"""Texts that a program hands over: a `tf.data.Dataset` of strings, or any other iterable of them.

Each is read once, into a file of JSON Lines, which is then prepared as any other.
"""

import hashlib
import itertools
import json
import operator
import os
import shutil
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from pathlib import Path
from typing import Any

import numpy as np

from lm.data.corpus import reading
from lm.data.corpus.files import File
from lm.data.corpus.sources import Source
from lm.data.corpus.splits import WHOLE
from lm.util.console import progress
from lm.util.errors import UserError

LOCATION = "the text that lm.train was given"
MAX_TEXTS = 100_000_000
STALE_TEXTS, STALE_BYTES = 1_000_000, 1 << 28
"""So much without a new text, if it is also ten times all before it, is taken for an endless loop."""
REMEMBERED_TEXTS = 100_000
"""Beyond these, one text in 256 is remembered."""
ONCE = "Give each text once, without repeat(): num_epochs or max_steps sets how often it is read."
Given = Mapping[str, Iterable[Any]]
"""By split."""


def _is_dataset(texts: Any) -> bool:
    return hasattr(texts, "element_spec") and hasattr(texts, "cardinality")


def _has_known_end(texts: Any, name: str) -> bool:
    if _is_dataset(texts):
        length = int(texts.cardinality())  # -1 is endless, and -2 unknown.
    elif isinstance(texts, itertools.cycle | itertools.count | itertools.repeat):
        length = operator.length_hint(texts, -1)
    else:
        length = operator.length_hint(texts, -2)
    if length == -1:
        raise UserError(f"{name} is endless. {ONCE}")
    return length >= 0


def _elements(texts: Any, name: str, fields: Sequence[str]) -> Iterator[Any]:
    paired = len(fields) > 1
    wanted = f"({', '.join(fields)}) pairs" if paired else "strings"
    if _is_dataset(texts):
        spec = texts.element_spec
        parts = spec if paired and isinstance(spec, tuple) else (spec,)
        shapes: list[Any] = [getattr(part, "shape", None) for part in parts]
        if any(x is None for x in shapes) or len(parts) != len(fields):
            raise UserError(f"{name} must hold {wanted}, and holds {spec}. Choose them with map().")
        if parts[0].dtype.name != "string":
            raise UserError(f"{name} must hold {wanted}, not {parts[0].dtype.name}: give the text.")
        if shapes[0].rank:
            raise UserError(f"{name} holds batches of shape {shapes[0]}. Add unbatch().")
        if any(shape.rank != 0 for shape in shapes):
            return texts.as_numpy_iterator()
        batches = texts.batch(1024).as_numpy_iterator()  # A call for each text is far slower.
        return itertools.chain.from_iterable(zip(*x, strict=True) if paired else x for x in batches)
    if isinstance(texts, str | bytes | os.PathLike):
        raise UserError(f"{name} must hold {wanted}, and is one itself. For a path, set data_root.")
    # A table gives its columns' names, and a set another order in each process.
    if isinstance(texts, Mapping | Set) or hasattr(texts, "columns") or not np.iterable(texts):
        raise UserError(f"{name} must hold {wanted} in order, and is a {type(texts).__name__}.")
    return iter(texts)


def _plain(value: Any) -> Any:
    value = value.numpy() if hasattr(value, "numpy") else value
    value = value.item() if isinstance(value, np.generic | np.ndarray) and not value.ndim else value
    return reading.as_text(value, "utf-8")


def _record(element: Any, place: str, fields: Sequence[str]) -> dict[str, Any]:
    if len(fields) == 1:
        return {"text": reading.text_value(_plain(element), "text", place)}
    if not isinstance(element, tuple | list) or len(element) != 2:
        raise UserError(f"{place} is {repr(element)[:40]}, not a (text, label) pair.")
    text, label = map(_plain, element)
    if not isinstance(label, str | int | float | None):
        raise UserError(f"{place}: {repr(label)[:40]} is not one class's name or number.")
    return {"text": reading.text_value(text, "text", place), "label": label}


def _until_it_ends(lines: Iterable[bytes], name: str, most_bytes: int) -> Iterator[bytes]:
    seen = set[int]()
    size = 0
    last_new = (0, 0)
    for number, line in enumerate(lines, 1):
        size += len(line)
        code = hash(line)
        if code not in seen and (len(seen) < REMEMBERED_TEXTS or code % 256 == 0):
            seen.add(code)
            last_new = number, size
        if number > max(STALE_TEXTS, 10 * last_new[0]) or size > max(STALE_BYTES, 10 * last_new[1]):
            raise UserError(
                f"{name} seems endless: of {number:,} texts, only the first {last_new[0]:,} held "
                f"any that were new. {ONCE}"
            )
        if number > MAX_TEXTS or size > most_bytes:
            raise UserError(
                f"{name} seems endless: it has not ended after {number:,} texts, and the limit is "
                f"{MAX_TEXTS:,} or half of the free disk. Take a part, or give files as data_root."
            )
        yield line


def spooled(given: Given, fields: Sequence[str], work: Path) -> Source:
    """It has no file times, so it is known by its content."""
    if "train" not in given:
        raise UserError("lm.train was given valid= or test=, but no train=. Give that too.")
    ends = {split: _has_known_end(texts, f"{split}=") for split, texts in given.items()}
    elements = {split: _elements(texts, f"{split}=", fields) for split, texts in given.items()}
    files = {}
    stamps = []
    for split, each in elements.items():
        records = (_record(x, f"{split}=, item {i}", fields) for i, x in enumerate(each, 1))
        if first := next(records, None):
            first["text"] = first["text"].removeprefix("\ufeff")  # Lines of a file may have it.
        records = itertools.chain([first] if first else [], records)  # type: ignore[assignment]
        lines: Iterable[bytes] = (
            f"{json.dumps(x, ensure_ascii=False)}\n".encode() for x in records
        )
        if not ends[split]:
            lines = _until_it_ends(lines, f"{split}=", shutil.disk_usage(work).free // 2)
        path = work / f"{split}.jsonl"
        checksum = hashlib.sha256()
        with path.open("wb") as out, progress(f"Taking in {split}=", None) as update:
            for number, line in enumerate(lines):
                out.write(line)
                checksum.update(line)
                update(number, f"{number:,} texts") if number % 4096 == 0 else None
        name = WHOLE if split == "train" and "valid" not in given else split
        files[name] = [File.on_disk(path, path.name)]
        stamps.append([split, checksum.hexdigest()])
    return Source(LOCATION, files, stamps)
