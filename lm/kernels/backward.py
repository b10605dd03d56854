"""The forward and backward pass over one window."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple, Protocol

from lm.data.batches import Microbatch, Sample
from lm.kernels.plan import Plan
from lm.kernels.softmax import SoftmaxIndices, Tokens
from lm.model.dropout import Dropout
from lm.model.network import Network, Output, input_names, no_boundary
from lm.model.spec import ModelSpec
from lm.util.framework import tf
from lm.util.tensors import Params, State, Tensor, subset


class Pass(NamedTuple):
    losses: Tensor
    """[T, B], or a classifier's [B]."""
    gradients: Params
    """Of sum(token_weight x (loss + penalty))."""
    state: State
    output: Output | None = None
    """A language model's."""


class Objective(Protocol):
    """A task's forward and backward pass over a microbatch."""

    def __call__(
        self,
        params: Params,
        microbatch: Microbatch[Tensor],
        sample: Sample[Tensor] | None,
        state: State,
        dropout: Dropout,
        token_weight: Tensor,
        sink: GradientSink | None = None,
        /,
    ) -> Pass: ...


class WindowPass:
    """A network with its head, differentiated with respect to the weights named in `trained`."""

    def __init__(self, spec: ModelSpec, plan: Plan, trained: Sequence[str]) -> None:
        self.network = Network.shared(spec, plan.recurrence, plan.dtype)
        self.head_pass = plan.head_pass
        self.trained = trained
        self._head_and_layers = [name for name in trained if name not in input_names(spec)]

    def __call__(
        self,
        params: Params,
        microbatch: Microbatch[Tensor],
        sample: Sample[Tensor] | None,
        state: State,
        dropout: Dropout,
        token_weight: Tensor,
        sink: GradientSink | None = None,
    ) -> Pass:
        watched = subset(params, self.trained)
        shape = microbatch.targets.shape
        boundary = sink.boundary if sink else no_boundary
        with tf.GradientTape(watch_accessed_variables=False) as tape:
            tape.watch(watched)
            output = self.network.forward(
                params,
                microbatch.inputs,
                state,
                dropout,
                microbatch.lines,
                microbatch.touched_inputs,
                boundary,
            )
        # The head gives its own gradients, so that no logits are kept for the backward pass.
        tokens = Tokens(
            tf.reshape(output.hidden, [shape.num_elements(), -1]),
            tf.reshape(microbatch.targets, [-1]),
            tf.reshape(tf.broadcast_to(token_weight, shape), [-1]),
        )
        indices = SoftmaxIndices(sample and (sample.negatives, sample.log_q), microbatch.members)
        head = self.head_pass(params, tokens, indices)
        if sink:
            sink.add(subset(head.gradients, self._head_and_layers))
        upstream = [tf.reshape(head.d_hidden, output.hidden.shape), tf.reduce_sum(tokens.weights)]
        below = tape.gradient([output.hidden, output.penalty], watched, upstream)
        gradients = {name: _sum(below[name], head.gradients.get(name)) for name in watched}
        return Pass(tf.reshape(head.losses, shape), Params(gradients), output.state, output)


def _sum(*gradients: Tensor | None) -> Tensor:
    """A tied table has a gradient from the head and one from the input."""
    first, *others = (each for each in gradients if each is not None)
    return sum(others, first)


class GradientSink(Protocol):
    """Takes gradients as the backward pass completes them."""

    def add(self, gradients: Params) -> None: ...
    def boundary(self, weights: Params, x: Tensor) -> tuple[Params, Tensor]: ...
