"""cuDNN cannot run without a GPU, so its call is checked against a statement of what it computes."""

import numpy as np
import pytest

from lm import Config, UserError
from lm.batches.lines import stretches
from lm.kernels import cudnn
from lm.model.network import within
from lm.runtime import tf
from tests import reference


def documented_cudnn(order=(0, 1, 2, 3)):
    """cudnn.h: linear layers 0 to 3 act on the input and 4 to 7 on the state, each four in the order
    input, forget, new memory, output; a matrix is [units, width]; the eight biases follow them. Past
    its length a row's state stands still, and its outputs mean nothing."""

    def call(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major):
        assert (rnn_mode, time_major, sequence_lengths.shape) == ("lstm", True, [input.shape[1]])
        assert 1 <= min(sequence_lengths) <= max(sequence_lengths) <= len(input)
        width, units = input.shape[2], input_h.shape[2]
        parts = tf.split(params, [units * width] * 4 + [units * units] * 4 + [units] * 8)
        h, c, outputs = input_h[0], input_c[0], []
        for t, x in enumerate(tf.unstack(input)):
            i, f, g, o = (
                x @ tf.transpose(tf.reshape(parts[k], [units, width]))
                + h @ tf.transpose(tf.reshape(parts[4 + k], [units, units]))
                + parts[8 + k]
                + parts[12 + k]
                for k in order
            )
            live = (t < sequence_lengths)[:, None]
            c = tf.where(live, tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g), c)
            h = tf.where(live, tf.sigmoid(o) * tf.tanh(c), h)
            outputs.append(tf.where(live, h, 99))
        return tf.stack(outputs), h[None], c[None], None, None

    return call


def test_packed_weights_give_the_loops_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn())
    assert cudnn.check.__wrapped__("/CPU:0", tf.float32) < 1e-5


def test_the_start_up_check_refuses_another_layout_and_a_failing_cudnn(monkeypatch):
    with pytest.raises(UserError, match=r"does not run on /CPU:0.*--use_cudnn=false"):
        cudnn.check.__wrapped__("/CPU:0", tf.float32)
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn([0, 2, 1, 3]))
    with pytest.raises(UserError, match=r"differs from the reference loop.*--use_cudnn=false"):
        cudnn.check.__wrapped__("/CPU:0", tf.float32)


@pytest.mark.parametrize("ends", [0, 0.3, 1], ids=["no line ends", "some", "blank lines"])
def test_lines_as_rows_of_their_own_equal_resets(ends, monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn())
    model, random = (
        Config(model={"embedding_size": 8, "layers": [8]}).model,
        np.random.default_rng(0),
    )
    weights = within(reference.random_weights(model), "layer_0")
    is_end = random.random((2, 7, 5)) < ends
    lines = {k: tf.constant(v[1]) for k, v in stretches(is_end.astype(np.int64), 1).items()}
    assert min(lines["lengths"]) == 1  # See `stretches`.
    x, (h, c) = random.normal(size=(7, 5, 8)), random.normal(size=(2, 5, 8))
    inputs = {"x": tf.constant(x, tf.float32), **weights}
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        state = (tf.constant(h, tf.float32), tf.constant(c, tf.float32))
        y, state = cudnn.run(inputs["x"], cudnn.pack(weights, tf.float32), state, lines, True)
    found = y, state, tape.gradient(y, inputs)

    w, outputs = reference.doubled(inputs), []
    with tf.GradientTape() as tape:
        for t, keep in enumerate(1.0 - is_end[1, ..., None]):
            h, c = reference.cell(model, w, w["x"][t], h * keep, c * keep)
            outputs.append(h)
        y = tf.stack(outputs)
    reference.assert_close(found, (y, (h, c), tape.gradient(y, w)))
