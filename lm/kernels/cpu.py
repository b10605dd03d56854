"""Recurrent layers on a CPU, in TensorFlow's own ops."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from lm.model.network import Masks, Recurrence
from lm.model.spec import Layer
from lm.util.framework import tf
from lm.util.tensors import (
    Activations,
    LayerState,
    Params,
    Tensor,
    compiled,
    dense,
    f32,
    map_leaves,
    scan,
)

# The standard LSTM as a compiled loop with a hand-written gradient, tuned for CPUs.
#
# Each step is  z = M'u + offset;  h, c = gates(z, c).  M's gradient is one product over the whole
# window, outside the loop. So is the input's product, with u = h, unless the layer is small: then u is
# x and h together. Inside the loop tensors are `[units, B]`, which makes M the left operand: on a CPU
# that is twice as fast, since the right one is repacked at every step.


class _LSTMInputs(NamedTuple):
    """Each `[T, size, B]`. There is either `x`, or its product with the input matrix."""

    x: Tensor | None
    x_product: Tensor | None
    keep: Tensor | None
    candidate_mask: Tensor | None


def _flip(x: Tensor) -> Tensor:
    return tf.linalg.matrix_transpose(x)


def _flatten_time(x: Tensor) -> Tensor:
    """`[T, units, B]` to `[units, T x B]`."""
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [x.shape[1], -1])


def _kept(state: Tensor, keep: Tensor | None) -> Tensor:
    return state if keep is None else state * tf.cast(keep, state.dtype)


def _gates(z: Tensor, c: Tensor, now: _LSTMInputs) -> tuple[Tensor, Tensor]:
    """The rest of `LSTM.step`, in float32."""
    # sigmoid(x) = (1 + tanh(x / 2)) / 2, so one tanh serves all four gates. Apart, XLA fuses
    # them into the in-place update of c, which it does not vectorise on a CPU.
    halves = np.repeat(np.array([0.5, 0.5, 1, 0.5], np.float32), c.shape[0])
    i, f, g, o = tf.split(tf.tanh(f32(z) * halves[:, None]), 4)
    g = g if now.candidate_mask is None else g * now.candidate_mask
    c = (0.5 * f + 0.5) * _kept(c, now.keep) + (0.5 * i + 0.5) * g
    return (0.5 * o + 0.5) * tf.tanh(c), c


def _forward(inputs: _LSTMInputs, transposed: Tensor, bias: Tensor, state: LayerState) -> Any:
    """Each step's h, the last state, and for the gradient each step's z, earlier c, and u."""
    dtype = transposed.dtype

    def step(state: LayerState, now: _LSTMInputs) -> tuple[LayerState, list[Tensor]]:
        h, c = state
        if now.x_product is not None:
            z = transposed @ _kept(h, now.keep) + now.x_product
            kept_u = []
        else:
            u = tf.concat([now.x, _kept(h, now.keep)], 0)
            z = transposed @ u
            kept_u = [u]
        z += tf.cast(bias, dtype)[:, None]
        h, new_c = _gates(z, c, now)
        h = tf.cast(h, dtype)
        return (h, new_c), [h, z, c, *kept_u]

    first: LayerState = (tf.cast(_flip(state[0]), dtype), _flip(state[1]))
    types = [dtype, dtype, tf.float32] + ([] if inputs.x is None else [dtype])
    last, (hs, zs, cs, *kept_us) = scan(step, first, inputs, types)
    us = kept_us[0] if kept_us else _kept(tf.concat([first[0][None], hs[:-1]], 0), inputs.keep)
    return hs, (f32(_flip(last[0])), _flip(last[1])), zs, cs, us


def _backward(masks: _LSTMInputs, matrix: Tensor, zs: Tensor, cs: Tensor, dys: Tensor) -> Any:
    """Walk back through the window. Gives the gradients for each z, each x if u holds it, and the
    bias. Only the gates are computed again."""
    dtype = matrix.dtype
    width = matrix.shape[0] - cs.shape[1]

    def step(carry: tuple[Tensor, Tensor], now: tuple[_LSTMInputs, Tensor, Tensor, Tensor]) -> Any:
        dh, dc = carry
        masks, z, c, dy = now
        with tf.GradientTape() as tape:
            tape.watch([z, c])
            state = _gates(z, c, masks)
        dz, dc = tape.gradient(state, (z, c), (f32(dh + dy), dc))
        du = matrix @ dz
        return (_kept(du[width:], masks.keep), dc), [dz, du[:width]] if width else [dz]

    carry = (tf.zeros_like(dys[0]), tf.zeros_like(cs[0]))
    types = [dtype, dtype] if width else [dtype]
    _, (dzs, *dxs) = scan(step, carry, (masks, zs, cs, dys), types, reverse=True)
    return dzs, dxs[0] if dxs else None, tf.reduce_sum(tf.reduce_sum(f32(dzs), 0), 1)


_COMPILED = compiled(_forward), compiled(_backward)


@dataclass(frozen=True)
class FusedLSTM:
    is_small: Callable[[int, int], bool]
    """From the number of weights and of rows: whether the input's product goes inside the loop."""
    compiles: bool = True

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        forward, backward = _COMPILED if self.compiles else (_forward, _backward)
        keep = masks.lines.keep[..., None] if masks.lines else None
        only_masks = map_leaves(_flip, _LSTMInputs(None, None, keep, masks.candidate))
        small = self.is_small(4 * layer.units * (x.shape[2] + layer.units), x.shape[1])
        if small:
            matrix = tf.concat([p["kernel"], p["recurrent"]], 0)
        else:
            x = dense(x, p["kernel"])
            matrix = p["recurrent"]

        @tf.custom_gradient
        def recur(x: Tensor, matrix: Tensor, bias: Tensor) -> Any:
            inputs = only_masks._replace(**{"x" if small else "x_product": _flip(x)})
            hs, last, zs, cs, us = forward(inputs, _flip(matrix), bias, state)

            def gradient(dy: Tensor, *_: Tensor) -> tuple[Tensor, Tensor, Tensor]:
                dzs, dxs, d_bias = backward(only_masks, matrix, zs, cs, _flip(dy))
                if small:
                    d_matrix = tf.matmul(_flatten_time(us), _flatten_time(dzs), transpose_b=True)
                    return _flip(dxs), d_matrix, d_bias
                dzs = _flip(dzs)
                return dzs, _flatten_time(us) @ tf.reshape(dzs, [-1, matrix.shape[1]]), d_bias

            return (tf.ensure_shape(_flip(hs), [*x.shape[:2], layer.units]), *last), gradient

        y, h, c = recur(x, tf.cast(matrix, x.dtype), p["bias"])
        return y, (h, c)


@dataclass(frozen=True)
class SplitBatch:
    """A layer as two halves of the batch in parallel, so that two cores need not synchronise at every step."""

    recurrence: Recurrence
    multiple: int
    """A batch is split only if each half is a multiple of this many rows."""

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        if x.shape[1] % (2 * self.multiple):
            return self.recurrence(layer, p, x, state, masks)
        half = x.shape[1] // 2
        results = []
        for rows, own_x in zip((slice(half), slice(half, None)), tf.split(x, 2, 1), strict=True):
            lines = masks.lines and masks.lines._replace(keep=masks.lines.keep[:, rows])
            own_masks = Masks(lines, None if masks.candidate is None else masks.candidate[:, rows])
            own_state = tuple(part[rows] for part in state)
            results.append(self.recurrence(layer, p, own_x, own_state, own_masks))
        ys, states = zip(*results, strict=True)
        return tf.concat(ys, 1), map_leaves(lambda *parts: tf.concat(parts, 0), *states)
