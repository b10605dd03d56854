"""All that a training step changes, and the variables that hold it."""

import math
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, cast

import numpy as np

from lm.config import Config
from lm.data.batches import Sharding
from lm.model.spec import SPELLING, ModelSpec
from lm.model.spelling import SpellingVectors
from lm.model.weights import HostParams, Param
from lm.optim.optimizers import OPTIMIZER, Moments
from lm.runs.checkpoints import Arrays
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.tensors import F, Params, Scalar, State, Tensor, compiled, f32, map_leaves, subset


class Counters(NamedTuple):
    updates: Scalar
    skipped: Scalar
    skipped_in_a_row: Scalar
    averaged: Scalar


class Log(NamedTuple):
    """For the next loss report."""

    loss_sum: Scalar
    steps: Scalar
    grad_norm: Scalar


class TrainState(NamedTuple):
    params: Params
    moments: dict[str, Moments]
    """For each weight that is trained."""
    average: Params
    """Empty without averaging."""
    lazy: "LazyUpdates | None"
    """With a sampled softmax, if there is weight decay or averaging."""
    carried: State
    """The recurrent state of this replica's rows; each part is [microbatches, B, size]."""
    scaler: "Scaler"
    counters: Counters
    log: Log


class Controls(NamedTuple):
    """What the host decides for a step."""

    rate: Scalar
    averaging: Scalar
    """1 once averaged SGD has begun to average."""


# Loss scaling for float16, on a few scalars that stay on the device.


class Scaler(NamedTuple):
    scale: Scalar
    ceiling: Scalar
    """Falls on overflow and grows after clean steps. Backoff's scale is the ceiling. LogMax's stays
    under it, because an overflow inside the model does not show in its statistics."""
    clean: Scalar
    """Steps since the ceiling last moved."""
    # LogMax's running statistics of log2 of the largest gradient.
    steps: Scalar
    mean: Scalar
    slow_mean: Scalar
    slow_square: Scalar


def _policy(config: Config) -> str | float:
    return config.loss_scaling if config.scales_loss else 1.0


def initial_scaler(config: Config) -> Scaler:
    settings = config.loss_scale
    first = min(max(settings.initial, settings.minimum), settings.maximum)
    ceiling = settings.maximum if config.loss_scaling == "LogMax" else first
    return Scaler(*(tf.constant(np.array(x, np.float32)) for x in (first, ceiling, 0, 0, 0, 0, 0)))


def loss_scale_of(config: Config, scaler: Scaler) -> Scalar:
    policy = _policy(config)
    return tf.convert_to_tensor(scaler.scale if isinstance(policy, str) else policy, tf.float32)


def _log_max(config: Config, old: Scaler, gradients: Params) -> Scaler:
    """Model log2 of the largest gradient as normal, and keep its upper tail in range."""
    settings = config.loss_scale
    beta1, beta2 = settings.beta1, settings.beta2
    largest = tf.reduce_max([tf.reduce_max(tf.abs(g)) for g in gradients.values()])
    x = tf.math.log(tf.maximum(largest, 1e-30)) / math.log(2)
    new = old._replace(
        steps=old.steps + 1,
        mean=beta1 * old.mean + (1 - beta1) * x,
        slow_mean=beta2 * old.slow_mean + (1 - beta2) * x,
        slow_square=beta2 * old.slow_square + (1 - beta2) * (x * x),
    )
    seen = 1 - beta1**new.steps
    slow_seen = 1 - beta2**new.steps
    variance = new.slow_square / slow_seen - (new.slow_mean / slow_seen) ** 2
    margin = settings.deviations * tf.sqrt(tf.maximum(variance, 0))
    target = 2 ** tf.floor(settings.log_max - new.mean / seen - margin)
    return new._replace(scale=tf.clip_by_value(target, settings.minimum, old.ceiling))


def next_scaler(config: Config, old: Scaler, gradients: Params, finite: Scalar) -> Scaler:
    """After a step with these unscaled gradients."""
    settings = config.loss_scale
    policy = _policy(config)
    if not isinstance(policy, str):
        return old
    clean = tf.where(finite, old.clean + 1, 0.0)
    grows = clean >= settings.window
    ceiling = old.ceiling * tf.where(grows, settings.factor, 1.0)
    ceiling = tf.where(finite, ceiling, old.scale / settings.factor)
    ceiling = tf.clip_by_value(ceiling, settings.minimum, settings.maximum)
    new = old._replace(scale=ceiling, ceiling=ceiling, clean=tf.where(grows, 0.0, clean))
    if policy == "LogMax":
        return map_leaves(lambda *x: tf.where(finite, *x), _log_max(config, new, gradients), new)
    return new


# Touched rows. With a sampled softmax, a step reads and moves only some rows of the *sparse* weights.
#
# They are gathered before the step and scattered back after it, outside XLA, so no compiled function
# takes a whole table. Each such weight ends with a *padding row*, at which padded ids point.
#
# Weight decay and averaging would move every row, so the others catch up later, exactly. While a row
# gets no gradient, each step does  w <- f w  and  average <- d average + (1 - d) w.  `LazyUpdates` keeps
# three float64 numbers: the sums of log f and log d, and R, the average that a row would have had from
# the start, as a multiple of its weight. Each row stores these at its last update, and the two
# sets give its present values in closed form.


START = (0.0, 0.0, 1.0)


class LazyUpdates(NamedTuple):
    now: Tensor
    """[3]"""
    last_update: Tensor
    """[words, 3]"""

    @staticmethod
    def first(words: int) -> "LazyUpdates":
        now = tf.constant(START, tf.float64)
        return LazyUpdates(now, tf.tile(now[None], [words + 1, 1]))

    def advanced(
        self, f: Scalar, d: Scalar, if_finite: Callable[[Tensor, Tensor], Tensor]
    ) -> "LazyUpdates":
        """After a step. Its rows were caught up when they were read, even if it is skipped."""
        f, d = (tf.maximum(tf.cast(x, tf.float64), 1e-30) for x in (f, d))
        logs = self.now[0] + tf.math.log(f), self.now[1] + tf.math.log(d)
        now = if_finite(tf.stack([*logs, d * self.now[2] / f + 1 - d]), self.now)
        return LazyUpdates(now, tf.zeros_like(self.last_update) + now)


class SparseRows:
    """Of one replica's state. `keys` is a `TrainState` with each array's checkpoint key in its place."""

    def __init__(self, spec: ModelSpec, keys: Any) -> None:
        by_name = (keys.params, keys.moments, keys.average)
        sparse = [each[name] for each in by_name for name in spec.sparse if name in each]
        self.keys = set(tf.nest.flatten([sparse, keys.lazy.last_update if keys.lazy else []]))
        self._trained = {name: spec.params[name] for name in spec.sparse if name in keys.moments}

    def gathered(
        self, values: Mapping[str, Any], keys: Any, gather: Callable[[Any], Tensor]
    ) -> Any:
        """The `TrainState` of the rows that `gather` picks, caught up."""
        state = map_leaves(lambda k: gather(values[k]) if k in self.keys else values[k], keys)
        if not (state.lazy and (lagging := self._trained)):
            return state
        stale = subset(state.params, lagging), subset(state.average, lagging)
        params, average = _caught_up(lagging, *stale, state.lazy)
        return state._replace(params=state.params | params, average=state.average | average)

    def write(self, key: str, variable: tf.Variable, new: Tensor, touched: Tensor | None) -> None:
        if key in self.keys:
            variable.scatter_update(tf.IndexedSlices(new, touched))
        else:
            variable.assign(new)


def with_padding_row(value: Tensor) -> Tensor:
    return tf.pad(value, [[0, 1]] + [[0, 0]] * (value.shape.rank - 1))


def without_padding_row(value: Any) -> Any:
    return value[:-1]


def size_per_step(spec: ModelSpec, name: str, touched: int) -> int:
    """How many of a weight's values a step holds, if it has so many touched words."""
    size = math.prod(spec.in_training[name].shape)
    if name not in spec.sparse:
        return size
    return size // spec.layout.vocab_size * touched


@compiled
def _caught_up(
    specs: Mapping[str, Param], params: Params, average: Params, lazy: LazyUpdates
) -> tuple[Params, Params]:
    """The present `params` and `average` of the words that `lazy.last_update` belong to."""
    now, last_update = lazy
    decayed = tf.exp(now[0] - last_update[:, 0])
    kept = tf.exp(now[1] - last_update[:, 1])
    added = decayed * now[2] - kept * last_update[:, 2]
    new_params, new_average = Params({}), Params({})
    for name, weight in params.items():
        if specs[name].is_matrix:
            new_params[name] = weight * f32(decayed)[:, None]
            old_share = f32(kept)[:, None]
            new_share = f32(added)[:, None]
        else:
            old_share = f32(kept)
            new_share = f32(1 - kept)
        if name in average:
            new_average[name] = old_share * average[name] + new_share * weight
    return new_params, new_average


# The first state, and the variables on a replica's device that hold it.


def trained_names(config: Config, spec: ModelSpec) -> tuple[str, ...]:
    """The spelling vectors are frozen with their table."""
    pattern = config.optimizer.freeze
    trained = tuple(name for name in spec.params if not (pattern and re.match(pattern, name)))
    if not trained or (pattern and len(trained) == len(spec.params)):
        raise UserError(
            f"optimizer.freeze={pattern} matches {'none' if trained else 'all'} of the variables: "
            f"{', '.join(spec.params)}."
        )
    moves = SPELLING in spec.in_training and spec.layout.clusters[0].table in trained
    return (*trained, SPELLING) if moves else trained


def initial_state(
    config: Config, spec: ModelSpec, weights: HostParams, sharding: Sharding
) -> TrainState:
    """On the current device."""
    params = Params({})
    for name, param in spec.in_training.items():
        value = tf.zeros(param.shape) if name == SPELLING else tf.constant(weights[name])
        params[name] = with_padding_row(value) if name in spec.sparse else value
    trained = trained_names(config, spec)
    averages = config.averaging.kind != "none"
    optimizer = OPTIMIZER.of(config.optimizer)
    moment_names = {name: optimizer.moment_names(spec.in_training[name]) for name in trained}
    moments = {x: {kind: tf.zeros_like(params[x]) for kind in moment_names[x]} for x in trained}
    is_lazy = spec.sparse and (averages or config.optimizer.decay)
    rows = [sharding.microbatches, sharding.microbatch_rows]
    return TrainState(
        params,
        moments,
        Params({name: params[name] for name in trained if averages}),
        LazyUpdates.first(spec.layout.vocab_size) if is_lazy else None,
        tuple(tuple(tf.zeros([*rows, n]) for _, n in layer.state_sizes) for layer in spec.layers),
        initial_scaler(config),
        # From NumPy: TensorFlow shares its own scalars, and XLA cannot update a shared one in place.
        Counters(*(tf.constant(np.zeros((), np.int64)) for _ in Counters._fields)),
        Log(*(tf.constant(np.zeros(())) for _ in Log._fields)),
    )


Values = Mapping[str, Any]
"""By checkpoint key: the variables, or tensors that stand for them."""
SCALER_KEYS = ("scale", "ceiling", "clean", "count", "mean", "slow_mean", "slow_square")


def in_place(function: F) -> F:
    """Compile `function(state, ...) -> state`. Where the state holds a variable, it is assigned
    within XLA, which can then reuse its memory, and the same variable is returned."""

    @compiled
    def changes(state: TrainState, *arguments: Any) -> list[Tensor | None]:
        values = map_leaves(tf.convert_to_tensor, state)
        changed = function(values, *arguments)
        leaves = zip(*map(tf.nest.flatten, (state, values, changed)), strict=True)
        results: list[Tensor | None] = []
        for variable, old, new in leaves:
            if new is not old and isinstance(variable, tf.Variable):
                variable.assign(new)
            results.append(None if new is old or isinstance(variable, tf.Variable) else new)
        return results

    def call(state: TrainState, *arguments: Any) -> TrainState:
        pairs = zip(tf.nest.flatten(state), changes(state, *arguments), strict=True)
        return tf.nest.pack_sequence_as(state, [old if new is None else new for old, new in pairs])

    return cast(F, call)


def _checkpoint_keys(spec: ModelSpec, state: TrainState) -> TrainState:
    """A state of the same structure, with each array's key in its place."""
    for kind in {kind for kinds in state.moments.values() for kind in kinds}:
        if kind in ("weights", "model", "average", "carried") or not kind.isidentifier():
            raise UserError(
                f"Checkpoints cannot hold a moment named {kind!r}. Give it another name."
            )
    parts: list[Any] = [
        {name: "spelling" if name == SPELLING else f"weights/{name}" for name in state.params},
        {name: {kind: f"{kind}/{name}" for kind in kinds} for name, kinds in state.moments.items()},
        {name: f"average/{name}" for name in state.average},
        state.lazy and LazyUpdates._make(cast(Any, ["clock", "stamps"])),
        tuple(
            tuple(f"carried/{name}_{number}" for name, _ in layer.state_sizes)
            for number, layer in enumerate(spec.layers)
        ),
    ]
    for scope, part, keys in [
        ("scaler", state.scaler, SCALER_KEYS),
        ("count", state.counters, Counters._fields),
        ("log", state.log, Log._fields),
    ]:
        parts.append(tf.nest.pack_sequence_as(part, [f"{scope}/{key}" for key in keys]))
    return TrainState(*parts)


class Variables:
    def __init__(
        self,
        spec: ModelSpec,
        device: str,
        first_state: Callable[[], TrainState],
        spelling: SpellingVectors | None,
    ) -> None:
        self.spec = spec
        self.device = device
        self.spelling = spelling
        with tf.device(device):
            self.state: TrainState = map_leaves(lambda x: tf.Variable(x, False), first_state())
        self.keys = keys = _checkpoint_keys(spec, self.state)
        pairs = zip(tf.nest.flatten(keys), tf.nest.flatten(self.state), strict=True)
        self.by_key: dict[str, tf.Variable] = {key: value for key, value in pairs if key}
        self.carried_keys: list[str] = tf.nest.flatten(keys.carried)
        self.rows = SparseRows(spec, keys)

    def apply(self, step: Callable[[TrainState], TrainState], touched: Tensor | None) -> None:
        """Within a traced function: run `step` on the state, and keep what it returns."""

        def keep(key: str, old: Tensor, new: Tensor) -> None:
            if new is not old:
                self.rows.write(key, self.by_key[key], new, touched)

        before = self.rows.gathered(self.by_key, self.keys, lambda x: x.sparse_read(touched))
        map_leaves(keep, self.keys, before, step(before))

    def model(self, values: Values | None = None) -> Params:
        """The weights to evaluate: averaged, and caught up. The state itself is left as it is."""
        with tf.device(self.device):
            keys = self.keys._replace(moments={})
            state = self.rows.gathered(values or self.by_key, keys, without_padding_row)
            params = Params(map_leaves(tf.convert_to_tensor, state.params | state.average))
            return self.spelling.folded(params) if self.spelling else params

    def to_host(self) -> Arrays:
        """Copies, without the padding rows and the carried state."""
        keys = (key for key in self.by_key if key not in self.carried_keys)
        arrays = {key: np.asarray(self.by_key[key].numpy()) for key in keys}
        return arrays | {key: without_padding_row(arrays[key]) for key in self.rows.keys}

    def free(self) -> None:
        """Give their memory back now. To drop them is not enough: a compiled function that later runs
        share keeps the handles that it was traced with, and a traceback keeps everything."""
        with tf.device(self.device):
            for variable in self.by_key.values():
                empty = tf.zeros([0], variable.dtype)
                tf.raw_ops.AssignVariableOp(resource=variable.handle, value=empty)

    def load(self, arrays: Arrays) -> None:
        with tf.device(self.device):
            for key, variable in self.by_key.items():
                value = tf.constant(arrays[key], variable.dtype)
                if key in self.rows.keys:
                    value = with_padding_row(value)
                variable.assign(tf.reshape(value, variable.shape))
