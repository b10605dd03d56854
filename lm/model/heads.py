"""The three softmaxes for training. Each gives its losses and its gradients in one pass.

Logits exist for one chunk of tokens at a time and are never kept for a backward pass. A head is one
XLA function, unless it is taken `apart`: then only the work between its products is compiled.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from lm.model.ops import Weights, barrier, compiled, f32, scan, scatter_sum, transposed_times
from lm.runtime import tf
from lm.spec.layout import Band, Layout, round_up

MAX_LOGITS = 1 << 25
"""The most logits that a head holds at once, unless MIN_CHUNK tokens need more."""
MIN_CHUNK = 256
CPU_APART_LOGITS = 1 << 22
"""From this size on, oneDNN's float32 products are faster than XLA's."""
_whole = functools.cache(compiled)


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
    chunk: Callable[[Weights], Any], tokens: Weights, table: tf.Tensor, types: list[Any]
) -> tuple[list[tf.Tensor], list[tf.Tensor]]:
    """Join `chunk`'s results for each token, and sum its gradients for the table and the bias."""
    known = tokens["hidden"].shape[0]  # A cluster's size is known only once XLA compiles it.
    count = known or tf.shape(tokens["hidden"])[0]
    chunks = -(-count // max(MIN_CHUNK, MAX_LOGITS // table.shape[0]))

    def stacked(x: tf.Tensor) -> tf.Tensor:  # Padding has a token weight of zero.
        size = round_up(-(-count // chunks), 8)
        padded = tf.pad(x, [[0, chunks * size - count]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.reshape(padded, [chunks, size, *x.shape[1:]])

    def step(totals: list[tf.Tensor], part: Weights) -> Any:
        results, gradients = chunk(part)
        return [a + b for a, b in zip(totals, gradients, strict=True)], results

    def several() -> Any:
        zeros = [tf.zeros(table.shape), tf.zeros(table.shape[:1])]
        totals, results = scan(step, zeros, {k: stacked(v) for k, v in tokens.items()}, types)
        return [tf.reshape(x, [-1, *x.shape[2:]])[:count] for x in results], totals

    if known:
        return chunk(tokens) if chunks == 1 else several()
    return tf.cond(chunks == 1, lambda: chunk(tokens), several)


def _backward(d_logits: tf.Tensor, hidden: tf.Tensor, table: tf.Tensor, apart: bool) -> Any:
    """The gradients for `hidden` and for `table`."""
    narrow = tf.cast(d_logits, hidden.dtype)
    if apart:
        return narrow @ table, tf.matmul(narrow, hidden, transpose_a=True)
    return narrow @ table, f32(tf.transpose(barrier(transposed_times(hidden, narrow))))


@compiled
def _exact_losses(products: tf.Tensor, bias: tf.Tensor, part: Weights) -> Any:
    """The losses, and the gradients for the logits and for the bias."""
    logits = f32(products) + bias
    peak = tf.reduce_max(logits, 1)
    exps = tf.exp(logits - peak[:, None])
    total = tf.reduce_sum(exps, 1)
    own = f32(tf.gather(products, part["targets"], batch_dims=1)) + tf.gather(bias, part["targets"])
    is_target = tf.equal(tf.range(bias.shape[0]), part["targets"][:, None])
    d_logits = (exps * (1 / total)[:, None] - f32(is_target)) * part["weights"][:, None]
    return tf.math.log(total) + peak - own, d_logits, tf.reduce_sum(d_logits, 0)


def _softmax(tokens: Weights, weights: Weights, suffix: str, apart: bool) -> HeadResult:
    dtype = tokens["hidden"].dtype
    table, bias = tf.cast(weights[f"output/table{suffix}"], dtype), bias_of(weights, suffix)

    def chunk(part: Weights) -> Any:
        products = tf.matmul(part["hidden"], table, transpose_b=True)
        losses, d_logits, d_bias = _exact_losses(products, bias, part)
        d_hidden, d_table = _backward(d_logits, part["hidden"], table, apart)
        return [losses, d_hidden], [d_table, d_bias]

    (losses, d_hidden), (d_table, d_bias) = _in_chunks(chunk, tokens, table, [tf.float32, dtype])
    return HeadResult(
        losses, d_hidden, {f"output/table{suffix}": d_table, f"output/bias{suffix}": d_bias}
    )


def full(
    tokens: Weights, weights: Weights, first_ids: tuple[int, ...] = (), apart: bool = False
) -> HeadResult:
    """The full softmax; or the adaptive one's shortlist, if clusters begin at `first_ids`."""
    targets = tf.cast(tokens["targets"], tf.int32)
    if first_ids:
        later = sum(tf.cast(targets >= first, tf.int32) for first in first_ids[1:])
        targets = tf.minimum(targets, first_ids[0]) + later
    return _softmax({**tokens, "targets": targets}, weights, "", apart)


def cluster(
    tokens: Weights, weights: Weights, members: tf.Tensor, band: Band, apart: bool = False
) -> HeadResult:
    """One cluster's softmax (Grave et al. 2017), for the tokens `members`."""
    real = members < tokens["targets"].shape[0]
    members = tf.where(real, members, 0)
    hidden, targets, token_weights = (
        tf.gather(tokens[name], members) for name in ("hidden", "targets", "weights")
    )
    projection = weights.get(name := f"output/projection{band.suffix}")
    part = {
        "hidden": hidden if projection is None else hidden @ tf.cast(projection, hidden.dtype),
        "targets": tf.where(real, tf.cast(targets, tf.int32) - band.start, 0),
        "weights": token_weights * f32(real),
    }
    losses, d_hidden, gradients = _softmax(part, weights, band.suffix, apart)
    if projection is not None:
        gradients[name] = f32(tf.matmul(hidden, d_hidden, transpose_a=True))
        d_hidden = tf.matmul(d_hidden, tf.cast(projection, hidden.dtype), transpose_b=True)
    losses = scatter_sum(losses * f32(real), members, tokens["targets"])
    return HeadResult(losses, scatter_sum(d_hidden, members, tokens["hidden"]), gradients)


@compiled
def _sampled_losses(
    products: tf.Tensor, bias: tf.Tensor, negatives: tf.Tensor, part: Weights
) -> Any:
    """The losses, and the gradients for the negatives' logits, their bias and the targets' logits."""
    logits = f32(products) + bias
    is_target = tf.equal(negatives, part["targets"][:, None])
    peak = tf.maximum(tf.reduce_max(logits, 1), part["own"])
    exps = tf.where(is_target, 0.0, tf.exp(logits - peak[:, None]))
    others = tf.reduce_sum(exps, 1)
    total = others + tf.exp(part["own"] - peak)
    factor = part["weights"] / total
    d_logits = exps * factor[:, None]
    losses = tf.math.log(total) + peak - part["own"]
    return losses, d_logits, tf.reduce_sum(d_logits, 0), -others * factor


def sampled(
    tokens: Weights,
    block: Weights,
    negatives: tf.Tensor,
    log_chances: tf.Tensor,
    apart: bool = False,
) -> HeadResult:
    """Targets and `negatives` are places in the row `block`.

    The softmax's sum is estimated without bias: the target's own term, plus each other negative's
    term divided by its chance of being drawn.
    """
    hidden, targets = tokens["hidden"], tf.cast(tokens["targets"], tf.int32)
    negatives = tf.cast(negatives, tf.int32)
    rows, biases = block["output/table"], bias_of(block)
    table = tf.cast(tf.gather(rows, negatives), hidden.dtype)
    bias = tf.gather(biases, negatives) - log_chances
    target_rows = tf.gather(rows, targets)
    own = tf.reduce_sum(f32(hidden) * target_rows, 1) + tf.gather(biases, targets)

    def chunk(part: Weights) -> Any:
        products = tf.matmul(part["hidden"], table, transpose_b=True)
        losses, d_logits, d_bias, d_own = _sampled_losses(products, bias, negatives, part)
        d_hidden, d_table = _backward(d_logits, part["hidden"], table, apart)
        return [losses, d_hidden, d_own], [d_table, d_bias]

    types = [tf.float32, hidden.dtype, tf.float32]
    (losses, d_hidden, d_own), (d_table, d_bias) = _in_chunks(
        chunk, {**tokens, "targets": targets, "own": own}, table, types
    )
    d_hidden += tf.cast(d_own[:, None] * target_rows, hidden.dtype)
    slots = tf.concat([negatives, targets], 0)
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
    layout: Layout,
    weights: Weights,
    hidden: tf.Tensor,
    batch: Weights,
    token_weight: tf.Tensor,
    gpu: bool,
) -> HeadResult:
    """The layout's softmax on `hidden` `[time, batch, width]`, for one part of a host batch."""
    targets = batch["target_slots" if layout.num_sampled else "targets"]
    tokens = {
        "hidden": tf.reshape(hidden, [-1, hidden.shape[-1]]),
        # Narrowed only within XLA: outside it, TensorFlow keeps a GPU's int32 tensors on the host.
        "targets": tf.reshape(targets, [-1]),
        "weights": tf.reshape(tf.broadcast_to(token_weight, targets.shape), [-1]),
    }
    logits = targets.shape.num_elements() * (layout.num_sampled or layout.bands[0].size)
    apart = not gpu and hidden.dtype == tf.float32 and logits >= CPU_APART_LOGITS

    def run(function: Callable[..., HeadResult], *arguments: Any) -> HeadResult:
        return function(tokens, *arguments, True) if apart else _whole(function)(tokens, *arguments)

    first = _of_band(weights, layout.bands[0])
    if layout.num_sampled:
        result = run(sampled, first, batch["negative_slots"], batch["log_chances"])
    else:
        result = run(full, first, tuple(band.start for band in layout.clusters))
    losses, d_hidden, gradients = result
    for band in layout.clusters:
        part = run(cluster, _of_band(weights, band), batch[f"cluster{band.suffix}"], band)
        losses, d_hidden = losses + part.losses, d_hidden + part.d_hidden
        gradients |= part.gradients
    return HeadResult(
        tf.reshape(losses, targets.shape), tf.reshape(d_hidden, hidden.shape), gradients
    )
