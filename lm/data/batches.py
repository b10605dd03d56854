"""What a batch holds, and the tf.data pipeline that brings it from the host to its replica."""

from __future__ import annotations

import time
from abc import ABC, abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from functools import cached_property
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.text.tokenizer import Ids
from lm.util.framework import silence_onednn, tf
from lm.util.tensors import Array, Lines, Tensor, map_leaves, traced

# What one replica reads in one step.
#
# Shapes: T is the window's length, and B is `batch_size_per_gpu`. A classifier's rows are whole texts
# in W windows: where a language model has [T, B] it has [W, T, B], and its targets are [B] classes.


class Sample(NamedTuple, Generic[Array]):
    """The sampled softmax's draw; a classifier's has no negatives. It is the same on every replica."""

    touched: Array
    """The distinct ids of the global batch and the negatives, padded with the padding id, which is one
    past the vocabulary. The step holds only these words' vectors, in this order."""
    negatives: Array
    """[num_sampled] indices into `touched`."""
    log_q: Array
    """[num_sampled] each negative's log inclusion probability, which corrects its logit."""


class Microbatch(NamedTuple, Generic[Array]):
    """The rows of one forward and backward pass."""

    inputs: Array
    """[T, B] ids."""
    targets: Array
    """[T, B] ids; with a sample, indices into its `touched`."""
    global_rows: Array
    """[B] the rows' numbers in the global batch, which seed their dropout."""
    touched_inputs: Array | None = None
    """[T, B] with a sample, the inputs as indices into its `touched`."""
    members: tuple[Array, ...] = ()
    """For each adaptive cluster, the tokens whose target is in it, as indices into the flattened
    targets, padded with T x B."""
    lines: Lines[Array] | None = None
    tokens_left: Array | None = None
    """A classifier's [W, T, B]: 1 at a text's last token, 2 before it, and below 1 in padding."""
    row_weights: Array | None = None
    """[B] 0 for a padding row, else 1. None if the global batch needs no padding."""


class Batch(NamedTuple, Generic[Array]):
    microbatches: Microbatch[Array]
    """`iter_size` of them, stacked on a first axis."""
    dropout_key: Array
    carries_state: Array
    """1 if each row's window follows on from its last one, else 0."""
    sample: Sample[Array] | None = None

    @property
    def touched(self) -> Array | None:
        return self.sample.touched if self.sample else None


@dataclass(frozen=True)
class Sharding:
    """Which rows of the global batch each replica takes, and in how many microbatches.

    All microbatches are equally large. Where that leaves slots over, *padding rows* fill them: copies of the
    first rows, whose weight is zero."""

    global_batch: int
    replicas: int
    microbatches: int
    microbatch_rows: int

    @staticmethod
    def of(config: Config, replicas: int) -> Sharding:
        most = config.batch_size_per_gpu
        size = config.global_batch_size
        if not size:
            return Sharding(replicas * config.iter_size * most, replicas, config.iter_size, most)
        microbatches = -(-size // (replicas * most))
        return Sharding(size, replicas, microbatches, -(-size // (replicas * microbatches)))

    @cached_property
    def _slots(self) -> NDArray[np.int64]:
        shape = self.replicas, self.microbatches, self.microbatch_rows
        return np.arange(np.prod(shape)).reshape(shape)

    @cached_property
    def rows(self) -> NDArray[np.int64]:
        """`[replicas, microbatches, microbatch_rows]` numbers in the global batch."""
        return self._slots % self.global_batch

    @property
    def padding(self) -> int:
        return self._slots.size - self.global_batch

    def weights(self, replica: int) -> NDArray[np.float32] | None:
        """`Microbatch.row_weights`, for all of this replica's microbatches."""
        is_real = self._slots[replica] < self.global_batch
        return np.asarray(is_real, np.float32) if self.padding else None

    def __str__(self) -> str:
        padding = f", and {self.padding} in all are padding" if self.padding else ""
        return f"each replica takes {self.microbatches} x {self.microbatch_rows} rows{padding}"


class Packed(NamedTuple):
    """Many tensors as one, so that they reach a device in one copy."""

    words: Tensor
    """The float32 tensors, and the bits of the unsigned and int64 ones as uint32. It is float32, for
    which a GPU has every kernel."""
    header: Tensor
    """int32: each tensor's offset, size and shape, and then the values of the int32 ones. It stays
    on the host, which is where a GPU's ops read int32."""


def _leaves(nest: Any) -> list[Any]:
    return [x for x in tf.nest.flatten(nest) if x is not None]


def pack(nest: Any) -> Packed:
    """In the tf.data pipeline. Integers must fit in 32 bits, and come back as int64."""
    words: list[Tensor] = []
    on_the_host: list[Tensor] = []
    header = []
    offsets = {True: 0, False: 0}
    for x in _leaves(nest):
        flat = tf.reshape(x, [-1])
        stays = x.dtype == tf.int32
        if stays:
            on_the_host.append(flat)
        elif x.dtype == tf.float32:
            words.append(flat)
        else:
            words.append(tf.bitcast(tf.cast(flat, tf.uint32), tf.float32))
        header += [tf.stack([offsets[stays], tf.size(x)]), tf.shape(x)]
        offsets[stays] += tf.size(x)
    return Packed(tf.concat(words, 0), tf.concat(header + on_the_host, 0))


def unpack(packed: Packed, specs: Any) -> Any:
    """On the current device. `specs` is the nest that was packed, with a `TensorSpec` for each tensor."""
    sizes = [size for x in _leaves(specs) for size in (1, 1, x.shape.rank)]
    *described, on_the_host = tf.split(packed.header, [*sizes, -1])
    header = iter(described)
    integers = tf.cast(tf.bitcast(packed.words, tf.uint32), tf.int64)
    others = {tf.float32: packed.words, tf.int32: on_the_host}

    def leaf(spec: tf.TensorSpec) -> Tensor:
        offset, size, shape = next(header), next(header), next(header)
        flat = tf.slice(others.get(spec.dtype, integers), offset, size)
        return tf.ensure_shape(tf.reshape(flat, shape), spec.shape)

    return map_leaves(leaf, specs)


def copy_together(arrays: Sequence[NDArray[Any]]) -> list[Tensor]:
    """NumPy's integers, as int64 tensors on the current device. Those whose sizes are multiples of 8
    stay in the memory of the copy."""
    flat = tf.constant(np.concatenate([x.ravel() for x in arrays], dtype=np.int64))
    starts = np.cumsum([0] + [x.size for x in arrays]).tolist()
    pairs = zip(starts, arrays, strict=False)
    return [tf.reshape(tf.slice(flat, [start], [x.size]), x.shape) for start, x in pairs]


# The shape of a pipeline: a table with a few numbers for each step, and a `map` over its rows.
#
# The table holds all random draws, and does not depend on the text. The `map` is made of
# TensorFlow's own ops, and does all that touches the text. So a resume needs no iterator's state,
# and no process needs to know what another has read.
#
# An element holds several steps, packed into one tensor for each replica: see `feed`.


HOST = "/CPU:0"
"""A dataset that is made under a GPU's scope is copied there, which TensorFlow cannot do."""
TABLE_STEPS, TABLE_NUMBERS = 4096, 1 << 21
"""The most in one table. A longer run is a chain of datasets."""
STEPS_PER_COPY = 8
THREADS = 2
"""Each builds whole steps."""
ALIGNMENT = 64
"""TensorFlow aborts on memory that starts elsewhere. A mapped file starts on a page."""
Spec = TypeVar("Spec", bound=tuple[Any, ...])
ControlsAt = Callable[[int], Sequence[float]]
"""For a step: the numbers that travel with its batch, such as the learning rate."""


class HostBatch(Protocol):
    """A replica's batch as the host makes it: a nest of tensors, without what the device can derive."""

    @property
    def touched(self) -> Tensor | None: ...


class Pipeline(ABC, Generic[Spec]):
    sharding: Sharding
    steps_per_epoch: int
    tokens_per_row: float
    """In a usual step."""

    @abstractmethod
    def step_spec(self, step: int) -> Spec:
        """The step's row of the table."""

    @abstractmethod
    def builder(self, replicas: Sequence[int]) -> Callable[[Spec], Sequence[HostBatch]]:
        """What the `map` runs: from a row of the table to a batch for each of these replicas."""

    @abstractmethod
    def shape_at(self, step: int) -> Any:
        """The same for all steps that one traced graph serves."""

    @abstractmethod
    def expanded(self, batch: Any, replica: int, shape: Any) -> Batch[Tensor]:
        """On the device: the whole of a `HostBatch`, with the sizes that `shape` fixes."""

    def share_of_tokens(self, shape: Any) -> float:
        """A batch's size, as a multiple of the usual. The learning rate follows it."""
        return 1.0

    def batches(
        self, steps: Sequence[int], replicas: Sequence[int]
    ) -> Iterator[tuple[Batch[Tensor], ...]]:
        """As the step would see them, for a reader outside it."""
        loader = Loader(self, replicas)
        for chunk in loader.chunks(steps, lambda _: [0]):
            for i, shape in enumerate(chunk.shapes):
                packed = (Packed(each.words[i], each.header[i]) for each in chunk.packed)
                yield tuple(loader.unpacked(each, k, shape)[0] for k, each in enumerate(packed))

    def at(self, step: int, replicas: Sequence[int] = (0,)) -> tuple[Batch[Tensor], ...]:
        return next(self.batches([step], replicas))


class Chunk(NamedTuple):
    """Up to `STEPS_PER_COPY` steps, in the host's memory."""

    shapes: list[Any]
    touched: list[int]
    """How many words each step holds, or 0 if it has no sample."""
    packed: tuple[Packed, ...]
    """For each replica, with the steps on a first axis."""


class Loader:
    """A pipeline as tf.data runs it, for some replicas. Its `map` is traced once."""

    def __init__(self, pipeline: Pipeline[Any], replicas: Sequence[int]) -> None:
        self.pipeline = pipeline
        self.replicas = replicas
        silence_onednn(tf.int64)
        self._build = pipeline.builder(replicas)
        self._map = traced(self._packed)
        self._specs: Any = None

    def _packed(self, step_spec: Any, controls: Tensor) -> tuple[Tensor, tuple[Packed, ...]]:
        batches = self._build(step_spec)
        self._specs = map_leaves(lambda x: tf.TensorSpec(x.shape, x.dtype), (batches[0], controls))
        touched = batches[0].touched
        size = tf.constant(0) if touched is None else tf.size(touched)
        return size, tuple(pack((batch, controls)) for batch in batches)

    def unpacked(self, packed: Packed, index: int, shape: Any) -> tuple[Batch[Tensor], Tensor]:
        """One step's batch and controls for `replicas[index]`, on the current device."""
        batch, controls = unpack(packed, self._specs)
        return self.pipeline.expanded(batch, self.replicas[index], shape), controls

    def dataset(
        self, steps: Sequence[int], controls_at: ControlsAt
    ) -> tuple[tf.data.Dataset, list[Any]]:
        """And each step's shape."""
        pipeline = self.pipeline
        rows = [(pipeline.step_spec(x), controls_at(x), pipeline.shape_at(x)) for x in steps]
        step_specs, controls, shapes = zip(*rows, strict=True)
        table = type(step_specs[0])(*map(np.array, zip(*step_specs, strict=True)))
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False  # Slow, for no gain.
        # The step's own kernels need the cores, and these small ops would queue behind them.
        options.threading.private_threadpool_size = THREADS
        options.threading.max_intra_op_parallelism = 1
        with tf.device(HOST):
            dataset = tf.data.Dataset.from_tensor_slices((table, np.array(controls, np.float32)))
            dataset = dataset.map(self._map, THREADS).padded_batch(STEPS_PER_COPY).prefetch(1)
            return dataset.with_options(options), list(shapes)

    def chunks(self, steps: Sequence[int], controls_at: ControlsAt) -> Iterator[Chunk]:
        size = max(1, min(TABLE_STEPS, TABLE_NUMBERS // self.pipeline.sharding.global_batch))
        for first in range(0, len(steps), size):
            dataset, shapes = self.dataset(steps[first : first + size], controls_at)
            with tf.device(HOST):
                iterator = iter(dataset)
            try:
                for number, (touched, packed) in enumerate(iterator):
                    own = shapes[number * STEPS_PER_COPY : (number + 1) * STEPS_PER_COPY]
                    yield Chunk(own, touched.numpy().tolist(), packed)
            finally:
                del iterator, dataset  # They must end while the corpus is mapped: see `MappedIds`.


class MappedIds:
    """A memory-mapped corpus that TensorFlow's ops read where it lies.

    The ids lie in a variable, because each iterator copies the constants that it uses."""

    def __init__(self, ids: Ids) -> None:
        self.size = len(ids)
        with tf.device(HOST):
            # Freeing the NumPy buffer needs the GIL. Holding the tensor here keeps that
            # from falling to one of the iterator's threads, for which Python may be waiting.
            self._tensor = tf.constant(ids) if ids.ctypes.data % ALIGNMENT else _shared(ids)
            self._variable = tf.Variable(self._tensor, trainable=False)

    def take(self, positions: Tensor, dtype: tf.DType) -> Tensor:
        # A gather from the variable itself would make it copy its content.
        return tf.cast(tf.gather(self._variable.read_value(), positions), dtype)


def _shared(ids: Ids) -> Tensor:
    """TensorFlow reads only DLPack's first version, in which nothing can be marked read-only."""
    interface = ids.__array_interface__ | {"data": (ids.ctypes.data, False)}
    alias = np.asarray(SimpleNamespace(__array_interface__=interface, owner=ids))
    return tf.experimental.dlpack.from_dlpack(alias.__dlpack__())


# Input goes from the host to its devices in a background thread, ahead of the work that needs it.
#
# TensorFlow starts a copy to a GPU only when all that is queued there has run, and blocks until it is
# done. So a copy carries several steps, and is asked for while the steps before them are still to be
# queued. tf.data's own `prefetch_to_device` would bring a dataset's handle to the device.


AHEAD = 2
"""Copies that are made or under way."""
T = TypeVar("T")


class StepInput(NamedTuple):
    packed: tuple[Packed, ...]
    """For each of this process's replicas: its batch and the step's controls, on its device."""
    shape: Any
    touched: int
    """How many words the step holds, or 0 if it has no sample."""
    data_wait: float = 0.0
    """Seconds that the caller waited for tf.data. A wait for a copy is one for the device."""


def _read_ahead(items: Iterator[T]) -> Iterator[T]:
    with ThreadPoolExecutor(1) as thread:
        ahead = deque(thread.submit(next, items, None) for _ in range(AHEAD))
        while (item := ahead.popleft().result()) is not None:
            ahead.append(thread.submit(next, items, None))
            yield item


def _copied(steps: Packed, device: str) -> list[Packed]:
    with tf.device(device):
        words = tf.unstack(steps.words)
    with tf.device(HOST):
        return list(map(Packed, words, tf.unstack(steps.header)))


def feed(
    loader: Loader, devices: Sequence[str], steps: Sequence[int], controls_at: ControlsAt
) -> Iterator[StepInput]:
    """`devices` are those of the loader's replicas."""
    with ThreadPoolExecutor(len(devices)) as threads:  # Or each copy would wait for the last.

        def send(chunk: Chunk) -> tuple[float, list[StepInput]]:
            built = time.perf_counter()
            by_step = zip(*threads.map(_copied, chunk.packed, devices), strict=True)
            return built, list(map(StepInput, by_step, chunk.shapes, chunk.touched))

        asked = time.perf_counter()
        for built, (first, *others) in _read_ahead(map(send, loader.chunks(steps, controls_at))):
            yield first._replace(data_wait=max(0.0, built - asked))
            yield from others
            asked = time.perf_counter()


def feed_arrays(
    items: Iterator[T], arrays_of: Callable[[T], Sequence[NDArray[Any]]]
) -> Iterator[tuple[T, list[Tensor]]]:
    """For evaluation: each item, with its integer arrays on the current device."""
    device = tf.zeros([0]).device

    def send(item: T) -> tuple[T, list[Tensor]]:
        with tf.device(device):
            return item, copy_together(arrays_of(item))

    return _read_ahead(map(send, items))
