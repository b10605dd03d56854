"""Two ways to run a softmax head (`model.heads.base.HeadKernel`)."""

import functools
import importlib
from dataclasses import dataclass
from typing import cast

from lm.model.ops import F, compiled, f32
from lm.model.types import Tensor
from lm.runtime import tf

_compiled_once = functools.cache(compiled)


def barrier(x: Tensor) -> Tensor:
    """XLA moves no work across this."""
    xla = importlib.import_module("tensorflow.compiler.tf2xla.python.xla")
    return xla.optimization_barrier(x)[0]


@dataclass(frozen=True)
class WholeInXla:
    def prepared(self, function: F) -> F:
        return cast(F, _compiled_once(function))

    def table_gradient(self, d_logits: Tensor, hidden: Tensor) -> Tensor:
        # The barriers keep the transpositions out of the product: on a CPU, one with a transposed
        # left operand runs at half speed.
        return f32(tf.transpose(barrier(barrier(tf.transpose(hidden)) @ d_logits)))


@dataclass(frozen=True)
class ProductsOutsideXla:
    """For float32 on a CPU, where oneDNN is faster. The work between the products is compiled."""

    def prepared(self, function: F) -> F:
        return function

    def table_gradient(self, d_logits: Tensor, hidden: Tensor) -> Tensor:
        return tf.matmul(d_logits, hidden, transpose_a=True)
