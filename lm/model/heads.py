"""The heads, which turn the network's outputs into probabilities and losses: `model.softmax`."""

import itertools
import math
from abc import abstractmethod
from dataclasses import dataclass, replace
from typing import Annotated, Any

from pydantic import AfterValidator, Field, PositiveInt

from lm.model.weights import Param
from lm.util.framework import tf
from lm.util.setting import Fraction, Part, Slot
from lm.util.tensors import Params, Tensor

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


Negatives = tuple[Tensor, Tensor]
"""A sampled softmax's `[K]` ids, and their log inclusion probabilities."""


class Head(Part):
    """The way from the network's outputs to the next token's probabilities.

    It has a `table`, with a vector for each word, and unless `model.output_bias` is off, a `bias`."""

    def layout(self, vocab_size: int, width: int) -> Layout:
        return Layout((Cluster(0, 0, vocab_size, width),))

    def params(self, width: int) -> list[Param]:
        """Any further weights."""
        return []

    @abstractmethod
    def log_probs(self, p: Params, hidden: Tensor) -> Tensor:
        """From `[N, width]` to `[N, vocabulary]`, exactly and in float32."""

    def token_losses(
        self, p: Params, hidden: Tensor, targets: Tensor, negatives: Negatives | None = None
    ) -> Tensor:
        """`[N]`: the cross-entropy that training minimises. A kernel is only a faster way to this."""
        log_probs = self.log_probs(p, hidden)
        is_target = tf.equal(tf.range(tf.shape(log_probs)[1]), tf.cast(targets, tf.int32)[:, None])
        return -tf.reduce_sum(tf.where(is_target, log_probs, 0.0), 1)


def logits(p: Params, hidden: Tensor, cluster: int = 0) -> Tensor:
    """`[N, words]`: each word's vector times `hidden`, plus its bias."""
    names = (numbered_name(x, cluster) for x in ("table", "bias", "projection"))
    table, bias, projection = map(p.get, names)
    hidden = hidden if projection is None else hidden @ projection
    products = tf.matmul(hidden, table, transpose_b=True)
    return products if bias is None else products + bias


class FullSoftmax(Head):
    def log_probs(self, p: Params, hidden: Tensor) -> Tensor:
        return tf.nn.log_softmax(logits(p, hidden))


class SampledSoftmax(FullSoftmax):
    """The sampled softmax: the full one's weights, trained against a sample of the vocabulary.

    The softmax's sum is estimated without bias: the target's own term, plus each other negative's term
    divided by its inclusion probability.
    """

    num_sampled: PositiveInt = 8192
    """Distinct negatives a step"""
    sampling_power: Fraction = 0.75
    """Negatives are drawn by frequency to this power"""
    batch_negatives: bool = False
    """Take the batch's own words as negatives too, in up to half of the sampled slots"""

    def layout(self, vocab_size: int, width: int) -> Layout:
        whole = super().layout(vocab_size, width)
        if self.num_sampled < vocab_size:
            return replace(whole, num_sampled=self.num_sampled)
        note = f"num_sampled covers the vocabulary of {vocab_size:,}, so the softmax is full."
        return replace(whole, note=note)

    def token_losses(
        self, p: Params, hidden: Tensor, targets: Tensor, negatives: Negatives | None = None
    ) -> Tensor:
        """With `negatives`, `p` holds only the touched words, which the ids index."""
        if negatives is None:
            return super().token_losses(p, hidden, targets)
        ids, log_q = negatives
        scores = logits(p, hidden)
        own = tf.gather(scores, targets, batch_dims=1)
        others = tf.gather(scores, ids, axis=1) - log_q
        others = tf.where(tf.equal(ids, targets[:, None]), -math.inf, others)
        return tf.reduce_logsumexp(tf.concat([own[:, None], others], 1), 1) - own


def _rising(cutoffs: tuple[int, ...]) -> tuple[int, ...]:
    if list(cutoffs) != sorted(set(cutoffs)):
        raise ValueError("cutoffs must rise")
    return cutoffs


class AdaptiveSoftmax(FullSoftmax):
    """The adaptive softmax (Grave et al. 2017).

    One softmax chooses among the commonest words, the *shortlist*, and the *clusters* of rarer ones. A
    token whose target is in a cluster pays for that cluster's own softmax as well."""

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
