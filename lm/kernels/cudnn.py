"""A recurrent layer in cuDNN."""

from collections.abc import Callable
from dataclasses import dataclass

from lm.kernels.check import shaped_like
from lm.model.cells import GRU, LSTM, Cell
from lm.model.network import Masks
from lm.model.spec import Layer
from lm.util.framework import tf
from lm.util.tensors import Activations, LayerState, Lines, Params, Tensor, dense, f32, jit_remat

# The cells that cuDNN runs, and their weights in its layout.
#
# cuDNN takes one flat vector: matrices as `[outputs, inputs]`, then a bias for the input's product and
# one for the recurrent product.


@dataclass(frozen=True)
class Packing:
    mode: str
    """TensorFlow's `rnn_mode`."""
    parts: Callable[[Params], list[Tensor]]
    """In cuDNN's order, and in our orientation."""
    projection: str | None = None
    """The name of the matrix that projects the cell's output."""


def _lstm(p: Params) -> list[Tensor]:
    return [p["kernel"], p["recurrent"], tf.zeros_like(p["bias"]), p["bias"]]


def _projected_lstm(p: Params) -> list[Tensor]:
    """See `Cudnn._with_projection`."""
    kernel = tf.concat([p["kernel"], p["recurrent"]], 0)
    recurrent = p["projection"] @ p["recurrent"]
    return _lstm(Params({"kernel": kernel, "recurrent": recurrent, "bias": p["bias"]}))


def _gru(p: Params) -> list[Tensor]:
    none = tf.zeros_like(p["candidate_bias"])
    return [p["kernel"], p["recurrent"], p["bias"], none, none, p["candidate_bias"]]


def packing_for(cell: Cell) -> Packing | None:
    """By the cell's weights alone. Whether cuDNN also has its equations is for `check` to say."""
    if shaped_like(cell, GRU):
        return Packing("gru", _gru)
    if not shaped_like(cell, LSTM):
        return None
    projects = getattr(cell, "recurrent_projection", None)
    return Packing("lstm", _projected_lstm, "projection") if projects else Packing("lstm", _lstm)


ADVICE = (
    "Check that the driver and cuDNN suit this GPU and TensorFlow (the `cuda` extra installs a "
    "matching cuDNN)."
)


def precision(dtype: tf.DType) -> tf.DType:
    """TensorFlow has no bfloat16 cuDNN kernel, and would cast to float32 and back at every call."""
    return tf.float32 if dtype == tf.bfloat16 else dtype


class Cudnn:
    """A layer on a GPU. cuDNN has no XLA kernel, so this call stays outside XLA."""

    def __init__(self, packing: Packing, for_gradient: bool) -> None:
        self.packing = packing
        self.for_gradient = for_gradient
        self._pack = jit_remat(self._packed)
        self._project = jit_remat(dense)

    def _packed(self, p: Params, dtype: tf.DType) -> Tensor:
        parts = [tf.reshape(tf.transpose(part), [-1]) for part in self.packing.parts(p)]
        return tf.cast(tf.concat(parts, 0), dtype)

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        assert masks.candidate is None
        dtype = x.dtype
        x = tf.cast(x, precision(x.dtype))
        packed = self._pack(p, x.dtype)
        if self.packing.projection:
            projection = p[self.packing.projection]
            y, state = self._with_projection(x, packed, state, masks.lines, projection)
        else:
            y, state = self._window(x, packed, state, masks.lines)
        return tf.cast(y, dtype), state

    def _with_projection(
        self,
        x: Activations,
        packed: Tensor,
        state: LayerState,
        lines: Lines[Tensor] | None,
        projection: Tensor,
    ) -> tuple[Activations, LayerState]:
        """TensorFlow 2.22 refuses every call with `num_proj` ("Invalid input_h shape").

        With m the output before its projection P, h U = m (P U): a plain LSTM over m. The carried h
        has no m, so it enters as an extra input at the first step, through U.
        """
        h, c = state
        h = tf.cast(h * lines.keep[0, :, None] if lines else h, x.dtype)
        x = tf.concat([x, tf.pad(h[None], [[0, x.shape[0] - 1], [0, 0], [0, 0]])], 2)
        m, (_, c) = self._window(x, packed, (tf.zeros_like(c), c), lines)
        y = self._project(m, projection)
        return y, (f32(y[-1]), c)

    def _window(
        self, x: Activations, packed: Tensor, state: LayerState, lines: Lines[Tensor] | None
    ) -> tuple[Activations, LayerState]:
        if lines:
            return self._by_lines(x, packed, state, lines)
        return self._run(x, packed, state, tf.fill([x.shape[1]], x.shape[0]))

    def _by_lines(
        self, x: Activations, packed: Tensor, state: LayerState, lines: Lines[Tensor]
    ) -> tuple[Activations, LayerState]:
        """cuDNN cannot reset the state within a row, so each line becomes a row of its own."""
        time, rows, width = x.shape
        count = tf.size(lines.lengths)
        # A cast would take the shape to the GPU and back, or the CPU into a loop over microbatches.
        shape = tf.shape(tf.zeros([time, count, width], x.dtype), lines.places.dtype)
        zeros_below = [[0, count - rows], [0, 0]]
        state = tuple(tf.pad(part * lines.keep[0, :, None], zeros_below) for part in state)
        y, state = self._run(tf.scatter_nd(lines.places, x, shape), packed, state, lines.lengths)
        last_lines = lines.places[-1, :, 1]
        y = tf.ensure_shape(tf.gather_nd(y, lines.places), [time, rows, state[0].shape[1]])
        return y, tuple(tf.gather(part, last_lines) for part in state)

    def _run(
        self, x: Activations, packed: Tensor, state: LayerState, lengths: Tensor
    ) -> tuple[Activations, LayerState]:
        first = [tf.cast(part, x.dtype)[None] for part in state]
        h, c = first[0], first[-1]  # For a cell with no c, it is ignored.
        y, *last = tf.raw_ops.CudnnRNNV3(
            input=x,
            input_h=h,
            input_c=c,
            params=packed,
            sequence_lengths=lengths,
            rnn_mode=self.packing.mode,
            is_training=self.for_gradient,
            time_major=True,
        )
        return y, tuple(f32(part[0]) for part in last[: len(state)])
