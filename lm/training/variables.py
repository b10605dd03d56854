"""One replica's `TrainState` as variables on its device, and as a checkpoint's arrays."""

from collections.abc import Callable, Mapping
from typing import Any, cast

import numpy as np

from lm.errors import UserError
from lm.framework import tf
from lm.model.spec import SPELLING, ModelSpec
from lm.model.spelling import SpellingVectors
from lm.runs.checkpoints import Arrays
from lm.tensors import F, Params, Tensor, compiled, map_leaves
from lm.training.sparse_rows import Ledger, SparseRows, with_spare, without_spare
from lm.training.state import Counters, Log, TrainState

Values = Mapping[str, Any]
"""By checkpoint key: the variables, or tensors that stand for them."""
SCALER_KEYS = ("scale", "ceiling", "clean", "count", "mean", "slow_mean", "slow_square")


def in_place(function: F) -> F:
    """Compile `function(state, ...) -> state`. Where the state holds a variable, it is assigned
    within XLA, which can then reuse its memory, and the same variable is returned."""

    @compiled
    def changes(state: TrainState, *arguments: Any) -> list[Tensor | None]:
        values = map_leaves(tf.convert_to_tensor, state)
        leaves = zip(
            *map(tf.nest.flatten, (state, values, function(values, *arguments))), strict=True
        )
        results: list[Tensor | None] = []
        for home, old, new in leaves:
            if new is not old and isinstance(home, tf.Variable):
                home.assign(new)
            results.append(None if new is old or isinstance(home, tf.Variable) else new)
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
        state.ledger and Ledger._make(cast(Any, ["clock", "stamps"])),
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
        self.spec, self.device, self.spelling = spec, device, spelling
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
            state = self.rows.gathered(
                values or self.by_key, self.keys._replace(moments={}), without_spare
            )
            params = Params(map_leaves(tf.convert_to_tensor, state.params | state.average))
            return self.spelling.folded(params) if self.spelling else params

    def to_host(self) -> Arrays:
        """Copies, without the spare rows and the carried state."""
        keys = (key for key in self.by_key if key not in self.carried_keys)
        arrays = {key: np.asarray(self.by_key[key].numpy()) for key in keys}
        return arrays | {key: without_spare(arrays[key]) for key in self.rows.keys}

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
                variable.assign(
                    with_spare(value)
                    if key in self.rows.keys
                    else tf.reshape(value, variable.shape)
                )
