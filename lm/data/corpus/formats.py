"""The containers that text comes in: TFRecords, compressed files, and tables."""

import bz2
import csv
import gzip
import io
import itertools
import lzma
import re
import struct
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import IO, Any

from lm.data.corpus.files import no_text
from lm.util import machine
from lm.util.errors import UserError

# TFRecord files of `tf.train.Example`.
#
# TensorFlow's own reader opens only paths, and its first op would fix the process's devices.


TFRECORD_NAME = r"(?i)\.tfrec(ords?)?\b[^/]*$"
TFRECORD_HEADER = struct.Struct("<QI")
"""A record's length, and the checksum of that. Its content follows, and then the content's checksum."""


def _checksum(content: bytes) -> int:
    import google_crc32c

    crc = google_crc32c.value(content)
    return ((crc >> 15 | crc << 17) + 0xA282EAD8) & 0xFFFFFFFF


def is_tfrecord_header(start: bytes) -> bool:
    """No record is of 4 GiB, and no text has four NULs."""
    if len(start) < TFRECORD_HEADER.size or any(start[4:8]):
        return False
    return bool(TFRECORD_HEADER.unpack_from(start)[1] == _checksum(start[:8]))


def _value(feature: Any) -> Any:
    kind = feature.WhichOneof("kind")
    values = list(getattr(feature, kind).value) if kind else []
    return values[0] if len(values) == 1 else values or None


def tfrecord_examples(stream: IO[bytes], name: str) -> Iterator[tuple[str, dict[str, Any]]]:
    """Each one's place, for messages, and its fields."""
    machine.require_tensorflow("TFRecord files")
    from google.protobuf.message import DecodeError

    from lm.util.framework import tf

    number = 0
    example = tf.train.Example()
    while header := stream.read(TFRECORD_HEADER.size):
        place = f"{name}, record {(number := number + 1)}"
        if number == 1 and not is_tfrecord_header(header):
            raise UserError(f"{name} is no TFRecord file, plain or compressed as GZIP.")
        content = (
            stream.read(TFRECORD_HEADER.unpack(header)[0]) if is_tfrecord_header(header) else None
        )
        if content is None or stream.read(4) != struct.pack("<I", _checksum(content)):
            raise UserError(f"{place} is cut off or damaged. Fetch the file again.")
        try:
            example.ParseFromString(content)
        except DecodeError:
            raise UserError(f"{place} is not a tf.train.Example.") from None
        yield place, {k: _value(v) for k, v in sorted(example.features.feature.items())}


GZIP_START = b"\x1f\x8b\x08"


def _zstd(stream: IO[bytes]) -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    # Large dumps are made with `zstd --long=31`, which a reader refuses unless it is told.
    return zstd.open(stream, options={zstd.DecompressionParameter.window_log_max: 31})


# fsspec's own table would open a .zip as its first file, and has no way to give `_zstd`'s option.
DECOMPRESS: dict[str, Callable[..., Any]] = {
    ".gz": gzip.open,
    ".bz2": bz2.open,
    ".xz": lzma.open,
    ".zst": _zstd,
    ".zstd": _zstd,
}


@contextmanager
def decompressed(raw: Any, name: str) -> Iterator[tuple[io.BufferedReader, str]]:
    """The content, and the suffix that says what kind it is. TensorFlow names a file the same
    whether it has used gzip or not."""
    path = Path(name.lower())
    stream = io.BufferedReader(raw)
    with ExitStack() as stack:
        start = stream.peek(TFRECORD_HEADER.size)
        if path.suffix in DECOMPRESS:
            stream = stack.enter_context(DECOMPRESS[path.suffix](stream))
            path = Path(path.stem)
        elif start.startswith(GZIP_START) and not is_tfrecord_header(start):
            stream = stack.enter_context(DECOMPRESS[".gz"](stream))
        yield stream, path.suffix


# The rows of a CSV or TSV file, as a spreadsheet or a script saved it.


DELIMITERS = {".csv": ",;\t|", ".tsv": "\t"}
TITLE_LINES = 20
"""The header may come after this many other lines."""
MAX_CELL = 2**31 - 1


def _check_titles(lines: list[str], columns: int, delimiter: str, name: str) -> None:
    """What stands right above a header must not look like a row: the "header" could be one too."""
    for line in reversed(lines):
        cells = next(csv.reader([line], delimiter=delimiter), [])
        if not (filled := sum(bool(cell.strip()) for cell in cells)):
            return
        if filled == columns:
            raise UserError(
                f"{name}: line {len(lines) + 1} could be its header, but the lines above it look like rows. "
                "Put the header on the first line, or leave an empty line between a title and it."
            )


def _distinct(names: Iterable[str]) -> list[str]:
    """A later column of the same name gets its number after that, as in note_5."""
    found: dict[str, None] = {}
    for number, name in enumerate(names, 1):
        while name in found:
            name += f"_{number}"
        found[name] = None
    return list(found)


def _header(
    lines: Iterable[str], name: str, fields: Sequence[str], delimiters: str
) -> tuple[int, str, list[str]]:
    """The number of its line, its delimiter, and its names, with `fields` as those are spelt."""
    first = list(itertools.islice(lines, TITLE_LINES + 1))
    for number, line in enumerate(first, 1):
        for delimiter in delimiters:
            cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            names = [cell.strip().casefold() for cell in cells]
            for field in fields:
                if names.count(field.casefold()) > 1:
                    raise UserError(
                        f"{name} has several columns named '{field}'. Rename all but one."
                    )
            if any(field.casefold() in names for field in fields):
                _check_titles(first[: number - 1], sum(map(bool, names)), delimiter, name)
                spelt = {field.casefold(): field for field in fields}
                as_spelt = (
                    spelt.get(x, cell.strip()) for x, cell in zip(names, cells, strict=True)
                )
                return number, delimiter, _distinct(as_spelt)
    start = next((line.strip()[:200] for line in first if line.strip()), "")
    raise UserError(
        f"{name} has no column '{fields[0]}': it begins {start!r}. Name the column with the text by "
        "--data.text_field; the file needs a header line."
    )


def suffix_by_header(line: str, field: str) -> str | None:
    """Of the kind of table that `line` could be the header of, with the column `field`."""
    for suffix in (".tsv", ".csv"):
        for delimiter in DELIMITERS[suffix]:
            names = [cell.strip(' "').casefold() for cell in line.split(delimiter)]
            if field.casefold() in names:
                return suffix
    return None


def _is_quoted(lines: Iterable[str]) -> bool:
    """Spreadsheets quote a TSV file's cells as CSV does, but in most data sets a quotation mark is
    plain text. Read as quoted, those break the rules or run on into another cell."""
    try:
        rows = csv.reader(lines, delimiter="\t", strict=True)
        return not any("\t" in cell and "\n" in cell for row in rows for cell in row)
    except csv.Error:
        return False


def table_rows(
    lines: Callable[[], Iterator[str]],
    name: str,
    fields: Sequence[str],
    suffix: str,
    keeps_blanks: bool,
) -> Iterator[tuple[str, dict[str, str]]]:
    """Each row's place, and its cells by name. The header is the first line with one of `fields`,
    of which the first is the text's. Rows with no text in any cell are passed over, unless it
    `keeps_blanks`. `lines()` reads the file from its start, with line ends."""
    csv.field_size_limit(MAX_CELL)
    above, delimiter, names = _header(lines(), name, fields, DELIMITERS[suffix])
    # A spreadsheet pads its rows with columns that have no name, and mostly no text.
    padding = list(itertools.takewhile(re.compile(r"(_\d+)*").fullmatch, reversed(names)))
    index = names.index(fields[0]) if fields[0] in names else 0

    def named(row: list[str]) -> dict[str, str]:
        cells = itertools.zip_longest(names, row[: len(names)], fillvalue="")
        return {key: cell for key, cell in cells if cell or key not in padding or key in fields}

    def body() -> Iterator[str]:
        return itertools.islice(lines(), above, None)

    options: dict[str, Any] = {"delimiter": delimiter, "skipinitialspace": delimiter != "\t"}
    if delimiter == "\t" and not _is_quoted(body()):
        options["quoting"] = csv.QUOTE_NONE
    rows = csv.reader(body(), strict=True, **options)
    place = f"{name}, line {above + 1}"
    blanks: list[str] = []
    try:
        for row in rows:
            if delimiter == "\t" and len(names) == 1 and "\n" in "".join(row):
                raise UserError(
                    f"{place} opens a quotation mark that a later line closes, so they could be one "
                    "row or several. Save the table as CSV, or a text a line as .txt without the header."
                )
            is_filled = any(cell.strip() for cell in row)
            # Blank rows after the last are the spreadsheet's own, but for one that a script has quoted.
            if keeps_blanks and not is_filled and (len(row) > 1 or len(names) == 1):
                blanks.append(place)
            if is_filled or (row == [""] and len(names) == 1):
                yield from ((each, named([])) for each in blanks)
                blanks.clear()
            if is_filled:
                if len(row) <= index or any(cell.strip() for cell in row[len(names) :]):
                    raise UserError(
                        f"{place} has {len(row)} cells, and the header has {len(names)}. A text that "
                        f"holds {delimiter!r} must be in double quotes."
                    )
                yield place, named(row)
            place = f"{name}, line {above + rows.line_num + 1}"
    except csv.Error as error:
        raise UserError(
            f"{place}: a quotation mark is out of place ({error}). Within quotes, double it."
        ) from None
    if not rows.line_num:
        raise no_text(name, "a header and no rows")
