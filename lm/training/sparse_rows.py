"""Touched rows. With a sampled softmax, a step reads and moves only some rows of the *sparse* weights.

They are gathered before the step and scattered back after it, outside XLA, so no compiled function
takes a whole table. Each such weight ends with a *spare* row, at which padding points.

Weight decay and averaging would move every row, so the others catch up later, exactly. While a row
gets no gradient, each step does  w <- f w  and  average <- d average + (1 - d) w.  A *ledger* keeps
three float64 numbers: the sums of log f and log d, and R, the average that a row would have had from
the start, as a multiple of its weight. A row is stamped with these when it is written, and the two
readings give its present values in closed form.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from lm.framework import tf
from lm.model.spec import ModelSpec
from lm.parts.weights import Param
from lm.tensors import Params, Scalar, Tensor, compiled, f32, map_leaves, only

START = (0.0, 0.0, 1.0)


class Ledger(NamedTuple):
    now: Tensor
    """[3]"""
    stamps: Tensor
    """[words, 3]"""

    @staticmethod
    def first(words: int) -> "Ledger":
        now = tf.constant(START, tf.float64)
        return Ledger(now, tf.tile(now[None], [words + 1, 1]))

    def advanced(
        self, f: Scalar, d: Scalar, if_finite: Callable[[Tensor, Tensor], Tensor]
    ) -> "Ledger":
        """After a step. Its rows were caught up when they were read, even if it is skipped."""
        f, d = (tf.maximum(tf.cast(x, tf.float64), 1e-30) for x in (f, d))
        logs = self.now[0] + tf.math.log(f), self.now[1] + tf.math.log(d)
        now = if_finite(tf.stack([*logs, d * self.now[2] / f + 1 - d]), self.now)
        return Ledger(now, tf.zeros_like(self.stamps) + now)


class SparseRows:
    """Of one replica's state. `keys` is a `TrainState` with each array's checkpoint key in its place."""

    def __init__(self, spec: ModelSpec, keys: Any) -> None:
        by_name = (keys.params, keys.moments, keys.average)
        sparse = [each[name] for each in by_name for name in spec.sparse if name in each]
        self.keys = set(tf.nest.flatten([sparse, keys.ledger.stamps if keys.ledger else []]))
        self._trained = {name: spec.params[name] for name in spec.sparse if name in keys.moments}

    def gathered(
        self, values: Mapping[str, Any], keys: Any, gather: Callable[[Any], Tensor]
    ) -> Any:
        """The `TrainState` of the rows that `gather` picks, caught up."""
        state = map_leaves(
            lambda key: gather(values[key]) if key in self.keys else values[key], keys
        )
        if not (state.ledger and (behind := self._trained)):
            return state
        params, average = _caught_up(
            behind, only(state.params, behind), only(state.average, behind), state.ledger
        )
        return state._replace(params=state.params | params, average=state.average | average)

    def write(self, key: str, variable: tf.Variable, new: Tensor, touched: Tensor | None) -> None:
        if key in self.keys:
            variable.scatter_update(tf.IndexedSlices(new, touched))
        else:
            variable.assign(new)


def with_spare(value: Tensor) -> Tensor:
    return tf.pad(value, [[0, 1]] + [[0, 0]] * (value.shape.rank - 1))


def without_spare(value: Any) -> Any:
    return value[:-1]


def size_in_a_step(spec: ModelSpec, name: str, touched: int) -> int:
    """How many of a weight's values a step holds, if it has so many touched words."""
    size = math.prod(spec.in_training[name].shape)
    if name not in spec.sparse:
        return size
    return size // spec.layout.vocab_size * touched


@compiled
def _caught_up(
    described: Mapping[str, Param], params: Params, average: Params, ledger: Ledger
) -> tuple[Params, Params]:
    """The present `params` and `average` of the words that `ledger.stamps` belong to."""
    now, stamps = ledger
    decayed, kept = tf.exp(now[0] - stamps[:, 0]), tf.exp(now[1] - stamps[:, 1])
    added = decayed * now[2] - kept * stamps[:, 2]
    new_params, new_average = Params({}), Params({})
    for name, weight in params.items():
        if described[name].is_matrix:
            new_params[name] = weight * f32(decayed)[:, None]
            old_share, new_share = f32(kept)[:, None], f32(added)[:, None]
        else:
            old_share, new_share = f32(kept), f32(1 - kept)
        if name in average:
            new_average[name] = old_share * average[name] + new_share * weight
    return new_params, new_average
