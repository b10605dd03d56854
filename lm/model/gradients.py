"""The forward and backward pass over one window."""

from collections.abc import Collection

from lm.model.dropout import Noise
from lm.model.heads import head
from lm.model.network import Network, Output, State
from lm.model.ops import Weights
from lm.runtime import tf


def window_gradients(
    network: Network,
    weights: Weights,
    trainable: Collection[str],
    batch: Weights,
    state: State,
    token_weight: tf.Tensor,
    noise: Noise | None,
) -> tuple[tf.Tensor, dict[str, tf.Tensor], Output]:
    """Each token's loss, the gradients of sum(token_weight * (loss + penalty)), and the output."""
    watched = {name: weights[name] for name in trainable}
    with tf.GradientTape(watch_accessed_variables=False) as tape:
        tape.watch(watched)
        lines = batch if "keep" in batch else None
        output = network(weights, batch["inputs"], state, noise, batch.get("input_slots"), lines)
    losses, d_hidden, from_head = head(
        network.layout, weights, output.hidden, batch, token_weight, network.gpu
    )
    d_penalty = tf.reduce_sum(tf.broadcast_to(token_weight, losses.shape))
    from_network = tape.gradient([output.hidden, output.penalty], watched, [d_hidden, d_penalty])
    gradients = {}
    for name in trainable:
        parts = [part for part in (from_network[name], from_head.get(name)) if part is not None]
        gradients[name] = sum(parts[1:], parts[0])
    return losses, gradients, output
