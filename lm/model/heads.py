"""The three softmaxes for training. Each gives its losses and its gradients in one pass.

Logits exist for one chunk of tokens at a time and are never kept for a backward pass.
"""

from collections.abc import Callable
from typing import Any, NamedTuple

from lm.corpus.layout import Band, Layout, chunk_size
from lm.model.ops import Weights, barrier, compiled, f32, scan, scatter_sum, transposed_times
from lm.runtime import tf


class HeadResult(NamedTuple):
    losses: tf.Tensor
    """[tokens]"""
    d_hidden: tf.Tensor
    gradients: dict[str, tf.Tensor]
    """Those of sum(losses * token weights), in float32."""


def bias_of(weights: Weights, suffix: str = "") -> tf.Tensor:
    if (bias := weights.get(f"output/bias{suffix}")) is not None:
        return bias
    return tf.zeros(tf.shape(weights[f"output/table{suffix}"])[:1])


def _in_chunks(
    chunk: Callable[[Weights], Any], tokens: Weights, size: int, table: tf.Tensor, types: list[Any]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Join `chunk`'s results for each token, and sum its gradients for the table and the bias."""
    if tokens["hidden"].shape[0] == size:
        return chunk(tokens)
    count = tf.shape(tokens["hidden"])[0]

    def stacked(x: tf.Tensor) -> tf.Tensor:  # Padding has a token weight of zero.
        padded = tf.pad(x, [[0, -count % size]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.reshape(padded, [-1, size, *x.shape[1:]])

    def step(totals: list[tf.Tensor], part: Weights) -> Any:
        results, gradients = chunk(part)
        return [a + b for a, b in zip(totals, gradients, strict=True)], results

    zeros = [tf.zeros(table.shape), tf.zeros(table.shape[:1])]
    totals, results = scan(step, zeros, {k: stacked(v) for k, v in tokens.items()}, types)
    return [tf.reshape(x, [-1, *x.shape[2:]])[:count] for x in results], totals


def _backward(d_logits: tf.Tensor, hidden: tf.Tensor, table: tf.Tensor) -> Any:
    narrow = tf.cast(d_logits, hidden.dtype)
    d_table = f32(tf.transpose(barrier(transposed_times(hidden, narrow))))
    return narrow @ table, [d_table, tf.reduce_sum(d_logits, 0)]


def _softmax(tokens: Weights, weights: Weights, suffix: str, size: int) -> HeadResult:
    dtype = tokens["hidden"].dtype
    table, bias = tf.cast(weights[f"output/table{suffix}"], dtype), bias_of(weights, suffix)

    def chunk(part: Weights) -> Any:
        products = tf.matmul(part["hidden"], table, transpose_b=True)
        logits = f32(products) + bias
        peak = tf.reduce_max(logits, 1)
        exps = tf.exp(logits - peak[:, None])
        total = tf.reduce_sum(exps, 1)
        own = f32(tf.gather(products, part["targets"], batch_dims=1)) + tf.gather(
            bias, part["targets"]
        )
        is_target = tf.equal(tf.range(table.shape[0]), part["targets"][:, None])
        d_logits = (exps * (1 / total)[:, None] - f32(is_target)) * part["weights"][:, None]
        d_hidden, gradients = _backward(d_logits, part["hidden"], table)
        return [tf.math.log(total) + peak - own, d_hidden], gradients

    (losses, d_hidden), (d_table, d_bias) = _in_chunks(
        chunk, tokens, size, table, [tf.float32, dtype]
    )
    return HeadResult(
        losses, d_hidden, {f"output/table{suffix}": d_table, f"output/bias{suffix}": d_bias}
    )


@compiled
def full(tokens: Weights, weights: Weights, first_ids: tuple[int, ...] = ()) -> HeadResult:
    """The full softmax; or the adaptive one's shortlist, if clusters begin at `first_ids`."""
    targets = tf.cast(tokens["targets"], tf.int32)
    if first_ids:
        later = sum(tf.cast(targets >= first, tf.int32) for first in first_ids[1:])
        targets = tf.minimum(targets, first_ids[0]) + later
    size = chunk_size(targets.shape[0], weights["output/table"].shape[0])
    return _softmax({**tokens, "targets": targets}, weights, "", size)


@compiled
def cluster(tokens: Weights, weights: Weights, members: tf.Tensor, start: int, suffix: str) -> Any:
    """One cluster's softmax (Grave et al. 2017), for the tokens `members` `[chunks, size]`."""
    size, members = members.shape[1], tf.reshape(members, [-1])
    real = members < tokens["targets"].shape[0]
    members = tf.where(real, members, 0)
    hidden = tf.gather(tokens["hidden"], members)
    projection = weights.get(f"output/projection{suffix}")
    part = {
        "hidden": hidden if projection is None else hidden @ tf.cast(projection, hidden.dtype),
        "targets": tf.where(
            real, tf.cast(tf.gather(tokens["targets"], members), tf.int32) - start, 0
        ),
        "weights": tf.gather(tokens["weights"], members) * f32(real),
    }
    losses, d_hidden, gradients = _softmax(part, weights, suffix, size)
    if projection is not None:
        gradients[f"output/projection{suffix}"] = f32(tf.matmul(hidden, d_hidden, transpose_a=True))
        d_hidden = tf.matmul(d_hidden, tf.cast(projection, hidden.dtype), transpose_b=True)
    losses = scatter_sum(losses * f32(real), members, tokens["targets"])
    return HeadResult(losses, scatter_sum(d_hidden, members, tokens["hidden"]), gradients)


@compiled
def sampled(
    tokens: Weights, block: Weights, negatives: tf.Tensor, log_chances: tf.Tensor
) -> HeadResult:
    """Targets and `negatives` are places in the row `block`.

    The softmax's sum is estimated without bias: the target's own term, plus each other negative's
    term divided by its chance of being drawn.
    """
    hidden, targets = tokens["hidden"], tf.cast(tokens["targets"], tf.int32)
    rows, biases = block["output/table"], bias_of(block)
    table = tf.cast(tf.gather(rows, negatives), hidden.dtype)
    bias = tf.gather(biases, negatives) - log_chances
    target_rows = tf.gather(rows, targets)
    own = tf.reduce_sum(f32(hidden) * target_rows, 1) + tf.gather(biases, targets)

    def chunk(part: Weights) -> Any:
        logits = f32(tf.matmul(part["hidden"], table, transpose_b=True)) + bias
        is_target = tf.equal(tf.cast(negatives, tf.int32), part["targets"][:, None])
        peak = tf.maximum(tf.reduce_max(logits, 1), part["own"])
        exps = tf.where(is_target, 0.0, tf.exp(logits - peak[:, None]))
        others = tf.reduce_sum(exps, 1)
        total = others + tf.exp(part["own"] - peak)
        factor = part["weights"] / total
        d_hidden, gradients = _backward(exps * factor[:, None], part["hidden"], table)
        return [tf.math.log(total) + peak - part["own"], d_hidden, -others * factor], gradients

    size = chunk_size(hidden.shape[0], table.shape[0])
    types = [tf.float32, hidden.dtype, tf.float32]
    results, (d_table, d_bias) = _in_chunks(
        chunk, {**tokens, "targets": targets, "own": own}, size, table, types
    )
    losses, d_hidden, d_own = results
    d_hidden += tf.cast(d_own[:, None] * target_rows, hidden.dtype)
    slots = tf.concat([tf.cast(negatives, tf.int32), targets], 0)
    gradients = {
        "output/table": scatter_sum(
            tf.concat([d_table, d_own[:, None] * f32(hidden)], 0), slots, rows
        ),
        "output/bias": scatter_sum(tf.concat([d_bias, d_own], 0), slots, biases),
    }
    return HeadResult(losses, d_hidden, gradients)


def _of_band(weights: Weights, band: Band) -> Weights:
    names = (f"output/{name}{band.suffix}" for name in ("table", "bias", "projection"))
    return {name: weights[name] for name in names if name in weights}


def head(
    layout: Layout, weights: Weights, hidden: tf.Tensor, batch: Weights, token_weight: tf.Tensor
) -> HeadResult:
    """The layout's softmax on `hidden` `[time, batch, width]`, for one part of a host batch."""
    targets = batch["target_slots" if layout.num_sampled else "targets"]
    tokens = {
        "hidden": tf.reshape(hidden, [-1, hidden.shape[-1]]),
        # Narrowed only within XLA: outside it, TensorFlow keeps a GPU's int32 tensors on the host.
        "targets": tf.reshape(targets, [-1]),
        "weights": tf.reshape(tf.broadcast_to(token_weight, targets.shape), [-1]),
    }
    first = _of_band(weights, layout.bands[0])
    if layout.num_sampled:
        result = sampled(tokens, first, batch["negative_slots"], batch["log_chances"])
    else:
        result = full(tokens, first, tuple(band.start for band in layout.clusters))
    losses, d_hidden, gradients = result
    for band in layout.clusters:
        members = batch[f"cluster{band.suffix}"]
        part = cluster(tokens, _of_band(weights, band), members, band.start, band.suffix)
        losses, d_hidden = losses + part.losses, d_hidden + part.d_hidden
        gradients |= part.gradients
    return HeadResult(
        tf.reshape(losses, targets.shape), tf.reshape(d_hidden, hidden.shape), gradients
    )
