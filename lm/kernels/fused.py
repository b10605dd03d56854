"""A recurrent layer as a compiled loop with a hand-written gradient. It serves every cell.

Each step is  z = M'u + offset;  h, c = cell(z, c).  M's gradient is one product over the whole
window, outside the loop. So is the input projection, with u = h, unless the layer is *joint*: then
u is x and h together (for the Mogrifier, mixed). Inside, tensors are `[units, batch]`, which makes M
the left operand: on a CPU that is twice as fast, since the right one is repacked at every step.
"""

from typing import Any

from lm.config.groups import Model
from lm.model.cells import Cell
from lm.model.ops import Weights, compiled, dense, f32, scan
from lm.runtime import tf

LayerState = tuple[tf.Tensor, tf.Tensor]
"""(h, c), each `[batch, units]` in float32."""


def _flip(x: tf.Tensor) -> tf.Tensor:
    return tf.linalg.matrix_transpose(x)


def _side_by_side(x: tf.Tensor) -> tf.Tensor:
    """`[time, units, batch]` to `[units, time x batch]`."""
    return tf.reshape(tf.transpose(x, [1, 0, 2]), [x.shape[1], -1])


def _kept(state: tf.Tensor, at: Weights) -> tf.Tensor:
    return state * tf.cast(at["keep"], state.dtype) if "keep" in at else state


class Loop:
    def __init__(self, model: Model) -> None:
        self.cell = Cell(model, axis=0)
        self.forward = compiled(self._forward)
        self.backward = compiled(self._backward)

    def _operand(self, h: tf.Tensor, at: Weights, small: Weights) -> tf.Tensor:
        h = _kept(h, at)
        if self.cell.mogrifies:
            return self.cell.mogrify(at["x"], h, small)
        return tf.concat([at["x"], h], 0) if "x" in at else h

    def _forward(self, inputs: Weights, transposed: tf.Tensor, small: Weights, state: Any) -> Any:
        """`inputs` are `[time, units, batch]`: masks, and `x` if joint, else `projected`."""
        dtype, joint = transposed.dtype, "x" in inputs

        def step(state: LayerState, at: Weights) -> Any:
            h, c = state
            u = self._operand(h, at, small)
            z = transposed @ u
            if not joint:
                z += at["projected"]
            if "bias" in small:
                z += tf.cast(small["bias"], dtype)[:, None]
            new_h, new_c = self.cell.advance(z, _kept(c, at), small, at.get("candidate_mask"))
            new_h = tf.cast(new_h, dtype)
            return (new_h, new_c), [new_h, z, c, u][: 3 + joint]

        first = (tf.cast(_flip(state[0]), dtype), _flip(state[1]))
        types = [dtype, dtype, tf.float32, dtype][: 3 + joint]
        last, (hs, zs, cs, *us) = scan(step, first, inputs, types)
        saved = {"z": zs, "c": cs, "h": tf.concat([first[0][None], hs[:-1]], 0)}
        operands = us[0] if us else _kept(saved["h"], inputs)
        return hs, (f32(_flip(last[0])), _flip(last[1])), saved, operands

    def _backward(self, inputs: Weights, matrix: tf.Tensor, small: Weights) -> Any:
        """Walk back through the window. Only the cheap parts of each step are computed again."""
        dtype, joint = matrix.dtype, "x" in inputs

        def step(carry: Any, at: Weights) -> Any:
            dh, dc, d_small = carry
            with tf.GradientTape(persistent=True) as tape:
                tape.watch([at, small])
                state = self.cell.advance(
                    at["z"], _kept(at["c"], at), small, at.get("candidate_mask")
                )
                u = self._operand(at["h"], at, small)
            dz, dc, from_cell = tape.gradient(
                state, (at["z"], at["c"], small), (f32(dh + at["dy"]), dc)
            )
            dh, dx, from_mixing = tape.gradient(u, (at["h"], at.get("x", []), small), matrix @ dz)
            for grads in (from_cell, from_mixing):
                d_small = {k: v if grads[k] is None else v + grads[k] for k, v in d_small.items()}
            return (dh, dc, d_small), [dz, dx][: 1 + joint]

        zeros = tf.zeros_like(inputs["c"][0])
        carry = (tf.cast(zeros, dtype), zeros, {k: tf.zeros_like(v) for k, v in small.items()})
        types = [dtype] * (1 + joint)
        (_, _, d_small), (dz, *dx) = scan(step, carry, inputs, types, reverse=True)
        if "bias" in small:
            d_small["bias"] = tf.reduce_sum(tf.reduce_sum(f32(dz), 0), 1)
        return dz, dx, d_small

    def __call__(
        self, x: tf.Tensor, weights: Weights, state: LayerState, masks: Weights, joint: bool = False
    ) -> tuple[tf.Tensor, LayerState]:
        """`x` is `[time, batch, width]`. No gradient flows into or out of the state.

        `masks` may hold `keep` `[time, batch, 1]`, which is 0 where the state is reset before a
        step, and `candidate_mask` `[time, batch, units]`.
        """
        small = {k: v for k, v in weights.items() if k not in ("kernel", "recurrent")}
        masks = {name: _flip(value) for name, value in masks.items()}
        joint = joint or self.cell.mogrifies
        if joint:
            matrix = tf.concat([weights["kernel"], weights["recurrent"]], 0)
        else:
            x, matrix = dense(x, weights["kernel"]), weights["recurrent"]

        @tf.custom_gradient
        def recur(x: tf.Tensor, matrix: tf.Tensor, *small_values: tf.Tensor) -> Any:
            small_now = dict(zip(small, small_values, strict=True))
            inputs = {"x" if joint else "projected": _flip(x), **masks}
            hs, last, saved, operands = self.forward(inputs, _flip(matrix), small_now, state)

            def gradient(dy: tf.Tensor, *_: tf.Tensor) -> Any:
                needed = {**(inputs if joint else masks), **saved, "dy": _flip(dy)}
                dz, dx, d_small = self.backward(needed, matrix, small_now)
                if joint:
                    d_input = _flip(dx[0])
                    d_matrix = tf.matmul(*map(_side_by_side, (operands, dz)), transpose_b=True)
                else:
                    d_input = _flip(dz)
                    d_matrix = _side_by_side(operands) @ tf.reshape(d_input, [-1, matrix.shape[1]])
                return d_input, d_matrix, *(d_small[name] for name in small)

            return (tf.ensure_shape(_flip(hs), [*x.shape[:2], state[0].shape[1]]), *last), gradient

        y, h, c = recur(x, tf.cast(matrix, x.dtype), *small.values())
        return y, (h, c)
