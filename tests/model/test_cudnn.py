"""cuDNN cannot run without a GPU, so its call is checked against a statement of what it computes."""

import pytest

from lm import UserError
from lm.model import cudnn
from lm.runtime import tf


def documented_cudnn(order):
    """cudnn.h: linear layers 0 to 3 act on the input and 4 to 7 on the state, each four in the order
    input, forget, new memory, output; a matrix is [units, width]; the eight biases follow them."""

    def call(input, input_h, input_c, params, sequence_lengths, rnn_mode, is_training, time_major):
        assert (rnn_mode, time_major, sequence_lengths.shape) == ("lstm", True, [input.shape[1]])
        width, units = input.shape[2], input_h.shape[2]
        parts = tf.split(params, [units * width] * 4 + [units * units] * 4 + [units] * 8)
        h, c, outputs = input_h[0], input_c[0], []
        for x in tf.unstack(input):
            i, f, g, o = (
                x @ tf.transpose(tf.reshape(parts[k], [units, width]))
                + h @ tf.transpose(tf.reshape(parts[4 + k], [units, units]))
                + parts[8 + k]
                + parts[12 + k]
                for k in order
            )
            c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
            h = tf.sigmoid(o) * tf.tanh(c)
            outputs.append(h)
        return tf.stack(outputs), h[None], c[None], None, None

    return call


def test_packed_weights_give_the_loops_outputs_and_gradients(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn([0, 1, 2, 3]))
    assert cudnn.check_against_loop("/CPU:0", tf.float32) < 1e-5


def test_the_start_up_check_refuses_another_layout(monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn([0, 2, 1, 3]))
    with pytest.raises(UserError, match="differs from the reference loop"):
        cudnn.check_against_loop("/CPU:0", tf.float32)
