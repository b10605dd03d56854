"""metrics.jsonl: one JSON object a line."""

import json
import math
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm.storage import to_json, write_text

Record = dict[str, Any]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def read(path: Path) -> list[Record]:
    """The lines that are whole. A kill or a full disk can cut the last one short."""
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):
            match json.loads(line):
                case {"step": int(), "split": str()} as record:
                    records.append(record)
    return records


def append(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as out:
        print(to_json(record), file=out)


def write(path: Path, records: Iterable[Record]) -> None:
    write_text(path, "".join(f"{to_json(each)}\n" for each in records))


def drop_from(path: Path, step: int) -> None:
    write(path, (each for each in read(path) if each["step"] < step))
