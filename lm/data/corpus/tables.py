"""The rows of a CSV or TSV file, as a spreadsheet or a script saved it."""

import csv
import itertools
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

from lm.data.corpus.files import no_text
from lm.errors import UserError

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
                return (
                    number,
                    delimiter,
                    _distinct(
                        spelt.get(x, cell.strip()) for x, cell in zip(names, cells, strict=True)
                    ),
                )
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


def records(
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
    rows, place = csv.reader(body(), strict=True, **options), f"{name}, line {above + 1}"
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
