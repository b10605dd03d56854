"""Horovod: one replica in each process. Only its tensor collectives are used."""

import functools
import importlib
import math
import os
import threading
from typing import Any

from numpy.typing import NDArray

from lm.config import Config
from lm.parallel import devices, launch, slurm
from lm.parallel.replicas import Replicas, Watchdog
from lm.util.console import warn
from lm.util.errors import UserError
from lm.util.framework import tf

MPI_VARIABLES = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK")


class _HostChanges(threading.Event):
    def on_hosts_updated(self, *_: object) -> None:
        self.set()


@functools.cache
def _host_changes() -> _HostChanges:
    """horovodrun tells rank 0 when its list of hosts changes.

    `hvd.elastic.run` is not used: it knows a lost rank by the op's name in the error, and it would
    keep the state in its own way.
    """
    manager = importlib.import_module("horovod.common.elastic").notification_manager
    manager.init()
    manager.register_listener(changes := _HostChanges())
    return changes


def leave(config: Config) -> None:
    """The next `Horovod` waits for all ranks that are then in the job, and gets a new rank."""
    with Watchdog().armed(2 * config.cluster.timeout, "Horovod did not shut down to regroup."):
        importlib.import_module("horovod.tensorflow").shutdown()


class Horovod(Replicas):
    name = "Horovod"

    def __init__(self, config: Config) -> None:
        try:
            self.hvd = hvd = importlib.import_module("horovod.tensorflow")
        except (ImportError, tf.errors.OpError) as error:
            raise UserError(
                f"Horovod does not load with this TensorFlow ({error}). Build it again with "
                "`make horovod`, or `lstm-lm-horovod` from an installed package."
            ) from None
        env = os.environ
        by_mpi = any(name in env for name in MPI_VARIABLES)
        if "HOROVOD_RANK" not in env:
            if by_mpi and hvd.mpi_built():
                pass
            elif slurm.is_a_task():
                slurm.set_up_gloo()
            elif by_mpi:
                raise UserError(
                    "This Horovod was built without MPI. Launch with `horovodrun --gloo`, or "
                    "install MPI's headers and run `make horovod` again."
                )
            else:  # Alone, MPI would start a daemon for nothing.
                env.update(HOROVOD_CONTROLLER="gloo", HOROVOD_CPU_OPERATIONS="gloo")
                env.setdefault("HOROVOD_GLOO_IFACE", slurm.interface_toward("127.0.0.1"))
        self.is_elastic = launch.is_elastic(config)
        # Gloo's own limit is 30 seconds. Ours comes first, with a clearer message.
        margin = 0 if self.is_elastic else 30
        env["HOROVOD_GLOO_TIMEOUT_SECONDS"] = str(math.ceil(config.cluster.timeout) + margin)
        # Its coordinator orders the sums, and each that waited for the last would miss a cycle. But
        # what it fuses depends on timing, and so would the order of additions. With fusion off it
        # crashes when it starts a second time, so an elastic job gives it one sum at a time.
        self.serial_all_reduces = self.is_elastic
        if not self.is_elastic:
            env["HOROVOD_FUSION_THRESHOLD"] = "0"
        env.setdefault("HOROVOD_LOG_LEVEL", "fatal")
        if config.device == "cpu" or not tf.config.list_physical_devices("GPU"):
            # Horovod polls each millisecond, which takes an eighth of a core that has work to do.
            env.setdefault("HOROVOD_CYCLE_TIME", "10")
        if self.is_elastic:
            _host_changes().clear()
        try:
            hvd.init()
        except ValueError:
            raise UserError(
                "Horovod could not connect this process to the others. In an elastic job, that is "
                "how one ends whose host has left the list. HOROVOD_LOG_LEVEL=error shows the cause."
            ) from None
        own = devices.for_local_rank(config, hvd.local_rank(), hvd.local_size())
        super().__init__(own, hvd.rank(), hvd.size())
        self.name = f"Horovod over {'MPI' if hvd.mpi_enabled() else 'Gloo'}"
        if self.gpu and self.processes > 1 and self.is_chief and not hvd.nccl_built():
            warn(
                "This Horovod has no NCCL, so the GPUs will exchange gradients through host "
                "memory, which is slow. Build it with `lstm-lm-horovod --gpu=yes`."
            )

    def must_regroup(self) -> bool:
        return self.is_elastic and _host_changes().is_set()

    def _all_reduce(self, flat: tf.Tensor, name: str) -> tf.Tensor:
        return self.hvd.allreduce(flat, op=self.hvd.Sum, name=name)

    def _on_host(self, collective: str, values: NDArray[Any], **options: Any) -> NDArray[Any]:
        with tf.device("/CPU:0"):
            function = getattr(self.hvd, collective)
            return function(tf.constant(values), name=collective, **options).numpy()

    def _sum_processes(self, values: NDArray[Any]) -> NDArray[Any]:
        return self._on_host("allreduce", values, op=self.hvd.Sum)

    def _gather_processes(self, rows: NDArray[Any]) -> NDArray[Any]:
        return self._on_host("allgather", rows)

    def _broadcast_words(self, words: NDArray[Any]) -> NDArray[Any]:
        return self._on_host("broadcast", words, root_rank=0)
