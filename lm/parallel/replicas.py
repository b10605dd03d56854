"""The replica interface, and the watchdog on its collectives."""

import json
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any, NamedTuple, TypeVar

import numpy as np
from numpy.typing import NDArray

from lm.storage import explain
from lm.util.errors import EXIT_PEER_LOST, UserError
from lm.util.framework import tf
from lm.util.tensors import Params


class Watchdog:
    """End a process that is stuck in a collective, where no exception can reach it."""

    def __init__(self) -> None:
        self._last_beat = time.monotonic()

    def heartbeat(self) -> None:
        self._last_beat = time.monotonic()

    @contextmanager
    def armed(self, seconds: float, message: str) -> Iterator[None]:
        """Exit with `message` if `seconds` pass without a heartbeat."""
        done = threading.Event()

        def watch() -> None:
            while not done.wait(min(1.0, seconds / 4)):
                if time.monotonic() - self._last_beat > seconds:
                    print(f"Error: {message}", file=sys.stderr, flush=True)
                    os._exit(EXIT_PEER_LOST)

        self.heartbeat()
        threading.Thread(target=watch, daemon=True).start()
        try:
            yield
        finally:
            done.set()


T = TypeVar("T")
Arrays = dict[str, NDArray[Any]]
PIECE_WORDS = 1 << 22
"""A broadcast goes in pieces of 32 MB, so that the watchdog sees progress and no message is huge."""


class AllReduce(NamedTuple):
    """A group of all-reduces in a traced step."""

    tensors: list[tf.Tensor]
    number: int
    """Among the step's groups."""
    queued: tf.Tensor | None
    """An int32 zero on the host, which exists once this process's replicas have all queued the group."""

    def queued_before(self, x: tf.Tensor) -> tf.Tensor:
        """`x`, for work that is to run beside the sum. NCCL starts only after all that was queued
        before it, and the host would queue the whole backward pass in less time than one layer takes.

        A control dependency would not do: between devices it waits for the stream to run dry."""
        whole = tf.slice(x, [self.queued] * x.shape.rank, [-1] * x.shape.rank)
        return tf.ensure_shape(whole, x.shape)


class Replicas:
    """The replica interface. As it stands it is one device; a backend overrides `run` and the collectives."""

    name = "one device"
    is_elastic = False
    """Whether the job goes on when ranks come and go."""
    serial_all_reduces = True
    """Whether an all-reduce is queued only when the one before it has ended. TensorFlow's collectives
    between hosts must start in one order. Within a host, it launches NCCL from a thread of its own,
    and a sum that this is late for would also wait for the next one's input."""

    def __init__(self, devices: Sequence[str], rank: int = 0, processes: int = 1) -> None:
        self.devices = list(devices)
        self.rank = rank
        self.processes = processes
        self.count = len(devices) * processes
        self.local = range(rank * len(devices), (rank + 1) * len(devices))
        """This process's replicas, by their numbers among all."""
        self.gpu = "GPU" in self.devices[0]
        self.is_chief = rank == 0
        self.watchdog = Watchdog()
        if self.count > 1:
            with tf.device("/CPU:0"):
                self._zero = tf.Variable(0, trainable=False)
                """TensorFlow would fold a constant away, and with it the order of the ops."""

    def run(self, function: Callable[[int], T]) -> list[T]:
        """Call `function(i)` on each `devices[i]`."""
        with tf.device(self.devices[0]):
            return [function(0)]

    def must_regroup(self) -> bool:
        """Whether this process has heard that ranks are to join or leave."""
        return False

    def _all_reduce(self, flat: tf.Tensor, name: str) -> tf.Tensor:
        """Within `run`: the sum over all replicas. `name` is the same on every rank, whatever each
        has traced."""
        return flat

    def _of_local_replicas(self, x: tf.Tensor) -> Sequence[tf.Tensor]:
        """Within `run`: each one's `x`."""
        return [x]

    def _sum_processes(self, values: NDArray[Any]) -> NDArray[Any]:
        """On the host: the sum over processes of float64 values."""
        return values

    def _gather_processes(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """On the host: every process's `rows`, concatenated in order of rank."""
        return rows

    def _broadcast_words(self, words: NDArray[np.int64]) -> NDArray[np.int64]:
        """On the host: the chief's `words`. The others pass as many."""
        return words

    def sum(self, tensors: Sequence[tf.Tensor], previous: AllReduce | None = None) -> AllReduce:
        """Within `run`: each tensor's sum over all replicas, in one all-reduce for each dtype.
        `previous` is the step's last such group.

        Fusing here, and not by a backend's timing, fixes the order of additions.
        """
        sums = list(tensors)
        number = previous.number + 1 if previous else 0
        if self.count == 1:
            return AllReduce(sums, number, None)
        earlier = previous.tensors if previous else []
        queued = self._zero.read_value()
        for dtype in dict.fromkeys(tensor.dtype for tensor in tensors):
            fused = {i: tensor for i, tensor in enumerate(tensors) if tensor.dtype == dtype}
            flat = tf.concat([tf.reshape(tensor, [-1]) for tensor in fused.values()], 0)
            with tf.control_dependencies(earlier if self.serial_all_reduces else []):
                flat = tf.raw_ops.Snapshot(input=flat)  # An identity that is not optimised away.
            summed = self._all_reduce(flat, f"sum_{number}_{dtype.name}")
            earlier = [summed]
            # One thread runs that op's two readers before any of theirs.
            queued = tf.minimum(queued, tf.raw_ops.Size(input=flat))
            # A split into eight or more would copy their addresses to the device.
            start = 0
            for i, tensor in fused.items():
                part = tf.slice(summed, [start], [tf.size(tensor)])
                sums[i] = tf.ensure_shape(tf.reshape(part, tf.shape(tensor)), tensor.shape)
                start += tf.size(tensor)
        return AllReduce(sums, number, tf.add_n(self._of_local_replicas(queued)))

    def host_sum(self, values: Any) -> NDArray[np.float64]:
        """On the host: the sum over processes."""
        self.watchdog.heartbeat()
        return self._sum_processes(np.array(values, np.float64, ndmin=1))

    def gather(self, rows: NDArray[np.float32]) -> NDArray[np.float32]:
        """Every process's `rows`, concatenated in order of rank."""
        self.watchdog.heartbeat()
        return self._gather_processes(rows)

    def _broadcast(self, array: NDArray[Any]) -> NDArray[Any]:
        """The chief's array, of any dtype: it travels as int64, which every backend takes."""
        if self.processes == 1:
            return array
        words = np.zeros(-(-array.nbytes // 8), np.int64)
        content = words.view(np.uint8)[: array.nbytes].view(array.dtype).reshape(array.shape)
        content[...] = array
        for start in range(0, len(words), PIECE_WORDS):
            self.watchdog.heartbeat()
            piece = words[start : start + PIECE_WORDS]
            piece[:] = self._broadcast_words(piece)
        return content

    def from_chief(self, function: Callable[[], Any]) -> Any:
        """Call `function` on the chief alone. All get its JSON result, or its UserError."""
        if self.processes == 1:
            return function()
        message = b""
        if self.is_chief:
            try:
                message = json.dumps({"result": function()}).encode()
            except (UserError, OSError) as error:
                cause = explain(error) if isinstance(error, OSError) else str(error)
                message = json.dumps({"error": cause}).encode()
        size = int(self.host_sum(len(message))[0])
        content = np.frombuffer(message or bytes(size), np.uint8)
        reply = json.loads(self._broadcast(content).tobytes())
        if "error" in reply:
            raise UserError(reply["error"])
        return reply["result"]

    def broadcast(self, arrays: Arrays) -> Arrays:
        """The chief's arrays."""
        kinds = self.from_chief(lambda: {k: [v.shape, v.dtype.str] for k, v in arrays.items()})
        return {
            name: self._broadcast(arrays[name] if self.is_chief else np.zeros(shape, dtype))
            for name, (shape, dtype) in kinds.items()
        }


def replicate(weights: Mapping[str, Any], replicas: Replicas) -> list[Params]:
    copies = []
    for device in replicas.devices:
        with tf.device(device):
            copies.append(Params({name: tf.identity(value) for name, value in weights.items()}))
    return copies


def summed_over_replicas(
    replicas: Replicas, share: Callable[[int], NDArray[np.float64]]
) -> NDArray[np.float64]:
    """`share(i)` is called for each `replicas.devices[i]`, in parallel."""

    def on_its_device(index: int) -> NDArray[np.float64]:
        with tf.device(replicas.devices[index]):
            return share(index)

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(on_its_device, index) for index in range(1, len(replicas.devices))]
        return replicas.host_sum(on_its_device(0) + sum(other.result() for other in others))
