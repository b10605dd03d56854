"""The validation and test splits, kept apart from the training text."""

import itertools
import re
import string
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config.settings import Data
from lm.data.corpus.reading import BLOCK
from lm.util.console import say, warn
from lm.util.errors import UserError

# Held-out text that is in the training text too, found by content.
#
# A *copy* is a long line, or a long passage over any number of lines. Short lines, such as "Thank you.",
# recur in any honest split. White space and ASCII letter case are ignored, so a text that was wrapped
# or tokenized anew is still found.


LONG_LINE_WORDS, LONG_LINE_BYTES = 6, 40
"""Either makes a line long."""
WINDOW = 64
"""Passages are compared by hashes of so many bytes."""
HELD_STRIDE, TRAIN_STRIDE = 3, 8
PERIOD = HELD_STRIDE * TRAIN_STRIDE
"""In a copy, the two texts' windows coincide this often. So any of WINDOW + PERIOD bytes is found."""
FILTERS = 3
MAX_LINE_LENGTH = 4096
"""A longer one counts as several."""
MAX_COMPARED_BYTES = 1 << 23
"""Of a larger split that the user gave, an even sample is compared."""
ALL_COPIES = (
    "The text is a few lines or passages over and over, so no part of it is unlike the rest. "
    "Validation shows only how well those are learnt by heart."
)
_LOWER = bytes.maketrans(string.ascii_uppercase.encode(), string.ascii_lowercase.encode())
_ODD = np.uint64(0x9E3779B97F4A7C15)
_LINE = re.compile(
    rb"[^\n]{0,%d}\n|[^\n]{1,%d}(?= )|[^\n]{1,%d}(?![\x80-\xbf])" % ((MAX_LINE_LENGTH,) * 3)
)


def lines_of(text: bytes) -> list[bytes]:
    """With their ends. A very long one is cut before a space, or else between characters."""
    return _LINE.findall(text)


def normalised(text: bytes) -> bytes:
    """It keeps the ends of lines."""
    return text.translate(_LOWER, b" \t\v\f\r")


def is_long(line: bytes) -> bool:
    return len(line.strip()) >= LONG_LINE_BYTES or len(line.split()) >= LONG_LINE_WORDS


def _hashes(text: bytes, offset: int = 0) -> NDArray[np.uint64]:
    """Of the window at every eighth byte from `offset` on."""
    hashes = np.frombuffer(text[offset : offset + (len(text) - offset) // 8 * 8], "<u8")
    for words in (1, 2, 4):
        hashes = (hashes[:-words] + hashes[words:] * np.uint64(2 * words + 1)) * _ODD
    return hashes


def _within(starts: NDArray[np.int64], stops: NDArray[np.int64], size: int) -> NDArray[np.bool_]:
    """[size] what lies in one of these ranges."""
    opened, closed = (np.bincount(x.clip(0, size), minlength=size + 1) for x in (starts, stops))
    return np.cumsum(opened - closed)[:-1] > 0


class _Lines:
    """Some lines, normalised and joined."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self.keys = [normalised(line).rstrip(b"\n") for line in lines]
        self.sizes = np.array(list(map(len, lines)), np.int64)
        self.ends = np.cumsum(list(map(len, self.keys)), dtype=np.int64)

    def at(self, places: NDArray[np.int64]) -> NDArray[np.int64]:
        """The lines that hold these bytes."""
        return np.searchsorted(self.ends, places, "right")

    def touching(self, starts: NDArray[np.int64], margin: int = 0) -> NDArray[np.bool_]:
        """The lines within `margin` bytes of the windows at `starts`."""
        firsts, lasts = self.at(starts - margin), self.at(starts + WINDOW + margin - 1)
        return _within(firsts, lasts + 1, len(self.keys))


class HeldOut:
    """An index of held-out lines, which notes their copies in the text that it is shown."""

    def __init__(self, lines: Sequence[bytes]) -> None:
        self._lines = _Lines(lines)
        self._keys = set(self._lines.keys) - {b""}
        self._long = np.array(list(map(is_long, lines)), bool)
        self._line_copies = dict.fromkeys(itertools.compress(self._lines.keys, self._long), 0)
        """The bytes of each long line's copies."""
        text = b"".join(self._lines.keys)
        hashes = np.zeros(max(0, len(text) - WINDOW + 1), np.uint64)
        for offset in range(min(8, len(hashes))):
            hashes[offset::8] = _hashes(text, offset)
        order = np.argsort(hashes[::HELD_STRIDE], kind="stable") * HELD_STRIDE
        hashes = hashes[order]
        # A short line that is repeated, or a row of dashes, makes no passage.
        repeats = (hashes[1:] == hashes[:-1]) & (np.diff(order) <= HELD_STRIDE * WINDOW)
        usable = ~np.isin(hashes, hashes[1:][repeats])
        self._starts = order[usable]
        self._hashes, self._numbers = np.unique(hashes[usable], return_inverse=True)
        self._window_copies = np.zeros(len(self._hashes))
        """Each window's share of the bytes of the lines that hold its copies."""
        # A Bloom filter spares the search for nearly all windows.
        self._shift = np.uint64(64 - (8 * len(self._hashes) + 1).bit_length())
        self._filters = np.zeros((FILTERS, 1 << (64 - int(self._shift))), bool)
        hashes = self._hashes
        for marks in self._filters:
            marks[hashes >> self._shift] = True
            hashes = hashes * _ODD

    def _candidates(self, hashes: NDArray[np.uint64]) -> NDArray[np.int64]:
        """The indices of those that may be in the index."""
        places = np.arange(len(hashes))
        for marks in self._filters:
            passed = np.flatnonzero(marks.take((hashes >> self._shift).view(np.int64)))
            places = places[passed]
            hashes = hashes[passed] * _ODD
        return places

    def find(self, block: bytes) -> NDArray[np.bool_] | None:
        """Which of `lines_of(block)` hold a copy, if any does."""
        keys = normalised(block).split(b"\n")
        hashes = _hashes(b"".join(keys))
        places = self._candidates(hashes)
        numbers = np.searchsorted(self._hashes, hashes[places]).clip(max=len(self._hashes) - 1)
        equal = self._hashes[numbers] == hashes[places]
        if not equal.any() and self._line_copies.keys().isdisjoint(keys):
            return None
        lines = _Lines(lines_of(block))
        starts = TRAIN_STRIDE * places[equal]
        holders = lines.at(starts + WINDOW // 2)
        shares = lines.sizes[holders] / np.bincount(holders)[holders]
        np.add.at(self._window_copies, numbers[equal], shares)
        # A copy may reach a little further than its windows.
        is_held_out = np.array([key in self._keys for key in lines.keys], bool)
        found = lines.touching(starts) | (lines.touching(starts, PERIOD) & is_held_out)
        for number, key in enumerate(lines.keys):
            if key in self._line_copies:
                self._line_copies[key] += lines.sizes[number]
                found[number] = True
        return found

    def _of_whole_lines(self) -> NDArray[np.int64]:
        return np.array([self._line_copies.get(key, 0) for key in self._lines.keys]) * self._long

    def copies(self) -> NDArray[np.float64]:
        """For each line, about how many bytes the lines have that hold its copies."""
        lines = self._lines
        shares = self._window_copies[self._numbers]
        starts = self._starts[shares > 0]
        in_passages = np.bincount(lines.at(self._starts + WINDOW // 2), shares, len(lines.keys))
        at_least = lines.sizes * lines.touching(starts, PERIOD)
        return np.max([in_passages, at_least, self._of_whole_lines()], 0).astype(np.float64)

    def copied_bytes(self) -> NDArray[np.float64]:
        """For each line, how many of its own bytes have a copy."""
        lines = self._lines
        starts = self._starts[self._window_copies[self._numbers] > 0]
        covered = _within(starts, starts + WINDOW, int(lines.ends[-1]))
        counts = np.diff(np.append(0, np.cumsum(covered))[lines.ends], prepend=0)
        shares = counts / np.maximum(1, np.diff(lines.ends, prepend=0))
        return np.asarray(lines.sizes * np.where(self._of_whole_lines(), 1, shares), np.float64)


def overlap_error(split: str, share: float, held: str, training: str) -> UserError:
    return UserError(
        f"{share:.0%} of the {split} split ({held}) is in the training text too ({training}), so its "
        "figures would flatter the model. Take that text out of one of the two. If your text truly "
        "repeats itself so much, raise --data.max_overlap."
    )


def _sample(blocks: Iterable[str]) -> list[bytes]:
    kept: list[bytes] = []
    stride = 1
    size = 0
    for number, block in enumerate(blocks):
        if number % stride == 0:
            kept.append(block.encode())
            size += len(kept[-1])
        if size > MAX_COMPARED_BYTES:
            kept = kept[::2]
            stride *= 2
            size = sum(map(len, kept))
    return lines_of(b"".join(kept))


class GivenSplits:
    """The held-out splits that the user gave, to be compared with the training text as that is read."""

    def __init__(self, splits: Iterable[tuple[str, str, Iterable[str]]], most: float) -> None:
        """`splits` are each one's name, its files' names and its text. `most` is `data.max_overlap`."""
        self._most = most
        self._training_files = dict[str, int]()
        self._splits = [(split, files, _sample(blocks)) for split, files, blocks in splits]
        self._index = HeldOut([line for _, _, lines in self._splits for line in lines])

    def compare(self, block: str, file: str) -> None:
        if self._splits and (found := self._index.find(block.encode())) is not None:
            self._training_files[file] = self._training_files.get(file, 0) + int(found.sum())

    def check(self) -> None:
        """Refuse a split of which too much has been found so far."""
        if not self._training_files:
            return
        copied = self._index.copied_bytes()
        for split, files, lines in self._splits:
            own, copied = np.split(copied, [len(lines)])
            if (share := own.sum() / max(1, sum(map(len, lines)))) > self._most:
                names = sorted(self._training_files, key=lambda x: -self._training_files[x])
                raise overlap_error(
                    split, share, files, ", ".join(names[:3] + (["..."] if len(names) > 3 else []))
                )


# Hold out parts of a text as the validation and test splits, with no copy of them left to train on.


SHARE = 0.05
MAX_BLOCKS = 64
"""In a split."""
MIN_BLOCK_BYTES = 512
"""Unless a split has only one."""
# In order of preference: a line's start, a space, the start of any UTF-8 character.
BOUNDARIES = [re.compile(pattern) for pattern in (rb"(?<=\n)", rb"(?= )", rb"(?=[^\x80-\xbf])")]


class Span(NamedTuple):
    """Some of a text, and the byte at which it starts."""

    start: int
    content: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.content)

    def lines(self) -> list["Span"]:
        lines = lines_of(self.content)
        return list(map(Span, itertools.accumulate(map(len, lines), initial=self.start), lines))


class Spooled(NamedTuple):
    """A source's text in UTF-8, and the splits to take out of it. Those go beside it, under their names."""

    path: Path
    held: Sequence[str]


Spans = dict[tuple[Path, str], list[Span]]
"""For each text and split."""


def _read(text: IO[bytes], start: int, stop: int) -> Span:
    text.seek(start)
    return Span(start, text.read(stop - start))


def _boundary_in(near: Span, at: int, reach: int) -> int:
    """The best place to cut within `reach` bytes after `at`; or else the piece's end."""
    at -= near.start
    matches = (boundary.search(near.content, at, at + reach) for boundary in BOUNDARIES)
    return next((near.start + match.start() for match in matches if match), near.stop)


def _boundary(text: IO[bytes], at: int, reach: int, end: int) -> int:
    at = min(at, end)
    return _boundary_in(_read(text, max(0, at - 1), min(end, at + reach)), at, reach)


def _at_the_end(text: IO[bytes], end: int, size: int, held: Sequence[str]) -> list[list[Span]]:
    """Blank lines there do not count."""
    blocks = []
    for _ in held:
        tail = _read(text, max(0, end - 2 * size), end)
        at = tail.start + max(0, len(tail.content.rstrip()) - size)
        blocks.append([_read(text, _boundary_in(tail, at, size // 2 + 1), end)])
        end = blocks[-1][0].start
    return blocks[::-1]


def _spread(text: IO[bytes], end: int, size: int, held: Sequence[str]) -> list[list[Span]]:
    """The splits take turns, each with a block from a random place in its stretch of the text. The blocks
    are shuffled, so that a split's start resembles the text too."""
    random = np.random.default_rng(0)
    count = min(MAX_BLOCKS, max(1, size // MIN_BLOCK_BYTES))
    stretches = count * len(held)
    reach = min(size // 2, MAX_LINE_LENGTH) + 4
    blocks: list[list[Span]] = [[] for _ in held]
    stop = 0
    for number, own in zip(range(stretches), itertools.cycle(blocks)):
        wanted = size * (number // len(held) + 1) // count - sum(len(x.content) for x in own)
        if wanted > 0:  # Long lines may have given it more than its due.
            at = int(end * (number + random.uniform(0.1, 0.7)) / stretches)
            start = _boundary(text, max(at, stop), reach, end)
            stop = _boundary(text, start + wanted, reach, end)
            own.append(_read(text, start, stop))
    return [[own[i] for i in random.permutation(len(own))] for own in blocks]


def _candidates(source: Spooled, settings: Data) -> Spans:
    end = source.path.stat().st_size
    size = min(settings.max_held_out_bytes, int(end * SHARE))
    with source.path.open("rb") as text:
        choose = _at_the_end if settings.hold_out == "end" else _spread
        blocks = choose(text, end, size, source.held)
    return {
        (source.path, split): [line for block in own for line in block.lines()]
        for split, own in zip(source.held, blocks, strict=True)
    }


def _rest(path: Path, held: Spans) -> Iterator[Span]:
    """The text without what is `held` of it, in blocks."""
    taken = sorted(line for (source, _), lines in held.items() if source == path for line in lines)
    start = 0
    with path.open("rb", buffering=0) as text:
        for gap in [*taken, Span(path.stat().st_size, b"")]:
            while start < gap.start:
                stop = _boundary(text, start + BLOCK, MAX_LINE_LENGTH, gap.start)
                yield _read(text, start, stop)
                start = stop
            start = gap.stop


def _index(held: Spans) -> HeldOut:
    return HeldOut([line.content for lines in held.values() for line in lines])


def _affordable(lines: list[Span], copies: Sequence[float]) -> list[Span]:
    """Those without copies. If they are the lesser part, others follow while there is room: each takes
    its copies out of training, and they count toward the split's size."""
    room: float = sum(len(line.content) for line, size in zip(lines, copies, strict=True) if size)
    if 2 * room <= sum(len(line.content) for line in lines):
        room = 0
    chosen = []
    for line, size in zip(lines, copies, strict=True):
        cost = size and size + len(line.content)
        if cost <= room:
            chosen.append(line)
            room -= cost
    return chosen


def _without_copies(paths: Sequence[Path], candidates: Spans) -> tuple[Spans, HeldOut | None]:
    """The lines to hold out, and an index of them if the rest may hold copies."""
    index = _index(candidates)
    for block in itertools.chain(*(_rest(path, candidates) for path in paths)):
        index.find(block.content)
    if not (copies := index.copies()).any():
        return candidates, None
    chosen, repeating = Spans(), Spans()
    for key, lines in candidates.items():
        own, copies = np.split(copies, [len(lines)])
        affordable = _affordable(lines, own.tolist())
        if any(line.content.strip() for line in affordable):
            chosen[key] = affordable
        else:
            repeating[key] = lines
    if repeating:
        warn(ALL_COPIES)
    return chosen | repeating, _index(chosen)


def _without(index: HeldOut, blocks: Iterable[Span]) -> Iterator[Span]:
    dropped = 0
    for block in blocks:
        if (found := index.find(block.content)) is None:
            yield block
        else:
            yield from itertools.compress(block.lines(), (~found).tolist())
            dropped += int(found.sum())
    if dropped:
        say(f"{dropped:,} lines repeat the held-out text, and are left out of training.")


def _write(out: IO[bytes], spans: Iterable[Span]) -> None:
    """Where a line was cut, what follows must not run into its last word."""
    last = Span(0, b"\n")
    for span in spans:
        is_apart = last.content.endswith(b"\n") or span.content.startswith(b" ")
        out.write(span.content if is_apart or span.start == last.stop else b"\n" + span.content)
        last = span
    out.truncate()


def split_texts(sources: Sequence[Spooled], settings: Data) -> None:
    """What is left of each text is its training split. No source keeps a copy of another's splits."""
    held = Spans()
    index = None
    for source in sources:
        held |= _candidates(source, settings)
    paths = [source.path for source in sources]
    if settings.max_overlap < 1:
        held, index = _without_copies(paths, held)
    for (path, split), lines in held.items():
        with path.with_name(split).open("wb") as out:
            _write(out, lines)
    for path in paths:
        with path.open("r+b") as out:  # In place: writing never catches up with reading.
            _write(out, _without(index, _rest(path, held)) if index else _rest(path, held))
