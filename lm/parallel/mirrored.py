"""MirroredStrategy in one process, and MultiWorkerMirroredStrategy across several.

The strategy runs the replicas and sums between them. Each replica owns plain variables, which all
apply the same update to the same sums; mirrored variables would sum a second time.
"""

import functools
import itertools
import socket
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config.settings import ClusterSettings
from lm.parallel import launch
from lm.parallel.replicas import Replicas, T
from lm.util.framework import tf

HOST_GROUP = 1 << 20  # Far from the small keys that the strategy gives its own groups.


def _let_loops_run_side_by_side(graph: tf.Graph) -> None:
    """A loop that calls cuDNN counts as stateful, and `tf.function` runs such ops in the order in which
    they were traced. Each replica's microbatches would then wait for the last replica's."""
    for op in graph.get_operations():
        if op.type == "While" and all(x.dtype != tf.resource for x in op.inputs):
            graph.experimental_acd_manager.run_independently(op)


class _OnStrategy(Replicas):
    strategy: tf.distribute.Strategy

    def run(self, function: Callable[[int], T]) -> list[T]:
        indices = self.strategy.experimental_distribute_values_from_function(
            lambda context: context.replica_id_in_sync_group % len(self.devices)
        )
        on_replica = tf.autograph.experimental.do_not_convert(lambda i: function(i))
        results = self.strategy.run(on_replica, (indices,))
        _let_loops_run_side_by_side(tf.compat.v1.get_default_graph())
        return list(self.strategy.experimental_local_results(results))

    def _all_reduce(self, flat: tf.Tensor, name: str) -> tf.Tensor:
        return tf.distribute.get_replica_context().all_reduce("SUM", flat)

    def _of_local_replicas(self, x: tf.Tensor) -> Sequence[tf.Tensor]:
        def merge(strategy: tf.distribute.Strategy, each: Any) -> Sequence[tf.Tensor]:
            return strategy.experimental_local_results(each)

        merge = tf.autograph.experimental.do_not_convert(merge)
        return tf.distribute.get_replica_context().merge_call(merge, (x,))


class Mirrored(_OnStrategy):
    name = "MirroredStrategy"

    def __init__(self, devices: Sequence[str], cluster: ClusterSettings) -> None:
        super().__init__(devices)
        nccl = self.gpu and cluster.reduction == "nccl"
        # Not AddN, whose order is not fixed: see `framework.load`.
        in_order = tf.distribute.ReductionToOneDevice(
            None, functools.partial(functools.reduce, tf.add)
        )
        # Our sums are packed already.
        reduction = tf.distribute.NcclAllReduce(num_packs=0) if nccl else in_order
        self.strategy = tf.distribute.MirroredStrategy(devices, reduction)


def _meet(rank: int, processes: int) -> None:
    """Wait until every worker has started. TensorFlow would wait for an hour while holding the
    GIL, where our watchdog cannot end it. They meet at the first one's address, and then free it."""
    cluster = tf.distribute.cluster_resolver.TFConfigClusterResolver().cluster_spec()
    host, _, port = cluster.task_address(min(cluster.jobs), 0).rpartition(":")  # chief < worker
    if rank:
        with launch.connect(host.strip("[]"), int(port)) as first, suppress(ConnectionError):
            first.recv(1)
        return
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    with socket.create_server(("", int(port)), family=family) as server:
        others = [server.accept()[0] for _ in range(processes - 1)]
    for other in others:
        other.close()


class MultiWorker(_OnStrategy):
    name = "MultiWorkerMirroredStrategy"

    def __init__(self, rank: int, processes: int, gpu: bool, cluster: ClusterSettings) -> None:
        _meet(rank, processes)
        kinds = tf.distribute.experimental.CommunicationImplementation
        kind = kinds.NCCL if gpu and cluster.reduction == "nccl" else kinds.RING
        options = tf.distribute.experimental.CommunicationOptions(implementation=kind)
        self.strategy = tf.distribute.MultiWorkerMirroredStrategy(communication_options=options)
        super().__init__(self.strategy.extended.worker_devices, rank, processes)
        self._instances = itertools.count(HOST_GROUP)

    def _on_host(self, collective: Callable[..., tf.Tensor], **arguments: Any) -> NDArray[Any]:
        group = {"group_size": self.processes, "group_key": HOST_GROUP}
        with tf.device("/CPU:0"):
            return collective(**group, instance_key=next(self._instances), **arguments).numpy()

    def _sum_processes(self, values: NDArray[Any]) -> NDArray[Any]:
        reduce = tf.raw_ops.CollectiveReduceV2
        return self._on_host(reduce, input=values, ordering_token=[], merge_op="Add", final_op="Id")

    def _gather_processes(self, rows: NDArray[Any]) -> NDArray[Any]:
        # TensorFlow orders a group's members in its own way, so each sends its rank as well.
        ranks, shares = (
            self._on_host(tf.raw_ops.CollectiveGatherV2, input=each, ordering_token=[])
            for each in (np.array([self.rank]), rows[None])
        )
        return np.concatenate(shares[np.argsort(ranks)])

    def _broadcast_words(self, words: NDArray[Any]) -> NDArray[Any]:
        if self.is_chief:
            return self._on_host(tf.raw_ops.CollectiveBcastSendV2, input=words)
        return self._on_host(tf.raw_ops.CollectiveBcastRecvV2, shape=words.shape, T=tf.int64)
