"""`step(ids, state) -> (log_probs, state)`: the one function that decoders call and exports hold."""

from lm.evaluation.exact import log_probs
from lm.model.network import Network
from lm.model.ops import Weights
from lm.runtime import tf


def step(
    network: Network, weights: Weights, ids: tf.Tensor, state: tf.Tensor
) -> tuple[tf.Tensor, tf.Tensor]:
    """`ids` are `[batch]`. `state` is `[batch, 2 x all units]`: h, then c, for each layer in turn."""
    parts = tf.split(state, [units for units in network.model.layers for _ in "hc"], 1)
    hidden, pairs = network.step(weights, ids, list(zip(parts[::2], parts[1::2], strict=True)))
    return log_probs(network.layout, weights, hidden), tf.concat(
        [x for pair in pairs for x in pair], 1
    )
