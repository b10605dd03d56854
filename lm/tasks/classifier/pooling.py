"""A classifier is a language model's word vectors and layers, and one dense layer on top, which reads
the top layer's outputs pooled over a whole text (Howard and Ruder 2018).

A text may span several windows. Each gives its `Pools`, and those of all windows are then merged.
"""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.text.tokenizer import Ids
from lm.model.heads import Cluster
from lm.model.spec import INPUT_TABLE, ModelSpec, model_spec
from lm.model.weights import Filled, Param, matrix
from lm.util.framework import tf
from lm.util.tensors import Activations, Params, Tensor, Vectors, f32

KERNEL, BIAS = "classifier/kernel", "classifier/bias"
MASK_VALUE = -1e9
"""Stands for padding in max pooling. It is finite, as it is multiplied by masks."""


@dataclass(frozen=True)
class ClassifierSpec(ModelSpec):
    pooling: tuple[str, ...]
    layer_decay: float

    @property
    def sparse(self) -> tuple[str, ...]:
        return (INPUT_TABLE,)

    @property
    def classes(self) -> int:
        return self.params[BIAS].shape[0]

    @property
    def width(self) -> int:
        """Of the top layer's output."""
        return self.layers[-1].state_sizes[0][1]

    @property
    def softmaxes(self) -> tuple[Cluster, ...]:
        return ()

    def rate_factor(self, name: str) -> float:
        """By how far below the dense layer the weight is."""
        below = {
            layer.full_name(param): len(self.layers) - number
            for number, layer in enumerate(self.layers)
            for param in layer.params
        }
        return self.layer_decay ** (below | {INPUT_TABLE: len(self.layers) + 1}).get(name, 0)

    def flops_per_token(self, counts: NDArray[np.int64]) -> float:
        matrices = (x.full_name(p) for x in self.layers for p in x.params if p.is_matrix)
        return 6.0 * sum(map(self.size, matrices))


def classifier_spec(config: Config, vocab_size: int, classes: int) -> ClassifierSpec:
    plain = {"tied": False, "projection": False, "softmax": "full", "spelling_vectors": 0}
    body = model_spec(config.model.model_copy(update=plain), vocab_size)
    pooling = config.classifier.pooling
    cluster = body.layout.clusters[0]
    params = {k: v for k, v in body.params.items() if k not in (cluster.table, cluster.bias)}
    params[KERNEL] = matrix(KERNEL, len(pooling) * cluster.width, classes)
    params[BIAS] = Param(BIAS, (classes,), "bias", Filled())
    parts = body.settings, body.cell, body.head, body.layout, body.layers
    return ClassifierSpec(*parts, params, pooling, config.classifier.layer_decay)


class Pools(NamedTuple):
    """Each `[B, width]` in float32. Padding leaves no trace in them."""

    last: Vectors
    """Zero, unless the text ends in this window."""
    total: Vectors
    peak: Vectors


def of_window(features: Activations, tokens_left: Tensor) -> Pools:
    x = f32(features)
    left = tokens_left[..., None]
    return Pools(
        tf.reduce_sum(tf.where(tf.equal(left, 1), x, 0.0), 0),
        tf.reduce_sum(tf.where(left > 0, x, 0.0), 0),
        tf.reduce_max(tf.where(left > 0, x, MASK_VALUE), 0),
    )


def merged(stacked: Pools) -> Pools:
    """Each of `stacked` is `[windows, B, width]`."""
    last, total, peak = stacked
    return Pools(tf.reduce_sum(last, 0), tf.reduce_sum(total, 0), tf.reduce_max(peak, 0))


def summary(spec: ClassifierSpec, pools: Pools, lengths: Tensor) -> Vectors:
    """What the dense layer reads. `lengths` are `[B, 1]`."""
    kinds = {"last": pools.last, "mean": pools.total / tf.maximum(lengths, 1), "max": pools.peak}
    return tf.concat([kinds[name] for name in spec.pooling], 1)


def log_probs(params: Params, summaries: Vectors) -> Tensor:
    """`[B, classes]`"""
    return tf.nn.log_softmax(summaries @ params[KERNEL] + params[BIAS])


def framed(text: Ids, eos: int, most: int | None = None) -> Ids:
    """What the network reads: an end of line, as before any line, and the text. Training reads only
    the `most` tokens before the text's own end of line."""
    return np.concatenate([[eos], text[-1 - most :] if most else text])
