"""The standard LSTM on a GPU. cuDNN has no XLA kernel, so this call stays outside XLA."""

import numpy as np

from lm.config.groups import Model
from lm.errors import UserError
from lm.model.loop import LayerState, Loop
from lm.model.ops import Weights, f32, traced
from lm.runtime import tf


def pack(weights: Weights) -> tf.Tensor:
    """cuDNN's flat layout: each gate's input matrix as [units, width], then each gate's recurrent
    matrix, then input biases (zero here) and recurrent biases."""
    matrices = [tf.transpose(weights[name]) for name in ("kernel", "recurrent")]
    biases = [tf.zeros_like(weights["bias"]), weights["bias"]]
    return tf.concat([tf.reshape(part, [-1]) for part in matrices + biases], 0)


def run(
    x: tf.Tensor, packed: tf.Tensor, state: LayerState, training: bool
) -> tuple[tf.Tensor, LayerState]:
    time, batch, _ = x.shape
    h, c = (tf.cast(part, x.dtype)[None] for part in state)
    y, h, c, _, _ = tf.raw_ops.CudnnRNNV3(
        input=x,
        input_h=h,
        input_c=c,
        params=packed,
        sequence_lengths=tf.fill([batch], time),
        rnn_mode="lstm",
        is_training=training,
        time_major=True,
    )
    return y, (f32(h[0]), f32(c[0]))


def check_against_loop(device: str, dtype: tf.DType) -> float:
    """Run both kernels on `device`. Returns their largest relative difference, if it is small."""
    random = np.random.default_rng(0)
    shapes = {"x": (6, 8, 16), "kernel": (16, 96), "recurrent": (24, 96), "bias": (96,)}
    shapes |= {"h": (8, 24), "c": (8, 24)}
    values = {k: random.uniform(-0.5, 0.5, shape).astype(np.float32) for k, shape in shapes.items()}
    loop = Loop(Model())

    @traced
    def outputs_and_gradients(values: Weights, use_cudnn: bool) -> list[tf.Tensor]:
        weights = {name: values[name] for name in ("kernel", "recurrent", "bias")}
        state = (values["h"], values["c"])
        with tf.GradientTape() as tape:
            tape.watch(weights)
            x = tf.cast(values["x"], dtype)
            if use_cudnn:
                y, state = run(x, tf.cast(pack(weights), dtype), state, training=True)
            else:
                y, state = loop(x, weights, state, {})
            loss = tf.reduce_sum(tf.square(f32(y)))
        return [f32(y), *state, *tape.gradient(loss, weights).values()]

    with tf.device(device):
        tensors = {name: tf.constant(value) for name, value in values.items()}
        pairs = zip(*(outputs_and_gradients(tensors, use) for use in (True, False)), strict=True)
        error = float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
    if not error < 0.05:
        raise UserError(
            f"cuDNN's LSTM differs from the reference loop by {error:.0%} on {device}. Check that "
            "the driver and cuDNN suit this TensorFlow; the `cuda` extra installs a matching cuDNN."
        )
    return error
