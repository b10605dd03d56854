"""A language model's batches, as a function of the seed and the step.

`Windows` says where each row reads, `Sampler` draws the negatives, and `WindowPipeline`, at the end, makes
a batch of both. In between are the padding to fixed shapes, and the resets of `data.sentences`.
"""

import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.batches import HOST, Batch, MappedIds, Microbatch, Pipeline, Sample, Sharding
from lm.data.text.tokenizer import Ids
from lm.model.heads import HEAD, Layout, SampledSoftmax
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.tensors import Lines, Scalar, Tensor, keyed_hash, round_up

EPOCH_DRAWS, STEP_DRAWS, SUBWORD_DRAWS = 1, 2, 3
"""Each follows the seed, and keeps its random numbers apart from the others'."""


def epoch_generator(config: Config, epoch: int) -> np.random.Generator:
    return np.random.default_rng([config.random_seed, EPOCH_DRAWS, epoch])


def uniform(random: np.random.Generator) -> float:
    """The margin keeps rounding in a running sum of probabilities from moving a pick over a boundary."""
    return random.uniform(1e-6, 1 - 1e-6)


def step_draws(config: Config, step: int) -> tuple[int, float]:
    """The key of the step's dropout masks, and its sampler's one draw."""
    random = np.random.default_rng([config.random_seed, STEP_DRAWS, step])
    return int(random.integers(1 << 32)), uniform(random)


# AWD-LSTM draws lengths from a normal curve around bptt, and around half of it one time in 20.
# These four stand in for that, so that there are only four shapes to compile.
VARIED_CYCLE = [1.0] * 7 + [0.9] * 6 + [1.1] * 6 + [0.5]


@dataclass(frozen=True)
class Epoch:
    number: int
    offset: int
    lengths: NDArray[np.int64]
    starts: NDArray[np.int64]
    order: NDArray[np.int64] | None


class Windows:
    """Where each row reads at a step. The ids form a ring, with one stream for each row of the global batch."""

    def __init__(self, tokens: int, rows: int, config: Config) -> None:
        self.tokens = min(tokens, config.data.max_train_tokens or tokens)
        self.rows = rows
        self.config = config
        self.stream = self.tokens // rows
        if self.stream < config.bptt:
            batch = "global_batch_size" if config.global_batch_size else "batch_size_per_gpu"
            raise UserError(
                f"A batch of {rows:,} rows x {config.bptt} tokens is larger than the corpus of "
                f"{self.tokens:,} training tokens. Lower --{batch} or --bptt."
            )
        cycle = VARIED_CYCLE if config.data.varied_windows else [1.0]
        factors = np.resize(cycle, 2 * self.stream // config.bptt)
        lengths = np.maximum(1, np.round(factors * config.bptt)).astype(np.int64)
        self._lengths = lengths[np.cumsum(lengths) <= self.stream]
        self.steps_per_epoch = len(self._lengths)
        self.times: list[int] = np.unique(self._lengths).tolist()
        """The lengths that windows have."""
        self._current = self._epoch(0)

    def _epoch(self, number: int) -> Epoch:
        data = self.config.data
        random = epoch_generator(self.config, number)
        offset = int(random.integers(self.tokens)) if data.random_offset else 0
        offset += number * self.tokens  # The ring may hold the text several times over.
        lengths = random.permutation(self._lengths)
        order = random.permutation(self.rows * len(lengths)) if data.shuffle else None
        return Epoch(number, offset, lengths, np.cumsum(lengths) - lengths, order)

    def carries_state(self, step: int) -> bool:
        """Whether each row's window follows on from its last."""
        return self.config.data.carry_state and step % self.steps_per_epoch > 0

    def survey(self, count: int) -> Iterator[NDArray[np.int64]]:
        """Starts like those of `at`, from evenly spaced places."""
        for offset in np.arange(count) * self.stream // count:
            yield np.arange(self.rows) * self.stream + offset

    def at(self, step: int) -> tuple[NDArray[np.int64], int]:
        """Where on the ring each row's first input lies, and the window's length."""
        number, index = divmod(step, self.steps_per_epoch)
        epoch = self._current
        if epoch.number != number:
            epoch = self._current = self._epoch(number)
        if epoch.order is None:
            starts = np.arange(self.rows) * self.stream + epoch.starts[index]
        else:
            starts = epoch.order[index * self.rows : (index + 1) * self.rows] * self.config.bptt
        return starts + epoch.offset - 1, int(epoch.lengths[index])


# Negatives for the sampled softmax: a fixed number of distinct words, with known inclusion probabilities.
#
# The sampling is systematic: lay the probabilities end to end, and pick at u, u + 1, u + 2 and so on.
# None is over 1, so no word is picked twice, and each is picked with exactly its probability.


CELLS = 64


def inclusion_probs(counts: NDArray[np.int64], size: int, power: float) -> NDArray[np.float64]:
    """Probabilities in proportion to count ** power, capped at 1, that sum to `size`."""
    weights = np.maximum(counts, 1).astype(np.float64) ** power
    falling = np.sort(weights)[::-1]
    # With the k heaviest words certain, the others share size - k. Take the least k that fits.
    rates = (size - np.arange(size)) / np.cumsum(falling[::-1])[::-1][:size]
    rate = rates[np.argmax(falling[:size] * rates <= 1)]
    probs: NDArray[np.float64] = np.minimum(1, weights * rate)
    return probs


def integer_probs(probs: NDArray[np.float64]) -> NDArray[np.int64]:
    """The probabilities as whole numbers, whose sums are exact in any order; 0 for a certain word."""
    return np.ceil(probs * 2**30 * (probs < 1)).astype(np.int64)


class Draw(NamedTuple):
    words: Tensor
    log_q: Tensor


class Sampler:
    def __init__(self, counts: NDArray[np.int64], size: int, power: float) -> None:
        probs = inclusion_probs(counts, size, power)
        self._size = size
        ends = np.cumsum(probs)
        # For each of CELLS ranges of u, the first word that each pick can be.
        firsts = np.searchsorted(ends, np.arange(size) + np.arange(CELLS + 1)[:, None] / CELLS)
        self._firsts = tf.constant(firsts[:-1], tf.int32)
        self._halvings = int(np.diff(firsts, axis=0).max()).bit_length()
        self._ends = tf.constant(np.append(ends, np.full(1 << self._halvings, np.inf)))
        self._log_q = tf.constant(np.log(probs).astype(np.float32))
        self._certain = np.flatnonzero(probs == 1)
        widths = integer_probs(probs)
        self._widths = tf.constant(widths)
        self._width_ends = tf.constant(np.cumsum(widths))

    def draw(self, u: Scalar) -> Draw:
        """`searchsorted(ends, points)`, in a quarter of its time: a binary search for all points
        at once, within the few words that u's cell leaves."""
        points = u + np.arange(self._size, dtype=np.float64)
        picked = tf.gather(self._firsts, tf.cast(u * CELLS, tf.int32))
        for stride in 1 << np.arange(self._halvings, dtype=np.int32)[::-1]:
            is_short = tf.gather(self._ends, picked + (stride - 1)) < points
            picked += tf.cast(is_short, tf.int32) * stride
        picked = tf.cast(picked, tf.int64)
        return Draw(picked, tf.gather(self._log_q, picked))

    def draw_with(self, ids: Tensor, u: Scalar, key: Scalar) -> Draw:
        """The distinct `ids` are certain too, and all other probabilities shrink to make room.
        They take at most half of the free places, for which a hash of the key and the word chooses."""
        free = self._size - len(self._certain)
        wanted = tf.gather(ids, tf.where(tf.gather(self._widths, ids))[:, 0])
        most = tf.minimum(tf.size(wanted), free // 2)
        chosen = tf.math.top_k(tf.cast(keyed_hash(key, wanted), tf.int64), most, sorted=False)
        wanted = -tf.math.top_k(-tf.gather(wanted, chosen.indices), most).values

        # Pick as if the wanted words were cut out of the line, and then step over the cuts.
        cut_before = tf.cumsum(tf.concat([[0], tf.gather(self._widths, wanted)], 0))
        cuts = tf.gather(self._width_ends, wanted) - cut_before[1:]
        count = tf.cast(free - most, tf.float64)
        apart = tf.cast(self._width_ends[-1] - cut_before[-1], tf.float64) / count
        points = tf.cast((tf.range(count) + u) * apart, tf.int64)
        points += tf.gather(cut_before, tf.searchsorted(cuts, points, "right"))
        picked = tf.searchsorted(self._width_ends, points, "right", tf.int64)

        log_q = tf.math.log(tf.cast(tf.gather(self._widths, picked), tf.float64) / apart)
        log_q = tf.pad(tf.cast(log_q, tf.float32), [[len(self._certain) + most, 0]])
        return Draw(tf.concat([self._certain, wanted, picked], 0), log_q)


# XLA compiles each shape anew, so what varies in size is padded to one *bucket size* for the whole run.


SURVEYED_STEPS = 48
"""A run's bucket size is judged from this many."""
MARGIN = 5
"""Standard deviations above the mean size."""
GROWTHS = 100
"""They take the least bucket beyond any tensor's size."""


def bucket_for(sizes: Sequence[int]) -> int:
    """Enough for nearly any size that comes about as these did."""
    return round_up(max(1, *sizes, int(np.mean(sizes) + MARGIN * np.std(sizes))), 8)


def bucket_sizes(usual: int) -> NDArray[np.int64]:
    """The sizes to pad to. For the rare batch that needs more, the bucket grows by quarters."""
    sizes = [usual]
    for _ in range(GROWTHS):
        sizes.append(round_up(sizes[-1] + sizes[-1] // 4 + 1, 8))
    return np.array(sizes)


def _least(sizes: Tensor, needed: Tensor) -> Tensor:
    return tf.gather(sizes, tf.searchsorted(sizes, tf.reshape(needed, [1])))


def padded(values: Tensor, sizes: Tensor, filler: int) -> Tensor:
    size = tf.size(values, tf.int64)
    return tf.concat([values, tf.fill(_least(sizes, size) - size, np.int64(filler))], 0)


def cluster_members(inside: Tensor, sizes: Tensor) -> Tensor:
    """`[rows, bucket size]`: where each row of `inside` is true, padded with the rows' length."""
    rows, length = tf.unstack(tf.shape(inside, tf.int64))
    row, place = tf.unstack(tf.where(inside), 2, axis=1)
    longest = tf.reduce_max(tf.reduce_sum(tf.cast(inside, tf.int64), 1))
    return tf.raw_ops.RaggedTensorToTensor(
        shape=tf.concat([[rows], _least(sizes, longest)], 0),
        values=place,
        default_value=length,
        row_partition_tensors=[rows, row],
        row_partition_types=["FIRST_DIM_SIZE", "VALUE_ROWIDS"],
    )


def distinct(ids: Tensor, vocab_size: int) -> Tensor:
    """In rising order, those of the flat `ids` that are in the vocabulary. `tf.unique` does not sort
    them, and is slower on a large batch."""
    # Given a vector in place of one row, the op would fill bins for each core.
    marks = tf.raw_ops.DenseBincount(
        input=tf.expand_dims(ids, 0),
        size=tf.constant(vocab_size, ids.dtype),
        weights=tf.zeros([0], tf.int32),
        binary_output=True,
    )
    return tf.reshape(tf.where(tf.cast(tf.reshape(marks, [-1]), tf.bool)), [-1])


def indices_in(touched: Tensor, ids: Tensor) -> Tensor:
    """Of `ids` of any shape, among the rising `touched`."""
    found = tf.searchsorted(touched, tf.reshape(ids, [-1]), out_type=tf.int64)
    return tf.reshape(found, tf.shape(ids))


def split_at_eos(inputs: Tensor, eos: int) -> Lines[Tensor]:
    """A window cut at the ends of lines, for `data.sentences`.

    The state is reset before each end-of-line is read. cuDNN cannot reset it in the middle of a row, but it
    takes rows of unequal length. So each line becomes a row of its own.

    `inputs` are [microbatches, T, B]."""
    parts, time, rows = tf.unstack(tf.shape(inputs, tf.int64))
    now = tf.range(time)[:, None]
    is_end = tf.equal(inputs, eos)
    begins = tf.cast(is_end | tf.equal(now, 0), tf.int64)
    # Lines are numbered by their first tokens, in order of time.
    numbers = tf.reshape(tf.cumsum(tf.reshape(begins, [parts, -1]), 1) - 1, [parts, time, rows])

    # Read row by row, each token's line is the one that began last.
    by_row = tf.transpose(begins, [0, 2, 1])
    latest = tf.reshape(tf.cumsum(tf.reshape(by_row, [-1])) - 1, [parts, rows, time])
    microbatch, row, first = tf.unstack(tf.where(by_row), 3, axis=1)
    facts = tf.stack([first, tf.gather_nd(numbers, tf.stack([microbatch, first, row], 1))], 1)
    first, numbers = tf.unstack(tf.gather(facts, tf.transpose(latest, [0, 2, 1])), 2, axis=3)

    # At least one padding line of one token. TensorFlow decides at its first call whether cuDNN
    # may meet unequal lengths, so they must be unequal even in a window with no end of line.
    lengths = tf.raw_ops.DenseBincount(
        input=tf.reshape(numbers, [parts, -1]),
        size=tf.reduce_max(numbers) + 2,
        weights=tf.zeros([0], tf.int32),
    )
    keep = tf.cast(~is_end, tf.float32)
    return Lines(keep, tf.stack([now - first, numbers], -1), tf.maximum(lengths, 1))


# A language model's batches: a window of the training ids for each row.


BLOCK = 16


class StepSpec(NamedTuple):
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
        ids = tf.gather(self.ids, positions, batch_dims=2)
        return tf.transpose(tf.cast(ids, tf.int64), [0, 2, 1])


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
        self._ids = MappedIds(ids)
        self._blocks = MappedIds(ids[: len(ids) - len(ids) % BLOCK].reshape(-1, BLOCK))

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


class WindowPipeline(Pipeline[StepSpec]):
    def __init__(
        self,
        config: Config,
        layout: Layout,
        ids: Ids,
        counts: NDArray[np.int64],
        eos: int,
        replicas: int,
        augmented: Callable[[Ids], Ids] = lambda ids: ids,
    ) -> None:
        """`ids` are the training text, and `counts` say how often each id is in it. `augmented` may give
        several versions of it, end to end, which the epochs read in turn."""
        self.config = config
        self.layout = layout
        self.eos = eos
        self.sharding = Sharding.of(config, replicas)
        self.windows = Windows(len(ids), self.sharding.global_batch, config)
        self.steps_per_epoch = self.windows.steps_per_epoch
        self.tokens_per_row = float(config.bptt)
        self._ring = Ring(augmented(ids[: self.windows.tokens]))
        if layout.num_sampled:
            self._head = cast(SampledSoftmax, HEAD.of(config.model))
            with tf.device(HOST):
                self._sampler = Sampler(counts, layout.num_sampled, self._head.sampling_power)

    def step_spec(self, step: int) -> StepSpec:
        carries = np.float32(self.windows.carries_state(step))
        return StepSpec(*self.windows.at(step), *step_draws(self.config, step), carries)

    def shape_at(self, step: int) -> int:
        return self.windows.at(step)[1]

    def share_of_tokens(self, shape: int) -> float:
        return shape / self.config.bptt

    def builder(self, replicas: Sequence[int]) -> Callable[[StepSpec], list[HostWindows]]:
        times = np.array(self.windows.times)
        all_buckets = self._buckets
        # The touched words are those of all replicas, so that each can work them out alone. To mark
        # them is all that a process does with the others' rows.
        read = list(range(self.sharding.replicas) if self.layout.num_sampled else replicas)
        rows = self.sharding.rows[read]

        def build(step_spec: StepSpec) -> list[HostWindows]:
            sizes = tf.gather(all_buckets, tf.searchsorted(times, step_spec.time[None])[0])
            blocks = self._ring.read(tf.gather(step_spec.starts, rows), step_spec.time + 1)
            sample = None
            if self.layout.num_sampled:
                sample = self._sample(blocks, step_spec.time, step_spec.u, step_spec.key)
                touched = padded(sample.touched, sizes[0], self.layout.vocab_size)
                sample = sample._replace(touched=touched)
            by_replica = dict(zip(read, map(Blocks, *map(tf.unstack, blocks)), strict=True))
            batches = []
            for own in map(by_replica.__getitem__, replicas):
                members, lines = self._indices(own, step_spec.time, sizes)
                shared = step_spec.key, step_spec.carries_state, sample
                batches.append(HostWindows(own, members, lines, *shared))
            return batches

        return build

    def _sample(self, blocks: Blocks, time: Scalar, u: Scalar, key: Scalar) -> Sample[Tensor]:
        """Without padding, and with the negatives as ids."""
        words = self.layout.vocab_size
        ids = tf.bitcast(blocks.ids, tf.int32)
        # What lies outside the windows gets an id that is not counted.
        places = tf.range(tf.shape(ids, tf.int64)[-1]) - np.arange(BLOCK)[:, None]
        floors = tf.where((places >= 0) & (places <= time), 0, words)
        ids = tf.reshape(tf.maximum(tf.gather(floors, blocks.offsets), ids), [-1])
        if self._head.batch_negatives:
            negatives, log_q = self._sampler.draw_with(distinct(ids, words), u, key)
        else:
            negatives, log_q = self._sampler.draw(u)
        touched = distinct(tf.concat([ids, tf.cast(negatives, tf.int32)], 0), words)
        return Sample(touched, negatives, log_q)

    def _indices(
        self, blocks: Blocks, time: Scalar, sizes: Tensor
    ) -> tuple[tuple[Tensor, ...], Lines[Tensor] | None]:
        """`Microbatch.members` and `lines`, whose sizes a device could not work out without a wait."""
        ids = blocks.windows(time + 1)
        targets = tf.reshape(ids[:, 1:], [self.sharding.microbatches, -1])
        clusters = enumerate(self.layout.tail)
        members = tuple(cluster_members(each.holds(targets), sizes[i]) for i, each in clusters)
        return members, split_at_eos(ids[:, :-1], self.eos) if self.config.data.sentences else None

    def expanded(self, batch: HostWindows, replica: int, shape: int) -> Batch[Tensor]:
        rows = self.sharding.rows[replica]
        weights = self.sharding.weights(replica)
        ids = batch.blocks.windows(shape + 1)
        ids = tf.ensure_shape(ids, [len(rows), shape + 1, rows.shape[1]])
        inputs = ids[:, :-1]
        microbatch = Microbatch(
            inputs,
            ids[:, 1:],
            tf.constant(rows),
            members=tuple(tf.ensure_shape(x, [len(rows), None]) for x in batch.members),
            row_weights=None if weights is None else tf.constant(weights),
        )
        if batch.lines:
            shapes = inputs.shape, [*inputs.shape, 2], [len(rows), None]
            lines = Lines(*map(tf.ensure_shape, batch.lines, shapes))
            microbatch = microbatch._replace(lines=lines)
        if sample := batch.sample:
            places = indices_in(sample.touched, ids)
            size = [self.layout.num_sampled]
            microbatch = microbatch._replace(targets=places[:, 1:], touched_inputs=places[:, :-1])
            negatives = indices_in(sample.touched, tf.ensure_shape(sample.negatives, size))
            sample = Sample(sample.touched, negatives, tf.ensure_shape(sample.log_q, size))
        return Batch(microbatch, batch.dropout_key, batch.carries_state, sample)

    @functools.cached_property
    def _buckets(self) -> NDArray[np.int64]:
        """For each window length: the sizes to which the touched words are padded, or each cluster's
        members."""
        with tf.device(HOST):
            surveys = [self._survey(time) for time in self.windows.times]
        return np.array([[bucket_sizes(bucket_for(x)) for x in s] for s in surveys])

    def _survey(self, time: int) -> list[list[int]]:
        """The sizes of each of those, in windows from evenly spaced places."""
        if not (self.layout.num_sampled or self.layout.tail):
            return []
        length = tf.constant(time, tf.int64)
        places = (x[self.sharding.rows] for x in self.windows.survey(SURVEYED_STEPS))
        read = (self._ring.read(tf.constant(np.concatenate(x)), length + 1) for x in places)
        if self.layout.tail:
            targets = np.array([blocks.windows(time + 1).numpy()[:, 1:] for blocks in read])
            targets = targets.reshape(-1, time * self.sharding.microbatch_rows)
            return [cluster.holds(targets).sum(1).tolist() for cluster in self.layout.tail]
        random = np.random.default_rng(0)
        sizes = []
        for key, blocks in enumerate(read):
            draws = tf.constant(uniform(random), tf.float64), tf.constant(key, tf.int64)
            sizes.append(self._sample(blocks, length, *draws).touched.shape[0])
        return [sizes]
