"""From ids to the vectors that the softmax reads: embedding, recurrent layers, projection."""

import functools
import itertools
from collections.abc import Callable
from functools import cached_property
from typing import Any, NamedTuple, Protocol, cast

from lm.model.dropout import Dropout
from lm.model.spec import INPUT_TABLE, PROJECTION, Layer, ModelSpec
from lm.util.framework import tf
from lm.util.tensors import (
    Activations,
    LayerState,
    Lines,
    Params,
    Scalar,
    State,
    Tensor,
    TokenIds,
    Vectors,
    dense,
    f32,
    jit_remat,
    lookup,
    subset,
    traced,
)

NO_DROPOUT = Dropout()
Boundary = Callable[[Params, Tensor], tuple[Params, Tensor]]
"""It is shown each layer's weights and input, and gives them back unchanged. Training has its own,
to learn when the backward pass has left a layer."""


def no_boundary(weights: Params, x: Tensor) -> tuple[Params, Tensor]:
    return weights, x


class Masks(NamedTuple):
    lines: Lines[Tensor] | None = None
    """Where the state is reset."""
    candidate: Activations | None = None
    """Dropout on the cell's candidate values."""


class Recurrence(Protocol):
    def __hash__(self) -> int: ...

    def __call__(
        self, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
    ) -> tuple[Activations, LayerState]:
        """The cell's `step`, over a whole window, with products in x's precision. Returns each
        step's output and the last state. No gradient flows into or out of the state."""


class Output(NamedTuple):
    hidden: Activations
    """What the softmax reads."""
    features: Activations
    """The last layer's output, before dropout and projection."""
    state: State
    penalty: Scalar
    """The activation penalties, as a mean over these tokens."""


class Network:
    def __init__(
        self,
        spec: ModelSpec,
        recurrence: Recurrence,
        dtype: tf.DType,
        jit: Callable[[Any], Any] = jit_remat,
    ) -> None:
        self.spec = spec
        self.recurrence = recurrence
        self.dtype = dtype
        self._embed = jit(self._embedded)
        self._top = jit(_dropout_and_project)

    @staticmethod
    @functools.lru_cache(16)
    def shared(spec: ModelSpec, recurrence: Recurrence, dtype: tf.DType) -> "Network":
        """A process that meets a model again, as in a search, need not trace it again."""
        return Network(spec, recurrence, dtype)

    @cached_property
    def traced(self) -> Callable[..., Output]:
        return traced(self.forward)

    def forward(
        self,
        params: Params,
        ids: TokenIds,
        state: State,
        dropout: Dropout = NO_DROPOUT,
        lines: Lines[Tensor] | None = None,
        touched_ids: TokenIds | None = None,
        boundary: Boundary = no_boundary,
    ) -> Output:
        features, state = self.layers(params, ids, state, dropout, lines, touched_ids, boundary)
        hidden, penalty = self._top(*boundary(subset(params, [PROJECTION]), features), dropout)
        return Output(hidden, features, state, penalty)

    def layers(
        self,
        params: Params,
        ids: TokenIds,
        state: State,
        dropout: Dropout = NO_DROPOUT,
        lines: Lines[Tensor] | None = None,
        touched_ids: TokenIds | None = None,
        boundary: Boundary = no_boundary,
    ) -> tuple[Activations, State]:
        """The last layer's output, and the new state. If `params` hold only the touched words'
        vectors, `touched_ids` index those."""
        x = self._embed(subset(params, input_names(self.spec)), ids, touched_ids, dropout)
        new_state: list[LayerState] = []
        for layer, before in zip(self.spec.layers, state, strict=True):
            own = subset(params, map(layer.full_name, layer.params))
            if new_state:  # The first layer goes with the input.
                own, x = boundary(own, x)
            p = dropout.weights(layer, layer_params(layer, own))
            masks = Masks(lines, dropout.candidate_mask(layer, ids.shape[0]))
            y, after = self.recurrence(layer, p, x, before, masks)  # The cell's steps.
            new_state.append(after)
            x = x + y if layer.residual else y
            if layers_above := len(state) - len(new_state):
                x = dropout.between(layer, layers_above, x)
        return x, tuple(new_state)

    def _embedded(
        self, params: Params, ids: TokenIds, touched_ids: TokenIds | None, dropout: Dropout
    ) -> Activations:
        x = word_vectors(self.spec, params, ids if touched_ids is None else touched_ids)
        x = dropout.activations(dropout.words(x, ids), "input", dropout.rates.input)
        return tf.cast(x, self.dtype)


def input_names(spec: ModelSpec) -> list[str]:
    """The weights that `word_vectors` reads."""
    tied = [name for x in spec.layout.clusters for name in (x.table, x.projection)]
    return [name for name in tied if name in spec.params] if spec.settings.tied else [INPUT_TABLE]


def word_vectors(spec: ModelSpec, params: Params, ids: Tensor) -> Tensor:
    """`[..., embedding_size]` for `ids` of any shape."""
    if not spec.settings.tied:
        vectors = lookup(params[INPUT_TABLE], ids)
    elif spec.layout.tail:
        vectors = _adaptive(spec, params, ids)
    else:
        vectors = lookup(params[spec.layout.clusters[0].table], ids)
    return vectors * spec.settings.input_scale


def _adaptive(spec: ModelSpec, params: Params, ids: Tensor) -> Tensor:
    """Adaptive inputs (Baevski and Auli 2019): a rarer word has a narrower vector, which is widened."""
    parts = []
    for cluster in spec.layout.clusters:
        nearest = tf.minimum(tf.maximum(ids - cluster.start, 0), cluster.size - 1)
        part = lookup(params[cluster.table], nearest)
        part *= f32(tf.equal(nearest, ids - cluster.start))[..., None]
        if cluster.projection in params:
            part = dense(part, tf.transpose(params[cluster.projection]))
        parts.append(part)
    return sum(parts[1:], parts[0])


def _dropout_and_project(
    params: Params, features: Activations, dropout: Dropout
) -> tuple[Activations, Scalar]:
    x = dropout.activations(features, "output", dropout.rates.output)
    return dense(x, params[PROJECTION]) if params else x, dropout.penalty(x, features)


def layer_params(layer: Layer, params: Params) -> Params:
    return Params({param.name: params[layer.full_name(param)] for param in layer.params})


def zero_state(spec: ModelSpec, rows: int) -> State:
    return tuple(tuple(tf.zeros([rows, n]) for _, n in x.state_sizes) for x in spec.layers)


def token_by_token(spec: ModelSpec) -> Network:
    """The same network on `[B]` ids, in ops that every export format has."""

    def one_step(
        _layer: Layer, p: Params, x: Vectors, state: LayerState, _masks: Masks
    ) -> tuple[Vectors, LayerState]:
        after = tuple(spec.cell.step(p, x, state))
        return after[0], after

    return Network(spec, cast(Recurrence, one_step), tf.float32, jit=lambda function: function)


def split_state(spec: ModelSpec, flat: Vectors) -> State:
    """`flat` is `[B, spec.state_size]`: the parts of the first layer's state, then the next one's."""
    parts = iter(tf.split(flat, [n for layer in spec.layers for _, n in layer.state_sizes], 1))
    return tuple(tuple(itertools.islice(parts, len(layer.state_sizes))) for layer in spec.layers)


def join_state(state: State) -> Vectors:
    return tf.concat([part for layer in state for part in layer], 1)
