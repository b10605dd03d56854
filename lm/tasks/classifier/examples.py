"""Labelled texts: how they are stored, how their labels become classes, and how they are tokenized."""

import itertools
import math
import posixpath
import re
from collections.abc import Iterator, Mapping, Sequence
from pathlib import PurePosixPath
from typing import Any, NamedTuple

from lm.config import Config
from lm.data.corpus import reading, splits
from lm.data.corpus.files import File
from lm.data.corpus.formats import DELIMITERS, TFRECORD_NAME
from lm.data.corpus.splits import SPLITS, Splits, natural
from lm.data.text.tokenizer import Ids, Tokenizer, fold_case, nfc
from lm.util.console import note, warn
from lm.util.errors import UserError

# From labels, as people type them, to classes.


SEPARATOR = re.compile(r"\s*[,;|\n]\s*")
A_LIST = re.compile(r"""\[\s*(['"]|\d).*[,\s].*]""", re.DOTALL)


def folded(label: str) -> str:
    return " ".join(fold_case(label).split())


def classes_of(counts: Mapping[str, int]) -> list[str]:
    """Labels that differ only in case are one class, which takes the commonest spelling."""
    spellings: dict[str, str] = {}
    for label in sorted(counts, key=lambda label: -counts[label]):
        spellings.setdefault(folded(label), label)
    for key, label in spellings.items():
        if key.endswith(".") and (other := spellings.get(key.rstrip("."))):
            warn(f"The labels {label!r} and {other!r} are taken as different classes.")
    for key, label in spellings.items():
        if " " in key and spellings.keys() >= set(key.split()):
            warn(
                f"A label such as {label!r} is one class, though each of its words is a class too."
            )
            break
    return sorted(spellings.values(), key=natural)


def numbers(classes: Sequence[str]) -> dict[str, int]:
    """By each class's name, and by its `folded` name."""
    return {form(name): i for form in (folded, str) for i, name in enumerate(classes)}


def refuse_several(places: Mapping[str, str]) -> None:
    """`places` say where each label was first seen. A comma alone proves nothing: "Arts, Crafts" may
    be one class. A part that is a label too does, and so do the same parts in another order."""
    labels = set(map(folded, places))
    orders = dict[frozenset[str], list[str]]()
    for label, place in places.items():
        parts = [folded(x) for x in SEPARATOR.split(label) if x]
        in_a_row = len(parts) > 1 and (
            not labels.isdisjoint(parts) or orders.setdefault(frozenset(parts), parts) != parts
        )
        if in_a_row or A_LIST.fullmatch(label):
            raise UserError(
                f"{place}: {label[:60]!r} holds several labels, and a classifier gives a text one "
                "class. Keep one label for each text, or train a yes-or-no classifier for each label. "
                "If it is one class, join its parts with + or _."
            )


# A text as a classifier reads it: as one line, in words that its vocabulary is likely to have.


LINE_BREAK_TAG = re.compile(r"<br ?/?>")
WORD_PARTS = re.compile(r"\w+?(?=n't\b)|n't\b|'\w{1,2}\b|\w+|\S", re.IGNORECASE)


def as_line(text: str) -> str:
    return " ".join(LINE_BREAK_TAG.sub(" ", text).split()) + "\n"


def _known_parts(word: str, tokenizer: Tokenizer) -> Iterator[str]:
    """Word vocabularies mostly come from text whose punctuation was set apart."""
    index = tokenizer.index
    parts = [word] if word in index or word.lower() in index else WORD_PARTS.findall(word)
    return (part if part in index else part.lower() for part in parts)


def encode_document(text: str, tokenizer: Tokenizer) -> Ids:
    """The last id is an end of line, so even an empty text has one."""
    tokens = tokenizer.split(as_line(text))
    if tokenizer.kind == "word":
        tokens = [part for word in tokens for part in _known_parts(word, tokenizer)]
    ids = tokenizer.lookup(tokens)
    return ids if len(ids) else tokenizer.lookup(tokenizer.tokenize("\n"))


# Labelled texts as people keep them: rows of a table, or files in a folder for each class.


TABLES = {*reading.JSON_LINES, *DELIMITERS, ".parquet"}
ROW_NUMBERS = re.compile(r"(?i)(_\d+)*|id|idx|index|unnamed: 0|__index_level_0__")
UNLABELLED_FOLDERS = ("unsup", "unlabeled", "unlabelled")
MAX_LABEL_CHARACTERS = 500
FORMS = (
    "Give CSV, TSV, JSON Lines, parquet or TFRecords with a text and a label in each row, or a folder for each "
    "class with a file for each text."
)


class Example(NamedTuple):
    place: str
    text: str
    label: str | None


def _is_table(file: File) -> bool:
    suffixes = PurePosixPath(file.name.lower()).suffixes[-2:]
    return bool(TABLES & set(suffixes) or re.search(TFRECORD_NAME, file.name))


def _in_class_folders(files: list[File]) -> list[File]:
    """A class's folder has no folders within it."""
    folders = {posixpath.dirname(file.name) for file in files}
    above = {"", *(str(parent) for x in folders for parent in PurePosixPath(x).parents)}
    leaves = folders - above
    classes = {x for x in leaves if posixpath.basename(x).lower() not in UNLABELLED_FOLDERS}
    named = {word for words in splits.SPLIT_NAMES.values() for word in words}
    if all(posixpath.basename(each).lower() in named for each in classes):
        return []
    return [file for file in files if posixpath.dirname(file.name) in classes]


def assign(files: list[File], given: Splits, location: str) -> Splits:
    """As `splits.assign`. What names no split is for training, unless something is named so."""
    paths = {file.path for file in files}
    files = splits.not_given(files, {})
    in_tables = list(filter(_is_table, files))
    texts = _in_class_folders([file for file in files if not _is_table(file)])
    by_folder = len(texts) > len(in_tables)
    usable = texts if by_folder else in_tables or files
    strays = paths - {file.path for file in usable}
    if by_folder:
        given = {k: [x for x in group if x.path not in strays] for k, group in given.items()}
    named: dict[str | None, list[File]] = {}
    for file in splits.not_given(usable, given):
        name = posixpath.dirname(posixpath.dirname(file.name)) if by_folder else file.name
        named.setdefault(splits.split_of(name), []).append(file)
    found = {x: given.get(x) or named.get(x, []) for x in SPLITS}
    for split in SPLITS if not by_folder else ():
        found[split] = given.get(split) or splits.shards_of(split, found[split], location)
    found["train"] = found["train"] or named.get(None, [])
    if not any(found.values()):
        raise UserError(
            f"{location} has no labelled text: it holds {splits.listing(files)}. {FORMS}"
        )
    used = {file.path for group in found.values() for file in group}
    if not given and (unused := [file for file in files if file.path not in used]):
        note(f"{len(unused):,} of the files in {location} are left out: {splits.listing(unused)}.")
    return {split: group for split, group in found.items() if group}


def _label(value: Any, place: str) -> str | None:
    """A class has one name in every kind of file: 1, 1.0 and "1" are the same."""
    if value is None or (isinstance(value, float) and math.isnan(value)):
        return None
    if isinstance(value, list | dict | bytes) or len(str(value)) > MAX_LABEL_CHARACTERS:
        raise UserError(
            f"{place}: {repr(value)[:40]} is not one class's name or number. Check --data.label_field."
        )
    name = nfc(reading.text_value(str(value), "label", place)).strip()
    name = name.lower() if name.lower() in ("true", "false") else name
    return re.sub(r"^(-?\d+)\.0+$", r"\1", name) or None


def _text_field(place: str, record: Mapping[str, Any], config: Config) -> str:
    """Unless one is named, a table's only other column will do."""
    field = config.data.text_field
    others = [x for x in record if x != config.data.label_field and not ROW_NUMBERS.fullmatch(x)]
    if field in record:
        return field
    if len(others) != 1 or field != Config().data.text_field:
        raise reading.no_field(place, field, record)
    return others[0]


def _label_in_path(file: File, pattern: str | None) -> str | None:
    if not pattern:
        return _label(posixpath.basename(posixpath.dirname(file.name)), file.name)
    if not (match := re.search(pattern, file.name)):
        raise UserError(f"{file.name} does not match data.label_pattern, so it has no label.")
    return _label(match[1 if match.re.groups else 0], file.name)


def read(file: File, config: Config, labelled: bool = True) -> Iterator[Example]:
    """Unless it is `labelled`, a file of plain text has a text on each line."""
    label_field = config.data.label_field
    content = reading.read_content(file, config.encoding, [config.data.text_field, label_field])
    first = next(content, None if _is_table(file) else "")
    if isinstance(first, str):
        pieces = itertools.chain([first], map(str, content))
        if not labelled:
            yield from (Example(file.name, line, None) for line in reading.in_lines(pieces))
        elif label := _label_in_path(file, config.data.label_pattern):
            yield Example(file.name, "".join(pieces), label)
        else:
            raise UserError(f"{file.name} is plain text, and has no labels. {FORMS}")
        return
    for each in itertools.chain([first] if first else [], content):
        assert not isinstance(each, str)
        place, record = each
        field = _text_field(place, record, config)
        text = reading.text_value("" if record[field] is None else record[field], field, place)
        yield Example(place, text, _label(record.get(label_field), place) if labelled else None)


def no_label(example: Example, config: Config) -> UserError:
    return UserError(
        f"{example.place} has no label in '{config.data.label_field}'. Give it one or drop the row; "
        "if the labels are in another field, name it by --data.label_field."
    )


def class_number(example: Example, classes: Mapping[str, int], config: Config) -> int:
    if example.label is None:
        raise no_label(example, config)
    if (number := classes.get(example.label, classes.get(folded(example.label)))) is None:
        names = list({number: name for name, number in classes.items()}.values())
        known = ", ".join(map(repr, names[:10]))
        raise UserError(
            f"{example.place} has the label {example.label!r}, which no training text has. Theirs "
            f"are {known}{', ...' if len(names) > 10 else ''}. Correct it, or drop the row."
        )
    return number
