"""A classifier's batches, as a function of the seed and the step."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.batches import Batch, MappedIds, Microbatch, Pipeline, Sample, Sharding
from lm.data.corpus.store import Examples
from lm.data.pipeline import (
    SURVEYED_STEPS,
    bucket_for,
    bucket_sizes,
    distinct,
    epoch_generator,
    indices_in,
    padded,
    step_draws,
)
from lm.data.text.tokenizer import Ids
from lm.tasks.classifier.pooling import framed
from lm.util.framework import tf
from lm.util.tensors import Tensor

SORTED_BATCHES = 50
"""An epoch's texts are shuffled, and then sorted by length within so many batches at a time."""


def in_windows(texts: Sequence[Ids], windows: int, time: int) -> tuple[NDArray[Any], NDArray[Any]]:
    """The ids, and how many of its text's are left at each: both `[W, T, texts]`."""
    ids = np.zeros((windows * time, len(texts)), np.int64)
    for column, text in zip(ids.T, texts, strict=True):
        column[: len(text)] = text
    left = np.array(list(map(len, texts))) - np.arange(len(ids))[:, None]
    return ids.reshape(windows, time, -1), left.reshape(windows, time, -1)


class BatchSampler:
    """Which texts a classifier reads at a step: some of like length, from the seed and the step alone.

    Each is padded at its end to a part of a window, or to whole windows. W is the number of windows."""

    def __init__(self, ends: NDArray[np.int64], rows: int, config: Config) -> None:
        self.config = config
        self.rows = rows
        self.steps_per_epoch = -(-len(ends) // rows)
        self.lengths = np.minimum(np.diff(ends, prepend=0), config.classifier.max_tokens + 1) + 1
        """Of each text, once it is `framed`."""
        self._epoch = functools.lru_cache(1)(self._arranged)

    def _arranged(self, epoch: int) -> NDArray[np.int64]:
        """`[steps, rows]` numbers of texts. A few come twice, to fill the last batch."""
        random = epoch_generator(self.config, epoch)
        order = np.resize(random.permutation(len(self.lengths)), self.steps_per_epoch * self.rows)
        groups = np.arange(len(order)) // (SORTED_BATCHES * self.rows)
        order = order[np.lexsort((self.lengths[order], groups))]
        return random.permutation(order.reshape(-1, self.rows))

    def members(self, step: int) -> NDArray[np.int64]:
        epoch, index = divmod(step, self.steps_per_epoch)
        members: NDArray[np.int64] = self._epoch(epoch)[index]
        return members

    def windows(self, step: int) -> tuple[int, int]:
        """How many, and how long."""
        longest = int(self.lengths[self.members(step)].max())
        bptt = self.config.bptt
        time = next((x for x in (bptt // 4, bptt // 2) if x >= longest), bptt)
        return -(-longest // time), time


class TextStepSpec(NamedTuple):
    ends: Any
    """[global batch] where each text's ids end."""
    lengths: Any
    """[global batch] how many are read, with the end of line that comes first."""
    labels: Any
    windows: Any
    time: Any
    key: Any


class HostTexts(NamedTuple):
    """A replica's batch as the host makes it."""

    ids: Tensor
    """[microbatches, W, T, B]"""
    tokens_left: Tensor
    labels: Tensor
    dropout_key: Tensor
    touched: Tensor


class TextPipeline(Pipeline[TextStepSpec]):
    def __init__(
        self, config: Config, examples: Examples, vocab_size: int, eos: int, replicas: int
    ) -> None:
        self.config = config
        self.examples = examples
        self.vocab_size = vocab_size
        self.eos = eos
        self.sharding = Sharding.of(config, replicas)
        self.texts = BatchSampler(examples.ends, self.sharding.global_batch, config)
        self.steps_per_epoch = self.texts.steps_per_epoch
        self.tokens_per_row = float(self.texts.lengths.mean())
        self._ids = MappedIds(examples.ids)

    def step_spec(self, step: int) -> TextStepSpec:
        members = self.texts.members(step)
        ends = self.examples.ends[members]
        labels = self.examples.labels[members]
        key, _ = step_draws(self.config, step)
        lengths = self.texts.lengths[members]
        return TextStepSpec(ends, lengths, labels, *self.texts.windows(step), key)

    def shape_at(self, step: int) -> tuple[int, bool]:
        windows, time = self.texts.windows(step)
        return time, windows > 1

    def builder(self, replicas: Sequence[int]) -> Callable[[TextStepSpec], list[HostTexts]]:
        sizes = self._buckets

        def build(step_spec: TextStepSpec) -> list[HostTexts]:
            now = tf.range(step_spec.windows * step_spec.time)[:, None]
            left = step_spec.lengths - now  # [W x T, global batch]
            positions = tf.clip_by_value(step_spec.ends - left, 0, self._ids.size - 1)
            read = self._ids.take(positions, tf.int64)
            is_text = (now > 0) & (left > 0)
            ids = tf.where(is_text, read, np.int64(self.eos))  # Padding adds no word.
            touched = distinct(tf.reshape(ids, [-1]), self.vocab_size)
            touched = padded(touched, tf.constant(sizes), self.vocab_size)
            left = tf.cast(left, tf.float32)

            def of_a_replica(rows: NDArray[np.int64]) -> HostTexts:
                def own(x: Tensor) -> Tensor:
                    by_microbatch = tf.transpose(tf.gather(x, rows, axis=1), [1, 0, 2])
                    shape = [len(rows), step_spec.windows, step_spec.time, rows.shape[1]]
                    return tf.reshape(by_microbatch, shape)

                labels = tf.gather(step_spec.labels, rows)
                labels = tf.cast(labels, tf.int64)
                return HostTexts(own(ids), own(left), labels, step_spec.key, touched)

            return [of_a_replica(self.sharding.rows[replica]) for replica in replicas]

        return build

    def expanded(self, batch: HostTexts, replica: int, shape: tuple[int, bool]) -> Batch[Tensor]:
        rows = self.sharding.rows[replica]
        weights = self.sharding.weights(replica)
        time, has_several_windows = shape
        sizes = [len(rows), None if has_several_windows else 1, time, rows.shape[1]]
        left = tf.ensure_shape(batch.tokens_left, sizes)
        real = tf.cast(left > 0, tf.int64)  # Padding reads the first word, to no effect.
        microbatch = Microbatch(
            tf.ensure_shape(batch.ids * real, sizes),
            batch.labels,
            tf.constant(rows),
            tf.ensure_shape(indices_in(batch.touched, batch.ids) * real, sizes),
            tokens_left=left,
            row_weights=None if weights is None else tf.constant(weights),
        )
        sample = Sample(batch.touched, tf.zeros([0], tf.int64), tf.zeros([0]))
        return Batch(microbatch, batch.dropout_key, tf.zeros([]), sample)

    @functools.cached_property
    def _buckets(self) -> NDArray[np.int64]:
        most = self.config.classifier.max_tokens

        def distinct(step: int) -> int:
            texts = map(self.examples.text, self.texts.members(step))
            return len(np.unique(np.concatenate([framed(x, self.eos, most) for x in texts])))

        sizes = list(map(distinct, range(min(SURVEYED_STEPS, self.steps_per_epoch))))
        return bucket_sizes(min(bucket_for(sizes), self.vocab_size))
