"""A SavedModel's signatures for whole lines, so that a server's answers are small.

Each takes `[B, T]` ids, padded with anything, and their `[B]` lengths, or else `[B]` strings. A line is
read from a zero state, after an end of line.
"""

from collections.abc import Callable
from typing import Any

from lm.export.strings import SPACES, Strings, takes_strings
from lm.framework import tf
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.tensors import Tensor

Decode = Callable[[Tensor, Tensor], dict[str, Tensor]]
Encode = Callable[[Tensor], tuple[Tensor, Tensor]]


class Lines:
    def __init__(self, engine: CheckpointEngine, step: Decode, tokens: Tensor) -> None:
        self._engine, self._step, self._tokens = engine, step, tokens

    def _read(self, ids: Tensor, state: Tensor) -> dict[str, Tensor]:
        if self._engine.reads_lines_alone:
            state = tf.where(tf.equal(ids, self._engine.tokenizer.eos)[:, None], 0.0, state)
        return self._step(ids, state)

    def _framed(self, ids: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        """`[T + 2, B]` ids between ends of lines, and a zero state."""
        (rows, width), eos = tf.unstack(tf.shape(ids)), self._engine.tokenizer.eos
        fits = tf.reduce_all((lengths >= 0) & (lengths <= width)) & tf.equal(tf.size(lengths), rows)
        with tf.control_dependencies(
            [tf.Assert(fits, ["Give each row a length, from 0 to the width of ids."])]
        ):
            own = tf.where(tf.sequence_mask(lengths, width), ids, eos)
        framed = tf.transpose(tf.pad(own, [[0, 0], [1, 1]], constant_values=eos))
        return framed, tf.zeros([rows, self._engine.state_size])

    def score(self, ids: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        """`token_log_probs` is `[B, T + 1]`: each token's, then that of the line's end, then zeros."""
        framed, zeros = self._framed(ids, lengths)

        def turn(time: Tensor, state: Tensor, picked: Any) -> tuple[Tensor, Tensor, Any]:
            after = self._read(framed[time], state)
            wanted = tf.gather(after["log_probs"], framed[time + 1], batch_dims=1)
            return (
                time + 1,
                after["state"],
                picked.write(time, tf.where(time <= lengths, wanted, 0.0)),
            )

        turns = tf.shape(framed)[0] - 1
        start = 0, zeros, tf.TensorArray(tf.float32, turns)
        *_, picked = tf.while_loop(
            lambda time, *_: time < turns, turn, start, parallel_iterations=1
        )
        each = tf.transpose(picked.stack())
        return {"log_prob": tf.reduce_sum(each, 1), "token_log_probs": each}

    def score_text(self, encode: Encode, text: Tensor) -> dict[str, Tensor]:
        """As `LineScorer`: without its line end, and the better of with and without the spaces before that."""
        text = tf.strings.regex_replace(text, r"\r?\n?\z", "", replace_global=False)
        if self._engine.tokenizer.kind == "word":
            return self.score(*encode(text))
        bare = tf.strings.regex_replace(text, rf"[{SPACES}]+\z", "")
        differs, rows = tf.not_equal(bare, text), tf.range(tf.size(text))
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
        with tf.control_dependencies(
            [
                tf.Assert(
                    fits & tf.reduce_all(k >= 0), ["Give one k, or one for each row, from 0 up."]
                )
            ]
        ):
            counts = tf.minimum(tf.reshape(k, [-1]), tf.size(self._tokens))
        width = tf.maximum(tf.reduce_max(counts), 0)

        def turn(time: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
            after = self._read(framed[time], state)["state"]
            return time + 1, tf.where((time < lengths)[:, None], after, state)

        _, state = tf.while_loop(lambda time, _: time < tf.reduce_max(lengths), turn, (0, zeros))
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
    lines, k = (
        Lines(engine, module.step.python_function, module.tokens),
        tf.TensorSpec(None, tf.int32, "k"),
    )
    padded = [
        tf.TensorSpec([None, None], tf.int32, "ids"),
        tf.TensorSpec([None], tf.int32, "lengths"),
    ]
    found = {"score": (lines.score, padded), "top_k": (lines.top_k, [*padded, k])}
    if takes_strings(engine.tokenizer):
        module.strings, text = Strings(engine.tokenizer), tf.TensorSpec([None], tf.string, "text")
        encode: Encode = tf.function(module.strings.__call__, [text], autograph=False)
        found["score_text"] = lambda text: lines.score_text(encode, text), [text]
        found["top_k_text"] = lambda text, k: lines.top_k(*encode(text), k), [text, k]
    for name, (function, types) in found.items():
        setattr(module, name, tf.function(function, types, autograph=False))
    return {name: getattr(module, name) for name in found}
