"""The heads, which turn the network's outputs into probabilities and losses: `model.softmax`."""

import itertools
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any, NamedTuple, Protocol

from pydantic import AfterValidator, Field, PositiveInt

from lm.model.weights import Param
from lm.util.framework import tf
from lm.util.setting import Fraction, In
from lm.util.slots import Part, Slot
from lm.util.tensors import F, Params, Tensor, f32, only, scatter_sum

# How the output vocabulary is laid out, which both the batches and the model follow.


SCOPE = "output/"
"""How the names of a head's weights begin."""


def numbered_name(kind: str, cluster: int) -> str:
    return f"{kind}_{cluster}" if cluster else kind


@dataclass(frozen=True)
class Cluster:
    """Ids `start` to `stop`, which share a table of vectors of `width`."""

    number: int
    start: int
    stop: int
    width: int

    @property
    def size(self) -> int:
        return self.stop - self.start

    def holds(self, ids: Any) -> Any:
        """For each id of an array or a tensor."""
        return (ids >= self.start) & (ids < self.stop)

    def _name(self, kind: str) -> str:
        return SCOPE + numbered_name(kind, self.number)

    # The names of its weights. A model may lack the last two.

    @property
    def table(self) -> str:
        return self._name("table")

    @property
    def bias(self) -> str:
        return self._name("bias")

    @property
    def projection(self) -> str:
        return self._name("projection")


@dataclass(frozen=True)
class Layout:
    clusters: tuple[Cluster, ...]
    """One for the whole vocabulary, or the adaptive softmax's shortlist and then its tail."""
    num_sampled: int = 0
    note: str = ""

    @property
    def vocab_size(self) -> int:
        return self.clusters[-1].stop

    @property
    def tail(self) -> tuple[Cluster, ...]:
        return self.clusters[1:]

    def classes(self, cluster: Cluster) -> int:
        """The size of a cluster's softmax. The shortlist's ends with an entry for each of the tail."""
        return cluster.size + (0 if cluster.number else len(self.tail))


# What a head is: the way from the network's outputs to the next token's probabilities.


class Head(Part):
    """It has a `table`, with a vector for each word, and unless `model.output_bias` is off, a `bias`."""

    def layout(self, vocab_size: int, width: int) -> Layout:
        return Layout((Cluster(0, 0, vocab_size, width),))

    def params(self, width: int) -> list[Param]:
        """Any further weights."""
        return []

    @abstractmethod
    def log_probs(self, p: Params, hidden: Tensor) -> Tensor:
        """From `[N, width]` to `[N, vocabulary]`, exactly and in float32."""


def logits(p: Params, hidden: Tensor, cluster: int = 0) -> Tensor:
    """`[N, words]`: each word's vector times `hidden`, plus its bias."""
    table, bias, projection = (
        p.get(numbered_name(x, cluster)) for x in ("table", "bias", "projection")
    )
    products = tf.matmul(
        hidden if projection is None else hidden @ projection, table, transpose_b=True
    )
    return products if bias is None else products + bias


# The full softmax. It and those that derive from it have a fast way to their loss and its gradients,
# in which no logits are kept for the backward pass. N is a window's tokens.


class Tokens(NamedTuple):
    hidden: Tensor
    """[N, width]"""
    targets: Tensor
    """[N] in int64 until they are within XLA: outside it, a GPU's int32 tensors are on the host."""
    weights: Tensor
    """[N]"""


class Chosen(NamedTuple):
    """What the pipeline has picked for a softmax."""

    negatives: tuple[Tensor, Tensor] | None = None
    """Indices into the touched words, and their log inclusion probabilities."""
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


class FullSoftmax(Head):
    def log_probs(self, p: Params, hidden: Tensor) -> Tensor:
        return tf.nn.log_softmax(logits(p, hidden))

    def loss_and_grads(
        self, kernel: SoftmaxKernel, layout: Layout, params: Params, tokens: Tokens, chosen: Chosen
    ) -> HeadResult:
        words = layout.clusters[0]
        return kernel.full(words, only(params, [words.table, words.bias]), tokens)


def bias_of(params: Params, cluster: Cluster) -> Tensor:
    return (
        params[cluster.bias]
        if cluster.bias in params
        else tf.zeros(tf.shape(params[cluster.table])[:1])
    )


def narrowed(params: Params, cluster: Cluster, hidden: Tensor) -> Tensor:
    """`hidden` at the width of the cluster's vectors."""
    if cluster.projection not in params:
        return hidden
    return hidden @ tf.cast(params[cluster.projection], hidden.dtype)


class SampledSoftmax(FullSoftmax):
    """The sampled softmax: the full one's weights, trained against a sample of the vocabulary.

    The softmax's sum is estimated without bias: the target's own term, plus each other negative's term
    divided by its inclusion probability.
    """

    num_sampled: Annotated[PositiveInt, In.STEPS] = 8192
    """Distinct negatives a step"""
    sampling_power: Annotated[Fraction, In.STEPS] = 0.75
    """Negatives are drawn by frequency to this power"""
    batch_negatives: Annotated[bool, In.STEPS] = False
    """Take the batch's own words as negatives too, in up to half of the sampled slots"""

    def layout(self, vocab_size: int, width: int) -> Layout:
        whole = super().layout(vocab_size, width)
        if self.num_sampled < vocab_size:
            return replace(whole, num_sampled=self.num_sampled)
        note = f"num_sampled covers the vocabulary of {vocab_size:,}, so the softmax is full."
        return replace(whole, note=note)

    def loss_and_grads(
        self, kernel: SoftmaxKernel, layout: Layout, params: Params, tokens: Tokens, chosen: Chosen
    ) -> HeadResult:
        if not chosen.negatives:
            return super().loss_and_grads(kernel, layout, params, tokens, chosen)
        words = layout.clusters[0]
        return kernel.sampled(
            words, only(params, [words.table, words.bias]), tokens, *chosen.negatives
        )


# The adaptive softmax (Grave et al. 2017).
#
# One softmax chooses among the commonest words, the *shortlist*, and the *clusters* of rarer ones. A
# token whose target is in a cluster pays for that cluster's own softmax as well.


def _rising(cutoffs: tuple[int, ...]) -> tuple[int, ...]:
    if list(cutoffs) != sorted(set(cutoffs)):
        raise ValueError("cutoffs must rise")
    return cutoffs


class AdaptiveSoftmax(FullSoftmax):
    cutoffs: Annotated[tuple[PositiveInt, ...], AfterValidator(_rising)] = (4000, 20000, 100000)
    """Where the clusters after the shortlist begin"""
    cluster_shrink: Annotated[float, Field(ge=1)] = 2.0
    """Each cluster's vectors are this many times narrower than the last's"""

    def layout(self, vocab_size: int, width: int) -> Layout:
        cutoffs = [cutoff for cutoff in self.cutoffs if cutoff < vocab_size]
        note = f"Cutoffs past the vocabulary of {vocab_size:,} are dropped, leaving {cutoffs}."
        clusters = tuple(
            Cluster(i, start, stop, max(1, int(width / self.cluster_shrink**i)))
            for i, (start, stop) in enumerate(itertools.pairwise([0, *cutoffs, vocab_size]))
        )
        return Layout(clusters, note=note if len(cutoffs) < len(self.cutoffs) else "")

    def log_probs(self, p: Params, hidden: Tensor) -> Tensor:
        numbers = [n for n in range(len(self.cutoffs) + 1) if numbered_name("table", n) in p]
        first, *within = (tf.nn.log_softmax(logits(p, hidden, n)) for n in numbers)
        if not within:
            return first
        words, *tail = tf.split(first, [first.shape[1] - len(within)] + [1] * len(within), 1)
        return tf.concat([words, *(a + b for a, b in zip(tail, within, strict=True))], 1)

    def loss_and_grads(
        self, kernel: SoftmaxKernel, layout: Layout, params: Params, tokens: Tokens, chosen: Chosen
    ) -> HeadResult:
        if not layout.tail:
            return super().loss_and_grads(kernel, layout, params, tokens, chosen)
        first, *own = (only(params, [x.table, x.bias, x.projection]) for x in layout.clusters)
        losses, d_hidden, gradients = kernel.prepared(_shortlist)(
            kernel, layout.clusters, first, tokens
        )
        for cluster, p, members in zip(layout.tail, own, chosen.members, strict=True):
            more = kernel.prepared(_within)(kernel, cluster, p, tokens, members)
            losses, d_hidden = losses + more.losses, d_hidden + more.d_hidden
            gradients.update(more.gradients)
        return HeadResult(losses, d_hidden, gradients)


def _shortlist(
    kernel: SoftmaxKernel, clusters: tuple[Cluster, ...], params: Params, tokens: Tokens
) -> HeadResult:
    """A target in a cluster becomes that cluster's entry, after the shortlist's words."""
    ids = tf.cast(tokens.targets, tf.int32)
    later = sum(tf.cast(ids >= cluster.start, tf.int32) for cluster in clusters[2:])
    return kernel.full(
        clusters[0], params, tokens._replace(targets=tf.minimum(ids, clusters[0].size) + later)
    )


def _within(
    kernel: SoftmaxKernel, cluster: Cluster, params: Params, tokens: Tokens, members: Tensor
) -> HeadResult:
    """One cluster's softmax for the tokens `members`; the others' results are zero."""
    real = members < tokens.targets.shape[0]
    members = tf.where(real, members, 0)
    hidden, targets, weights = (tf.gather(each, members) for each in tokens)
    targets = tf.where(real, tf.cast(targets, tf.int32) - cluster.start, 0)
    inside = Tokens(narrowed(params, cluster, hidden), targets, weights * f32(real))
    losses, d_hidden, gradients = kernel.full(cluster, params, inside)
    if cluster.projection in params:
        gradients[cluster.projection] = f32(tf.matmul(hidden, d_hidden, transpose_a=True))
        projection = tf.cast(params[cluster.projection], hidden.dtype)
        d_hidden = tf.matmul(d_hidden, projection, transpose_b=True)
    losses = scatter_sum(losses * f32(real), members, tokens.targets)
    return HeadResult(losses, scatter_sum(d_hidden, members, tokens.hidden), gradients)


HEAD = Slot[Head](
    "model",
    "softmax",
    Head,
    {
        "full": FullSoftmax,
        "sampled": SampledSoftmax,
        "adaptive": AdaptiveSoftmax,
    },
)
