"""The types and the few TensorFlow idioms that the maths is written in.

In shapes, T is time steps, B rows of the batch, and N tokens (T x B).
"""

import importlib
from collections.abc import Callable, Iterable, Sequence
from typing import (
    TYPE_CHECKING,
    Annotated,
    Any,
    Generic,
    NamedTuple,
    NewType,
    TypeAlias,
    TypeVar,
    cast,
)

from lm.util.framework import tf

if TYPE_CHECKING:
    Tensor: TypeAlias = tf.Tensor
else:
    Tensor = Any
Scalar: TypeAlias = Annotated[Tensor, ""]
TokenIds: TypeAlias = Annotated[Tensor, "T B"]
Activations: TypeAlias = Annotated[Tensor, "T B width"]
Vectors: TypeAlias = Annotated[Tensor, "B width"]

Params = NewType("Params", dict[str, Tensor])
"""Weights by name, in float32; or a value for each weight, such as its gradient."""
LayerState: TypeAlias = tuple[Vectors, ...]
"""What a layer remembers, in float32: (h, c) for an LSTM. The first part is its last output."""
State: TypeAlias = tuple[LayerState, ...]

F = TypeVar("F", bound=Callable[..., Any])
Nest = TypeVar("Nest")
Carry = TypeVar("Carry")

Array = TypeVar("Array")


class Lines(NamedTuple, Generic[Array]):
    """Where `data.sentences` resets the state. A *line* is the tokens of a window between two resets."""

    keep: Array
    """[T, B] 0 where the state is reset before the id is read, else 1."""
    places: Array
    """[T, B, 2] each token's position in its line, and that line's number. Row b begins with
    line b."""
    lengths: Array
    """[lines]"""


def subset(params: Params, names: Iterable[str]) -> Params:
    """Those of `names` that are there."""
    return Params({name: params[name] for name in names if name in params})


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def compiled(function: F) -> F:
    """Compile with XLA. Collectives and cuDNN cannot go inside."""
    return cast(F, tf.function(function, jit_compile=True, autograph=False))


def traced(function: F) -> F:
    """Trace to a graph of TensorFlow's own kernels, which may call compiled functions."""
    return cast(F, tf.function(function, autograph=False))


def jit_remat(function: F) -> F:
    """Compile a cheap function, and its gradient as a second one that computes it again.

    TensorFlow's own gradient of a compiled function would save intermediate values, int32 axes and
    shapes among them. On a GPU it copies each of those to the host, and the device waits.
    """
    forward = compiled(function)

    def floats(arguments: Any) -> list[Tensor]:
        return [x for x in tf.nest.flatten(arguments) if tf.is_tensor(x) and x.dtype.is_floating]

    @compiled
    def backward(arguments: Any, upstream: Sequence[Tensor]) -> Any:
        with tf.GradientTape() as tape:
            tape.watch(floats(arguments))
            outputs = tf.nest.flatten(function(*arguments))
        return tape.gradient(outputs, floats(arguments), upstream, tf.UnconnectedGradients.ZERO)

    def call(*arguments: Any) -> Any:
        @tf.custom_gradient
        def with_gradient(*_floats: Tensor) -> Any:
            outputs = forward(*tf.nest.map_structure(_unwatched, arguments))
            return outputs, lambda *upstream: backward(arguments, upstream)

        return with_gradient(*floats(arguments))

    return cast(F, call)


def _unwatched(x: Any) -> Any:
    return tf.stop_gradient(x) if tf.is_tensor(x) and x.dtype.is_floating else x


def barrier(x: Tensor) -> Tensor:
    """XLA moves no work across this."""
    xla = importlib.import_module("tensorflow.compiler.tf2xla.python.xla")
    return xla.optimization_barrier(x)[0]


def f32(tensor: Tensor) -> Tensor:
    return tf.cast(tensor, tf.float32)


def dense(x: Tensor, kernel: Tensor) -> Tensor:
    """`x @ kernel` as one matrix product over all leading axes, in x's precision."""
    if x.shape.rank == 2:
        return x @ tf.cast(kernel, x.dtype)
    flat = tf.reshape(x, [-1, kernel.shape[0]]) @ tf.cast(kernel, x.dtype)
    return tf.reshape(flat, [*x.shape[:-1], kernel.shape[1]])


def scatter_sum(values: Tensor, ids: Tensor, like: Tensor) -> Tensor:
    """The dense gradient of `gather(like, ids)`."""
    return tf.math.unsorted_segment_sum(values, ids, like.shape[0] or tf.shape(like)[0])


def lookup(table: Tensor, ids: Tensor) -> Tensor:
    """`gather` with a dense gradient: IndexedSlices with repeated ids break norms and Adam."""

    @tf.custom_gradient
    def gather(table: Tensor) -> Any:
        return tf.gather(table, ids), lambda grad: scatter_sum(grad, ids, table)

    return gather(table)


def map_leaves(function: Callable[..., Any], *nests: Any) -> Any:
    """Over tuples and dicts of one structure. What is None in the first stays None."""
    return tf.nest.map_structure(lambda *xs: None if xs[0] is None else function(*xs), *nests)


def scan(
    body: Callable[[Carry, Nest], tuple[Carry, Any]],
    carry: Carry,
    inputs: Nest,
    output_types: Any,
    reverse: bool = False,
) -> tuple[Carry, Any]:
    """Run `body(carry, inputs at t) -> (carry, outputs)` along axis 0, and stack the outputs.
    `output_types` has the outputs' structure, with a dtype for each."""
    length = tf.shape(next(x for x in tf.nest.flatten(inputs) if x is not None))[0]

    def step(i: Tensor, carry: Carry, stacks: list[Any]) -> Any:
        t = length - 1 - i if reverse else i
        # Outside XLA, a gather would copy t to the GPU.
        carry, outputs = body(carry, map_leaves(lambda x: x[t], inputs))
        pairs = zip(stacks, tf.nest.flatten(outputs), strict=True)
        return i + 1, carry, [stack.write(t, output) for stack, output in pairs]

    stacks = [tf.TensorArray(dtype, length) for dtype in tf.nest.flatten(output_types)]
    _, carry, stacks = tf.while_loop(
        lambda i, *_: i < length, step, (0, carry, stacks), parallel_iterations=1
    )
    return carry, tf.nest.pack_sequence_as(output_types, [stack.stack() for stack in stacks])


def murmur_mix(x: Tensor) -> Tensor:
    """MurmurHash3's 32-bit finaliser. In integer ops it is the same on every device and in every
    TensorFlow version, and XLA fuses it into what uses it."""

    def fold(x: Tensor, bits: int) -> Tensor:
        return tf.bitwise.bitwise_xor(x, tf.bitwise.right_shift(x, tf.constant(bits, tf.uint32)))

    x = fold(x, 16) * tf.constant(0x85EBCA6B, tf.uint32)
    x = fold(x, 13) * tf.constant(0xC2B2AE35, tf.uint32)
    return fold(x, 16)


def keyed_hash(key: Scalar, numbers: Tensor) -> Tensor:
    """A uint32 for each. No two numbers get the same."""
    return murmur_mix(tf.cast(key, tf.uint32) + murmur_mix(tf.cast(numbers, tf.uint32)))
