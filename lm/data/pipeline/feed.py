"""Input goes from the host to its devices in a background thread, ahead of the work that needs it.

TensorFlow starts a copy to a GPU only when all that is queued there has run, and blocks until it is
done. So a copy carries several steps, and is asked for while the steps before them are still to be
queued. tf.data's own `prefetch_to_device` would bring a dataset's handle to the device.
"""

import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple, TypeVar

from numpy.typing import NDArray

from lm.data.pipeline.dataset import HOST, Chunk, ControlsAt, Loader
from lm.data.pipeline.packing import Packed, copy_together
from lm.framework import tf
from lm.tensors import Tensor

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
