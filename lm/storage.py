"""Writes that either complete or leave the old content, and versioned JSON."""

import errno
import hashlib
import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from lm.util.errors import Damaged, UserError

PARTIAL = ".partial"


@contextmanager
def atomic_file(path: Path) -> Iterator[IO[bytes]]:
    partial = path.with_name(f"{path.name}.{os.getpid()}{PARTIAL}")
    try:
        with partial.open("wb") as out:
            yield out
            out.flush()
            os.fsync(out.fileno())
        partial.replace(path)
    finally:
        if partial.exists():
            partial.unlink()


@contextmanager
def atomic_folder(path: Path) -> Iterator[Path]:
    """Yield an empty folder that replaces `path` on success. One writer at a time."""
    partial = path.with_name(path.name + PARTIAL)
    shutil.rmtree(partial, ignore_errors=True)
    partial.mkdir(parents=True)
    try:
        yield partial
        shutil.rmtree(path, ignore_errors=True)
        partial.rename(path)
    finally:
        shutil.rmtree(partial, ignore_errors=True)


def explain(error: OSError) -> str:
    """The system's reason, with advice only where it is sure to fit."""
    reason = f"{error.filename}: {error.strerror}" if error.filename else error.strerror or error
    advice = {
        errno.ENOSPC: " Free some space there.",
        errno.EDQUOT: " Free some space there.",
        errno.EROFS: " Use a folder that can be written to.",
        errno.EACCES: " Check its permissions.",
        errno.EPERM: " Check its permissions.",
    }
    return f"{reason}.{advice.get(error.errno or 0, '')}"


def write_text(path: Path, text: str) -> None:
    with atomic_file(path) as out:
        out.write(text.encode())


def write_json(path: Path, version: int, content: dict[str, Any]) -> None:
    write_text(path, json.dumps({"format": version, **content}, ensure_ascii=False, indent=1))


def check_format(found: int, known: int, path: Path) -> None:
    if found > known:
        raise UserError(
            f"{path} has format {found}, from a newer lstm-lm; this one reads up to {known}. "
            "Upgrade lstm-lm."
        )


def read_json(path: Path, version: int) -> dict[str, Any]:
    return read_versioned(path, version)[1]


def read_versioned(path: Path, version: int) -> tuple[int, dict[str, Any]]:
    """The file's own format, which is `version` at most, and its content."""
    try:
        content: dict[str, Any] = json.loads(path.read_bytes())
        check_format(found := content.pop("format"), version, path)
    except FileNotFoundError:
        raise Damaged(f"{path} is missing.") from None
    except (ValueError, KeyError, TypeError, AttributeError):
        raise Damaged(f"{path} is damaged, or was not written by lstm-lm.") from None
    return found, content


def digest(value: Any) -> str:
    """A short, stable name for a JSON value."""
    return hashlib.sha256(json.dumps(value, sort_keys=True, default=str).encode()).hexdigest()[:16]


def sha256(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def with_checksum(content: dict[str, Any]) -> dict[str, Any]:
    return content | {"seal": digest(content)}


def checksum_matches(content: dict[str, Any]) -> bool:
    """The checksum is under the key `seal`. What was stored without one is taken on trust."""
    rest = {key: value for key, value in content.items() if key != "seal"}
    return content.get("seal") in (None, digest(rest))


# One record as one line of JSON that any reader takes.


# Some readers split lines at the first three. Half a surrogate pair cannot be written as UTF-8.
ESCAPED = re.compile("[\x85\u2028\u2029\ud800-\udfff]")


def _finite(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _finite(each) for key, each in value.items()}
    if isinstance(value, list | tuple):
        return [_finite(each) for each in value]
    return None if isinstance(value, float) and not math.isfinite(value) else value


def to_json(value: Any) -> str:
    """A number that is not finite becomes null, and what JSON has no type for, such as a date, text."""
    try:
        text = json.dumps(value, ensure_ascii=False, allow_nan=False, default=str)
    except ValueError:
        text = json.dumps(_finite(value), ensure_ascii=False, default=str)
    return ESCAPED.sub(lambda match: f"\\u{ord(match[0]):04x}", text)
