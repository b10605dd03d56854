"""Words that a model does not know: the cost of their spelling, and a filter of those that it does."""

import hashlib
from collections.abc import Iterable, Iterator, Sequence

import numpy as np
from numpy.typing import NDArray

# What a token costs beyond the <unk> that it became: its spelling.
#
# Without that, a model would seem the better the fewer words it knew. The spelling model is an n-gram of
# UTF-8 bytes with Witten-Bell smoothing. It is learnt from the vocabulary alone, which every run and every
# export has, and its probabilities sum to 1 over all strings of bytes.


ORDER = 5
MAX_TOKENS = 50_000
"""It learns from the rarest so many, which are the most like those that are missing."""
END = 0xFF
"""It ends a token, and pads the context of its first bytes. UTF-8 has no such byte."""
BYTES_PER_CHUNK = 1 << 18
Numbers = NDArray[np.int64]


def _encoded(tokens: Sequence[str]) -> list[bytes]:
    return [token.encode(errors="surrogatepass") for token in tokens]


def _ngrams(tokens: Sequence[bytes]) -> Iterator[Numbers]:
    """For each byte and each token's end: the `ORDER` bytes that end there, as one number."""
    padding = bytes([END]) * (ORDER - 1)
    text = np.frombuffer(padding + padding.join(tokens) + bytes([END]), np.uint8)
    for start in range(0, len(text) - len(padding), BYTES_PER_CHUNK):
        some = text[start : start + BYTES_PER_CHUNK + len(padding)]
        windows = np.lib.stride_tricks.sliding_window_view(some, ORDER)
        is_padding = (windows[:, -2:] == END).all(1)
        yield windows[~is_padding] @ 256 ** np.arange(ORDER, dtype=np.int64)[::-1]


def _looked_up(keys: Numbers, values: Numbers, wanted: Numbers) -> Numbers:
    """0 for what the sorted `keys` lack."""
    places = np.minimum(np.searchsorted(keys, wanted), len(keys) - 1)
    return np.where(keys[places] == wanted, values[places], 0)


class _Order:
    """The counts of the n-grams of one length."""

    def __init__(self, longest: Numbers, length: int) -> None:
        self._modulus = 256**length
        self._ngrams, self._counts = np.unique(longest % self._modulus, return_counts=True)
        self._contexts, firsts, self._successors = np.unique(
            self._ngrams >> 8, return_index=True, return_counts=True
        )
        self._totals = np.add.reduceat(self._counts, firsts)

    def interpolated(self, longest: Numbers, lower: NDArray[np.float64]) -> NDArray[np.float64]:
        """The probability of each one's last byte, given that under the next lower order."""
        ngrams = longest % self._modulus
        count = _looked_up(self._ngrams, self._counts, ngrams)
        total = _looked_up(self._contexts, self._totals, ngrams >> 8)
        successors = np.maximum(1, _looked_up(self._contexts, self._successors, ngrams >> 8))
        return (count + successors * lower) / (total + successors)


class SpellingModel:
    def __init__(self, vocabulary: Sequence[str]) -> None:
        longest = np.concatenate(list(_ngrams(_encoded(vocabulary[-MAX_TOKENS:]))))
        self._orders = [_Order(longest, length) for length in range(1, ORDER + 1)]

    def _of_bytes(self, longest: Numbers) -> NDArray[np.float64]:
        probabilities = np.full(len(longest), 1 / 256)
        for order in self._orders:
            probabilities = order.interpolated(longest, probabilities)
        return np.log(probabilities)

    def log_probs(self, tokens: Sequence[str]) -> NDArray[np.float64]:
        """Of each token's bytes and its end. There is at least one token, and none is empty."""
        encoded = _encoded(tokens)
        of_bytes = np.concatenate([self._of_bytes(each) for each in _ngrams(encoded)])
        return np.add.reduceat(of_bytes, np.cumsum([0, *(len(x) + 1 for x in encoded[:-1])]))


# Which words training saw, without the words: a Bloom filter, for an export.
#
# It lists nothing. It says whether a given word is in it, and says so wrongly of one in a thousand.


BITS_PER_WORD, PROBES, SALT_BYTES = 15, 10, 16
LENGTH_BYTES = 8


class WordFilter:
    def __init__(self, content: bytes) -> None:
        """`content` is the salt, and then the bits."""
        self.content = content
        self._salt = content[:SALT_BYTES]
        self._bits = content[SALT_BYTES:]

    @staticmethod
    def of(words: Sequence[str]) -> "WordFilter":
        """The salt follows from all of the words, so that exporting twice gives the same scores."""
        salt = hashlib.sha256("\n".join(words).encode()).digest()[:SALT_BYTES]
        bits = np.zeros(-(-max(BITS_PER_WORD * len(words), 1024) // 8) * 8, bool)
        empty = WordFilter(salt + bytes(len(bits) // 8))
        for word in words:
            bits[empty._places(word)] = True
        return WordFilter(salt + np.packbits(bits, bitorder="little").tobytes())

    def _places(self, word: str) -> list[int]:
        content = word.encode(errors="replace")
        digest = hashlib.blake2b(content, digest_size=4 * PROBES, salt=self._salt)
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
