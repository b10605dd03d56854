"""An export is handed on, so it holds no training text but the vocabulary."""

import dataclasses
import itertools
import json
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.config.settings import Export
from lm.data.corpus import reading
from lm.data.corpus.files import STDIN, File
from lm.data.corpus.store import Corpus
from lm.data.text.pieces import SPACE_MARK
from lm.data.text.tokenizer import Tokenizer, nfc, spells_text
from lm.data.text.unknown import WordFilter
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.runs.exported import files_in
from lm.util.console import say
from lm.util.errors import UserError

WINDOW = 8
CHUNK = 1 << 18
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SLOTS_PER_STRING = 256


class Search:
    """Many strings are sought in a file at once, in time that is linear in their sizes plus the file's.

    NumPy finds where a string's first bytes may stand, by a table of their hashes. From there, a match is
    followed through prefixes of doubling length."""

    def __init__(self, strings: Iterable[bytes]) -> None:
        self._strings = set(strings)
        self._next_lengths: defaultdict[bytes, set[int]] = defaultdict(set)
        starts = defaultdict(list)
        for string in self._strings:
            length = min(WINDOW, len(string))
            starts[length].append(int.from_bytes(string[:length], "little"))
            while length < len(string):
                self._next_lengths[string[:length]].add(min(2 * length, len(string)))
                length *= 2
        self._bits = min(28, (SLOTS_PER_STRING * (len(self._strings) + 256)).bit_length())
        self._widths = list(starts)
        self._table = np.zeros(1 << self._bits, bool)
        self._table[self._slots(np.fromiter(itertools.chain(*starts.values()), np.uint64))] = True

    def _slots(self, keys: NDArray[np.uint64]) -> NDArray[np.int64]:
        return ((keys * MULTIPLIER) >> np.uint64(64 - self._bits)).view(np.int64)

    def _candidates(self, content: mmap.mmap) -> Iterator[tuple[int, int]]:
        """Places, each with the number of bytes that were hashed there."""
        for start in range(0, len(content), CHUNK):
            chunk = content[start : start + CHUNK + WINDOW] + bytes(WINDOW)
            windows = np.ndarray(min(CHUNK, len(content) - start), "<u8", chunk, strides=(1,))
            for width in self._widths:
                slots = self._slots(windows & np.uint64(256**width - 1))
                places = start + np.flatnonzero(self._table[slots])
                yield from zip(places.tolist(), itertools.repeat(width))

    def found_in(self, path: Path) -> set[bytes]:
        found: set[bytes] = set()
        if not (self._strings and path.stat().st_size):
            return found
        with (
            path.open("rb") as file,
            mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ) as content,
        ):
            for place, width in self._candidates(content):
                lengths = [width]
                for length in lengths:
                    prefix = content[place : place + length]
                    if prefix in self._strings:
                        found.add(prefix)
                    if len(prefix) == length:
                        lengths += self._next_lengths.get(prefix, ())
        return found


MIN_SOUGHT_BYTES = 6
"""Fewer bytes than this stand somewhere in any large file."""
TRAIN_AGAIN = "Take it out of the text, and train again."
OF_ITS_TRAINING = {
    "input",
    "model_prefix",
    "seed_sentencepieces_file",
    "normalization_rule_tsv",
    "self_test_data",
}


class Private(NamedTuple):
    place: str
    """It is all that a message gives."""
    text: str
    is_short: bool = False
    """A value beside the text, such as an id or a first name, that is sought only in the vocabulary."""


def _without_paths(model: bytes) -> bytes:
    """SentencePiece keeps the names of the files that a model was trained on, and can keep samples."""
    from sentencepiece import sentencepiece_model_pb2

    proto = sentencepiece_model_pb2.ModelProto.FromString(model)
    proto.DiscardUnknownFields()
    for part in (proto, proto.trainer_spec, proto.normalizer_spec):
        for name in OF_ITS_TRAINING.intersection(part.DESCRIPTOR.fields_by_name):
            part.ClearField(name)
    return bytes(proto.SerializeToString())


def _replacements_to_ship(tokenizer: Tokenizer, settings: Export) -> list[Sequence[str]]:
    """One that spells out text either gives that away or changes the export's answers, so the user chooses."""
    harmless = [each for each in tokenizer.replacements if not spells_text(each[0])]
    spelt = len(tokenizer.replacements) - len(harmless)
    if spelt and settings.keep_replacements == settings.drop_replacements:
        raise UserError(
            f"Nothing was exported: {spelt} of tokenizer.replacements spell out text, which may be what "
            "they were to hide, and without them the export scores otherwise than the run. Give either "
            "--export.keep_replacements, to ship them, or --export.drop_replacements, and apply them "
            "to the export's input yourself."
        )
    return list(tokenizer.replacements) if settings.keep_replacements else harmless


def tokenizer_to_ship(corpus: Corpus, config: Config, words: list[str]) -> Tokenizer:
    tokenizer = corpus.tokenizer
    rules = _replacements_to_ship(tokenizer, config.export)
    if tokenizer.kind == "word":
        say(
            f"The vocabulary is part of the model. Of its {len(tokenizer):,} words, {corpus.seen_once:,} "
            "were seen only once in training; tokenizer.min_count keeps such words out of a new model."
        )
    return dataclasses.replace(
        tokenizer,
        replacements=rules,
        piece_model=tokenizer.piece_model and _without_paths(tokenizer.piece_model),
        word_list="",
        word_filter=WordFilter.of(words) if words else None,
    )


def _values(value: Any) -> Iterator[str]:
    """All texts and numbers in a field, however they are nested."""
    if isinstance(value, dict | list | tuple):
        for each in value.values() if isinstance(value, dict) else value:
            yield from _values(each)
    elif not (value is None or isinstance(value, bool | bytes)):
        yield str(value)


def _private_texts(file: File, config: Config) -> Iterator[Private]:
    text_field = config.data.text_field
    content = reading.read_content(file, config.encoding, [text_field])
    for kind, group in itertools.groupby(content, type):
        if kind is str:
            for number, line in enumerate(reading.in_lines(map(str, group)), 1):
                yield Private(f"line {number}", line.strip())
            continue
        for place, fields in cast(Iterator[reading.Record], group):
            row = place.removeprefix(f"{file.name}, ")
            for field, value in fields.items():
                is_text = field == text_field
                if is_text and isinstance(value, bytes):
                    reading.text_value(value, field, place)  # It names the encoding.
                for each in _values(value):
                    text = reading.text_value(each, field, place).strip()
                    for line in dict.fromkeys([text, *map(str.strip, text.split("\n"))]):
                        is_short = not is_text and len(line.encode()) < MIN_SOUGHT_BYTES
                        yield Private(row if is_text else f"{row} ({field})", line, is_short)


def _read(name: str, config: Config) -> list[Private]:
    file = STDIN if name == "-" else File.on_disk(Path(name).expanduser(), name)
    # Only so are all of parquet's columns read. Any other file loses its lines' ids, as in training.
    file = dataclasses.replace(file, has_blank_rows=name.lower().endswith(".parquet"))
    if not (texts := [each for each in _private_texts(file, config) if each.text]):
        raise UserError(f"export.check {name} is empty. Give a line for each text to keep out.")
    return texts


def _refuse(found: Iterable[Private], what: str, remedy: str) -> UserError:
    places = list(dict.fromkeys(each.place for each in found))
    listed = ", ".join(places[:10]) + (", ..." if len(places) > 10 else "")
    if any(place.endswith(")") for place in places):
        remedy += " If a field is not private, take it out of export.check's file."
    return UserError(f"Nothing was exported: export.check's {listed} {what}. {remedy}")


class Check:
    """`export.check`, for an export that ships `tokenizer`. Without that setting, all passes."""

    def __init__(self, config: Config, tokenizer: Tokenizer) -> None:
        texts = _read(config.export.check, config) if config.export.check else []
        self._tokenizer = tokenizer
        self._short = [each for each in texts if each.is_short]
        self._texts = [each for each in texts if not each.is_short]
        self._search = Search(form for each in self._texts for form in self._forms(each.text))

    def _spellings(self, text: str) -> set[str]:
        """What stands in for a whole text, as <number> may, gives nothing away."""
        rewritten = self._tokenizer.rewrite(text).strip()
        stand_ins = (new.strip() for _, new in self._tokenizer.replacements)
        return {text, nfc(text), text if rewritten in ("", *stand_ins) else rewritten}

    def _forms(self, text: str) -> set[bytes]:
        texts = self._spellings(text)
        texts |= {json.dumps(x, ensure_ascii=False)[1:-1] for x in texts}
        return {form.encode() for x in texts for form in (x, x.replace(" ", SPACE_MARK))}

    def _is_a_known_word(self, text: str) -> bool:
        mark = "" if self._tokenizer.kind == "word" else SPACE_MARK
        return any(mark + x in self._tokenizer.index for x in self._spellings(text))

    def model(self, engine: CheckpointEngine) -> None:
        words = (each for each in self._short if any(map(str.isalpha, each.text)))
        if known := [each for each in words if self._is_a_known_word(each.text)]:
            raise _refuse(known, "is in the vocabulary", TRAIN_AGAIN)
        if recited := engine.recited({i: each.text for i, each in enumerate(self._texts)}):
            what = "is recited by the model from its first half"
            raise _refuse((self._texts[i] for i in recited), what, TRAIN_AGAIN)

    def passes(self, path: Path) -> bool:
        return not any(map(self._search.found_in, files_in(path)))

    def files(self, folder: Path) -> None:
        for path in files_in(folder):
            if found := self._search.found_in(path):
                texts = (each for each in self._texts if found & self._forms(each.text))
                remedy = "Take it out of the text or the settings, and train again."
                raise _refuse(texts, f"is in {path.relative_to(folder)}", remedy)
