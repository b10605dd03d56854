"""What this machine offers: its cores, its CPU's instructions, and the packages that are installed."""

import functools
import importlib.util
import math
import os
import platform
import re
import sys
from contextlib import suppress
from pathlib import Path

from lm.util.errors import UserError

CGROUPS, OWN_CGROUPS = Path("/sys/fs/cgroup"), Path("/proc/self/cgroup")
RANKS_HERE = ("HOROVOD_LOCAL_SIZE", "OMPI_COMM_WORLD_LOCAL_SIZE", "MPI_LOCALNRANKS")


def _quota() -> float:
    """A container's limit, which the affinity mask does not show. Any group above ours may set it."""
    least = math.inf
    own = OWN_CGROUPS.read_text() if OWN_CGROUPS.exists() else ""
    for kinds, group in re.findall(r"(?m)^\d+:(|.*\bcpu\b.*?):/(.*)$", own):
        names = ["cpu.cfs_quota_us", "cpu.cfs_period_us"] if kinds else ["cpu.max"]
        for folder in (Path(group), *Path(group).parents):
            with suppress(OSError, ValueError):  # Without a limit, it says "max" or -1.
                text = " ".join((CGROUPS / kinds / folder / name).read_text() for name in names)
                allowed, period = map(int, text.split())
                least = min(least, allowed / period) if allowed > 0 else least
    return least


def slurm_tasks_by_node() -> list[int]:
    """Slurm writes 2, 2 and 1 as "2(x2),1"."""
    found = re.findall(r"(\d+)(?:\(x(\d+)\))?", os.environ.get("SLURM_STEP_TASKS_PER_NODE", ""))
    return [int(tasks) for tasks, times in found for _ in range(int(times or 1))]


def _ranks_here() -> int:
    by_slurm = slurm_tasks_by_node()[int(os.environ.get("SLURM_NODEID", 0)) :][:1]
    return max(1, *by_slurm, *(int(os.environ.get(name) or 1) for name in RANKS_HERE))


def own_cores() -> int:
    """The host's ranks share what their launcher has, and each keeps within its own affinity mask."""
    own = shared = os.cpu_count() or 1
    if sys.platform == "linux":
        own = shared = len(mask := os.sched_getaffinity(0))
        with suppress(OSError):
            shared = len(mask | os.sched_getaffinity(os.getppid()))
    return max(1, min(own, math.ceil(min(shared, _quota())) // _ranks_here()))


@functools.cache
def cpu_instructions() -> frozenset[str]:
    """As Linux names them. What is built for one CPU may not run on another."""
    path = Path("/proc/cpuinfo")
    lines = path.read_text().splitlines() if path.exists() else []
    flags = (line.partition(":")[2] for line in lines if line.startswith(("flags", "Features")))
    return frozenset(next(flags, "").split())


def has_fast_bfloat16() -> bool:
    return bool({"avx512_bf16", "amx_bf16"} & cpu_instructions())


def system() -> tuple[str, ...]:
    """A built library needs the C and C++ libraries that it was built with, and unlike hosts may
    share a home folder."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        release = {}
    distribution = release.get("ID", ""), release.get("VERSION_ID", "")
    return platform.machine(), *platform.libc_ver(), *distribution


# Optional packages. The runtime package is this same code, installed without TensorFlow.


def installed(*modules: str) -> bool:
    return all(map(importlib.util.find_spec, modules))


def check_only_one() -> None:
    """The two packages have the same files, so removing either would break the other."""
    for folder in map(Path, filter(None, sys.path)):
        if all(any(folder.glob(f"{name}-*.dist-info")) for name in ("lstm_lm_runtime", "lstm_lm")):
            raise UserError(
                "Both lstm-lm and lstm-lm-runtime are installed, and they overwrite each other. Run "
                "`pip uninstall lstm-lm lstm-lm-runtime`, and then install one of them."
            )


def advice(what: str, extra: str) -> str:
    home = "." if installed("tensorflow") else "./runtime"
    return f"{what} needs the `{extra}` extra: pip install '{home}[{extra}]'"


def require(what: str, extra: str, *modules: str) -> None:
    if not installed(*modules):
        raise UserError(f"{advice(what, extra)}.")


def require_tensorflow(what: str) -> None:
    if not installed("tensorflow"):
        raise UserError(
            f"{what} need the full lstm-lm package, with TensorFlow. This runtime uses only "
            "the folder that --mode=export writes, such as RUN/export."
        )
