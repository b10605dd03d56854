"""Hold out parts of a text as the validation and test splits, with no copy of them left to train on."""

import itertools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np

from lm.config.text import Data
from lm.console import say, warn
from lm.data.corpus.overlap import ALL_COPIES, LONGEST_LINE, HeldOut, lines_of
from lm.data.corpus.reading import BLOCK

SHARE = 0.05
MOST_BLOCKS, SMALLEST_BLOCK = 64, 512
"""A split's number of blocks, and their bytes unless there is only one."""
# In order of preference: a line's start, a space, the start of any UTF-8 character.
BOUNDARIES = [re.compile(pattern) for pattern in (rb"(?<=\n)", rb"(?= )", rb"(?=[^\x80-\xbf])")]


class Piece(NamedTuple):
    """Some of a text, and the byte at which it starts."""

    start: int
    content: bytes

    @property
    def stop(self) -> int:
        return self.start + len(self.content)

    def lines(self) -> list["Piece"]:
        lines = lines_of(self.content)
        return list(map(Piece, itertools.accumulate(map(len, lines), initial=self.start), lines))


class Spooled(NamedTuple):
    """A source's text in UTF-8, and the splits to take out of it. Those go beside it, under their names."""

    path: Path
    held: Sequence[str]


Pieces = dict[tuple[Path, str], list[Piece]]
"""For each text and split."""


def _read(text: IO[bytes], start: int, stop: int) -> Piece:
    text.seek(start)
    return Piece(start, text.read(stop - start))


def _boundary_in(near: Piece, at: int, reach: int) -> int:
    """The best place to cut within `reach` bytes after `at`; or else the piece's end."""
    at -= near.start
    matches = (boundary.search(near.content, at, at + reach) for boundary in BOUNDARIES)
    return next((near.start + match.start() for match in matches if match), near.stop)


def _boundary(text: IO[bytes], at: int, reach: int, end: int) -> int:
    at = min(at, end)
    return _boundary_in(_read(text, max(0, at - 1), min(end, at + reach)), at, reach)


def _at_the_end(text: IO[bytes], end: int, size: int, held: Sequence[str]) -> list[list[Piece]]:
    """Blank lines there do not count."""
    blocks = []
    for _ in held:
        tail = _read(text, max(0, end - 2 * size), end)
        at = tail.start + max(0, len(tail.content.rstrip()) - size)
        blocks.append([_read(text, _boundary_in(tail, at, size // 2 + 1), end)])
        end = blocks[-1][0].start
    return blocks[::-1]


def _spread(text: IO[bytes], end: int, size: int, held: Sequence[str]) -> list[list[Piece]]:
    """The splits take turns, each with a block from a random place in its stretch of the text. The blocks
    are shuffled, so that a split's start resembles the text too."""
    random, count = np.random.default_rng(0), min(MOST_BLOCKS, max(1, size // SMALLEST_BLOCK))
    stretches, reach = count * len(held), min(size // 2, LONGEST_LINE) + 4
    blocks: list[list[Piece]] = [[] for _ in held]
    stop = 0
    for number, own in zip(range(stretches), itertools.cycle(blocks)):
        wanted = size * (number // len(held) + 1) // count - sum(len(x.content) for x in own)
        if wanted > 0:  # Long lines may have given it more than its due.
            at = int(end * (number + random.uniform(0.1, 0.7)) / stretches)
            start = _boundary(text, max(at, stop), reach, end)
            stop = _boundary(text, start + wanted, reach, end)
            own.append(_read(text, start, stop))
    return [[own[i] for i in random.permutation(len(own))] for own in blocks]


def _candidates(source: Spooled, settings: Data) -> Pieces:
    end = source.path.stat().st_size
    size = min(settings.max_held_out_bytes, int(end * SHARE))
    with source.path.open("rb") as text:
        blocks = (_at_the_end if settings.hold_out == "end" else _spread)(
            text, end, size, source.held
        )
    return {
        (source.path, split): [line for block in own for line in block.lines()]
        for split, own in zip(source.held, blocks, strict=True)
    }


def _rest(path: Path, held: Pieces) -> Iterator[Piece]:
    """The text without what is `held` of it, in blocks."""
    taken = sorted(line for (source, _), lines in held.items() if source == path for line in lines)
    start = 0
    with path.open("rb", buffering=0) as text:
        for gap in [*taken, Piece(path.stat().st_size, b"")]:
            while start < gap.start:
                stop = _boundary(text, start + BLOCK, LONGEST_LINE, gap.start)
                yield _read(text, start, stop)
                start = stop
            start = gap.stop


def _index(held: Pieces) -> HeldOut:
    return HeldOut([line.content for lines in held.values() for line in lines])


def _affordable(lines: list[Piece], copies: Sequence[float]) -> list[Piece]:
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


def _without_copies(paths: Sequence[Path], candidates: Pieces) -> tuple[Pieces, HeldOut | None]:
    """The lines to hold out, and an index of them if the rest may hold copies."""
    index = _index(candidates)
    for block in itertools.chain(*(_rest(path, candidates) for path in paths)):
        index.find(block.content)
    if not (copies := index.copies()).any():
        return candidates, None
    chosen, repeating = Pieces(), Pieces()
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


def _without(index: HeldOut, blocks: Iterable[Piece]) -> Iterator[Piece]:
    dropped = 0
    for block in blocks:
        if (found := index.find(block.content)) is None:
            yield block
        else:
            yield from itertools.compress(block.lines(), (~found).tolist())
            dropped += int(found.sum())
    if dropped:
        say(f"{dropped:,} lines repeat the held-out text, and are left out of training.")


def _write(out: IO[bytes], pieces: Iterable[Piece]) -> None:
    """Where a line was cut, what follows must not run into its last word."""
    last = Piece(0, b"\n")
    for piece in pieces:
        is_apart = last.content.endswith(b"\n") or piece.content.startswith(b" ")
        out.write(piece.content if is_apart or piece.start == last.stop else b"\n" + piece.content)
        last = piece
    out.truncate()


def split_texts(sources: Sequence[Spooled], settings: Data) -> None:
    """What is left of each text is its training split. No source keeps a copy of another's splits."""
    held, index = Pieces(), None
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
