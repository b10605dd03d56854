"""The SavedModel, with its signatures for whole lines and for strings."""

import functools
import unicodedata
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from lm.data.text.spoken import DOTTED_I
from lm.data.text.tokenizer import EOS, UNK, Tokenizer, nfc
from lm.export.source import ExportSource, Parity, by_name
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.util.framework import tf
from lm.util.tensors import Tensor

# `Tokenizer.encode` in TensorFlow's stock ops, for a SavedModel's signatures that take strings.


SPACES = "".join(f"\\x{{{x:x}}}" for x in range(0x3001) if chr(x).isspace())
"""Python's, for a class in a regular expression."""
MARK, STAND_IN = "\uffff", "\ufffe"
"""Unicode keeps both out of text."""
CODE_POINTS = 0x110000
HANGUL = range(0xAC00, 0xD7A4)
MAX_MARKS = 3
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
            pairs[ord(nfc(parts[:-1])) * CODE_POINTS + ord(parts[-1])] = point
            continue
        apart[character] = parts
        if nfc(character) == character:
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
        classes = self.classes.lookup(points)
        places = tf.range(tf.size(points, tf.int64))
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
            maximum_iterations=MAX_MARKS,
        )
        by_row = tf.RaggedTensor.from_value_rowids(tf.cast(points, tf.int32), rows, validate=False)
        return tf.strings.substr(tf.strings.unicode_encode(by_row, "UTF-8"), 1, -1)


class Strings(tf.Module):
    def __init__(self, tokenizer: Tokenizer) -> None:
        index = tokenizer.index | {"\n": tokenizer.eos}
        self.table = _table(index, tokenizer.index[UNK], tf.string, tf.int32)
        self.composer = Composer()
        self._by_words = tokenizer.kind == "word"
        self._spoken = tokenizer.spoken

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


# A SavedModel's signatures for whole lines, so that a server's answers are small.
#
# Each takes `[B, T]` ids, padded with anything, and their `[B]` lengths, or else `[B]` strings. A line is
# read from a zero state, after an end of line.


Decode = Callable[[Tensor, Tensor], dict[str, Tensor]]
Encode = Callable[[Tensor], tuple[Tensor, Tensor]]


class LineSignatures:
    def __init__(self, engine: CheckpointEngine, step: Decode, tokens: Tensor) -> None:
        self._engine = engine
        self._step = step
        self._tokens = tokens

    def _read(self, ids: Tensor, state: Tensor) -> dict[str, Tensor]:
        if self._engine.resets_at_eos:
            state = tf.where(tf.equal(ids, self._engine.tokenizer.eos)[:, None], 0.0, state)
        return self._step(ids, state)

    def _framed(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`[T + 2, B]` ids between ends of lines, and a zero state."""
        rows, width = tf.unstack(tf.shape(ids))
        eos = self._engine.tokenizer.eos
        fits = tf.reduce_all((lengths >= 0) & (lengths <= width)) & tf.equal(tf.size(lengths), rows)
        check = tf.Assert(fits, ["Give each row a length, from 0 to the width of ids."])
        with tf.control_dependencies([check]):
            own = tf.where(tf.sequence_mask(lengths, width), ids, eos)
        framed = tf.transpose(tf.pad(own, [[0, 0], [1, 1]], constant_values=eos))
        return framed, tf.zeros([rows, self._engine.state_size])

    def score(self, ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """`token_log_probs` is `[B, T + 1]`: each token's, then that of the line's end, then zeros."""
        framed, zeros = self._framed(ids, lengths)

        def step_at(time: Tensor, state: Tensor, picked: Any) -> tuple[Tensor, Tensor, Any]:
            after = self._read(framed[time], state)
            wanted = tf.gather(after["log_probs"], framed[time + 1], batch_dims=1)
            wanted = tf.where(time <= lengths, wanted, 0.0)
            return time + 1, after["state"], picked.write(time, wanted)

        steps = tf.shape(framed)[0] - 1
        start = 0, zeros, tf.TensorArray(tf.float32, steps)
        *_, picked = tf.while_loop(
            lambda time, *_: time < steps, step_at, start, parallel_iterations=1
        )
        each = tf.transpose(picked.stack())
        return {"log_prob": tf.reduce_sum(each, 1), "token_log_probs": each}

    def score_text(self, encode: Encode, text: Tensor) -> dict[str, Tensor]:
        """As `LineScorer`: without its line end, and the better of with and without the spaces before that."""
        text = tf.strings.regex_replace(text, r"\r?\n?\z", "", replace_global=False)
        if self._engine.tokenizer.kind == "word":
            return self.score(*encode(text))
        bare = tf.strings.regex_replace(text, rf"[{SPACES}]+\z", "")
        differs = tf.not_equal(bare, text)
        rows = tf.range(tf.size(text))
        scores = self.score(*encode(tf.concat([text, bare[differs]], 0)))
        others = tf.where(differs, tf.size(text) - 1 + tf.cumsum(tf.cast(differs, tf.int32)), rows)
        is_better = tf.gather(scores["log_prob"], others) > tf.gather(scores["log_prob"], rows)
        best = tf.where(is_better, others, rows)
        return {name: tf.gather(values, best) for name, values in scores.items()}

    def top_k(self, ids: Tensor, lengths: Tensor, k: Tensor) -> dict[str, Tensor]:
        """The likeliest next tokens, `[B, the largest k]`. `k` is a scalar or `[B]`, as a server stacks
        every input. A row is padded past its own k."""
        framed, zeros = self._framed(ids, lengths)
        fits = tf.equal(tf.size(k), 1) | tf.equal(tf.size(k), tf.size(lengths))
        fits &= tf.reduce_all(k >= 0)
        check = tf.Assert(fits, ["Give one k, or one for each row, from 0 up."])
        with tf.control_dependencies([check]):
            counts = tf.minimum(tf.reshape(k, [-1]), tf.size(self._tokens))
        width = tf.maximum(tf.reduce_max(counts), 0)

        def step_at(time: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            after = self._read(framed[time], state)["state"]
            return time + 1, tf.where((time < lengths)[:, None], after, state)

        _, state = tf.while_loop(lambda time, _: time < tf.reduce_max(lengths), step_at, (0, zeros))
        last = tf.gather(tf.transpose(framed), lengths, batch_dims=1)
        best = tf.math.top_k(self._read(last, state)["log_probs"], width)
        is_wanted = tf.sequence_mask(counts, width)
        return {
            "ids": tf.where(is_wanted, best.indices, -1),
            "log_probs": tf.where(is_wanted, best.values, tf.float32.min),  # JSON has no infinity.
            "tokens": tf.where(is_wanted, tf.gather(self._tokens, best.indices), ""),
        }


def add_signatures(module: tf.Module, engine: CheckpointEngine) -> dict[str, Any]:
    """`module` has the `step`, and gets each of these as a function too."""
    module.tokens = tf.constant(list(engine.tokenizer.tokens))
    lines = LineSignatures(engine, module.step.python_function, module.tokens)
    k = tf.TensorSpec(None, tf.int32, "k")
    padded = [tf.TensorSpec([None, None], tf.int32, "ids")]
    padded.append(tf.TensorSpec([None], tf.int32, "lengths"))
    found = {"score": (lines.score, padded), "top_k": (lines.top_k, [*padded, k])}
    if takes_strings(engine.tokenizer):
        module.strings = Strings(engine.tokenizer)
        text = tf.TensorSpec([None], tf.string, "text")
        encode: Encode = tf.function(module.strings.__call__, [text], autograph=False)
        found["score_text"] = lambda text: lines.score_text(encode, text), [text]
        found["top_k_text"] = lambda text, k: lines.top_k(*encode(text), k), [text, k]
    for name, (function, types) in found.items():
        setattr(module, name, tf.function(function, types, autograph=False))
    return {name: getattr(module, name) for name in found}


def write(source: ExportSource, path: Path) -> None:
    module = tf.Module()
    module.weights = source.module.weights
    module.step = source.module.step
    signatures = {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: module.step}
    if source.engine.is_language_model:
        signatures |= add_signatures(module, source.engine)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures=signatures, options=options)


def _largest_difference(source: ExportSource, signatures: Any) -> float:
    """Of the signatures for whole lines, from the checkpoint's step."""
    engine = source.engine
    targets = source.ids[1:].T
    expected = np.empty(targets.shape)
    peaks = np.empty(len(targets))
    for time, rows, log_probs in engine.unroll(source.ids[:-1].T, engine.resets_at_eos):
        expected[rows, time] = log_probs[np.arange(len(rows)), targets[rows, time]]
        peaks[rows] = log_probs.max(1)
    ids = tf.constant(targets)
    lengths = tf.fill([len(targets)], targets.shape[1])
    scores = signatures["score"](ids=ids, lengths=lengths)["token_log_probs"].numpy()
    best = signatures["top_k"](ids=ids, lengths=lengths - 1, k=tf.ones_like(lengths))["log_probs"]
    return float(np.abs(np.append(scores[:, :-1] - expected, best.numpy()[:, 0] - peaks)).max())


def check(source: ExportSource, path: Path) -> Parity:
    loaded = tf.saved_model.load(str(path))
    found = source.compare(by_name(loaded.step))
    if not source.engine.is_language_model:
        return found
    largest = np.maximum(found.max_difference, _largest_difference(source, loaded.signatures))
    return found._replace(max_difference=float(largest))
