"""A traced graph's ops, and cuDNN as its manual describes it."""

import numpy as np

from lm.util.framework import tf


def walk(graph, in_xla=False, ops=None):
    """Each op of a graph, or of its `ops`, and of all that it calls, and whether XLA compiles it."""
    for op in ops or graph.get_operations():
        yield op, in_xla
        for attribute in op.node_def.attr.values():
            if attribute.func.name:
                called = graph._get_function(attribute.func.name)
                yield from walk(
                    called.graph, in_xla or called.cached_definition.attr["_XlaMustCompile"].b
                )


def documented_cudnn(swap_gates=False):
    """From cudnn.h. The flat weights are each gate's input matrix, each gate's recurrent matrix,
    and then the gates' biases in the same order. A matrix is [outputs, inputs]. An
    LSTM's gates are input, forget, new memory and output; a GRU's are reset, update and new memory.
    Past its length a row's state stands still, and its outputs mean nothing."""

    def call(
        input,
        input_h,
        input_c,
        params,
        sequence_lengths,
        rnn_mode,
        is_training,
        time_major,
    ):
        assert time_major and sequence_lengths.shape == [input.shape[1]]
        assert 1 <= min(sequence_lengths) <= max(sequence_lengths) <= len(input)
        gates, width, units = {"lstm": 4, "gru": 3}[rnn_mode], input.shape[2], input_c.shape[2]
        shapes = [(units, width)] * gates + [(units, units)] * gates
        shapes += [(units,)] * 2 * gates
        parts = list(map(tf.reshape, tf.split(params, [np.prod(x) for x in shapes]), shapes))
        biases, order = (
            parts[-2 * gates :],
            [1, 0, *range(2, gates)] if swap_gates else range(gates),
        )
        h, c, outputs = input_h[0], input_c[0], []
        for t, x in enumerate(tf.unstack(input)):
            from_x = [x @ tf.transpose(parts[k]) + biases[k] for k in order]
            from_h = [h @ tf.transpose(parts[gates + k]) + biases[gates + k] for k in order]
            if rnn_mode == "gru":
                r, i = (tf.sigmoid(from_x[k] + from_h[k]) for k in (0, 1))
                new_h, new_c = (1 - i) * tf.tanh(from_x[2] + r * from_h[2]) + i * h, c
            else:
                i, f, g, o = map(tf.add, from_x, from_h)
                new_c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g)
                new_h = tf.sigmoid(o) * tf.tanh(new_c)
            live = (t < sequence_lengths)[:, None]
            h, c = tf.where(live, new_h, h), tf.where(live, new_c, c)
            outputs.append(tf.where(live, h, 99))
        return tf.stack(outputs), h[None], c[None], None, None

    return call
