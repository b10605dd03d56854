"""In training, a word's vector is its own plus a share of some that it has in common with words that
are spelt alike, so that rare words learn from each other. A model for use holds just the sums."""

import itertools
from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.model.spec import SPELLING, ModelSpec
from lm.util.framework import tf
from lm.util.tensors import Params, Tensor, compiled, f32

FULL_SHARE = 0.3
"""A rare word takes this much of each of its vectors."""


class SpellingIndex(NamedTuple):
    """Each is `[words + 1, features]`: the last row is padding."""

    vectors: NDArray[np.int32]
    shares: NDArray[np.float32]


class SpellingVectors:
    """In its methods, `words` are the ids of the table's entries, or None if it has them all."""

    def __init__(self, spec: ModelSpec, words: Sequence[str], counts: NDArray[np.int64]) -> None:
        self.table = spec.layout.clusters[0].table
        self._size = spec.settings.spelling_vectors
        self._spelling = spelling_of(words, counts, self._size, spec.settings.spelling_features)
        self._sums = compiled(self._added)
        self.gradient = compiled(self._from_the_table)

    def _of(self, words: Tensor | None) -> list[Tensor]:
        return [
            tf.constant(x[:-1]) if words is None else tf.gather(x, words) for x in self._spelling
        ]

    def _added(self, table: Tensor, vectors: Tensor, words: Tensor | None) -> Tensor:
        own, shares = (tf.unstack(x, axis=1) for x in self._of(words))
        pairs = zip(own, shares, strict=True)
        return sum((tf.gather(vectors, ids) * share[:, None] for ids, share in pairs), table)

    def _from_the_table(self, d_table: Tensor, words: Tensor | None) -> Tensor:
        own, shares = self._of(words)
        d_vectors = f32(d_table)[:, None] * shares[..., None]
        return tf.math.unsorted_segment_sum(d_vectors, own, self._size)

    def folded(self, params: Params, words: Tensor | None = None) -> Params:
        """The plain model's weights."""
        plain = {name: value for name, value in params.items() if name != SPELLING}
        return Params(plain | {self.table: self._sums(params[self.table], params[SPELLING], words)})


def _shape(word: str) -> str:
    """McDonald's2 gives AaAa'a0."""
    kinds = (
        "A" if x.isupper() else "a" if x.isalpha() else "0" if x.isdigit() else x for x in word
    )
    return "".join(kind for kind, _ in itertools.groupby(kinds))


def _word_features(word: str, count: int) -> list[tuple[object, ...]]:
    lower = word.lower()
    shape = _shape(word)
    return [
        ("frequency", shape, (count + 1).bit_length()),
        ("last 2", shape, lower[-2:]),
        ("last 3", shape, lower[-3:]),
        ("first 4", lower[:4]),
        ("first 6", lower[:6]),
    ]


def _subword_features(piece: str, count: int) -> list[tuple[object, ...]]:
    """A piece that begins a word shares its stem with those that begin none."""
    bare = piece.removeprefix("\u2581")
    return [
        *_word_features(piece, count),
        ("length", len(piece)),
        ("stem", bare.lower()[:5]),
        ("first 2", piece.lower()[:2]),
        ("last 1", piece[-1:], bare != piece),
    ]


FEATURES = {"word": (_word_features, 300), "subword": (_subword_features, 3000)}
"""With the count at which a word takes half of `FULL_SHARE`."""


def spelling_of(
    words: Sequence[str], counts: NDArray[np.int64], size: int, kind: str = "word"
) -> SpellingIndex:
    """The `size` features that the most words have get a vector each, if two or more have them. A run
    resumes exactly only while this stays as it is."""
    features_of, halving_count = FEATURES[kind]
    features = list(map(features_of, words, counts.tolist()))
    commonest = Counter(itertools.chain(*features)).most_common(size)
    numbers = {feature: number for number, (feature, having) in enumerate(commonest) if having > 1}
    padding = [-1] * len(features[0])
    vectors = np.array([[numbers.get(x, -1) for x in own] for own in features] + [padding])
    shares = (vectors >= 0) * (FULL_SHARE / (1 + np.append(counts, 0) / halving_count))[:, None]
    return SpellingIndex(vectors.clip(0).astype(np.int32), shares.astype(np.float32))
