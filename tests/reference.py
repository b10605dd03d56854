"""The model in float64, one step at a time, written from the papers. Gradients come from autodiff."""

import numpy as np

from lm.model.spec import model_spec
from lm.util.framework import tf

VOCABULARY = 57


def random_weights(model, vocabulary=VOCABULARY):
    random = np.random.default_rng(1)
    shapes = {name: param.shape for name, param in model_spec(model, vocabulary).params.items()}
    return {
        k: tf.constant(random.uniform(-0.5, 0.5, v) + ("gain" in k), tf.float32)
        for k, v in shapes.items()
    }


def doubled(weights):
    return {name: tf.Variable(tf.cast(value, tf.float64)) for name, value in weights.items()}


def within(weights, scope):
    return {k.partition("/")[2]: v for k, v in weights.items() if k.startswith(f"{scope}/")}


def random_state(model, rows, scale=1):
    random = np.random.default_rng(2)
    return tuple(
        tuple(
            tf.constant(scale * random.normal(size=(rows, n)), tf.float32)
            for _, n in layer.state_sizes
        )
        for layer in model_spec(model, VOCABULARY).layers
    )


def gru(w, x, h, candidate_mask):
    (w_r, w_z, w_n), (u_r, u_z, u_n), (b_r, b_z, b_n) = (
        tf.split(w[name], 3, -1) for name in ("kernel", "recurrent", "bias")
    )
    r, z = tf.sigmoid(x @ w_r + h @ u_r + b_r), tf.sigmoid(x @ w_z + h @ u_z + b_z)
    n = tf.tanh(x @ w_n + b_n + r * (h @ u_n + w["candidate_bias"])) * candidate_mask
    return (n + z * (h - n),)


def cell(model, w, x, state, candidate_mask=1.0):
    if model.cell == "gru":
        return gru(w, x, *state, candidate_mask)
    h, c = state
    for turn in range(model.mogrifier_rounds if model.cell == "mogrifier" else 0):
        matrix = w[f"down_{turn}"] @ w[f"up_{turn}"]
        if turn % 2 == 0:
            x = 2 * tf.sigmoid(h @ matrix) * x
        else:
            h = 2 * tf.sigmoid(x @ matrix) * h

    def norm(value, row):
        if model.cell != "layer_norm":
            return value
        mean, variance = tf.nn.moments(value, [1], keepdims=True)
        return (value - mean) / tf.sqrt(variance + model.norm_epsilon) * w["norm_gain"][row] + w[
            "norm_bias"
        ][row]

    z = x @ w["kernel"] + h @ w["recurrent"] + w.get("bias", 0)
    i, f, g, o = (norm(part, row) for row, part in enumerate(tf.split(z, 4, 1)))
    c = norm(tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g) * candidate_mask, 4)
    h = tf.sigmoid(o) * tf.tanh(c)
    return h @ w["projection"] if model.recurrent_projection else h, c


def _cluster_tables(w):
    """Each cluster's vectors at full width."""
    suffixes = [name.removeprefix("output/table") for name in w if name.startswith("output/table")]
    return {
        s: w[f"output/table{s}"] @ tf.transpose(w[f"output/projection{s}"])
        if f"output/projection{s}" in w
        else w[f"output/table{s}"] + 0
        for s in suffixes
    }


def input_table(w):
    if "input/table" in w:
        return w["input/table"] + 0
    first, *others = _cluster_tables(w).values()
    return tf.concat([first[: len(first) - len(others)], *others], 0)


def network(model, w, ids, state=None, keep=None):
    """The softmax's input `[time, batch, width]`, the last layer's output, and the final state."""
    xs = tf.unstack(
        tf.one_hot(ids, len(input_table(w)), dtype=tf.float64) @ input_table(w) * model.input_scale
    )
    final = []
    for number, parts in enumerate(state or random_state(model, ids.shape[1], scale=0)):
        parts = tuple(tf.cast(part, tf.float64) for part in parts)
        for t, x in enumerate(xs):
            if keep is not None:
                parts = tuple(part * keep[t][:, None] for part in parts)
            parts = cell(model, within(w, f"layer_{number}"), x, parts)
            h = parts[0]
            xs[t] = h + x if model.residual and x.shape == h.shape else h
        final.append(parts)
    features = tf.stack(xs)
    return (
        features @ w["projection/kernel"] if "projection/kernel" in w else features,
        features,
        final,
    )


def log_probs(w, hidden):
    first, *others = (
        tf.nn.log_softmax(hidden @ tf.transpose(table) + w.get(f"output/bias{suffix}", 0))
        for suffix, table in _cluster_tables(w).items()
    )
    words = first.shape[-1] - len(others)
    clusters = [first[..., words + i, None] + part for i, part in enumerate(others)]
    return tf.concat([first[..., :words], *clusters], -1)


def losses(w, hidden, targets):
    everything = log_probs(w, hidden)
    return -tf.reduce_sum(
        everything * tf.one_hot(targets, everything.shape[-1], dtype=tf.float64), -1
    )


def assert_close(found, expected, tolerance=2e-5):
    if isinstance(expected, dict):
        assert found.keys() >= expected.keys()
        found = {name: found[name] for name in expected}
    for a, b in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
        b = np.asarray(tf.convert_to_tensor(b), np.float64)
        np.testing.assert_allclose(
            np.asarray(a, np.float64), b, atol=tolerance * max(1, np.abs(b).max())
        )
