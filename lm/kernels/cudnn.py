"""A layer on a GPU. cuDNN has no XLA kernel, so this call stays outside XLA."""

from lm.batches.batch import Lines
from lm.kernels.cudnn_packing import Packing
from lm.model.network import Masks
from lm.model.ops import f32, stage
from lm.model.types import Activations, LayerState, Params, Tensor
from lm.runtime import tf
from lm.spec.model import Layer


def precision(dtype: tf.DType) -> tf.DType:
    """TensorFlow has no bfloat16 cuDNN kernel, and would cast to float32 and back at every call."""
    return tf.float32 if dtype == tf.bfloat16 else dtype


class Cudnn:
    def __init__(self, packing: Packing, for_gradient: bool) -> None:
        self.packing, self.for_gradient = packing, for_gradient
        self._pack = stage(self._packed)

    def _packed(self, p: Params, dtype: tf.DType) -> Tensor:
        parts = [tf.reshape(tf.transpose(part), [-1]) for part in self.packing.parts(p)]
        return tf.cast(tf.concat(parts, 0), dtype)

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        assert masks.candidate is None
        dtype, x = x.dtype, tf.cast(x, precision(x.dtype))
        packed = self._pack(p, x.dtype)
        if masks.lines:
            y, state = self._by_stretches(x, packed, state, masks.lines)
        else:
            y, state = self._run(x, packed, state, tf.fill([x.shape[1]], x.shape[0]))
        return tf.cast(y, dtype), state

    def _by_stretches(
        self, x: Activations, packed: Tensor, state: LayerState, lines: Lines[Tensor]
    ) -> tuple[Activations, LayerState]:
        """cuDNN cannot reset the state within a row, so each stretch becomes a row of its own."""
        (time, rows, width), stretches = x.shape, tf.size(lines.lengths)
        with tf.device("/CPU:0"):  # Or the shape would go to the GPU to be cast, and come back.
            shape = tf.cast([time, stretches, width], lines.places.dtype)
        zeros_below = [[0, stretches - rows], [0, 0]]
        state = tuple(tf.pad(part * lines.keep[0, :, None], zeros_below) for part in state)
        y, state = self._run(tf.scatter_nd(lines.places, x, shape), packed, state, lines.lengths)
        last_stretches = lines.places[-1, :, 1]
        return tf.gather_nd(y, lines.places), tuple(
            tf.gather(part, last_stretches) for part in state
        )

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
            num_proj=h.shape[2] if h.shape[2] < c.shape[2] else 0,
            is_training=self.for_gradient,
            time_major=True,
        )
        return y, tuple(f32(part[0]) for part in last[: len(state)])
