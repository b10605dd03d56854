"""Files to text: plain, compressed, JSON Lines, CSV, parquet or TFRecords, in blocks of bounded size.

A block ends at a line's end. Only a line longer than a block is cut, and then before a space if it
has one. Line ends are always "\\n", and the last line has one.
"""

import codecs
import io
import itertools
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from typing import IO, Any

from lm.data.corpus import transcripts
from lm.data.corpus.files import File, errors_named, no_text
from lm.data.corpus.formats import (
    DELIMITERS,
    TFRECORD_NAME,
    decompressed,
    is_tfrecord_header,
    suffix_by_header,
    table_rows,
    tfrecord_examples,
)
from lm.util.console import note, warn
from lm.util.errors import UserError

BLOCK = 1 << 18
JSON_LINES = (".jsonl", ".ndjson", ".json", ".jsonlines")
NOT_PLAIN_TEXT = (".xlsx", ".docx", ".doc", ".pdf", ".rtf", ".7z", ".rar")
UNDECODED = re.compile("[\udc80-\udcff\0]")
WIKITEXT_ROW = re.compile(r" .* \n")
WIKIEXTRACTOR_TAG = re.compile(r'<doc id=".*>|</doc>')
ENCODING_HINT = "If the file is in another encoding, name it, as in --encoding=cp1252 or utf-16."
Record = tuple[str, dict[str, Any]]
"""A row's place, for messages, and its fields."""


def _decode_available(stream: Any, encoding: str) -> Iterator[str]:
    """All that has come, as soon as a line ends in it. `TextIOWrapper.read` would wait for more."""
    characters = codecs.getincrementaldecoder(encoding)("surrogateescape")
    decoder = io.IncrementalNewlineDecoder(characters, translate=True)
    held = ""
    while data := stream.read1(BLOCK):
        held += decoder.decode(data)
        if "\n" in held or len(held) >= BLOCK:
            yield held
            held = ""
    if held := held + decoder.decode(b"", final=True):
        yield held


def decoded(stream: IO[bytes], name: str, encoding: str, is_pipe: bool = False) -> Iterator[str]:
    """Pieces of the stream's text, cut anywhere, without its byte-order mark."""
    text = io.TextIOWrapper(stream, encoding=encoding, errors="surrogateescape")
    pieces = _decode_available(stream, encoding) if is_pipe else iter(lambda: text.read(BLOCK), "")
    line = 1
    mark = "\ufeff"
    try:
        for piece in pieces:
            if "\0" in piece or not (piece.isascii() or _encodes(piece)):
                start = next(UNDECODED.finditer(piece)).start()
                line += piece.count("\n", 0, start)
                byte = ord(piece[start]) & 0xFF
                raise UserError(
                    f"{name}, line {line}: byte 0x{byte:02x} is not {encoding} text. {ENCODING_HINT}"
                )
            line += piece.count("\n")
            yield piece.removeprefix(mark)
            # Anywhere but at the start, U+FEFF is a character: WikiText has it as a word.
            mark = ""
    except UnicodeError as error:
        raise UserError(f"{name}, from line {line} on: {error}. {ENCODING_HINT}") from None


def _encodes(text: str) -> bool:
    try:
        text.encode()
    except UnicodeEncodeError:
        return False
    return True


def in_blocks(pieces: Iterable[str]) -> Iterator[str]:
    held: list[str] = []
    size = 0
    unfinished = False
    for piece in pieces:
        held.append(piece)
        size += len(piece)
        if size >= 2 * BLOCK:
            text = "".join(held)
            start = 0
            while size - start >= 2 * BLOCK:
                end = start + BLOCK
                space = max(text.rfind(blank, start + 1, end) for blank in " \t")
                cut = text.rfind("\n", start, end) + 1 or max(0, space) or end
                yield text[start:cut]
                start = cut
            held = [text[start:]]
            size -= start
        unfinished = piece[-1] != "\n" if piece else unfinished
    if size:
        yield "".join(held) + "\n" * unfinished


def in_lines(pieces: Iterable[str]) -> Iterator[str]:
    """Whole lines, without their ends."""
    held: list[str] = []
    for piece in pieces:
        first, *others = piece.split("\n")
        held.append(first)
        for other in others:
            yield "".join(held)
            held = [other]
    if any(held):
        yield "".join(held)


def json_records(pieces: Iterable[str], name: str) -> Iterator[Record]:
    for number, line in enumerate(in_lines(pieces), 1):
        if not line.strip():
            continue
        place = f"{name}, line {number}"
        try:
            record = json.loads(line.removeprefix("\ufeff"), strict=False)
        except (ValueError, RecursionError) as error:
            problem = getattr(error, "msg", error)
            raise UserError(f"{place} is not JSON ({problem}). Give one object a line.") from None
        if not isinstance(record, dict):
            raise UserError(f"{place} is not a JSON object. Give one object a line.")
        yield place, record


def as_text(value: Any, encoding: str) -> Any:
    """Bytes that are no text, such as a picture, stay as they are."""
    with suppress(UnicodeError):
        return value.decode(encoding) if isinstance(value, bytes) else value
    return value


def text_value(value: Any, field: str, place: str) -> str:
    """A field's text with plain line ends."""
    if isinstance(value, bytes):
        raise UserError(f"{place}: '{field}' is {repr(value)[:40]}, not text. {ENCODING_HINT}")
    if not isinstance(value, str):
        raise UserError(f"{place}: '{field}' is {repr(value)[:40]}, not text.")
    if "\0" in value or not _encodes(value):
        raise UserError(
            f"{place}: '{field}' holds a NUL or half a surrogate pair, which is not text."
        )
    return value.replace("\r\n", "\n").replace("\r", "\n")


def no_field(place: str, field: str, fields: Iterable[str], what: str = "text") -> UserError:
    return UserError(
        f"{place} has no field '{field}', only: {', '.join(fields)}. "
        f"Name the one with the {what} by --data.{what}_field."
    )


def _from_parquet(stream: IO[bytes], name: str, fields: Sequence[str]) -> Iterator[Record]:
    import pyarrow.parquet  # Slow to import, and rarely needed.

    table = pyarrow.parquet.ParquetFile(stream)
    wanted = fields if fields and set(fields) <= set(table.schema_arrow.names) else None
    batches = table.iter_batches(batch_size=1024, columns=wanted)
    for row, record in enumerate((x for batch in batches for x in batch.to_pylist()), 1):
        yield f"{name}, row {row}", record


def _from_table(file: File, encoding: str, fields: Sequence[str], suffix: str) -> Iterator[Record]:
    def lines() -> Iterator[str]:
        with file.open() as raw, decompressed(raw, file.name) as (stream, _):
            yield from (f"{line}\n" for line in in_lines(decoded(stream, file.name, encoding)))

    return table_rows(lines, file.name, fields, suffix, file.has_blank_rows)


def _without_article_tags(pieces: Iterable[str]) -> Iterator[str]:
    return (f"{line}\n" for line in in_lines(pieces) if not WIKIEXTRACTOR_TAG.fullmatch(line))


def _is_json(start: str) -> bool:
    """Whether its first line is an object."""
    with suppress(ValueError, RecursionError):
        return isinstance(json.loads(start.lstrip().partition("\n")[0], strict=False), dict)
    return False


def _table_by_header(file: File, start: str, field: str) -> str | None:
    """A file of any name is a table if its first line has a column that was asked for by name. Other
    files stay plain text, as a run keeps the `field` of its corpus."""
    if field == "text":
        return None
    header = start.lstrip("\n").partition("\n")[0]
    suffix = suffix_by_header(header, field)
    if file.is_stdin or file.is_pipe:  # A table is read more than once.
        if suffix and header.strip(' "').casefold() != field.casefold():
            raise UserError(f"{file.name} is a table with the column '{field}'. Give it as a file.")
        return None
    if not suffix and "\t" in header:
        warn(f"The first line of {file.name} names no column '{field}', so it is read as no table.")
    return suffix


def _has_ids(file: File, start: str) -> bool:
    """Where each line is to have its result, only a file's name can say so."""
    if file.is_transcript or re.search(r"\.trans\.txt(\.\w+)?$", file.name):
        return True
    if found := not file.has_blank_rows and transcripts.begin_with_ids(start):
        note(
            f"Each line of {file.name} begins with an id, such as {start.split()[0]}, which is left out."
        )
    return found


def read_raw_text(file: File, encoding: str) -> Iterator[str]:
    with errors_named(file.name), file.open() as raw, decompressed(raw, file.name) as (stream, _):
        yield from decoded(stream, file.name, encoding)


def read_content(file: File, encoding: str, fields: Sequence[str]) -> Iterator[Record | str]:
    """The records of a file that has such, with at least these fields if it has them. Of any other,
    pieces of its text."""
    with (
        errors_named(file.name),
        file.open() as raw,
        decompressed(raw, file.name) as (stream, suffix),
    ):
        if suffix in NOT_PLAIN_TEXT:
            raise UserError(
                f"{file.name}: {suffix} files are not read. Save the text as plain text, JSON "
                "Lines, CSV, TSV, TFRecords or parquet; all but the last may be compressed as gz, "
                "bz2, xz or zst."
            )
        if re.search(TFRECORD_NAME, file.name) or is_tfrecord_header(stream.peek(BLOCK)):
            for place, found in tfrecord_examples(stream, file.name):
                yield place, {field: as_text(value, encoding) for field, value in found.items()}
            return
        if suffix == ".parquet":
            yield from _from_parquet(stream, file.name, () if file.has_blank_rows else fields)
            return
        if suffix in DELIMITERS:
            yield from _from_table(file, encoding, fields, suffix)
            return
        pieces = decoded(stream, file.name, encoding, file.is_pipe)
        first = next(pieces, "")
        pieces = itertools.chain([first], pieces)
        # JSON Lines are often saved as .txt, and would make a model of braces and quotes.
        record = rf'\s*\{{("[^\n]*)?"{re.escape(fields[0])}" ?: ?"'
        if file.is_plain:
            yield from pieces
        elif suffix in JSON_LINES or re.match(record, first) or (file.is_stdin and _is_json(first)):
            yield from json_records(pieces, file.name)
        elif kind := _table_by_header(file, first, fields[0]):
            yield from _from_table(file, encoding, fields, kind)
        elif suffix in transcripts.SUFFIXES or _has_ids(file, first):
            for place, key, text in transcripts.utterances(in_lines(pieces), file.name, suffix):
                yield place, {"id": key, fields[0]: text}
        else:
            yield from _without_article_tags(pieces) if first.startswith('<doc id="') else pieces


def text_of(record: Record | str, field: str) -> str:
    assert not isinstance(record, str)
    place, fields = record
    if field not in fields:
        raise no_field(place, field, fields)
    return text_value(fields[field], field, place)


def _as_lines(texts: Iterator[str]) -> Iterator[str]:
    """On Hugging Face, WikiText's rows end in a newline, but its blank line " \\n" is an empty row."""
    blanks = 0
    while (first := next(texts, None)) == "":
        blanks += 1
    blank = " \n" if WIKITEXT_ROW.fullmatch(first or "") else "\n"
    yield from itertools.repeat(blank, blanks)
    for text in itertools.chain([first] if first else [], texts):
        yield text.removesuffix("\n") + "\n" if text else blank


def read_pieces(file: File, encoding: str, field: str, gap: str = "") -> Iterator[str]:
    """`gap` follows each record."""
    for kind, content in itertools.groupby(read_content(file, encoding, [field]), type):
        if kind is str:
            yield from map(str, content)
        else:
            has_text = False
            for line in _as_lines(text_of(each, field) for each in content):
                has_text = has_text or not line.isspace()
                yield line + gap
            if not has_text:
                raise no_text(file.name, f"records whose '{field}' is empty in all")


def read_blocks(files: Iterable[File], encoding: str, field: str, gap: str = "") -> Iterator[str]:
    for file in files:
        yield from in_blocks(read_pieces(file, encoding, field, gap))
