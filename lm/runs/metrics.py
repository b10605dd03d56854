"""metrics.jsonl: one JSON object a line."""

import json
import math
from contextlib import suppress
from pathlib import Path
from typing import Any

from lm.storage import write_text

Record = dict[str, Any]


def perplexity(loss: float) -> float:
    return math.exp(min(loss, 700))


def to_json(record: Record) -> str:
    """Strict JSON, in which a value that is not finite is null."""
    finite = {
        k: None if isinstance(v, float) and not math.isfinite(v) else v for k, v in record.items()
    }
    return json.dumps(finite, ensure_ascii=False)


def read(path: Path) -> list[Record]:
    records = []
    for line in path.read_bytes().splitlines() if path.exists() else []:
        with suppress(ValueError):  # A kill or a full disk can cut the last line short.
            records.append(json.loads(line))
    return records


def append(path: Path, record: Record) -> None:
    with path.open("a", encoding="utf-8") as out:
        print(to_json(record), file=out)


def drop_after(path: Path, step: int) -> None:
    write_text(
        path, "".join(f"{to_json(record)}\n" for record in read(path) if record["step"] <= step)
    )
