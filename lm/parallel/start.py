"""Pick the backend, prove that the replicas can talk, and watch them while they work."""

import re
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

from lm.config import Config
from lm.parallel import devices, launch
from lm.parallel.horovod import Horovod
from lm.parallel.mirrored import Mirrored, MultiWorker
from lm.parallel.replicas import Replicas, Watchdog
from lm.util import console
from lm.util.errors import OutOfMemory, PeerLost, UserError
from lm.util.framework import cause_of, tf

CONNECTION_ERRORS = (
    tf.errors.UnknownError,
    tf.errors.UnavailableError,
    tf.errors.AbortedError,
    tf.errors.CancelledError,
    tf.errors.DeadlineExceededError,
    tf.errors.FailedPreconditionError,
    tf.errors.InternalError,
)
OUT_OF_MEMORY = "Out of device memory."
FULL_DISK = "No space left|quota exceeded|File too large"
"""TensorFlow reports these as it does a lack of memory."""
SMALLER = "Lower --eval_batch_size_per_gpu."
"""Training has advice of its own."""
CONTINUE = "Run the same command with --continue_learning to go on from the last checkpoint."


def _backend(config: Config) -> Replicas:
    if config.use_horovod:
        return Horovod(config)
    local = devices.for_process(config)
    if place := launch.worker_place():
        gpu = "GPU" in local[0]
        if not gpu and len(local) > 1:
            raise UserError("With TF_CONFIG, a process on CPUs is one replica. Drop --num_gpus.")
        return MultiWorker(*place, gpu, config.cluster)
    return Mirrored(local, config.cluster) if len(local) > 1 else Replicas(local)


def _first_all_reduce(replicas: Replicas) -> None:
    started = time.monotonic()
    count = tf.function(
        lambda: replicas.run(lambda _: replicas.sum([tf.ones([])]).tensors), autograph=False
    )
    answers = int(count()[0][0])
    if answers != replicas.count:
        raise UserError(
            f"{answers} replicas answered, not {replicas.count}. Give each host as many."
        )
    console.say(f"First all-reduce over {answers} replicas: {time.monotonic() - started:.2f} s")


@contextmanager
def start(config: Config) -> Iterator[Replicas]:
    launch.check(config)
    limit = f"{config.cluster.timeout:g} s (cluster.timeout)"
    stuck = (
        f"The first all-reduce did not finish in {limit}. Check that every process started and can "
        "reach the others. Between GPUs, NCCL hangs under some IOMMU settings: try "
        "NCCL_P2P_DISABLE=1, or --cluster.reduction=copy."
    )
    # In an elastic job a stall must reach Gloo's limit first, from which the ranks can recover.
    patience = config.cluster.timeout * (2 if launch.is_elastic(config) else 1)
    with Watchdog().armed(patience, stuck):
        try:
            replicas = _backend(config)
            console.mute(not replicas.is_chief)
            if replicas.count > 1:
                _first_all_reduce(replicas)
        except CONNECTION_ERRORS as error:
            raise PeerLost(f"{stuck} ({cause_of(error)})") from None
    with ExitStack() as stack:
        stack.callback(console.mute, False)
        who = f"Rank {replicas.rank} of {replicas.processes}"
        if replicas.processes > 1:
            stalled = f"{who} made no progress for {limit}: a rank is dead or stalled. {CONTINUE}"
            stack.enter_context(replicas.watchdog.armed(patience, stalled))
        try:
            yield replicas
        except tf.errors.ResourceExhaustedError as error:
            if re.search(FULL_DISK, error.message):
                raise UserError(
                    f"A disk is full: {cause_of(error)}. Free some space, or set TMPDIR to another "
                    f"folder. {CONTINUE}"
                ) from None
            raise OutOfMemory(OUT_OF_MEMORY, SMALLER) from None
        except MemoryError:
            raise UserError(
                "Out of memory on the host. Choose a smaller model or vocabulary."
            ) from None
        except CONNECTION_ERRORS as error:
            # TensorFlow drops the cause when cuDNN's work space can't be had. That cuDNN runs at
            # all was checked at the start.
            if "Failed to call DoRnn" in error.message:
                cause = f"cuDNN failed at this size. The usual cause: {OUT_OF_MEMORY}"
                raise OutOfMemory(cause, SMALLER) from None
            if replicas.processes == 1:
                raise
            raise PeerLost(
                f"{who} lost contact with another rank. {CONTINUE} ({cause_of(error)})"
            ) from None
