"""The forward and backward pass over a batch of whole texts.

The state is carried from each window to the next, but no gradient is. So the backward pass can take
one window at a time, computing it again, and a text of any length needs the memory of one.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

from lm.data.pipeline.batch import Microbatch, Sample
from lm.framework import tf
from lm.kernels.plan import Plan
from lm.model.dropout import Dropout
from lm.model.network import Boundary, Network, no_boundary
from lm.tasks.base import GradientSink
from lm.tasks.classifier import pooling
from lm.tasks.classifier.pooling import BIAS, KERNEL, ClassifierSpec, Pools
from lm.tensors import Params, State, Tensor, compiled, map_leaves, only, scan, stage


class Window(NamedTuple):
    """Each `[T, B]`, or stacked `[W, T, B]`."""

    ids: Tensor
    touched_ids: Tensor | None
    tokens_left: Tensor


class Classified(NamedTuple):
    losses: Tensor
    """[B]"""
    gradients: Params
    state: State
    """For the next step, whose texts are others: so it is the one that was given."""


class TextPass:
    def __init__(self, spec: ClassifierSpec, plan: Plan, trained: Sequence[str]) -> None:
        self.spec, self.network = spec, Network.shared(spec, plan.recurrence, plan.dtype)
        self.below = [name for name in trained if name not in (KERNEL, BIAS)]
        self.trained = trained
        self._pool, self._head = stage(pooling.of_window), compiled(self._head_and_gradients)

    def pools(
        self, params: Params, window: Window, state: State, dropout: Dropout, boundary: Boundary
    ) -> tuple[Pools, State]:
        features, after = self.network.layers(
            params, window.ids, state, dropout, touched_ids=window.touched_ids, boundary=boundary
        )
        return self._pool(features, window.tokens_left), after

    def _head_and_gradients(
        self,
        head: Params,
        stacked: Pools,
        part: Microbatch[Tensor],
        dropout: Dropout,
        weight: Tensor,
    ) -> tuple[Tensor, Params, Pools]:
        assert part.tokens_left is not None
        with tf.GradientTape() as tape:
            tape.watch((head, stacked))
            x = pooling.summary(self.spec, pooling.merged(stacked), part.tokens_left[0, 0, :, None])
            x = dropout.activations(x[None], "output", dropout.rates.output)[0]
            is_target = tf.one_hot(part.targets, self.spec.classes)
            losses = -tf.reduce_sum(pooling.log_probs(head, x) * is_target, 1)
        upstream, zero = tf.broadcast_to(weight, losses.shape), tf.UnconnectedGradients.ZERO
        return losses, *tape.gradient(losses, (head, stacked), upstream, zero)

    def __call__(
        self,
        params: Params,
        part: Microbatch[Tensor],
        sample: Sample[Tensor] | None,
        state: State,
        dropout: Dropout,
        weight: Tensor,
        sink: GradientSink | None = None,
    ) -> Classified:
        assert part.tokens_left is not None
        windows = Window(part.inputs, part.touched_inputs, part.tokens_left)
        watched, head = only(params, self.below), only(params, [KERNEL, BIAS])

        def taped(window: Window, before: State, boundary: Boundary) -> tuple[Any, Pools]:
            with tf.GradientTape(watch_accessed_variables=False) as tape:
                tape.watch(watched)
                return tape, self.pools(params, window, before, dropout, boundary)[0]

        def forward(before: State, window: Window) -> tuple[State, tuple[Pools, State]]:
            pools, after = self.pools(params, window, before, dropout, no_boundary)
            return map_leaves(_like, after, before), (pools, before)

        def backward(
            totals: Params, saved: tuple[Window, State, Pools]
        ) -> tuple[Params, tuple[()]]:
            tape, pools = taped(*saved[:2], no_boundary)
            more = tape.gradient(pools, watched, map_leaves(_like, saved[2], pools))
            return map_leaves(lambda a, b: _like(a + b, a), totals, more), ()

        if part.inputs.shape[0] == 1:
            boundary = sink.boundary if sink else no_boundary
            tape, pools = taped(map_leaves(lambda x: x[0], windows), state, boundary)
            stacked = map_leaves(lambda x: x[None], pools)
            losses, d_head, d_pools = self._head(head, stacked, part, dropout, weight)
            below = tape.gradient(pools, watched, map_leaves(lambda x: x[0], d_pools))
        else:
            types = map_leaves(lambda _: tf.float32, (Pools(*windows[:1] * 3), state))
            _, (stacked, states) = scan(forward, state, windows, types)
            losses, d_head, d_pools = self._head(head, stacked, part, dropout, weight)
            zeros = map_leaves(tf.zeros_like, watched)
            below = scan(backward, zeros, (windows, states, d_pools), ())[0] if watched else {}
        return Classified(losses, only(Params(below | d_head), self.trained), state)


def _like(x: Tensor, other: Tensor) -> Tensor:
    """A loop forgets shapes."""
    return tf.ensure_shape(x, other.shape)
