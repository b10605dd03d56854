"""A classifier's batches: whole texts, each padded at its end. W is the number of windows."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus.store import Examples
from lm.data.pipeline import buckets
from lm.data.pipeline.batch import Batch, Microbatch, Sample
from lm.data.pipeline.dataset import Mapped, Pipeline
from lm.data.pipeline.draws import step_draws
from lm.data.pipeline.sharding import Sharding
from lm.framework import tf
from lm.tasks.classifier.order import Texts, framed
from lm.tensors import Tensor


class Order(NamedTuple):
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


class TextPipeline(Pipeline[Order]):
    def __init__(
        self, config: Config, examples: Examples, vocab_size: int, eos: int, replicas: int
    ) -> None:
        self.config, self.examples, self.vocab_size, self.eos = config, examples, vocab_size, eos
        self.sharding = Sharding.of(config, replicas)
        self.texts = Texts(examples.ends, self.sharding.global_batch, config)
        self.steps_per_epoch = self.texts.steps_per_epoch
        self.tokens_a_row = float(self.texts.lengths.mean())
        self._ids = Mapped(examples.ids)

    def order(self, step: int) -> Order:
        members = self.texts.members(step)
        ends, labels = self.examples.ends[members], self.examples.labels[members]
        key, _ = step_draws(self.config, step)
        return Order(ends, self.texts.lengths[members], labels, *self.texts.windows(step), key)

    def shape_at(self, step: int) -> tuple[int, bool]:
        windows, time = self.texts.windows(step)
        return time, windows > 1

    def builder(self, replicas: Sequence[int]) -> Callable[[Order], list[HostTexts]]:
        sizes = self._buckets

        def build(order: Order) -> list[HostTexts]:
            now = tf.range(order.windows * order.time)[:, None]
            left = order.lengths - now  # [W x T, global batch]
            positions = tf.clip_by_value(order.ends - left, 0, self._ids.size - 1)
            read = self._ids.take(positions, tf.int64)
            ids = tf.where(
                (now > 0) & (left > 0), read, np.int64(self.eos)
            )  # Padding adds no word.
            touched = buckets.distinct(tf.reshape(ids, [-1]), self.vocab_size)
            touched = buckets.padded(touched, tf.constant(sizes), self.vocab_size)
            left = tf.cast(left, tf.float32)

            def of_a_replica(rows: NDArray[np.int64]) -> HostTexts:
                def own(x: Tensor) -> Tensor:
                    seated = tf.transpose(tf.gather(x, rows, axis=1), [1, 0, 2])
                    return tf.reshape(seated, [len(rows), order.windows, order.time, rows.shape[1]])

                labels = tf.gather(order.labels, rows)
                return HostTexts(own(ids), own(left), tf.cast(labels, tf.int64), order.key, touched)

            return [of_a_replica(self.sharding.rows[replica]) for replica in replicas]

        return build

    def expanded(self, batch: HostTexts, replica: int, shape: tuple[int, bool]) -> Batch[Tensor]:
        rows, weights = self.sharding.rows[replica], self.sharding.weights(replica)
        time, has_several_windows = shape
        sizes = [len(rows), None if has_several_windows else 1, time, rows.shape[1]]
        left = tf.ensure_shape(batch.tokens_left, sizes)
        real = tf.cast(left > 0, tf.int64)  # Padding reads the first word, to no effect.
        part = Microbatch(
            tf.ensure_shape(batch.ids * real, sizes),
            batch.labels,
            tf.constant(rows),
            tf.ensure_shape(buckets.indices_in(batch.touched, batch.ids) * real, sizes),
            tokens_left=left,
            row_weights=None if weights is None else tf.constant(weights),
        )
        sample = Sample(batch.touched, tf.zeros([0], tf.int64), tf.zeros([0]))
        return Batch(part, batch.dropout_key, tf.zeros([]), sample)

    @functools.cached_property
    def _buckets(self) -> NDArray[np.int64]:
        most = self.config.classifier.max_tokens

        def distinct(step: int) -> int:
            texts = map(self.examples.text, self.texts.members(step))
            return len(np.unique(np.concatenate([framed(x, self.eos, most) for x in texts])))

        sizes = list(map(distinct, range(min(buckets.SURVEYED_STEPS, self.steps_per_epoch))))
        return buckets.sizes_from(min(buckets.size_for(sizes), self.vocab_size))
