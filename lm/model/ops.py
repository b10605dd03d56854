"""The few TensorFlow idioms that the model is written in."""

import importlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar, cast

from lm.runtime import tf

Weights = Mapping[str, tf.Tensor]
F = TypeVar("F", bound=Callable[..., Any])


def compiled(function: F) -> F:
    """Compile with XLA. Collectives and cuDNN cannot go inside."""
    return cast(F, tf.function(function, jit_compile=True, autograph=False))


def traced(function: F) -> F:
    """Trace to a graph of TensorFlow's own kernels, which may call compiled functions."""
    return cast(F, tf.function(function, autograph=False))


def stage(function: F) -> F:
    """Compile a cheap function, and its gradient as a second one that computes it again.

    TensorFlow's own gradient of a compiled function would save intermediate values, int32 axes and
    shapes among them. On a GPU it copies each of those to the host, and the device waits.
    """
    forward = compiled(function)

    def floats(arguments: Any) -> list[tf.Tensor]:
        return [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x) and x.dtype.is_floating]

    @compiled
    def backward(arguments: Any, upstream: Sequence[tf.Tensor]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(floats(arguments))
            outputs = tf.nest.flatten(function(*arguments))
        return tape.gradient(outputs, floats(arguments), upstream, tf.UnconnectedGradients.ZERO)

    def call(*arguments: Any) -> Any:
        @tf.custom_gradient
        def with_gradient(*_floats: tf.Tensor) -> Any:
            outputs = forward(*tf.nest.map_structure(_unwatched, arguments))
            return outputs, lambda *upstream: backward(arguments, upstream)

        return with_gradient(*floats(arguments))

    return cast(F, call)


def _unwatched(x: Any) -> Any:
    return tf.stop_gradient(x) if tf.is_tensor(x) and x.dtype.is_floating else x


def f32(tensor: tf.Tensor) -> tf.Tensor:
    return tf.cast(tensor, tf.float32)


def dense(x: tf.Tensor, kernel: tf.Tensor) -> tf.Tensor:
    """`x @ kernel` as one matrix product over all leading axes, in x's precision."""
    flat = tf.reshape(x, [-1, kernel.shape[0]]) @ tf.cast(kernel, x.dtype)
    return tf.reshape(flat, [*(x.shape[:-1] if x.shape.rank > 2 else [-1]), kernel.shape[1]])


def barrier(x: tf.Tensor) -> tf.Tensor:
    """XLA moves no work across this."""
    return importlib.import_module("tensorflow.compiler.tf2xla.python.xla").optimization_barrier(x)[
        0
    ]


def transposed_times(a: tf.Tensor, b: tf.Tensor) -> tf.Tensor:
    """a'b within XLA, for a narrow `a`. The barrier keeps the transposition out of the product: on
    a CPU, a product with a transposed left operand runs at half speed."""
    return barrier(tf.transpose(a)) @ b


def scatter_sum(values: tf.Tensor, ids: tf.Tensor, like: tf.Tensor) -> tf.Tensor:
    """The dense gradient of `gather(like, ids)`."""
    return tf.math.unsorted_segment_sum(values, ids, like.shape[0] or tf.shape(like)[0])


def lookup(table: tf.Tensor, ids: tf.Tensor) -> tf.Tensor:
    """`gather` with a dense gradient: IndexedSlices with repeated ids break norms and Adam."""

    @tf.custom_gradient
    def gather(table: tf.Tensor) -> Any:
        return tf.gather(table, ids), lambda grad: scatter_sum(grad, ids, table)

    return gather(table)


def _at(x: tf.Tensor, t: tf.Tensor) -> tf.Tensor:
    """Outside XLA a GPU's int32 tensors stay on the host, where they can be sliced but not gathered."""
    return x[t] if x.dtype == tf.int32 else tf.gather(x, t)


def scan(
    body: Callable[[Any, Any], tuple[Any, Sequence[tf.Tensor]]],
    carry: Any,
    inputs: Mapping[str, tf.Tensor],
    output_types: Sequence[tf.DType],
    reverse: bool = False,
) -> tuple[Any, list[tf.Tensor]]:
    """Run `body(carry, inputs at t) -> (carry, outputs)` along axis 0, and stack the outputs."""
    length = tf.shape(next(iter(inputs.values())))[0]

    def step(i: tf.Tensor, carry: Any, stacks: list[tf.TensorArray]) -> Any:
        t = length - 1 - i if reverse else i
        carry, outputs = body(carry, {name: _at(x, t) for name, x in inputs.items()})
        return i + 1, carry, [s.write(t, output) for s, output in zip(stacks, outputs, strict=True)]

    stacks = [tf.TensorArray(dtype, length) for dtype in output_types]
    _, carry, stacks = tf.while_loop(
        lambda i, *_: i < length, step, (0, carry, stacks), parallel_iterations=1
    )
    return carry, [stack.stack() for stack in stacks]
