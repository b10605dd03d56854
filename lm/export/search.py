"""Many strings are sought in a file at once, in time that is linear in their sizes plus the file's."""

import itertools
import mmap
from collections import defaultdict
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

WINDOW = 8
CHUNK = 1 << 18
MULTIPLIER = np.uint64(0x9E3779B97F4A7C15)
SLOTS_A_STRING = 256


class Search:
    """NumPy finds where a string's first bytes may stand, by a table of their hashes. From there, a match
    is followed through prefixes of doubling length."""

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
        self._bits = min(28, (SLOTS_A_STRING * (len(self._strings) + 256)).bit_length())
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
