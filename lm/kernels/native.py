"""The LSTM and the softmax as the C++ ops in cpp/, for training on a CPU.

Their tensors are all float32. For bfloat16 they round each product's operands as they pack them.
"""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from lm.kernels.builds import Variant, loaded
from lm.kernels.softmax import HeadResult, Tokens, bias_of
from lm.model.heads import Cluster
from lm.model.network import Masks
from lm.model.spec import Layer
from lm.util.framework import tf
from lm.util.machine import own_cores
from lm.util.tensors import Activations, F, LayerState, Params, Tensor, f32

WORK_A_THREAD = 1 << 19
"""Multiplications between two meetings of the threads. With fewer, another thread does not pay."""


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
        return function(
            *inputs,
            threads=max(1, min(self.threads, work // WORK_A_THREAD)),
            in_bfloat16=dtype == tf.bfloat16,
        )


def _shaped(results: Any, *like: Tensor) -> list[Tensor]:
    """The ops leave their shapes open."""
    return [tf.ensure_shape(x, each.shape) for x, each in zip(results, like, strict=False)]


@dataclass(frozen=True)
class NativeLSTM:
    library: Library

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        (time, rows, _) = x.shape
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
        losses, d_hidden, d_table, d_bias = _shaped(
            self.library("softmax", work, hidden.dtype, *inputs), targets, hidden, table, bias
        )
        gradients = Params({cluster.table: d_table, cluster.bias: d_bias})
        return HeadResult(losses, tf.cast(d_hidden, hidden.dtype), gradients)
