"""The C++ kernels' builds: one for each set of CPU instructions, kept in the user's cache."""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from pathlib import Path
from typing import NamedTuple

from lm import places
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.machine import cpu_instructions, system

SOURCES = Path(__file__).with_name("cpp")
OPTIONS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-fvisibility=hidden"]


class Variant(NamedTuple):
    name: str
    needs: frozenset[str]
    """As /proc/cpuinfo names them."""
    options: str

    @property
    def suffix(self) -> str:
        """Of its ops' names."""
        return self.name.title().replace("_", "")


def _variant(name: str, needs: str, options: str) -> Variant:
    return Variant(name, frozenset(needs.split()), options)


_AVX512 = "-mavx512f -mfma"
VARIANTS = [
    _variant("amx_bf16", "avx512f amx_bf16", f"{_AVX512} -mamx-tile -mamx-bf16 -DWITH_AMX"),
    _variant("avx512_bf16", "avx512f avx512_bf16", f"{_AVX512} -mavx512bf16"),
    _variant("avx512", "avx512f", _AVX512),
    _variant("avx2", "avx2 fma", "-mavx2 -mfma"),
    _variant("baseline", "", ""),
]
"""The fastest first."""


def runnable() -> list[Variant]:
    return [each for each in VARIANTS if each.needs <= cpu_instructions()]


def path_of(variant: Variant) -> Path:
    """New sources, another TensorFlow or another system need a new build."""
    recipe = repr((variant.options, OPTIONS, tf.__version__, system())).encode()
    sources = b"".join(each.read_bytes() for each in sorted(SOURCES.iterdir()))
    name = f"{variant.name}-{hashlib.sha256(recipe + sources).hexdigest()[:16]}.so"
    return places.cache_folder() / "kernels" / name


loaded = functools.cache(tf.load_op_library)


def loads(path: Path) -> bool:
    try:
        return path.exists() and bool(loaded(str(path)))
    except tf.errors.OpError:
        return False


def built() -> Variant | None:
    return next((each for each in runnable() if loads(path_of(each))), None)


def compiler() -> list[str]:
    words = shlex.split(os.environ.get("CXX") or "c++")
    if not shutil.which(words[0]):
        raise UserError(
            f"The kernels need a C++ compiler, and `{words[0]}` is not on PATH. "
            "Install it (on Debian and Ubuntu: apt-get install g++)."
        )
    return words


def compile_to(path: Path, variant: Variant) -> None:
    words = [*compiler(), *OPTIONS, *shlex.split(variant.options), f'-DVARIANT="{variant.suffix}"']
    words += [str(SOURCES / "ops.cc"), "-o", str(path), "-pthread"]
    words += [*tf.sysconfig.get_compile_flags(), *tf.sysconfig.get_link_flags()]
    done = subprocess.run(words, capture_output=True, text=True, errors="replace")
    if done.returncode:
        raise UserError(f"The {variant.name} kernels do not compile:\n{done.stderr[:3000]}")
