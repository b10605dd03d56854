"""`Tokenizer.encode` in TensorFlow's stock ops, for a SavedModel's signatures that take strings."""

import functools
import unicodedata
from typing import Any

from lm.data.text.spoken import DOTTED_I
from lm.data.text.tokenizer import EOS, UNK, Tokenizer, composed
from lm.framework import tf
from lm.tensors import Tensor

SPACES = "".join(f"\\x{{{x:x}}}" for x in range(0x3001) if chr(x).isspace())
"""Python's, for a class in a regular expression."""
MARK, STAND_IN = "\uffff", "\ufffe"
"""Unicode keeps both out of text."""
CODE_POINTS = 0x110000
HANGUL = range(0xAC00, 0xD7A4)
MOST_MARKS = 3
"""In one composed character."""


def takes_strings(tokenizer: Tokenizer) -> bool:
    """Stock ops have no SentencePiece, and none of Python's regular expressions."""
    spoken = tokenizer.spoken
    by_language = spoken.case != "keep" and spoken.language.partition("_")[0] in DOTTED_I
    rewrites = tokenizer.replacements or spoken.spell_out or spoken.drop_punctuation or by_language
    return tokenizer.kind != "sentencepiece" and not rewrites


@functools.cache
def _unicode_data() -> tuple[dict[str, str], dict[int, int], dict[int, int]]:
    """Each character's decomposition and combining class, and what each pair composes to."""
    apart, classes, pairs = {}, {}, {}
    for point in range(0x30000):  # None above has either.
        character = chr(point)
        if unicodedata.combining(character):
            classes[point] = unicodedata.combining(character)
        if (parts := unicodedata.normalize("NFD", character)) == character:
            continue
        if point in HANGUL:  # A syllable is never reordered, so it can stay whole.
            pairs[ord(composed(parts[:-1])) * CODE_POINTS + ord(parts[-1])] = point
            continue
        apart[character] = parts
        if composed(character) == character:
            first, second = (int(x, 16) for x in unicodedata.decomposition(character).split())
            pairs[first * CODE_POINTS + second] = point
    return apart, classes, pairs


def _table(content: dict[Any, Any], default: Any, keys: tf.DType, values: tf.DType) -> Any:
    rows = tf.lookup.KeyValueTensorInitializer(list(content), list(content.values()), keys, values)
    return tf.lookup.StaticHashTable(rows, default)


class Composer(tf.Module):
    """Unicode's NFC, which no stock op gives: decompose, put the marks in order, and compose."""

    def __init__(self) -> None:
        apart, classes, pairs = _unicode_data()
        self.apart = _table(apart, "", tf.string, tf.string)
        self.classes = _table(classes, 0, tf.int64, tf.int64)
        self.pairs = _table(pairs, 0, tf.int64, tf.int64)

    def _compose_once(self, points: Tensor, rows: Tensor) -> tuple[Tensor, Tensor]:
        """Each starter, a character of class 0, takes in the first that it can of those after it."""
        classes, places = self.classes.lookup(points), tf.range(tf.size(points, tf.int64))
        is_starter = tf.equal(classes, 0)
        starters_before = tf.cumsum(tf.cast(is_starter, tf.int64), exclusive=True)
        starters = tf.gather(tf.where(is_starter)[:, 0], tf.maximum(starters_before - 1, 0))
        joined = self.pairs.lookup(tf.gather(points, starters) * CODE_POINTS + points)
        is_unblocked = tf.equal(starters, places - 1) | (tf.roll(classes, 1, 0) < classes)
        offers = tf.where(is_unblocked & (joined > 0), places, tf.int64.max)
        first = tf.math.unsorted_segment_min(offers, starters, tf.size(points))
        is_taken = tf.equal(tf.gather(first, starters), places)
        points = tf.tensor_scatter_nd_update(points, starters[is_taken][:, None], joined[is_taken])
        return points[~is_taken], rows[~is_taken]

    def __call__(self, text: Tensor) -> Tensor:
        # The newline is a starter that composes with nothing, so it keeps the rows apart.
        characters = tf.strings.unicode_split(tf.strings.join(["\n", text]), "UTF-8")
        parts = self.apart.lookup(characters.values)
        parts = tf.where(tf.equal(parts, ""), characters.values, parts)
        decoded = tf.strings.unicode_decode(parts, "UTF-8")
        rows = tf.gather(characters.value_rowids(), decoded.value_rowids())
        points = tf.cast(decoded.values, tf.int64)
        classes = self.classes.lookup(points)
        order = tf.cumsum(tf.cast(tf.equal(classes, 0), tf.int64)) * 256 + classes
        points = tf.gather(points, tf.argsort(order, stable=True))
        points, rows = tf.while_loop(
            lambda *_: True,
            self._compose_once,
            (points, rows),
            (tf.TensorShape([None]),) * 2,
            maximum_iterations=MOST_MARKS,
        )
        by_row = tf.RaggedTensor.from_value_rowids(tf.cast(points, tf.int32), rows, validate=False)
        return tf.strings.substr(tf.strings.unicode_encode(by_row, "UTF-8"), 1, -1)


class Strings(tf.Module):
    def __init__(self, tokenizer: Tokenizer) -> None:
        index = tokenizer.index | {"\n": tokenizer.eos}
        self.table = _table(index, tokenizer.index[UNK], tf.string, tf.int32)
        self.composer = Composer()
        self._by_words, self._spoken = tokenizer.kind == "word", tokenizer.spoken

    def _in_one_case(self, text: Tensor) -> Tensor:
        """As `Spoken.rules`. These ops would end the text at a NUL."""
        replace = tf.strings.regex_replace
        text = replace(text, f"[\\x00{MARK}]", STAND_IN)
        if self._spoken.case == "upper":
            return replace(tf.strings.upper(replace(text, UNK, MARK), "utf-8"), MARK, UNK)
        if self._spoken.edition > 1:
            text = replace(text, "İ", "i")
        # Whether a sigma is final is judged within each run between these.
        runs = replace(text, "['a-z]+", f"{MARK}\\0{MARK}")
        return replace(tf.strings.lower(runs, "utf-8"), MARK, "")

    def __call__(self, text: Tensor) -> tuple[Tensor, Tensor]:
        """`[B]` strings to `[B, T]` padded ids and their `[B]` lengths."""
        text = self.composer(text)
        if self._spoken.case != "keep":
            text = self._in_one_case(text)
        if self._by_words:
            text = tf.strings.regex_replace(text, "\n", f" {EOS} ")
            tokens = tf.strings.split(tf.strings.regex_replace(text, f"[{SPACES}]", " "))
        else:
            tokens = tf.strings.unicode_split(text, "UTF-8")
        ids = tf.ragged.map_flat_values(self.table.lookup, tokens)
        return ids.to_tensor(), tf.cast(ids.row_lengths(), tf.int32)
