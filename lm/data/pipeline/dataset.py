"""The shape of a pipeline: a table with a few numbers for each step, and a `map` over its rows.

The table holds all that is left to chance, and does not depend on the text. The `map` is made of
TensorFlow's own ops, and does all that touches the text. So a resume needs no iterator's state,
and no process needs to know what another has read.

An element holds several steps, packed into one tensor for each replica: see `feed`.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from types import SimpleNamespace
from typing import Any, Generic, NamedTuple, Protocol, TypeVar

import numpy as np

from lm.data.pipeline.batch import Batch
from lm.data.pipeline.packing import Packed, pack, unpack
from lm.data.pipeline.sharding import Sharding
from lm.data.text.tokenizer import Ids
from lm.framework import tf, use_up_notices
from lm.tensors import Tensor, map_leaves, traced

HOST = "/CPU:0"
"""A dataset that is made under a GPU's scope is copied there, which TensorFlow cannot do."""
TABLE_STEPS, TABLE_NUMBERS = 4096, 1 << 21
"""The most in one table. A longer run is a chain of datasets."""
STEPS_A_COPY = 8
THREADS = 2
"""Each builds whole steps."""
ALIGNMENT = 64
"""TensorFlow aborts on memory that starts elsewhere. A mapped file starts on a page."""
Order = TypeVar("Order", bound=tuple[Any, ...])
ControlsAt = Callable[[int], Sequence[float]]
"""For a step: the numbers that travel with its batch, such as the learning rate."""


class HostBatch(Protocol):
    """A replica's batch as the host makes it: a nest of tensors, without what the device can derive."""

    @property
    def touched(self) -> Tensor | None: ...


class Pipeline(ABC, Generic[Order]):
    sharding: Sharding
    steps_per_epoch: int
    tokens_a_row: float
    """In a usual step."""

    @abstractmethod
    def order(self, step: int) -> Order:
        """The step's row of the table."""

    @abstractmethod
    def builder(self, replicas: Sequence[int]) -> Callable[[Order], Sequence[HostBatch]]:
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
    """Up to `STEPS_A_COPY` steps, in the host's memory."""

    shapes: list[Any]
    touched: list[int]
    """How many words each step holds, or 0 if it has no sample."""
    packed: tuple[Packed, ...]
    """For each replica, with the steps on a first axis."""


class Loader:
    """A pipeline as tf.data runs it, for some replicas. Its `map` is traced once."""

    def __init__(self, pipeline: Pipeline[Any], replicas: Sequence[int]) -> None:
        self.pipeline, self.replicas = pipeline, replicas
        self._build = pipeline.builder(replicas)
        self._map = traced(self._packed)
        self._specs: Any = None

    def _packed(self, order: Any, controls: Tensor) -> tuple[Tensor, tuple[Packed, ...]]:
        batches = self._build(order)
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
        rows = [(pipeline.order(x), controls_at(x), pipeline.shape_at(x)) for x in steps]
        orders, controls, shapes = zip(*rows, strict=True)
        table = type(orders[0])(*map(np.array, zip(*orders, strict=True)))
        options = tf.data.Options()
        options.autotune.enabled = False
        options.experimental_optimization.apply_default_optimizations = False  # Slow, for no gain.
        # The step's own kernels need the cores, and these small ops would queue behind them.
        options.threading.private_threadpool_size = THREADS
        options.threading.max_intra_op_parallelism = 1
        with tf.device(HOST):
            dataset = tf.data.Dataset.from_tensor_slices((table, np.array(controls, np.float32)))
            dataset = dataset.map(self._map, THREADS).padded_batch(STEPS_A_COPY).prefetch(1)
            return dataset.with_options(options), list(shapes)

    def chunks(self, steps: Sequence[int], controls_at: ControlsAt) -> Iterator[Chunk]:
        use_up_notices(tf.int64)
        size = max(1, min(TABLE_STEPS, TABLE_NUMBERS // self.pipeline.sharding.global_batch))
        for first in range(0, len(steps), size):
            dataset, shapes = self.dataset(steps[first : first + size], controls_at)
            with tf.device(HOST):
                iterator = iter(dataset)
            try:
                for number, (touched, packed) in enumerate(iterator):
                    own = shapes[number * STEPS_A_COPY : (number + 1) * STEPS_A_COPY]
                    yield Chunk(own, touched.numpy().tolist(), packed)
            finally:
                del iterator, dataset  # They must end while the corpus is mapped: see `Mapped`.


class Mapped:
    """A memory-mapped corpus that TensorFlow's ops read where it lies.

    The ids lie in a variable, because each iterator copies the constants that it uses."""

    def __init__(self, ids: Ids) -> None:
        self.size = len(ids)
        with tf.device(HOST):
            # To let go of NumPy's memory takes Python's lock. Holding the tensor here keeps that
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
