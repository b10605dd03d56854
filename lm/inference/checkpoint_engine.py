"""A checkpoint's weights, run by TensorFlow on a CPU or a GPU. Exports are written from this."""

import functools
import itertools
from abc import abstractmethod
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lm.config import Config
from lm.data.text.tokenizer import UNK, Floats, Ids, Tokenizer
from lm.evaluation.perplexity import LONG_WINDOW, ScoredWindow, Scorer
from lm.evaluation.segments import Segments
from lm.inference.engines import MAX_TREE_SEGMENTS, Engine, Picked, Scores
from lm.kernels.softmax import FEW_TOKENS
from lm.model.network import join_state, split_state, token_by_token
from lm.model.spec import ModelSpec, model_spec
from lm.tasks.classifier import pooling
from lm.tasks.classifier.examples import encode_document
from lm.tasks.classifier.passes import TextReader
from lm.tasks.classifier.pooling import classifier_spec
from lm.util.framework import exact_float32, tf, without_registering_gradients
from lm.util.tensors import Params, Tensor, compiled


class ReferenceScores(NamedTuple):
    """Some entries of `step`'s `[T, B, outputs]` log-probabilities, as evaluation works them out."""

    places: tuple[Ids, Ids, Ids]
    log_probs: Floats
    shares: Floats
    """In the mean loss."""


class CheckpointEngine(Engine):
    is_language_model = False
    exported_settings: tuple[str, ...] = ()
    """Beyond those that are marked as exported."""

    def __init__(
        self, spec: ModelSpec, tokenizer: Tokenizer, weights: Mapping[str, Any], device: str
    ) -> None:
        super().__init__(tokenizer, spec.state_size, resets_at_eos=False)
        spec.check_fits(weights)
        self.device = device
        self.network = token_by_token(spec)
        with tf.device(device):
            self.params = Params({name: tf.identity(value) for name, value in weights.items()})

    @abstractmethod
    def decode(self, params: Params, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What an export holds: from `[B]` ids and a flat state, to log-probabilities and the next state."""

    @abstractmethod
    def evaluated(self, ids: Ids) -> ReferenceScores:
        """For `[T + 1, B]` ids that begin with an end of line."""

    @abstractmethod
    def worked_example(self, line: str, tokenizer: Tokenizer) -> dict[str, Any]:
        """For a model card: the ids that `step` reads for a line, and what it should give."""

    def words_seen(self) -> list[str]:
        """For an export's filter."""
        return []

    def recited(self, lines: Mapping[int, str]) -> list[int]:
        """The numbers of those that the model would write out."""
        return []

    def _traced(self, function: Callable[..., Any], *more: Any) -> Any:
        """Not compiled: XLA would compile each batch size, and a shrinking beam meets them all."""
        types = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, self.state_size]), *more]
        return tf.function(without_registering_gradients()(function), types, autograph=False)

    @cached_property
    def _step(self) -> Any:
        return self._traced(lambda *x: self.decode(self.params, *x))

    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        with tf.device(self.device), exact_float32():
            log_probs, after = self._step(tf.constant(ids, tf.int64), tf.constant(state))
        return log_probs.numpy(), after.numpy()


MIN_SHARED_FRACTION = 0.3
"""With fewer of the tokens in shared prefixes, whole windows are faster than a tree."""


def _shared_fraction(ids: Ids, segments: Segments) -> float:
    """The share of the tokens that lie in a prefix which an earlier segment has too."""
    from rapidfuzz.distance.Prefix import similarity as common_prefix_length

    lines = sorted(ids[a:b].tolist() for a, b in segments[:MAX_TREE_SEGMENTS].tolist())
    common = sum(itertools.starmap(common_prefix_length, itertools.pairwise(lines)))
    return common / max(1, sum(map(len, lines)))


class NextTokenEngine(CheckpointEngine):
    is_language_model = True

    def __init__(
        self, config: Config, tokenizer: Tokenizer, weights: Mapping[str, Any], device: str
    ) -> None:
        self.spec = model_spec(config.model, len(tokenizer))
        super().__init__(self.spec, tokenizer, weights, device)
        self.resets_at_eos = config.data.sentences
        self._scorer = Scorer(config, self.spec, tokenizer.eos, device)
        self._next_state = self._traced(lambda *x: self.decode(self.params, *x)[1])
        self._details = compiled(self._details_of)

    def decode(self, params: Params, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        output = self.network.forward(params, ids, split_state(self.spec, state))
        return self.spec.log_probs(params, output.hidden), join_state(output.state)

    def prefill(self, ids: Ids, state: Floats) -> Floats:
        """Whole windows go as they do in scoring, and the rest one by one, without the softmax."""
        column = ids.astype(np.int64)[:, None]
        whole = len(ids) - len(ids) % LONG_WINDOW
        with tf.device(self.device), exact_float32():
            parts = split_state(self.spec, tf.constant(state))
            for window in column[:whole].reshape(-1, LONG_WINDOW, 1):
                parts = self._scorer.forward(self.params, tf.constant(window), parts).state
            flat = join_state(parts)
            for one in column[whole:]:
                flat = self._next_state(tf.constant(one), flat)
        return flat.numpy()

    def score(self, ids: Ids, segments: Segments, detailed: bool = False) -> Scores:
        may_share = not detailed and len(segments) > 1
        if may_share and _shared_fraction(ids, segments) > MIN_SHARED_FRACTION:
            return super().score(ids, segments)
        return self._in_windows(ids, segments, detailed)

    @cached_property
    def _picked(self) -> Any:
        def picked(ids: Tensor, state: Tensor, places: Tensor) -> tuple[Tensor, Tensor]:
            log_probs, after = self.decode(self.params, ids, state)
            return tf.gather_nd(log_probs, places), after

        return self._traced(picked, tf.TensorSpec([None, 2], tf.int64))

    def step_and_pick(
        self, ids: Ids, state: Floats, rows: Ids, targets: Ids, detailed: bool
    ) -> Picked:
        """Only the wanted log-probabilities leave the device."""
        with tf.device(self.device), exact_float32():
            log_probs, after = self._picked(ids, state, np.stack([rows, targets], 1))
        return log_probs.numpy(), None, after.numpy()

    def _in_windows(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        predictions = np.full((len(ids), 2), np.nan, np.float32)
        observers = [functools.partial(self._note_predictions, predictions)] if detailed else []
        with tf.device(self.device):
            log_probs = self._scorer.log_probs(self.params, ids, segments, observers)
        return Scores(log_probs, predictions if detailed else None)

    def _details_of(self, params: Params, hidden: Tensor) -> Tensor:
        log_probs = self.spec.log_probs(params, hidden)
        ends_word = tf.zeros_like(log_probs) + self.tokenizer.ends_word.astype(np.float32)
        terms = tf.stack([-log_probs, ends_word], 2)
        return tf.reduce_sum(tf.exp(log_probs)[..., None] * terms, 1)

    def _note_predictions(self, predictions: Floats, window: ScoredWindow) -> None:
        positions = window.positions.ravel()
        real = np.flatnonzero(positions >= 0)
        hidden = tf.reshape(window.hidden, [len(positions), -1])
        for start in range(0, len(real), FEW_TOKENS):
            some = real[np.minimum(np.arange(start, start + FEW_TOKENS), len(real) - 1)]
            details = self._details(self.params, tf.gather(hidden, some))
            predictions[positions[some]] = details.numpy()

    def evaluated(self, ids: Ids) -> ReferenceScores:
        starts = np.arange(0, ids.size, len(ids))
        segments = np.stack([starts + 1, starts + len(ids)], 1)
        scores = self._in_windows(ids.T.ravel(), segments, False)
        log_probs = scores.log_probs.reshape(ids.T.shape).T[1:].ravel()
        times, rows = np.indices(ids[1:].shape).reshape(2, -1)
        shares = np.full_like(log_probs, 1 / len(times))
        return ReferenceScores((times, rows, ids[1:].ravel()), log_probs, shares)

    def worked_example(self, line: str, tokenizer: Tokenizer) -> dict[str, Any]:
        ids = np.array([tokenizer.eos, *tokenizer.encode(line), tokenizer.eos])
        log_probs = np.array(self.token_log_probs(ids))
        return {
            "ids": ids[1:-1].tolist(),
            "log_prob": round(log_probs.sum(), 4),
            "token_log_probs": log_probs.round(4).tolist(),
        }

    def words_seen(self) -> list[str]:
        return self.tokenizer.word_list.split()

    def recited(self, lines: Mapping[int, str]) -> list[int]:
        """A line is recited if, after its first half, each of its other tokens is the likeliest."""
        encoded = {number: self.tokenizer.encode(line) for number, line in lines.items()}
        numbers = np.array([number for number, ids in encoded.items() if len(ids) > 1], int)
        texts = [encoded[number] for number in numbers.tolist()]
        inputs = [np.append(self.tokenizer.eos, ids[:-1]) for ids in texts]
        is_recited = np.ones(len(texts), bool)
        for time, rows, log_probs in self.unroll(inputs):
            targets, lengths = np.array([(texts[row][time], len(texts[row])) for row in rows]).T
            is_likeliest = (log_probs.argmax(1) == targets) & (targets != self.tokenizer.index[UNK])
            is_recited[rows] &= is_likeliest | (time < (lengths + 1) // 2)
        return sorted(numbers[is_recited].tolist())


CHECKED_LENGTHS = 8


class ClassEngine(CheckpointEngine):
    exported_settings = ("data.text_field",)

    def __init__(
        self,
        config: Config,
        tokenizer: Tokenizer,
        classes: int,
        weights: Mapping[str, Any],
        device: str,
    ) -> None:
        self.spec = spec = classifier_spec(config, len(tokenizer), classes)
        super().__init__(spec, tokenizer, weights, device)
        self._sizes = [spec.state_size, 1, spec.width, spec.width]
        """The layers' state; the number of tokens read; the sum and the max of the top layer's outputs."""
        self.state_size = sum(self._sizes)
        self._reader = TextReader(config, spec, tokenizer.eos, device)

    def decode(self, params: Params, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """The `[B, classes]` log-probabilities are of the texts that end with `ids`."""
        layers, count, total, peak = tf.split(state, self._sizes, 1)
        x, after = self.network.layers(params, ids, split_state(self.spec, layers))
        before_any = (1 - tf.minimum(count, 1.0)) * pooling.MASK_VALUE
        pools = pooling.Pools(x, total + x, tf.maximum(peak + before_any, x))
        count = count + 1
        log_probs = pooling.log_probs(params, pooling.summary(self.spec, pools, count))
        return log_probs, tf.concat([join_state(after), count, pools.total, pools.peak], 1)

    def classify(self, texts: Sequence[Ids]) -> Floats:
        with tf.device(self.device):
            return self._reader.log_probs(self.params, texts)

    def worked_example(self, line: str, tokenizer: Tokenizer) -> dict[str, Any]:
        ids = encode_document(line, tokenizer)
        log_probs = Engine.classify(self, [ids])[0].astype(float)
        return {"ids": ids[:-1].tolist(), "log_probs": log_probs.round(4).tolist()}

    def evaluated(self, ids: Ids) -> ReferenceScores:
        """Each class counts by the checkpoint's own belief in it."""
        ends = np.linspace(1, len(ids) - 2, CHECKED_LENGTHS).astype(np.int64)
        log_probs = self.classify([row[1 : end + 1] for end in ends for row in ids.T])
        shape = len(ends), ids.shape[1], self.spec.classes
        end_numbers, rows, classes = np.indices(shape).reshape(3, -1)
        shares = (np.exp(log_probs).ravel() / len(log_probs)).astype(np.float32)
        return ReferenceScores((ends[end_numbers], rows, classes), log_probs.ravel(), shares)
