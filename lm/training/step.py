"""The training step: from a state and a batch to the next state, alike for every backend."""

import math

from lm.config import Config
from lm.data.pipeline.batch import Batch, Microbatch
from lm.framework import tf
from lm.kernels.plan import Plan
from lm.model.dropout import Dropout
from lm.model.spec import SPELLING
from lm.model.spelling import SpellingVectors
from lm.parallel.replicas import Replicas
from lm.tasks.base import Training
from lm.tensors import Params, Scalar, State, Tensor, compiled, map_leaves, only, scan
from lm.training import loss_scale
from lm.training.exchange import Exchange
from lm.training.state import Controls, TrainState, trained_names
from lm.training.update import compiled_update

Totals = tuple[Scalar, Params]
"""A loss, and its gradients."""
Rows = tuple[Microbatch[Tensor], State]
"""A microbatch, and the recurrent state that it starts from."""


class TrainStep:
    def __init__(
        self,
        config: Config,
        task: Training,
        plan: Plan,
        replicas: Replicas,
        spelling: SpellingVectors | None,
    ) -> None:
        self.config, self.replicas, self.spelling = config, replicas, spelling
        self.global_batch = task.pipeline.sharding.global_batch
        self.trained = trained_names(config, task.spec)
        self._in_the_pass = [name for name in self.trained if name != SPELLING]
        self.objective = task.objective(plan, self._in_the_pass)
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
        count, *in_a_row, _ = batch.microbatches.targets.shape
        targets = math.prod(in_a_row) * self.global_batch
        weight = loss_scale.current(self.config, state.scaler) / targets

        def one_microbatch(rows: Rows, exchange: Exchange | None = None) -> tuple[Totals, State]:
            part, before = rows

            def weighted(x: Tensor) -> Tensor:
                return x if part.row_weights is None else x * part.row_weights

            dropout = Dropout(
                self.config.dropout, batch.dropout_key, part.global_rows, part.row_weights
            )
            done = self.objective(
                params, part, batch.sample, before, dropout, weighted(weight), exchange
            )
            return (tf.reduce_sum(weighted(done.losses)), done.gradients), done.state

        def accumulate(totals: Totals, rows: Rows) -> tuple[Totals, State]:
            more, after = one_microbatch(rows)
            return map_leaves(lambda a, b: tf.ensure_shape(a + b, a.shape), totals, more), after

        # All microbatches but the last run in a loop. The last one's backward pass starts the sums.
        rows = (batch.microbatches, _usable(carried, batch.carries_state))
        earlier_loss, earlier, states = tf.zeros([]), Params({}), []
        if count > 1:
            zeros = (earlier_loss, map_leaves(tf.zeros_like, only(params, self._in_the_pass)))
            types = map_leaves(lambda x: x.dtype, carried)
            firsts = map_leaves(lambda x: x[:-1], rows)
            (earlier_loss, earlier), after = scan(accumulate, zeros, firsts, types)
            states.append(after)
        with tf.control_dependencies(
            list(earlier.values())
        ):  # Or it would need memory beside them.
            last = map_leaves(lambda x: x[-1], rows)
        exchange = Exchange(self.replicas, self.config.cluster.wire_dtype, self.trained, earlier)
        (loss, gradients), after = one_microbatch(last, exchange)
        states.append(map_leaves(lambda x: x[None], after))
        if self.spelling and SPELLING in self.trained:
            # A GPU adds these in no fixed order. After the sum, that would set the replicas apart.
            d_table = exchange.total(self.spelling.table, gradients[self.spelling.table])
            gradients[SPELLING] = self.spelling.gradient(d_table, batch.touched)
        totals = exchange.finish((earlier_loss + loss) / targets, gradients)
        return totals, map_leaves(lambda *parts: tf.concat(parts, 0), *states)


@compiled
def _usable(carried: State, carries_state: Scalar) -> State:
    """Zero the state if it does not carry over, and in rows where it is not finite: those would
    otherwise spoil every later step."""
    sums = sum(tf.reduce_sum(part, -1, keepdims=True) for part in tf.nest.flatten(carried))
    usable = tf.math.is_finite(sums) & (carries_state > 0)
    return map_leaves(lambda part: tf.where(usable, part, 0.0), carried)
