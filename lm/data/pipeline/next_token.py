"""A language model's batches: a window of the training ids for each row."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.pipeline import buckets
from lm.data.pipeline.batch import Batch, Lines, Microbatch, Sample
from lm.data.pipeline.dataset import HOST, Mapped, Pipeline
from lm.data.pipeline.draws import step_draws, uniform
from lm.data.pipeline.lines import cut_at_ends
from lm.data.pipeline.negatives import Sampler
from lm.data.pipeline.sharding import Sharding
from lm.data.pipeline.windows import Windows
from lm.data.text.tokenizer import Ids
from lm.framework import tf
from lm.parts.heads import HEAD
from lm.parts.heads.layout import Layout
from lm.parts.heads.sampled import SampledSoftmax
from lm.tensors import Scalar, Tensor

BLOCK = 16


class Order(NamedTuple):
    starts: Any
    """[global batch] where each row's window begins."""
    time: Any
    key: Any
    u: Any
    """The sampler's one draw."""
    carries_state: Any


class Blocks(NamedTuple):
    """Windows, with the ids around them that make up whole blocks. A gather copies a block as fast
    as it does two or three ids, so the host reads blocks, and the device cuts the windows out."""

    ids: Tensor
    """[..., B, blocks x BLOCK]"""
    offsets: Tensor
    """[..., B] where each window begins."""

    def windows(self, length: Scalar | int) -> Tensor:
        """`[microbatches, length, B]` in int64."""
        positions = tf.expand_dims(self.offsets, -1) + tf.range(length, dtype=tf.int64)
        return tf.transpose(
            tf.cast(tf.gather(self.ids, positions, batch_dims=2), tf.int64), [0, 2, 1]
        )


class HostWindows(NamedTuple):
    """A replica's batch as the host makes it."""

    blocks: Blocks
    members: tuple[Tensor, ...]
    lines: Lines[Tensor] | None
    dropout_key: Scalar
    carries_state: Scalar
    sample: Sample[Tensor] | None
    """Its negatives are ids."""

    @property
    def touched(self) -> Tensor | None:
        return self.sample.touched if self.sample else None


class Ring:
    """The training ids, whose first follows their last."""

    def __init__(self, ids: Ids) -> None:
        self._ids = Mapped(ids)
        self._blocks = Mapped(ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK))

    def read(self, starts: Tensor, length: Scalar) -> Blocks:
        """The windows at `starts`, of any shape, in uint32."""
        starts %= self._ids.size
        count = (length + 2 * BLOCK - 2) // BLOCK
        numbers = tf.expand_dims(starts // BLOCK, -1) + tf.range(count)

        def past_the_end() -> Tensor:
            positions = tf.expand_dims(numbers * BLOCK, -1) + np.arange(BLOCK)
            return self._ids.take(positions % self._ids.size, tf.uint32)

        fits = tf.reduce_max(numbers) < self._blocks.size
        ids = tf.cond(fits, lambda: self._blocks.take(numbers, tf.uint32), past_the_end)
        return Blocks(tf.reshape(ids, [*starts.shape, -1]), starts % BLOCK)


class WindowPipeline(Pipeline[Order]):
    def __init__(
        self,
        config: Config,
        layout: Layout,
        ids: Ids,
        counts: NDArray[np.int64],
        eos: int,
        replicas: int,
    ) -> None:
        """`ids` are the training text, and `counts` say how often each id is in it."""
        self.config, self.layout, self.eos = config, layout, eos
        self.sharding = Sharding.of(config, replicas)
        self.windows = Windows(len(ids), self.sharding.global_batch, config)
        self.steps_per_epoch, self.tokens_a_row = self.windows.steps_per_epoch, float(config.bptt)
        self._ring = Ring(ids[: self.windows.tokens])
        if layout.num_sampled:
            self._head = cast(SampledSoftmax, HEAD.of(config.model))
            with tf.device(HOST):
                self._sampler = Sampler(counts, layout.num_sampled, self._head.sampling_power)

    def order(self, step: int) -> Order:
        carries = np.float32(self.windows.carries_state(step))
        return Order(*self.windows.at(step), *step_draws(self.config, step), carries)

    def shape_at(self, step: int) -> int:
        return self.windows.at(step)[1]

    def share_of_tokens(self, shape: int) -> float:
        return shape / self.config.bptt

    def builder(self, replicas: Sequence[int]) -> Callable[[Order], list[HostWindows]]:
        times, all_buckets = np.array(self.windows.times), self._buckets
        # The touched words are those of all replicas, so that each can work them out alone. To mark
        # them is all that a process does with the others' rows.
        read = list(range(self.sharding.replicas) if self.layout.num_sampled else replicas)
        rows = self.sharding.rows[read]

        def build(order: Order) -> list[HostWindows]:
            sizes = tf.gather(all_buckets, tf.searchsorted(times, order.time[None])[0])
            blocks = self._ring.read(tf.gather(order.starts, rows), order.time + 1)
            sample = None
            if self.layout.num_sampled:
                sample = self._sample(blocks, order.time, order.u, order.key)
                touched = buckets.padded(sample.touched, sizes[0], self.layout.vocab_size)
                sample = sample._replace(touched=touched)
            by_replica = dict(zip(read, map(Blocks, *map(tf.unstack, blocks)), strict=True))
            batches = []
            for own in map(by_replica.__getitem__, replicas):
                members, lines = self._indices(own, order.time, sizes)
                batches.append(
                    HostWindows(own, members, lines, order.key, order.carries_state, sample)
                )
            return batches

        return build

    def _sample(self, blocks: Blocks, time: Scalar, u: Scalar, key: Scalar) -> Sample[Tensor]:
        """Without padding, and with the negatives as ids."""
        words, ids = self.layout.vocab_size, tf.bitcast(blocks.ids, tf.int32)
        # What lies outside the windows gets an id that is not counted.
        places = tf.range(tf.shape(ids, tf.int64)[-1]) - np.arange(BLOCK)[:, None]
        floors = tf.where((places >= 0) & (places <= time), 0, words)
        ids = tf.reshape(tf.maximum(tf.gather(floors, blocks.offsets), ids), [-1])
        if self._head.batch_negatives:
            negatives, log_chances = self._sampler.draw_with(buckets.distinct(ids, words), u, key)
        else:
            negatives, log_chances = self._sampler.draw(u)
        touched = buckets.distinct(tf.concat([ids, tf.cast(negatives, tf.int32)], 0), words)
        return Sample(touched, negatives, log_chances)

    def _indices(
        self, blocks: Blocks, time: Scalar, sizes: Tensor
    ) -> tuple[tuple[Tensor, ...], Lines[Tensor] | None]:
        """`Microbatch.members` and `lines`, whose sizes a device could not work out without a wait."""
        ids = blocks.windows(time + 1)
        targets = tf.reshape(ids[:, 1:], [self.sharding.microbatches, -1])
        clusters = enumerate(self.layout.tail)
        members = tuple(buckets.members(each.holds(targets), sizes[i]) for i, each in clusters)
        return members, cut_at_ends(ids[:, :-1], self.eos) if self.config.data.sentences else None

    def expanded(self, batch: HostWindows, replica: int, shape: int) -> Batch[Tensor]:
        rows, weights = self.sharding.rows[replica], self.sharding.weights(replica)
        ids = tf.ensure_shape(
            batch.blocks.windows(shape + 1), [len(rows), shape + 1, rows.shape[1]]
        )
        inputs = ids[:, :-1]
        part = Microbatch(
            inputs,
            ids[:, 1:],
            tf.constant(rows),
            members=tuple(tf.ensure_shape(x, [len(rows), None]) for x in batch.members),
            row_weights=None if weights is None else tf.constant(weights),
        )
        if batch.lines:
            shapes = inputs.shape, [*inputs.shape, 2], [len(rows), None]
            part = part._replace(lines=Lines(*map(tf.ensure_shape, batch.lines, shapes)))
        if sample := batch.sample:
            places, size = buckets.indices_in(sample.touched, ids), [self.layout.num_sampled]
            part = part._replace(targets=places[:, 1:], touched_inputs=places[:, :-1])
            negatives = buckets.indices_in(sample.touched, tf.ensure_shape(sample.negatives, size))
            sample = Sample(sample.touched, negatives, tf.ensure_shape(sample.log_chances, size))
        return Batch(part, batch.dropout_key, batch.carries_state, sample)

    @functools.cached_property
    def _buckets(self) -> NDArray[np.int64]:
        """For each window length: the sizes to which the touched words are padded, or each cluster's
        members."""
        with tf.device(HOST):
            surveys = [self._survey(time) for time in self.windows.times]
        return np.array([[buckets.sizes_from(buckets.size_for(x)) for x in s] for s in surveys])

    def _survey(self, time: int) -> list[list[int]]:
        """The sizes of each of those, in windows from evenly spaced places."""
        if not (self.layout.num_sampled or self.layout.tail):
            return []
        length = tf.constant(time, tf.int64)
        places = (x[self.sharding.rows] for x in self.windows.survey(buckets.SURVEYED_STEPS))
        read = (self._ring.read(tf.constant(np.concatenate(x)), length + 1) for x in places)
        if self.layout.tail:
            targets = np.array([blocks.windows(time + 1).numpy()[:, 1:] for blocks in read])
            targets = targets.reshape(-1, time * self.sharding.microbatch_rows)
            return [cluster.holds(targets).sum(1).tolist() for cluster in self.layout.tail]
        random, sizes = np.random.default_rng(0), []
        for key, blocks in enumerate(read):
            draws = tf.constant(uniform(random), tf.float64), tf.constant(key, tf.int64)
            sizes.append(self._sample(blocks, length, *draws).touched.shape[0])
        return [sizes]
