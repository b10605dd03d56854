"""From ids to the vectors that the softmax reads: embedding, recurrent layers, projection."""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple

from lm.config import Config
from lm.kernels import cudnn
from lm.kernels.fused import LayerState, Loop
from lm.model.cells import Cell
from lm.model.dropout import Noise, activation_mask, drop, drop_weights, drop_words
from lm.model.ops import Weights, dense, f32, lookup, stage
from lm.runtime import tf
from lm.spec.layout import Layout

DTYPES = {"float32": tf.float32, "mixed": tf.float16, "mixed_bfloat16": tf.bfloat16}
State = list[LayerState]
CPU_TILE = 16
"""A CPU's product kernels take this many rows of the batch at once."""
CPU_CACHED_WEIGHTS = 1 << 21
"""A layer with no more weights than this stays in the cache, and is faster joint (see `loop`)."""


class Output(NamedTuple):
    hidden: tf.Tensor
    """[time, batch, width]: what the softmax reads."""
    features: tf.Tensor
    """[time, batch, units]: the last layer's output, before dropout and projection."""
    state: State
    penalty: tf.Tensor
    """The activation penalties, as a mean over these tokens."""


def keeps_cudnn_off(config: Config, training: bool = True) -> str | None:
    """The setting that cuDNN cannot follow, if there is one."""
    if not config.use_cudnn:
        return "use_cudnn=false"
    if config.model.cell != "lstm":
        return f"model.cell={config.model.cell}"
    return "dropout.candidate" if training and config.dropout.candidate else None


def within(weights: Weights, scope: str) -> dict[str, tf.Tensor]:
    prefix = f"{scope}/"
    return {k.removeprefix(prefix): v for k, v in weights.items() if k.startswith(prefix)}


def _in_halves(
    stack: Callable[..., Output], x: Any, state: State, noise: Any, lines: Any
) -> Output:
    """Each half of the rows goes its own way, so that two cores need not meet at every time step."""

    def halves(tensor: tf.Tensor | None, axis: int) -> list[Any]:
        return [None, None] if tensor is None else tf.split(tensor, 2, axis)

    noises = [noise and Noise(noise.key, rows) for rows in halves(noise and noise.rows, 0)]
    states = zip(*(zip(halves(h, 0), halves(c, 0), strict=True) for h, c in state), strict=True)
    keeps = [lines and {"keep": keep} for keep in halves(lines and lines["keep"], 1)]
    a, b = map(stack, halves(x, 1), states, noises, keeps)
    return Output(
        tf.concat([a.hidden, b.hidden], 1),
        tf.concat([a.features, b.features], 1),
        tf.nest.map_structure(lambda *parts: tf.concat(parts, 0), a.state, b.state),
        (a.penalty + b.penalty) / 2,
    )


class Network:
    """With `noise` a call is a training pass; without it, no regulariser acts."""

    def __init__(
        self, config: Config, layout: Layout, dtype: tf.DType, gpu: bool, for_gradient: bool = True
    ) -> None:
        self.config, self.model, self.dropout = config, config.model, config.dropout
        self.layout = layout
        self.dtype = dtype
        self.gpu, self.for_gradient = gpu, for_gradient
        self.loop = Loop(config.model)
        self._compiled = functools.cache(stage)

    def _stage(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """The work between two recurrent layers is one XLA function."""
        return self._compiled(function)(*arguments)

    def zero_state(self, batch: int) -> State:
        return [(tf.zeros([batch, n]), tf.zeros([batch, n])) for n in self.model.layers]

    def input_weights(self, weights: Weights) -> dict[str, tf.Tensor]:
        if not self.model.tied:
            return within(weights, "input")
        return {k: v for k, v in within(weights, "output").items() if not k.startswith("bias")}

    def _vectors(self, tables: Weights, ids: tf.Tensor) -> tf.Tensor:
        """Adaptive inputs (Baevski and Auli 2019) when there are several bands."""
        if not (self.model.tied and self.layout.clusters):
            return lookup(tables["table"], ids) * self.model.input_scale
        parts = []
        for band in self.layout.bands:
            inside = tf.minimum(tf.maximum(ids - band.start, 0), band.size - 1)
            part = lookup(tables[f"table{band.suffix}"], inside)
            part *= f32(tf.equal(inside, ids - band.start))[..., None]
            if (projection := tables.get(f"projection{band.suffix}")) is not None:
                part = dense(part, tf.transpose(projection))
            parts.append(part)
        return sum(parts[1:], parts[0]) * self.model.input_scale

    def _embed(self, tables: Weights, ids: tf.Tensor, slots: tf.Tensor, noise: Noise | None) -> Any:
        x = drop_words(
            self._vectors(tables, slots), ids, noise, self.dropout.word, self.dropout.table
        )
        return tf.cast(drop(x, noise, "input", self.dropout.input, self.dropout.locked), self.dtype)

    def _dropped(self, weights: Weights, noise: Noise | None, name: str) -> Weights:
        rates = {"recurrent": self.dropout.weight, "kernel": self.dropout.input_weight}
        return {
            k: drop_weights(v, noise, f"{name}/{k}", rates.get(k, 0)) for k, v in weights.items()
        }

    def _packed(self, weights: Weights, noise: Noise | None, name: str) -> tf.Tensor:
        return cudnn.pack(self._dropped(weights, noise, name), self.dtype)

    def uses_cudnn(self, noise: Noise | None) -> bool:
        return self.gpu and not keeps_cudnn_off(self.config, training=noise is not None)

    def _layer_weights(self, weights: Weights, noise: Noise | None, name: str) -> Any:
        """After weight drop, in the form that the kernel takes."""
        if self.uses_cudnn(noise):
            return self._stage(self._packed, within(weights, name), noise, name)
        if noise is not None and (self.dropout.weight or self.dropout.input_weight):
            return self._stage(self._dropped, within(weights, name), noise, name)
        return within(weights, name)

    def _layer(
        self, x: Any, weights: Any, name: str, state: LayerState, noise: Any, lines: Any
    ) -> tuple[tf.Tensor, LayerState]:
        if self.uses_cudnn(noise):
            return cudnn.run(x, weights, state, lines, self.for_gradient)
        (time, batch, width), units = x.shape, state[0].shape[1]
        masks = {} if lines is None else {"keep": lines["keep"][..., None]}
        if noise is not None and self.dropout.candidate:
            masks["candidate_mask"] = activation_mask(
                noise, f"{name}/candidate", self.dropout.candidate, time, units
            )
        cached = 4 * units * (width + units) <= CPU_CACHED_WEIGHTS
        return self.loop(x, weights, state, masks, not self.gpu and batch >= CPU_TILE and cached)

    def _with_residual(self, x: tf.Tensor, y: tf.Tensor) -> tf.Tensor:
        return x + y if self.model.residual and x.shape[-1] == y.shape[-1] else y

    def _between(self, x: tf.Tensor, y: tf.Tensor, noise: Noise | None, name: str) -> tf.Tensor:
        rate = self.dropout.hidden
        if name == f"layer_{len(self.model.layers) - 2}" and self.dropout.last_hidden is not None:
            rate = self.dropout.last_hidden
        return drop(self._with_residual(x, y), noise, name, rate, self.dropout.locked)

    def _finish(self, x: tf.Tensor, y: tf.Tensor, projection: Weights, noise: Noise | None) -> Any:
        features = self._with_residual(x, y)
        hidden = drop(features, noise, "output", self.dropout.output, self.dropout.locked)
        penalty = tf.zeros([])
        if noise is not None and self.dropout.activation_penalty:
            penalty += self.dropout.activation_penalty * tf.reduce_mean(tf.square(f32(hidden)))
        if noise is not None and self.dropout.temporal_penalty and y.shape[0] > 1:
            change = f32(features[1:]) - f32(features[:-1])
            penalty += self.dropout.temporal_penalty * tf.reduce_mean(tf.square(change))
        return dense(hidden, projection["kernel"]) if projection else hidden, penalty

    def _stack(
        self, layers: Weights, projection: Weights, x: Any, state: State, noise: Any, lines: Any
    ) -> Output:
        new_state = []
        for (name, weights), layer_state in zip(layers.items(), state, strict=True):
            y, layer_state = self._layer(x, weights, name, layer_state, noise, lines)
            new_state.append(layer_state)
            if len(new_state) < len(state):
                x = self._stage(self._between, x, y, noise, name)
        hidden, penalty = self._stage(self._finish, x, y, projection, noise)
        return Output(hidden, self._with_residual(x, y), new_state, penalty)

    def __call__(
        self,
        weights: Weights,
        ids: tf.Tensor,
        state: State,
        noise: Noise | None = None,
        slots: tf.Tensor | None = None,
        lines: Weights | None = None,
    ) -> Output:
        """`ids` are `[time, batch]`. `slots` say where they are, when the tables are a row block.
        `lines` say where the state is reset (see `corpus.lines`)."""
        slots = ids if slots is None else slots
        x = self._stage(self._embed, self.input_weights(weights), ids, slots, noise)
        names = (f"layer_{i}" for i in range(len(state)))
        layers = {name: self._layer_weights(weights, noise, name) for name in names}
        stack = functools.partial(self._stack, layers, within(weights, "projection"))
        if self.gpu or ids.shape[1] % (2 * CPU_TILE):
            return stack(x, state, noise, lines)
        return _in_halves(stack, x, state, noise, lines)

    def step(self, weights: Weights, ids: tf.Tensor, state: State) -> tuple[tf.Tensor, State]:
        """One token for each row, `[batch]`, in ops that every export format has."""
        cell = Cell(self.model, axis=1)
        x = self._vectors(self.input_weights(weights), ids)
        new_state = []
        for i, (h, c) in enumerate(state):
            new_state.append(cell.step(x, h, c, within(weights, f"layer_{i}")))
            x = self._with_residual(x, new_state[-1][0])
        return x @ weights["projection/kernel"] if "projection/kernel" in weights else x, new_state
