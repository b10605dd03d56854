"""The tf.data pipeline. It is built and read on the host, and only tensors reach a device."""

from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from lm.batches.builder import SHARED, Batches, HostBatch
from lm.distribute.replicas import Replicas
from lm.model.ops import Weights
from lm.runtime import tf

AHEAD = 2
TIMED = ("inputs", "targets", "input_slots", "target_slots", "keep", "places")


def specs(example: HostBatch, time: int) -> dict[str, tf.TensorSpec]:
    """A batch's types. What can vary in size leaves that axis open."""
    found = {}
    for name, value in example.items():
        shape: list[int | None] = list(value.shape)
        if name in TIMED:
            shape[1] = time
        elif name in ("block", "lengths") or name.startswith("cluster"):
            shape[name != "block"] = None
        found[name] = tf.TensorSpec(shape, value.dtype)
    return found


def _dataset(batches: Batches, local: Sequence[int], steps: Sequence[int]) -> tf.data.Dataset:
    """For each step, what the replicas share, and then each one's own entries."""
    shared = [name for name in batches.example if name in SHARED]
    groups = [shared] + [[name for name in batches.example if name not in SHARED]] * len(local)

    def arrays(index: Any) -> list[Any]:
        built = batches.at(steps[index], local)
        parts = zip([built[0], *built], groups, strict=True)
        return [batch[name] for batch, names in parts for name in names]

    def tensors(index: tf.Tensor) -> tuple[Weights, ...]:
        dtypes = [batches.example[name].dtype for names in groups for name in names]
        values = iter(tf.numpy_function(arrays, [index], dtypes))
        return tuple({name: next(values) for name in names} for names in groups)

    options = tf.data.Options()
    options.autotune.enabled = False
    options.experimental_optimization.apply_default_optimizations = False
    return (
        tf.data.Dataset.range(len(steps))
        .map(tf.autograph.experimental.do_not_convert(tensors))
        .with_options(options)
    )


def feed(
    batches: Batches, replicas: Replicas, steps: Sequence[int]
) -> Iterator[tuple[Weights, ...]]:
    """For each step, a batch for each local replica, already on its device.

    The prefetching thread is ours. tf.data's own can deadlock: an iterator's destructor holds
    Python's lock while it waits for a thread that needs the lock to build a batch.
    """
    with tf.device("/CPU:0"):
        iterator = iter(_dataset(batches, replicas.local, steps))

    def on_device(batch: Weights, device: str) -> Weights:
        if device.endswith(("/CPU:0", ":CPU:0")):
            return batch
        with tf.device(device):
            return {name: tf.identity(value) for name, value in batch.items()}

    def fetch() -> tuple[Weights, ...]:
        shared, *own = next(iterator)
        return tuple(map(on_device, (shared | batch for batch in own), replicas.devices))

    with ThreadPoolExecutor(1) as thread:
        ahead = deque(thread.submit(fetch) for _ in range(min(AHEAD, len(steps))))
        for index in range(len(steps)):
            if index + AHEAD < len(steps):
                ahead.append(thread.submit(fetch))
            yield ahead.popleft().result()
