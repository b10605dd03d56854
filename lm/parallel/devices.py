"""Choose this process's devices, and refuse when they are not there."""

import ctypes
import math
import os
from collections.abc import Sequence
from typing import NamedTuple

from lm.config import Config
from lm.parallel import launch, slurm
from lm.util.console import warn
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.machine import own_cores

A100 = (8, 0)
HOPPER_CUDA = 12050
"""The CUDA version of driver 555. TensorFlow has most kernels for compute capability 9.0 and later
only as PTX 8.5, which an older driver cannot compile."""
MIN_GPU_ROWS = 64
"""With fewer at once, a time step is bound by reading the recurrent matrix and by its launches. This is
an estimate, which `benchmarks.stablehlo.rows` can check on a real GPU."""


def _cpus(count: int) -> list[str]:
    try:
        tf.config.set_visible_devices([], "GPU")
        if count > 1:
            logical = [tf.config.LogicalDeviceConfiguration()] * count
            cpu = tf.config.list_physical_devices("CPU")[0]
            tf.config.set_logical_device_configuration(cpu, logical)
    except RuntimeError:  # TensorFlow has already run something, which fixes its devices.
        if len(tf.config.list_logical_devices("CPU")) < count:
            raise UserError(
                f"TensorFlow has already started here with fewer than {count} logical CPUs. "
                "Train in a new process."
            ) from None
    return [f"/CPU:{i}" for i in range(count)]


def _driver_cuda() -> int:
    """The CUDA version that the loaded driver supports, which `cuda-compat` raises."""
    version = ctypes.c_int()
    ctypes.CDLL("libcuda.so.1").cuDriverGetVersion(ctypes.byref(version))
    return version.value


def _check_compilable(gpu: "tf.config.PhysicalDevice") -> None:
    """TensorFlow 2.22 is built with CUDA 12.5, which has no code for GPUs after Hopper. It makes an
    exception for 12.0, and on the others XLA aborts the process. No flag changes that."""
    details = tf.config.experimental.get_device_details(gpu)
    major, minor = details.get("compute_capability", (0, 0))
    if major >= 10 and (major, minor) != (12, 0):
        raise UserError(
            f"TensorFlow {tf.__version__} cannot compile for compute capability {major}.{minor} "
            f"({details.get('device_name')}), so use a GPU of 6.0 to 9.0 or 12.0, or add --device=cpu."
        )
    if major >= 9 and (cuda := _driver_cuda()) < HOPPER_CUDA:
        raise UserError(
            f"On compute capability {major}.{minor} ({details.get('device_name')}), TensorFlow needs "
            f"NVIDIA driver 555 or later (CUDA 12.5), and this driver has CUDA {cuda // 1000}."
            f"{cuda % 1000 // 10}. Upgrade it, or put NVIDIA's cuda-compat libraries of 12.5 or later "
            "on LD_LIBRARY_PATH."
        )


def _gpus(ids: Sequence[int]) -> list[str]:
    found = tf.config.list_physical_devices("GPU")
    if not found:
        raise UserError(
            "GPUs were asked for, but TensorFlow finds none. Check the driver and "
            "CUDA_VISIBLE_DEVICES, and install the `cuda` extra. To use CPUs, add --device=cpu."
        )
    if max(ids) >= len(found):
        raise UserError(
            f"This run needs {max(ids) + 1} GPUs, but TensorFlow finds {len(found)}. Lower "
            "--num_gpus or the processes on this host, or check --gpu_ids and CUDA_VISIBLE_DEVICES."
        )
    for i in ids:
        _check_compilable(found[i])
    try:
        tf.config.set_visible_devices([found[i] for i in ids], "GPU")
    except RuntimeError:
        ids = [tf.config.get_visible_devices("GPU").index(found[i]) for i in ids]
        return [f"/GPU:{i}" for i in ids]
    return [f"/GPU:{i}" for i in range(len(ids))]


def _on_gpus(config: Config, asked: bool) -> bool:
    if config.device != "auto":
        return config.device == "gpu"
    if asked or tf.config.list_physical_devices("GPU"):
        return True
    if os.environ.get("CUDA_VISIBLE_DEVICES", "") not in ("", "-1"):
        warn("CUDA_VISIBLE_DEVICES is set, but TensorFlow finds no GPU; using the CPU.")
    return False


def for_process(config: Config) -> list[str]:
    if not _on_gpus(config, asked=bool(config.num_gpus or config.gpu_ids)):
        return _cpus(config.num_gpus or len(config.gpu_ids or [0]))
    count = config.num_gpus or len(tf.config.list_physical_devices("GPU"))
    return _gpus(config.gpu_ids or range(count))


def for_local_rank(config: Config, local_rank: int, local_size: int) -> list[str]:
    """Under Horovod, where num_gpus has no say."""
    if not _on_gpus(config, asked=bool(config.gpu_ids)):
        return _cpus(1)
    if slurm.is_a_task() and local_size > 1 == len(tf.config.list_physical_devices("GPU")):
        raise UserError(
            f"Slurm shows each of this node's {local_size} ranks one GPU, and NCCL must see them all: "
            f"it would lose NVLink, or fail. Ask for --gpus-per-node={local_size}, without "
            "--gpus-per-task or --gpu-bind."
        )
    if config.gpu_ids and local_rank >= len(config.gpu_ids):
        raise UserError("This host has more ranks than gpu_ids. Give an id for each rank.")
    return _gpus([config.gpu_ids[local_rank] if config.gpu_ids else local_rank])


class Hardware(NamedTuple):
    """A job's devices, as far as that can be told before any is used."""

    replicas: int
    compute_capability: tuple[int, int] | None
    """None for CPUs."""
    cores: int
    """Of all its processes."""


def survey(config: Config) -> Hardware:
    """GPUs that are asked for but not at hand, as in a plan, are taken for A100s. The size of an
    elastic job changes, so it counts as one process."""
    processes = 1 if launch.is_elastic(config) else launch.processes()
    asked = config.num_gpus or len(config.gpu_ids or ())
    found = tf.config.list_physical_devices("GPU") if config.device != "cpu" else []
    capability = None
    if found:
        details = tf.config.experimental.get_device_details(found[0])
        capability = details.get("compute_capability", A100)
    elif config.device == "gpu" or (asked and config.device == "auto"):
        capability = A100
    local = 1 if config.use_horovod else asked or len(found) or 1
    return Hardware(processes * local, capability, processes * own_cores())


def describe(device: str) -> str:
    spec = tf.DeviceSpec.from_string(device)
    name = f"{spec.device_type}:{spec.device_index}"
    if spec.device_type != "GPU":
        return name
    physical = tf.config.get_visible_devices("GPU")[spec.device_index]
    return f"{name} ({tf.config.experimental.get_device_details(physical).get('device_name')})"


def capacity(device: str) -> int | None:
    """The bytes that TensorFlow may use of a GPU. Only a session tells."""
    if "GPU" not in device:
        return None
    with tf.Graph().as_default(), tf.compat.v1.Session() as session:
        found = (x for x in session.list_devices() if x.name.endswith(device.removeprefix("/")))
        return next((x.memory_limit_bytes for x in found), None)


def flops_to_time(device: str) -> float:
    """The most arithmetic in a step that is only timed. A step meant for GPUs would take a CPU minutes."""
    return math.inf if "GPU" in device else 2e11


def min_rows(config: Config, device: str | None) -> int:
    """That use a device well. None stands for the config's devices, where they are not at hand."""
    on_gpus = "GPU" in device if device else config.device != "cpu"
    return MIN_GPU_ROWS if on_gpus else 1


def peak_memory(devices: Sequence[str]) -> dict[str, float]:
    """`peak_gpu_gib` of the fullest of these; nothing on CPUs."""
    peaks = [tf.config.experimental.get_memory_info(x)["peak"] for x in devices if "GPU" in x]
    return {"peak_gpu_gib": max(peaks) / 2**30} if peaks else {}
