"""The standard LSTM on a GPU. cuDNN has no XLA kernel, so this call stays outside XLA."""

import functools

import numpy as np

from lm.config.groups import Model
from lm.errors import UserError
from lm.kernels.fused import LayerState
from lm.model.cells import Cell
from lm.model.ops import Weights, f32
from lm.runtime import tf

TOLERANCE = 0.05
ADVICE = (
    "Check that the driver and cuDNN suit this GPU and TensorFlow (the `cuda` extra installs a "
    "matching cuDNN), or add --use_cudnn=false to run without it, more slowly."
)


def precision(dtype: tf.DType) -> tf.DType:
    """TensorFlow has no bfloat16 cuDNN kernel, and would cast to float32 and back at every call."""
    return tf.float32 if dtype == tf.bfloat16 else dtype


def pack(weights: Weights, dtype: tf.DType) -> tf.Tensor:
    """cuDNN's flat layout: each gate's input matrix as [units, width], then each gate's recurrent
    matrix, then input biases (zero here) and recurrent biases."""
    matrices = [tf.transpose(weights[name]) for name in ("kernel", "recurrent")]
    biases = [tf.zeros_like(weights["bias"]), weights["bias"]]
    flat = tf.concat([tf.reshape(part, [-1]) for part in matrices + biases], 0)
    return tf.cast(flat, precision(dtype))


def _call(
    x: tf.Tensor, packed: tf.Tensor, state: LayerState, lengths: tf.Tensor, for_gradient: bool
) -> tuple[tf.Tensor, LayerState]:
    h, c = (tf.cast(part, x.dtype)[None] for part in state)
    y, h, c, _, _ = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=h,
        input_c=c,
        params=packed,
        sequence_lengths=lengths,
        rnn_mode="lstm",
        is_training=for_gradient,
        time_major=True,
    )
    return y, (f32(h[0]), f32(c[0]))


def run(
    x: tf.Tensor, packed: tf.Tensor, state: LayerState, lines: Weights | None, for_gradient: bool
) -> tuple[tf.Tensor, LayerState]:
    """With `lines` (see `corpus.lines`), each stretch between two resets is a row of its own."""
    (time, batch, width), dtype, x = x.shape, x.dtype, tf.cast(x, packed.dtype)
    if lines is None:
        y, state = _call(x, packed, state, tf.fill([batch], time), for_gradient)
        return tf.cast(y, dtype), state
    places, count = lines["places"], tf.size(lines["lengths"])
    h, c = (
        tf.pad(part * lines["keep"][0, :, None], [[0, count - batch], [0, 0]]) for part in state
    )
    with tf.device("/CPU:0"):  # Or the shape would go to the GPU to be cast, and come back.
        shape = tf.cast([time, count, width], places.dtype)
    x = tf.scatter_nd(places, x, shape)
    y, (h, c) = _call(x, packed, (h, c), lines["lengths"], for_gradient)
    last = places[-1, :, 1]
    return tf.cast(tf.gather_nd(y, places), dtype), (tf.gather(h, last), tf.gather(c, last))


def _outputs_and_gradients(values: Weights, dtype: tf.DType | None) -> list[np.ndarray]:
    """Through cuDNN in `dtype`; without one, through the cell's equations. Copied to the host."""
    weights = {name: values[name] for name in ("kernel", "recurrent", "bias")}
    state = (values["h"], values["c"])
    with tf.GradientTape() as tape:
        tape.watch(weights)
        if dtype:
            y, state = run(tf.cast(values["x"], dtype), pack(weights, dtype), state, None, True)
        else:
            y = []
            for x in tf.unstack(values["x"]):
                state = Cell(Model(), axis=1).step(x, *state, weights)
                y.append(state[0])
        y = f32(y)
        loss = tf.reduce_sum(y * y)
    return [each.numpy() for each in (y, *state, *tape.gradient(loss, weights).values())]


@functools.cache
def check(device: str, dtype: tf.DType) -> float:
    """Refuse a cuDNN that fails or computes something else. Returns its relative difference."""
    random = np.random.default_rng(0)
    shapes = {"x": (6, 8, 16), "kernel": (16, 96), "recurrent": (24, 96), "bias": (96,)}
    shapes |= {"h": (8, 24), "c": (8, 24)}
    with tf.device(device):
        values = {
            k: tf.constant(random.uniform(-0.5, 0.5, v), tf.float32) for k, v in shapes.items()
        }
        expected = _outputs_and_gradients(values, None)
        try:
            found = _outputs_and_gradients(values, dtype)
        except tf.errors.OpError as error:
            cause = " ".join(error.message.split())[-300:]
            raise UserError(f"cuDNN does not run on {device} ({cause}). {ADVICE}") from None
    pairs = zip(found, expected, strict=True)
    difference = float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
    if not difference < TOLERANCE:
        raise UserError(
            f"cuDNN's LSTM differs from the reference loop by {difference:.0%} on {device}. {ADVICE}"
        )
    return difference
