"""Any cell as a compiled loop, from its `step` alone.

Plain autodiff would add to each matrix's gradient at every time step, several times slower than one
product over the whole window. So the cell gets a stand-in for each matrix, which sees every
`operand @ matrix`. The forward loop keeps the products. The backward loop replays each step on them,
and gives each product's operand and gradient, from which the matrix's gradient follows afterwards.
A cell that uses its matrices in other ways gets the real ones, and plain autodiff in float32.
"""

from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, NamedTuple

from lm.model.cells import Cell
from lm.model.network import Masks
from lm.model.spec import Layer, ModelSpec
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.setting import failure_in
from lm.util.tensors import (
    Activations,
    LayerState,
    Params,
    Tensor,
    barrier,
    compiled,
    dense,
    f32,
    map_leaves,
    scan,
)

Product = Callable[[str, Tensor], Tensor]
"""(a matrix's name, operand) to their product."""


@dataclass(frozen=True)
class _MatrixProxy:
    name: str
    product: Product

    def __rmatmul__(self, operand: Tensor) -> Tensor:
        return f32(self.product(self.name, operand))


class _ScanInputs(NamedTuple):
    """Each `[T, B, size]`."""

    x: Tensor
    """If the cell has no other use for its input, this is already its product with the input matrix."""
    keep: Tensor | None
    candidate_mask: Tensor | None


@dataclass(frozen=True)
class _Hoisting:
    """Which of a cell's products are hoisted out of the loop over time."""

    input_matrix: str | None
    """The matrix whose product with x is worked out for the whole window at once."""
    loop_matrices: frozenset[str]
    """Those whose products stay in the loop. Only their gradients are worked out after it."""

    def step(
        self, cell: Cell, others: Params, product: Product, now: _ScanInputs, state: LayerState
    ) -> LayerState:
        def ready(_name: str, operand: Tensor | None) -> Tensor:
            assert operand is None
            return now.x

        p: Any = others | {name: _MatrixProxy(name, product) for name in self.loop_matrices}
        x: Any = None if self.input_matrix else f32(now.x)
        if self.input_matrix:
            p[self.input_matrix] = _MatrixProxy(self.input_matrix, ready)
        if now.keep is not None:
            state = tuple(part * now.keep for part in state)
        mask = () if now.candidate_mask is None else (now.candidate_mask,)
        return tuple(cell.step(p, x, state, *mask))

    def try_on(self, cell: Cell, layer: Layer, width: int, with_mask: bool) -> None:
        """Trace one step, and raise if it does not work this way."""
        shapes = {x.name: x.shape for x in layer.params}
        used = []

        def product(name: str, operand: Tensor) -> Tensor:
            used.append(name)
            return operand @ tf.zeros(shapes[name])

        with tf.Graph().as_default():
            x = tf.zeros([2, shapes[self.input_matrix][1] if self.input_matrix else width])
            now = _ScanInputs(x, None, tf.ones([2, layer.units]) if with_mask else None)
            state = tuple(tf.zeros([2, size]) for _, size in layer.state_sizes)
            others = Params({name: tf.zeros(shape) for name, shape in shapes.items()})
            sizes = [part.shape[-1] for part in self.step(cell, others, product, now, state)]
        if sorted(used) != sorted(self.loop_matrices):
            raise ValueError("a matrix is not used just once")
        if sizes != [size for _, size in layer.state_sizes]:
            raise ValueError(
                f"it returns a state of the sizes {sizes}, which state_sizes does not give"
            )


def _hoisting_for(cell: Cell, layer: Layer, width: int, with_mask: bool) -> _Hoisting:
    """The fastest way that the cell's step allows."""
    matrices = frozenset(x.name for x in layer.params if x.is_matrix)
    inputs = [x.name for x in layer.params if x.role == "input_matrix"]
    with_input_matrix = [_Hoisting(name, matrices - {name}) for name in inputs]
    for hoisting in [*with_input_matrix, _Hoisting(None, matrices)]:
        with suppress(Exception):
            hoisting.try_on(cell, layer, width, with_mask)
            return hoisting
    return _Hoisting(None, frozenset())


def check_step(spec: ModelSpec, with_mask: bool) -> None:
    """Tell a mistake in a cell's step by its line, before a kernel buries it."""
    try:
        plain = _Hoisting(None, frozenset())
        plain.try_on(spec.cell, spec.layers[0], spec.settings.embedding_size, with_mask)
    except Exception as error:
        place = failure_in(type(spec.cell).step.__code__.co_filename, error)
        raise UserError(f"{type(spec.cell).__name__}.step fails: {place}") from None


class Scan:
    def __init__(self, cell: Cell, matrix_on_left: bool) -> None:
        self.cell = cell
        self.matrix_on_left = matrix_on_left
        self.forward = compiled(self._forward)
        self.backward = compiled(self._backward)

    def _times(self, operand: Tensor, transposed: Tensor) -> Tensor:
        """`operand @ matrix`, given the matrix transposed."""
        operand = tf.cast(operand, transposed.dtype)
        if not self.matrix_on_left:
            return tf.matmul(operand, transposed, transpose_b=True)
        return tf.transpose(barrier(transposed @ barrier(tf.transpose(operand))))

    def _forward(
        self,
        hoisting: _Hoisting,
        inputs: _ScanInputs,
        transposed: Params,
        vectors: Params,
        state: LayerState,
    ) -> Any:
        """The last state, and each step's output, earlier state and products."""
        dtype = inputs.x.dtype

        def step(before: LayerState, now: _ScanInputs) -> tuple[LayerState, Any]:
            products: dict[str, Tensor] = {}

            def product(name: str, operand: Tensor) -> Tensor:
                products[name] = self._times(operand, transposed[name])
                return products[name]

            after = hoisting.step(self.cell, vectors, product, now, before)
            return after, (tf.cast(after[0], dtype), before, _joined(products, now.x))

        types = (dtype, (tf.float32,) * len(state), dtype)
        return scan(step, state, inputs, types)

    def _backward(self, hoisting: _Hoisting, matrices: Params, vectors: Params, saved: Any) -> Any:
        """The vectors' gradients; and each step's gradients for x and the products, and operands."""
        inputs, states, _, _ = saved

        def step(carry: tuple[LayerState, Params], saved_now: Any) -> Any:
            d_state, d_vectors = carry
            now, before, joined, dy = saved_now
            products = _parted(joined, matrices, axis=1)
            operands: dict[str, Tensor] = {}

            def replay(name: str, operand: Tensor) -> Tensor:
                operands[name] = tf.cast(operand, products[name].dtype)

                @tf.custom_gradient
                def known(_operand: Tensor, product: Tensor) -> Any:
                    return tf.identity(product), lambda d: (f32(self._times(d, matrices[name])), d)

                return known(operand, products[name])

            sources = (now.x, before, products, vectors)
            with tf.GradientTape() as tape:
                tape.watch(sources)
                after = hoisting.step(self.cell, vectors, replay, now, before)
            upstream = (d_state[0] + f32(dy), *d_state[1:])
            dx, d_state, d_products, more = tape.gradient(after, sources, upstream, "zero")
            outputs = dx, _joined(d_products, now.x), _joined(operands, now.x)
            return (d_state, map_leaves(tf.add, d_vectors, more)), outputs

        carry = map_leaves(tf.zeros_like, (tuple(part[0] for part in states), vectors))
        (_, d_vectors), by_step = scan(step, carry, saved, (inputs.x.dtype,) * 3, reverse=True)
        return d_vectors, by_step

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        keep = masks.lines.keep[..., None] if masks.lines else None
        hoisting = _hoisting_for(self.cell, layer, x.shape[2], masks.candidate is not None)
        matrices, vectors = {}, {}
        for param in layer.params:
            if param.name == hoisting.input_matrix:
                x = dense(x, p[param.name])
            elif param.name in hoisting.loop_matrices:
                matrices[param.name] = tf.cast(p[param.name], x.dtype)
            else:
                vectors[param.name] = p[param.name]

        @tf.custom_gradient
        def recur(x: Tensor, matrices: Params, vectors: Params) -> Any:
            inputs = _ScanInputs(x, keep, masks.candidate)
            transposed = map_leaves(tf.transpose, matrices)
            arguments = map_leaves(tf.stop_gradient, (inputs, transposed, vectors, state))
            last, (y, states, products) = self.forward(hoisting, *arguments)

            def gradient(dy: Tensor, *_: Tensor) -> list[Tensor]:
                saved = (inputs, states, products, dy)
                d_vectors, by_step = self.backward(hoisting, matrices, vectors, saved)
                dx, d_products, operands = by_step
                d_matrices = _summed_over_window(matrices, operands, d_products)
                return tf.nest.flatten((dx, d_matrices, d_vectors))

            return (tf.ensure_shape(y, [*x.shape[:2], state[0].shape[1]]), *last), gradient

        y, *last = recur(x, matrices, vectors)
        return y, tuple(last)


def _joined(values: Mapping[str, Tensor], x: Tensor) -> Tensor:
    """One value for each matrix, side by side: a loop on a GPU pays for each array that it fills."""
    return tf.concat([values[name] for name in sorted(values)] or [tf.zeros_like(x[:, :1])], 1)


def _parted(joined: Tensor, matrices: Params, axis: int) -> dict[str, Tensor]:
    """Undo `_joined`, for values as wide as this `axis` of their matrices."""
    if not (names := sorted(matrices)):
        return {}
    sizes = [matrices[name].shape[axis] for name in names]
    return dict(zip(names, tf.split(tf.reshape(joined, [-1, sum(sizes)]), sizes, 1), strict=True))


def _summed_over_window(matrices: Params, operands: Tensor, d_products: Tensor) -> Params:
    left = _parted(operands, matrices, axis=0)
    right = _parted(d_products, matrices, axis=1)
    return Params({name: tf.matmul(left[name], right[name], transpose_a=True) for name in matrices})
