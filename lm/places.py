"""Where shipped configs and cached data are, in a checkout and in an installed package."""

import functools
import os
import platform
from pathlib import Path

import platformdirs

_PACKAGE = Path(__file__).resolve().parent
_IN_CHECKOUT = (_PACKAGE.parent / "run.py").exists() and (_PACKAGE.parent / "configs").is_dir()
SHIPPED_CONFIGS = (_PACKAGE.parent if _IN_CHECKOUT else _PACKAGE) / "configs"


def cache_folder() -> Path:
    """For what is built for this machine."""
    return platformdirs.user_cache_path("lstm-lm")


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
    return (
        platform.machine(),
        *platform.libc_ver(),
        release.get("ID", ""),
        release.get("VERSION_ID", ""),
    )


def data_folder() -> Path:
    """For downloads and prepared corpora."""
    if folder := os.environ.get("LSTM_LM_DATA"):
        return Path(folder)
    return _PACKAGE.parent / "data" if _IN_CHECKOUT else cache_folder()
