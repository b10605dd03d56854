"""The softmaxes in TensorFlow's own ops: their gradients for training, and their exact log-probabilities."""

import functools
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar, cast

import numpy as np
from numpy.typing import NDArray

from lm.model.heads import Cluster, Layout, Negatives
from lm.model.spec import ModelSpec
from lm.util.framework import tf
from lm.util.tensors import (
    F,
    Params,
    Tensor,
    barrier,
    compiled,
    f32,
    map_leaves,
    round_up,
    scan,
    scatter_sum,
    subset,
    traced,
)

# A head's loss and gradients in TensorFlow's own ops. N is a window's tokens, and K the classes.


MAX_LOGITS = 1 << 25
"""The most logits that a head holds at once, unless MIN_CHUNK tokens need more."""
MIN_CHUNK = 256
TokenArrays = TypeVar("TokenArrays", bound=tuple[Any, ...])
_compiled_once = functools.cache(compiled)


class Tokens(NamedTuple):
    hidden: Tensor
    """[N, width]"""
    targets: Tensor
    """[N] in int64 until they are within XLA: outside it, a GPU's int32 tensors are on the host."""
    weights: Tensor
    """[N]"""


class SoftmaxIndices(NamedTuple):
    """What the pipeline has picked for a softmax."""

    negatives: Negatives | None = None
    members: tuple[Tensor, ...] = ()
    """For each cluster of the tail, the tokens whose target is in it."""


class HeadResult(NamedTuple):
    losses: Tensor
    """[N]"""
    d_hidden: Tensor
    gradients: Params
    """These and `d_hidden` are of sum(losses x the tokens' weights)."""


class SoftmaxKernel(Protocol):
    """How a softmax's loss is run on a device."""

    def prepared(self, function: F) -> F:
        """`function`, compiled whole or left as it is."""

    def full(self, cluster: Cluster, params: Params, tokens: Tokens) -> HeadResult:
        """Over the cluster's table, which the targets index."""

    def sampled(
        self,
        cluster: Cluster,
        params: Params,
        tokens: Tokens,
        negatives: Tensor,
        log_q: Tensor,
    ) -> HeadResult:
        """Over each token's target and the negatives."""


def bias_of(params: Params, cluster: Cluster) -> Tensor:
    if cluster.bias in params:
        return params[cluster.bias]
    return tf.zeros(tf.shape(params[cluster.table])[:1])


def projected(params: Params, cluster: Cluster, hidden: Tensor) -> Tensor:
    """`hidden` at the width of the cluster's vectors."""
    if cluster.projection not in params:
        return hidden
    return hidden @ tf.cast(params[cluster.projection], hidden.dtype)


def loss_and_grads(
    kernel: SoftmaxKernel, layout: Layout, params: Params, tokens: Tokens, indices: SoftmaxIndices
) -> HeadResult:
    """`token_losses` of the full, sampled or adaptive softmax, with no logits kept for the backward pass."""
    first, *own = (subset(params, [x.table, x.bias, x.projection]) for x in layout.clusters)
    if indices.negatives:
        return kernel.sampled(layout.clusters[0], first, tokens, *indices.negatives)
    if not layout.tail:
        return kernel.full(layout.clusters[0], first, tokens)
    shortlist = kernel.prepared(_shortlist)
    losses, d_hidden, gradients = shortlist(kernel, layout.clusters, first, tokens)
    for cluster, p, members in zip(layout.tail, own, indices.members, strict=True):
        more = kernel.prepared(_tail_cluster)(kernel, cluster, p, tokens, members)
        losses += more.losses
        d_hidden += more.d_hidden
        gradients.update(more.gradients)
    return HeadResult(losses, d_hidden, gradients)


def _shortlist(
    kernel: SoftmaxKernel, clusters: tuple[Cluster, ...], params: Params, tokens: Tokens
) -> HeadResult:
    """A target in a cluster becomes that cluster's entry, after the shortlist's words."""
    ids = tf.cast(tokens.targets, tf.int32)
    later = sum(tf.cast(ids >= cluster.start, tf.int32) for cluster in clusters[2:])
    entries = tf.minimum(ids, clusters[0].size) + later
    return kernel.full(clusters[0], params, tokens._replace(targets=entries))


def _tail_cluster(
    kernel: SoftmaxKernel, cluster: Cluster, params: Params, tokens: Tokens, members: Tensor
) -> HeadResult:
    """One cluster's softmax for the tokens `members`; the others' results are zero."""
    real = members < tokens.targets.shape[0]
    members = tf.where(real, members, 0)
    hidden, targets, weights = (tf.gather(each, members) for each in tokens)
    targets = tf.where(real, tf.cast(targets, tf.int32) - cluster.start, 0)
    inside = Tokens(projected(params, cluster, hidden), targets, weights * f32(real))
    losses, d_hidden, gradients = kernel.full(cluster, params, inside)
    if cluster.projection in params:
        gradients[cluster.projection] = f32(tf.matmul(hidden, d_hidden, transpose_a=True))
        projection = tf.cast(params[cluster.projection], hidden.dtype)
        d_hidden = tf.matmul(d_hidden, projection, transpose_b=True)
    losses = scatter_sum(losses * f32(real), members, tokens.targets)
    return HeadResult(losses, scatter_sum(d_hidden, members, tokens.hidden), gradients)


class AutodiffHead:
    """Any head, from its `token_losses`, in float32."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._pass = compiled(self._losses_and_gradients)

    def __call__(self, params: Params, tokens: Tokens, indices: SoftmaxIndices) -> HeadResult:
        return self._pass(self.spec.head_params(params), tokens, indices.negatives)

    def _losses_and_gradients(
        self, params: Params, tokens: Tokens, negatives: Negatives | None
    ) -> HeadResult:
        dtype = tokens.hidden.dtype
        size = self.spec.layout.vocab_size
        weights = list(params.values())

        def chunk(some: Tokens) -> tuple[list[Tensor], list[Tensor]]:
            with tf.GradientTape() as tape:
                tape.watch([some.hidden, weights])
                losses = self.spec.token_losses(params, f32(some.hidden), some.targets, negatives)
            zero = tf.UnconnectedGradients.ZERO
            sources = [some.hidden, *weights]
            d_hidden, *gradients = tape.gradient(losses, sources, some.weights, zero)
            return [losses, d_hidden], list(map(tf.convert_to_tensor, gradients))

        types = [tf.float32, dtype]
        (losses, d_hidden), gradients = _in_chunks(chunk, tokens, weights, types, size)
        return HeadResult(losses, d_hidden, Params(dict(zip(params, gradients, strict=True))))


@dataclass(frozen=True)
class TensorFlowSoftmax:
    """The softmax's gradients, written out."""

    whole_in_xla: bool = True
    """Otherwise only the work between the products is compiled. In float32 on a CPU, oneDNN's large
    products are faster than XLA's."""

    def prepared(self, function: F) -> F:
        return cast(F, _compiled_once(function)) if self.whole_in_xla else function

    def full(self, cluster: Cluster, params: Params, tokens: Tokens) -> HeadResult:
        return self.prepared(_full)(self, cluster, params, tokens)

    def sampled(
        self,
        cluster: Cluster,
        params: Params,
        tokens: Tokens,
        negatives: Tensor,
        log_q: Tensor,
    ) -> HeadResult:
        return self.prepared(_sampled)(self, cluster, params, tokens, negatives, log_q)

    def table_gradient(self, d_logits: Tensor, hidden: Tensor) -> Tensor:
        """`d_logits` transposed, times `hidden`: `[K, width]` in float32."""
        if not self.whole_in_xla:
            return tf.matmul(d_logits, hidden, transpose_a=True)
        # The barriers keep the transpositions out of the product: on a CPU, one with a transposed
        # left operand runs at half speed.
        return f32(tf.transpose(barrier(barrier(tf.transpose(hidden)) @ d_logits)))


def _full(
    kernel: TensorFlowSoftmax, cluster: Cluster, params: Params, tokens: Tokens
) -> HeadResult:
    """The targets index the cluster's table."""
    dtype = tokens.hidden.dtype
    table = tf.cast(params[cluster.table], dtype)
    bias = bias_of(params, cluster)

    def chunk(some: Tokens) -> tuple[list[Tensor], list[Tensor]]:
        products = tf.matmul(some.hidden, table, transpose_b=True)
        losses, d_logits, d_bias = _full_losses(products, bias, some.targets, some.weights)
        d_logits = tf.cast(d_logits, dtype)
        return [losses, d_logits @ table], [kernel.table_gradient(d_logits, some.hidden), d_bias]

    tokens = tokens._replace(targets=tf.cast(tokens.targets, tf.int32))
    types = [tf.float32, dtype]
    (losses, d_hidden), (d_table, d_bias) = _in_chunks(chunk, tokens, [table, bias], types)
    return HeadResult(losses, d_hidden, Params({cluster.table: d_table, cluster.bias: d_bias}))


@compiled
def _full_losses(
    products: Tensor, bias: Tensor, targets: Tensor, weights: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """From `products` `[N, K]`: the losses, and the gradients for the logits and for the bias."""
    logits = f32(products) + bias
    peak = tf.reduce_max(logits, 1)
    exps = tf.exp(logits - peak[:, None])
    total = tf.reduce_sum(exps, 1)
    own = f32(tf.gather(products, targets, batch_dims=1)) + tf.gather(bias, targets)
    is_target = tf.equal(tf.range(bias.shape[0]), targets[:, None])
    d_logits = (exps * (1 / total)[:, None] - f32(is_target)) * weights[:, None]
    return tf.math.log(total) + peak - own, d_logits, tf.reduce_sum(d_logits, 0)


def _sampled(
    kernel: TensorFlowSoftmax,
    cluster: Cluster,
    params: Params,
    tokens: Tokens,
    negatives: Tensor,
    log_q: Tensor,
) -> HeadResult:
    """`params` hold the touched words alone, which the targets and `negatives` `[K]` index."""
    hidden = tokens.hidden
    dtype = tokens.hidden.dtype
    targets, negatives = tf.cast(tokens.targets, tf.int32), tf.cast(negatives, tf.int32)
    vectors = params[cluster.table]
    biases = bias_of(params, cluster)
    table = tf.cast(tf.gather(vectors, negatives), dtype)
    bias = tf.gather(biases, negatives) - log_q
    target_vectors = tf.gather(vectors, targets)
    target_logits = tf.reduce_sum(f32(hidden) * target_vectors, 1) + tf.gather(biases, targets)

    def chunk(some: tuple[Tensor, ...]) -> tuple[list[Tensor], list[Tensor]]:
        hidden, *others = some
        products = tf.matmul(hidden, table, transpose_b=True)
        losses, d_logits, d_bias, d_target = _sampled_losses(products, bias, negatives, *others)
        d_logits = tf.cast(d_logits, dtype)
        d_table = kernel.table_gradient(d_logits, hidden)
        return [losses, d_logits @ table, d_target], [d_table, d_bias]

    per_token: tuple[Tensor, ...] = (hidden, targets, target_logits, tokens.weights)
    (losses, d_hidden, d_target), (d_table, d_bias) = _in_chunks(
        chunk, per_token, [table, bias], [tf.float32, dtype, tf.float32]
    )
    d_hidden += tf.cast(d_target[:, None] * target_vectors, dtype)
    words = tf.concat([negatives, targets], 0)
    d_table = tf.concat([d_table, d_target[:, None] * f32(hidden)], 0)
    gradients = {
        cluster.table: scatter_sum(d_table, words, vectors),
        cluster.bias: scatter_sum(tf.concat([d_bias, d_target], 0), words, biases),
    }
    return HeadResult(losses, d_hidden, Params(gradients))


@compiled
def _sampled_losses(
    products: Tensor,
    bias: Tensor,
    negatives: Tensor,
    targets: Tensor,
    target_logits: Tensor,
    weights: Tensor,
) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """The losses, and the gradients for the negatives' logits, their bias and the targets' logits."""
    logits = f32(products) + bias
    peak = tf.maximum(tf.reduce_max(logits, 1), target_logits)
    exps = tf.where(tf.equal(negatives, targets[:, None]), 0.0, tf.exp(logits - peak[:, None]))
    others = tf.reduce_sum(exps, 1)
    total = others + tf.exp(target_logits - peak)
    factor = weights / total
    d_logits = exps * factor[:, None]
    losses = tf.math.log(total) + peak - target_logits
    return losses, d_logits, tf.reduce_sum(d_logits, 0), -others * factor


def _in_chunks(
    chunk: Callable[[TokenArrays], tuple[list[Tensor], list[Tensor]]],
    tokens: TokenArrays,
    weights: list[Tensor],
    result_types: list[tf.DType],
    classes: int = 0,
) -> tuple[list[Tensor], list[Tensor]]:
    """Give `chunk` a few tokens at a time, so that all their logits never exist at once. Joins its
    results for each token, and sums its gradients for the `weights`, of which the first
    has a row for each of the `classes`, unless those are given."""
    known = tokens[0].shape[0]  # A cluster's size is known only once XLA compiles it.
    count = known or tf.shape(tokens[0])[0]
    chunks = -(-count // max(MIN_CHUNK, MAX_LOGITS // (classes or weights[0].shape[0])))

    def stacked(x: Tensor) -> Tensor:  # Padding has a weight of zero.
        size = round_up(-(-count // chunks), 8)
        padded = tf.pad(x, [[0, chunks * size - count]] + [[0, 0]] * (x.shape.rank - 1))
        return tf.reshape(padded, [chunks, size, *x.shape[1:]])

    def step(totals: list[Tensor], some: TokenArrays) -> tuple[list[Tensor], list[Tensor]]:
        results, gradients = chunk(some)
        return [a + b for a, b in zip(totals, gradients, strict=True)], results

    def several() -> tuple[list[Tensor], list[Tensor]]:
        zeros = [tf.zeros(each.shape) for each in weights]
        totals, results = scan(step, zeros, map_leaves(stacked, tokens), result_types)
        return [tf.reshape(x, [-1, *x.shape[2:]])[:count] for x in results], totals

    if known:
        return chunk(tokens) if chunks == 1 else several()
    return tf.cond(chunks == 1, lambda: chunk(tokens), several)


# The exact log-probability of given targets, in float32, whichever softmax trained the weights.


MANY_TOKENS, FEW_TOKENS = 1024, 128
"""Tokens are taken in the larger number while enough are left, so two shapes are compiled."""


@compiled
def running_softmax(
    hidden: Tensor, targets: Tensor, table: Tensor, bias: Tensor, words: int
) -> Tensor:
    """A running log-sum-exp over at most `words` at a time, whose logits stay in the cache."""
    classes = table.shape[0]
    blocks = -(-classes // words)
    size = -(-classes // blocks)

    def add_block(block: Tensor, peak: Tensor, total: Tensor) -> Any:
        # The last block reaches back to stay whole; the words it shares are masked.
        start = tf.minimum(block * size, classes - size)
        fresh = start + tf.range(size) >= block * size
        vectors = tf.slice(table, [start, 0], [size, table.shape[1]])
        logits = tf.matmul(hidden, vectors, transpose_b=True)
        logits += tf.where(fresh, tf.slice(bias, [start], [size]), -np.inf)
        new_peak = tf.maximum(peak, tf.reduce_max(logits, 1))
        added = tf.reduce_sum(tf.exp(logits - new_peak[:, None]), 1)
        return block + 1, new_peak, total * tf.exp(peak - new_peak) + added

    own = tf.reduce_sum(hidden * tf.gather(table, targets), 1) + tf.gather(bias, targets)
    first = 0, own, tf.zeros_like(own)
    _, peak, total = tf.while_loop(lambda i, *_: i < blocks, add_block, first)
    return own - peak - tf.math.log(total)


@traced
def _in_parallel(splits: int, hidden: Tensor, targets: Tensor, *others: Any) -> Tensor:
    shares = zip(tf.split(hidden, splits), tf.split(targets, splits), strict=True)
    return tf.concat([running_softmax(*share, *others) for share in shares], 0)


class SoftmaxBatch(NamedTuple):
    """Some tokens that go through one cluster's softmax together. A token's log-probability is the
    sum over its batches."""

    cluster: int
    tokens: NDArray[np.int64]
    """Padded with copies of the last, as are the `targets`."""
    targets: NDArray[np.int64]
    """Indices into the cluster's table."""
    real: int
    """How many are no padding."""


class ExactLogProbs(Protocol):
    def softmax_batches(
        self, tokens: NDArray[np.int64], targets: NDArray[np.int64]
    ) -> list[SoftmaxBatch]:
        """On the host: the work that scores each of the `tokens` against its target."""

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        """On the device: one batch."""


def _batches(
    cluster: int, most: int, tokens: NDArray[np.int64], targets: NDArray[np.int64]
) -> list[SoftmaxBatch]:
    softmax_batches = []
    start = 0
    while (left := len(targets) - start) > 0:
        size = most if left >= most else FEW_TOKENS
        some = np.minimum(np.arange(start, start + size), len(targets) - 1)
        softmax_batches.append(SoftmaxBatch(cluster, tokens[some], targets[some], min(size, left)))
        start += size
    return softmax_batches


class PlainLogProbs:
    """Any head, from its `log_probs`."""

    def __init__(self, spec: ModelSpec) -> None:
        self.spec = spec
        self._score = compiled(self._of_targets)

    def _of_targets(self, params: Params, hidden: Tensor, targets: Tensor) -> Tensor:
        log_probs = self.spec.log_probs(params, hidden)
        return tf.gather(log_probs, tf.cast(targets, tf.int32), batch_dims=1)

    def softmax_batches(
        self, tokens: NDArray[np.int64], targets: NDArray[np.int64]
    ) -> list[SoftmaxBatch]:
        return _batches(0, FEW_TOKENS, tokens, targets)

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        return self._score(self.spec.head_params(params), hidden, targets)


@dataclass(frozen=True)
class RunningSoftmax:
    layout: Layout
    block_words: int
    token_splits: int
    """So many splits of the tokens run in parallel."""

    def softmax_batches(
        self, tokens: NDArray[np.int64], targets: NDArray[np.int64]
    ) -> list[SoftmaxBatch]:
        shortlist, *tail = self.layout.clusters
        numbers = np.searchsorted([cluster.start for cluster in tail], targets, side="right")
        entries = np.where(numbers, shortlist.size + numbers - 1, targets)
        softmax_batches = _batches(0, MANY_TOKENS, tokens, entries)
        for cluster in tail:
            members = numbers == cluster.number
            own = targets[members] - cluster.start
            softmax_batches += _batches(cluster.number, MANY_TOKENS, tokens[members], own)
        return softmax_batches

    def __call__(self, params: Params, cluster: int, hidden: Tensor, targets: Tensor) -> Tensor:
        words = self.layout.clusters[cluster]
        weights = params[words.table], bias_of(params, words)
        vectors = projected(params, words, hidden)
        return _in_parallel(self.token_splits, vectors, targets, *weights, self.block_words)
