"""Which words training saw, without the words: a Bloom filter, for an export.

It lists nothing. It says whether a given word is in it, and says so wrongly of one in a thousand.
"""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

BITS_A_WORD, PROBES, SALT_BYTES = 15, 10, 16
LENGTH_BYTES = 8


class WordFilter:
    def __init__(self, content: bytes) -> None:
        """`content` is the salt, and then the bits."""
        self.content = content
        self._salt, self._bits = content[:SALT_BYTES], content[SALT_BYTES:]

    @staticmethod
    def of(words: Sequence[str]) -> "WordFilter":
        """The salt follows from all of the words, so that exporting twice gives the same scores."""
        salt = hashlib.sha256("\n".join(words).encode()).digest()[:SALT_BYTES]
        bits = np.zeros(-(-max(BITS_A_WORD * len(words), 1024) // 8) * 8, bool)
        empty = WordFilter(salt + bytes(len(bits) // 8))
        for word in words:
            bits[empty._places(word)] = True
        return WordFilter(salt + np.packbits(bits, bitorder="little").tobytes())

    def _places(self, word: str) -> list[int]:
        digest = hashlib.blake2b(
            word.encode(errors="replace"), digest_size=4 * PROBES, salt=self._salt
        )
        return [x % (8 * len(self._bits)) for x in np.frombuffer(digest.digest(), "<u4").tolist()]

    def __contains__(self, word: str) -> bool:
        return all(self._bits[place >> 3] >> (place & 7) & 1 for place in self._places(word))


def packed(filters: Iterable[WordFilter]) -> bytes:
    """Several in one file, each after its length. Filters of different salts cannot be merged."""
    return b"".join(len(x.content).to_bytes(LENGTH_BYTES, "little") + x.content for x in filters)


def unpacked(content: bytes) -> Iterator[WordFilter]:
    while content:
        end = LENGTH_BYTES + int.from_bytes(content[:LENGTH_BYTES], "little")
        yield WordFilter(content[LENGTH_BYTES:end])
        content = content[end:]
