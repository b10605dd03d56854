"""The training step: the gradients, their sum over the replicas, and the update."""

import functools
import math
import re
from collections.abc import Callable, Collection
from typing import Any

from lm.config import Config
from lm.config.settings import Averaging, Larc, OptimizerSettings
from lm.data.batches import Batch, Microbatch
from lm.kernels.plan import Plan
from lm.model.dropout import Dropout
from lm.model.spec import SPELLING, ModelSpec
from lm.model.spelling import SpellingVectors
from lm.model.weights import Param
from lm.optim.optimizers import OPTIMIZER, Update
from lm.parallel.replicas import AllReduce, Replicas
from lm.tasks import Task
from lm.training.state import (
    Controls,
    Counters,
    Log,
    TrainState,
    in_place,
    loss_scale_of,
    next_scaler,
    trained_names,
)
from lm.util.framework import tf
from lm.util.tensors import Params, Scalar, State, Tensor, compiled, f32, map_leaves, scan, subset

Totals = tuple[Scalar, Params]
"""A loss, and its gradients."""
MicrobatchAndState = tuple[Microbatch[Tensor], State]
"""A microbatch, and the recurrent state that it starts from."""


class TrainStep:
    """From a state and a batch to the next state, alike for every backend."""

    def __init__(
        self,
        config: Config,
        task: Task,
        plan: Plan,
        replicas: Replicas,
        spelling: SpellingVectors | None,
    ) -> None:
        self.config = config
        self.replicas = replicas
        self.spelling = spelling
        self.global_batch = task.pipeline.sharding.global_batch
        self.trained = trained_names(config, task.spec)
        self._differentiated = [name for name in self.trained if name != SPELLING]
        self.objective = task.objective(plan, self._differentiated)
        self.apply_update = compiled_update(config, task.spec, plan)

    def __call__(self, state: TrainState, batch: Batch[Tensor], controls: Controls) -> TrainState:
        (loss, gradients), carried = self.loss_and_grads(state, batch)
        return self.apply_update(state, gradients, loss, controls)._replace(carried=carried)

    def loss_and_grads(self, state: TrainState, batch: Batch[Tensor]) -> tuple[Totals, State]:
        """The global batch's mean loss and the scaled loss's gradients, and the recurrent state of
        this replica's rows at the window's end."""
        # A variable's own read names no device, and a loop would take it by way of the first GPU.
        params, carried = map_leaves(tf.identity, (state.params, state.carried))
        params = self.spelling.folded(params, batch.touched) if self.spelling else params
        count, *per_row, _ = batch.microbatches.targets.shape
        targets = math.prod(per_row) * self.global_batch
        weight = loss_scale_of(self.config, state.scaler) / targets

        def one_microbatch(
            rows: MicrobatchAndState, exchange: "Exchange | None" = None
        ) -> tuple[Totals, State]:
            microbatch, before = rows

            def weighted(x: Tensor) -> Tensor:
                return x if microbatch.row_weights is None else x * microbatch.row_weights

            which_rows = microbatch.global_rows, microbatch.row_weights
            dropout = Dropout(self.config.dropout, batch.dropout_key, *which_rows)
            result = self.objective(
                params, microbatch, batch.sample, before, dropout, weighted(weight), exchange
            )
            return (tf.reduce_sum(weighted(result.losses)), result.gradients), result.state

        def accumulate(totals: Totals, rows: MicrobatchAndState) -> tuple[Totals, State]:
            more, after = one_microbatch(rows)
            return map_leaves(lambda a, b: tf.ensure_shape(a + b, a.shape), totals, more), after

        # All microbatches but the last run in a loop. The last one's backward pass starts the sums.
        rows = (batch.microbatches, _valid_state(carried, batch.carries_state))
        earlier_loss = tf.zeros([])
        earlier = Params({})
        states = []
        if count > 1:
            zeros = (earlier_loss, map_leaves(tf.zeros_like, subset(params, self._differentiated)))
            types = map_leaves(lambda x: x.dtype, carried)
            firsts = map_leaves(lambda x: x[:-1], rows)
            (earlier_loss, earlier), after = scan(accumulate, zeros, firsts, types)
            states.append(after)
        # The last waits for the loop, or the two would need their memory at the same time.
        with tf.control_dependencies(list(earlier.values())):
            last = map_leaves(lambda x: x[-1], rows)
        exchange = Exchange(self.replicas, self.config.cluster.wire_dtype, self.trained, earlier)
        (loss, gradients), after = one_microbatch(last, exchange)
        states.append(map_leaves(lambda x: x[None], after))
        if self.spelling and SPELLING in self.trained:
            # A GPU adds these in no fixed order. After the sum, that would set the replicas apart.
            d_table = exchange.total(self.spelling.table, gradients[self.spelling.table])
            gradients[SPELLING] = self.spelling.gradient(d_table, batch.touched)
        totals = exchange.finish((earlier_loss + loss) / targets, gradients)
        return totals, map_leaves(lambda *pieces: tf.concat(pieces, 0), *states)


@compiled
def _valid_state(carried: State, carries_state: Scalar) -> State:
    """Zero the state if it does not carry over, and in rows where it is not finite: those would
    otherwise spoil every later step."""
    sums = sum(tf.reduce_sum(x, -1, keepdims=True) for x in tf.nest.flatten(carried))
    is_valid = tf.math.is_finite(sums) & (carries_state > 0)
    return map_leaves(lambda x: tf.where(is_valid, x, 0.0), carried)


class Exchange:
    """The sum of a step's gradients over the replicas, a group at a time while the backward pass goes on.

    The groups are the head's weights, then each layer's from the top, and last the first layer's with the
    input's. A tied table is the input's. To send the head's share of its gradient early would add to the
    bytes, and leave nearly as many for the end. Each replica has one for each step."""

    def __init__(
        self, replicas: Replicas, wire_dtype: str, trained: Collection[str], earlier: Params
    ) -> None:
        """`earlier` are the gradients of the microbatches before the last."""
        self._replicas = replicas
        self._wire_dtype = wire_dtype
        self._trained = trained
        self._earlier = earlier
        self._waiting = Params({})
        self._sums = Params({})
        self._last: AllReduce | None = None

    def add(self, gradients: Params) -> None:
        """These are complete, and go with the next group."""
        for name, gradient in gradients.items():
            if name not in self._sums and name not in self._waiting:
                self._waiting[name] = self.total(name, gradient)

    def total(self, name: str, gradient: Tensor) -> Tensor:
        """Over this replica's microbatches, of which `gradient` is the last one's."""
        return self._earlier[name] + gradient if name in self._earlier else gradient

    def boundary(self, weights: Params, x: Tensor) -> tuple[Params, Tensor]:
        """In the forward pass, where `weights` are about to act on `x`. When the backward pass comes
        by, it starts the sum of their gradients, and then goes on."""
        own = subset(weights, self._trained)
        if self._replicas.count == 1:
            return weights, x

        def backward(d_x: Tensor, *gradients: Tensor) -> list[Tensor]:
            self.add(Params(dict(zip(own, gradients, strict=True))))
            return [self._start().queued_before(d_x) if self._waiting else d_x, *gradients]

        @tf.custom_gradient
        def identity(*tensors: Tensor) -> Any:
            return list(tensors), backward

        x, *passed = identity(x, *own.values())
        return Params(weights | dict(zip(own, passed, strict=True))), x

    def finish(self, loss: Scalar, gradients: Params) -> tuple[Scalar, Params]:
        """The sums of the loss and of all `gradients`."""
        self.add(gradients)
        return self._start(loss).tensors[-1], self._sums

    def _start(self, *more: Tensor) -> AllReduce:
        group = [tf.cast(gradient, self._wire_dtype) for gradient in self._waiting.values()]
        self._last = self._replicas.sum([*group, *more], self._last)
        self._sums.update(zip(self._waiting, self._last.tensors, strict=False))
        self._waiting.clear()
        return self._last


# From summed gradients to the next state: unscale, one finite check, clip, update, average.
#
# There is no branch: a step that overflowed gives back the weights that it was given.


def apply_update(
    config: Config,
    spec: ModelSpec,
    computed_once: Callable[[Tensor], Tensor],
    state: TrainState,
    scaled: Params,
    loss: Scalar,
    controls: Controls,
) -> TrainState:
    """`scaled` are the gradients of the loss times the loss scale."""
    settings = config.optimizer
    unscale = settings.gradient_scale / loss_scale_of(config, state.scaler)
    gradients = {
        name: with_l2(settings, param, f32(scaled[name]) * unscale, state.params[name])
        for name, param in spec.in_training.items()
        if name in scaled
    }
    norm = tf.sqrt(sum(tf.reduce_sum(gradient * gradient) for gradient in gradients.values()))
    finite = tf.math.is_finite(norm + loss)
    clip = tf.minimum(1.0, config.max_grad_norm / norm) if config.max_grad_norm else 1.0

    def if_finite(new: Tensor, old: Tensor) -> Tensor:
        return computed_once(tf.where(finite, new, old))

    clipped = Params({name: gradient * clip for name, gradient in gradients.items()})
    new = _updated(config, spec, state, clipped, controls, if_finite)
    return new._replace(
        scaler=next_scaler(config, state.scaler, Params(gradients), finite),
        counters=_with_skip(new.counters, tf.cast(~finite, tf.int64)),
        log=_with_loss(state.log, loss)._replace(
            grad_norm=if_finite(tf.cast(norm, tf.float64), state.log.grad_norm)
        ),
    )


def _updated(
    config: Config,
    spec: ModelSpec,
    state: TrainState,
    gradients: Params,
    controls: Controls,
    if_finite: Callable[[Tensor, Tensor], Tensor],
) -> TrainState:
    """Each value that changes goes through `if_finite(new, old)`."""
    settings = config.optimizer
    updates = state.counters.updates + 1
    optimizer = OPTIMIZER.of(settings)
    rates = {x: controls.rate * spec.rate_factor(x) for x in spec.in_training}
    decays = {name: 1 - rate * settings.decay for name, rate in rates.items()}
    ema_decay, averaged = _ema_decay(config.averaging, state.counters.averaged, controls.averaging)
    params = Params(dict(state.params))
    moments = {}
    average = Params({})
    for name, gradient in gradients.items():
        param = spec.in_training[name]
        weight = state.params[name]
        old = state.moments[name]
        gradient = with_larc(settings.larc, gradient, weight, rates[name])
        update = Update(param, weight, gradient, old, f32(updates))
        moments[name] = map_leaves(if_finite, optimizer.next_moments(update), old)
        change = rates[name] * optimizer.direction(update, moments[name])
        decayed = weight * decays[name] if param.is_matrix else weight
        params[name] = if_finite(decayed - change, weight)
        if name in state.average:
            ema = state.average[name]
            average[name] = if_finite(ema_decay * ema + (1 - ema_decay) * params[name], ema)
    lazy = state.lazy
    counters = state.counters
    return state._replace(
        params=params,
        moments=moments,
        average=average,
        lazy=lazy and lazy.advanced(decays[spec.sparse[0]], ema_decay, if_finite),
        counters=counters._replace(
            updates=if_finite(updates, counters.updates),
            averaged=if_finite(averaged, counters.averaged),
        ),
    )


def with_l2(settings: OptimizerSettings, param: Param, gradient: Tensor, weight: Tensor) -> Tensor:
    applies = settings.l2 and param.is_matrix and re.match(settings.l2_variables, param.name)
    return gradient + settings.l2 * weight if applies else gradient


def with_larc(larc: Larc, gradient: Tensor, weight: Tensor, rate: Scalar) -> Tensor:
    """Layer-wise adaptive rate control (You et al. 2017)."""
    if larc.eta is None:
        return gradient
    trust = larc.eta * tf.norm(weight) / (tf.norm(gradient) + larc.epsilon)
    if larc.mode == "clip":
        trust = tf.minimum(tf.math.divide_no_nan(trust, rate), 1.0)
    return gradient * tf.maximum(trust, larc.min_update)


def _ema_decay(settings: Averaging, count: Scalar, begun: Scalar) -> tuple[Scalar, Scalar]:
    """With `count` weights averaged so far: the old average's share in the next, and the new count."""
    if settings.kind == "moving":  # Short at first, so as to forget the first weights.
        return tf.minimum(settings.decay, f32(count + 1) / f32(count + 10)), count + 1
    return f32(count) / f32(count + 1), count + tf.cast(begun, tf.int64)


def _with_skip(counters: Counters, skipped: Scalar) -> Counters:
    in_a_row = (counters.skipped_in_a_row + 1) * skipped
    return counters._replace(skipped=counters.skipped + skipped, skipped_in_a_row=in_a_row)


def _with_loss(log: Log, loss: Scalar) -> Log:
    counted = tf.math.is_finite(loss)
    loss_sum = log.loss_sum + tf.cast(tf.where(counted, loss, 0.0), tf.float64)
    return log._replace(loss_sum=loss_sum, steps=log.steps + tf.cast(counted, tf.float64))


UPDATE_SETTINGS = {
    "optimizer",
    "averaging",
    "max_grad_norm",
    "dtype",
    "loss_scaling",
    "loss_scale",
    "cluster",
}


def compiled_update(config: Config, spec: ModelSpec, plan: Plan) -> Callable[..., TrainState]:
    """`apply_update`, compiled once for all runs of a process that differ in nothing that it reads."""
    own = Config(**{name: getattr(config, name) for name in UPDATE_SETTINGS})
    optimizer = type(OPTIMIZER.of(config.optimizer))
    return _compiled(own, spec, plan.computed_once, optimizer.next_moments, optimizer.direction)


@functools.lru_cache(16)
def _compiled(
    config: Config, spec: ModelSpec, computed_once: Any, *_code: object
) -> Callable[..., TrainState]:
    return in_place(functools.partial(apply_update, config, spec, computed_once))
