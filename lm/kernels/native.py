"""The LSTM and the softmax as the C++ ops in cpp/, for training on a CPU.

Their tensors are all float32. For bfloat16 they round each product's operands as they pack them.
"""

import functools
import hashlib
import os
import shlex
import shutil
import subprocess
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from lm import places
from lm.kernels.softmax import HeadResult, Tokens, bias_of
from lm.model.heads import Cluster
from lm.model.network import Masks
from lm.model.spec import Layer
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.machine import cpu_instructions, own_cores, system
from lm.util.tensors import Activations, F, LayerState, Params, Tensor, f32

WORK_PER_THREAD = 1 << 19
"""Multiplications between two meetings of the threads. With fewer, another thread does not pay."""
SOURCES = Path(__file__).with_name("cpp")
OPTIONS = ["-std=c++17", "-O2", "-ffp-contract=fast", "-shared", "-fPIC", "-fvisibility=hidden"]


class Variant(NamedTuple):
    """A build for one set of CPU instructions. It is kept in the user's cache."""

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


def cpu_threads() -> int:
    """As many as TensorFlow is told to take, or else one for each core that is ours."""
    given = tf.config.threading.get_intra_op_parallelism_threads()
    given = given or int(os.environ.get("TF_NUM_INTRAOP_THREADS") or 0)
    return given if given > 0 else own_cores()


@dataclass(frozen=True)
class Library:
    variant: Variant
    path: Path
    threads: int

    def __call__(self, op: str, work: int, dtype: tf.DType, *inputs: Tensor) -> Any:
        function = getattr(loaded(str(self.path)), f"lm_{op}_{self.variant.name}")
        threads = max(1, min(self.threads, work // WORK_PER_THREAD))
        return function(*inputs, threads=threads, in_bfloat16=dtype == tf.bfloat16)


def _shaped(results: Any, *like: Tensor) -> list[Tensor]:
    """The ops leave their shapes open."""
    return [tf.ensure_shape(x, each.shape) for x, each in zip(results, like, strict=False)]


@dataclass(frozen=True)
class NativeLSTM:
    library: Library

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        time, rows, _ = x.shape
        none = tf.zeros([0])
        dtype = x.dtype
        keep = f32(masks.lines.keep) if masks.lines else none
        fixed = [*state, keep, none if masks.candidate is None else masks.candidate]
        work = rows * 4 * layer.units**2

        @tf.custom_gradient
        def recur(x: Tensor, kernel: Tensor, recurrent: Tensor, bias: Tensor) -> Any:
            inputs = [x, kernel, recurrent, *fixed]
            saved = self.library("forward", work, dtype, *map(tf.stop_gradient, [*inputs, bias]))
            h, c = (tf.ensure_shape(each, [time, rows, layer.units]) for each in saved[:2])

            def gradient(d_h: Tensor, *_: Tensor) -> list[Tensor]:
                results = self.library("backward", work, dtype, *inputs, *saved, d_h)
                return _shaped(results, x, kernel, recurrent, bias)

            return (h, h[-1], c[-1]), gradient

        y, h, c = recur(f32(x), p["kernel"], p["recurrent"], p["bias"])
        return tf.cast(y, dtype), (h, c)


@dataclass(frozen=True)
class NativeSoftmax:
    library: Library

    def prepared(self, function: F) -> F:
        return function

    def full(self, cluster: Cluster, params: Params, tokens: Tokens) -> HeadResult:
        return self.sampled(cluster, params, tokens, tf.zeros([0], tf.int32), tf.zeros([0]))

    def sampled(
        self,
        cluster: Cluster,
        params: Params,
        tokens: Tokens,
        negatives: Tensor,
        log_q: Tensor,
    ) -> HeadResult:
        hidden = tokens.hidden
        table = params[cluster.table]
        bias = bias_of(params, cluster)
        targets, negatives = tf.cast(tokens.targets, tf.int32), tf.cast(negatives, tf.int32)
        work = 64 * (negatives.shape[0] or table.shape[0]) * table.shape[1]
        inputs = f32(hidden), table, bias, targets, tokens.weights, negatives, log_q
        results = self.library("softmax", work, hidden.dtype, *inputs)
        losses, d_hidden, d_table, d_bias = _shaped(results, targets, hidden, table, bias)
        gradients = Params({cluster.table: d_table, cluster.bias: d_bias})
        return HeadResult(losses, tf.cast(d_hidden, hidden.dtype), gradients)
