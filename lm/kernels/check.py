"""Checks of a kernel against the equations, and of a user's part against what it was."""

import functools
import zlib
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.kernels.scan import check_step
from lm.model.cells import CELL, Cell
from lm.model.heads import HEAD, SCOPE, FullSoftmax
from lm.model.network import Masks, Recurrence
from lm.model.spec import PROJECTION, Layer, ModelSpec
from lm.model.weights import Param, matrix
from lm.optim.optimizers import OPTIMIZER, Update
from lm.util.errors import UserError
from lm.util.framework import exact_float32, tf
from lm.util.setting import Slot, failure_in
from lm.util.tensors import Activations, LayerState, Params, Tensor, f32

TIME, ROWS, WIDTH, UNITS = 3, 4, 8, 16
LARGE = 100.0
"""A second trial has a cell state of this size, which shows an equation that clips."""
IN_FLOAT32, IN_16_BITS = 2e-4, 0.05
"""The differences that rounding explains."""


def _small(cell: Cell) -> tuple[Cell, Layer]:
    if getattr(cell, "recurrent_projection", None):
        cell = cell.model_copy(update={"recurrent_projection": UNITS // 2})
    sizes = tuple(cell.state_sizes(UNITS).items())
    return cell, Layer("check", UNITS, tuple(cell.params(WIDTH, UNITS)), sizes, False)


def shaped_like(cell: Cell, kind: type[Cell]) -> bool:
    """Whether it derives from `kind`, and has no other weights or state."""

    def shapes(each: Cell) -> object:
        layer = _small(each)[1]
        return [(x.name, x.shape) for x in layer.params], layer.state_sizes

    if not isinstance(cell, kind):
        return False
    return shapes(cell) == shapes(kind(**cell.model_dump(include=set(kind.model_fields))))


def _step_by_step(
    cell: Cell, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
) -> tuple[Activations, LayerState]:
    outputs = []
    for time, now in enumerate(tf.unstack(f32(x))):
        mask = () if masks.candidate is None else (masks.candidate[time],)
        state = cell.step(p, now, state, *mask)
        outputs.append(state[0])
    return tf.stack(outputs), state


def _drawing() -> Callable[..., NDArray[np.float32]]:
    random = np.random.default_rng(0)
    return lambda *shape: random.uniform(-0.5, 0.5, shape).astype(np.float32)


class KernelCheck(NamedTuple):
    dtype: tf.DType
    with_gradients: bool
    with_mask: bool = False
    size: float = 1.0

    def results(self, recurrence: Recurrence, layer: Layer) -> list[NDArray[np.float32]]:
        """For a small random layer, on the host."""
        drawn = _drawing()
        p = Params({param.name: tf.constant(drawn(*param.shape)) for param in layer.params})
        *first, last = (drawn(ROWS, size) for _, size in layer.state_sizes)
        state = tuple(map(tf.constant, [*first, last * self.size]))
        x = tf.cast(4 * drawn(TIME, ROWS, WIDTH), self.dtype)
        mask = tf.constant(1 + drawn(TIME, ROWS, UNITS)) if self.with_mask else None
        with tf.GradientTape() as tape:
            tape.watch(p if self.with_gradients else [])
            y, state = recurrence(layer, p, x, state, Masks(candidate=mask))
            loss = tf.reduce_sum(tf.square(f32(y)))
        gradients = tape.gradient(loss, p, None, "zero").values() if self.with_gradients else []
        results = [f32(y), *state, *gradients]
        flat = tf.concat([tf.reshape(each, [-1]) for each in results], 0).numpy()  # One copy.
        return np.split(flat, np.cumsum([each.shape.num_elements() for each in results])[:-1])


def _difference(found: Sequence[NDArray[Any]], expected: Sequence[NDArray[Any]]) -> float:
    """The largest in any result, relative to that result's largest value."""
    pairs = zip(found, expected, strict=True)
    return float(np.max([np.abs(a - b).max() / max(np.abs(b).max(), 1e-30) for a, b in pairs]))


@exact_float32()
def difference_from_step(recurrence: Recurrence, cell: Cell, kernel_check: KernelCheck) -> float:
    cell, layer = _small(cell)
    equations = functools.partial(_step_by_step, cell)
    checks = [kernel_check]
    if kernel_check.dtype == tf.float32:
        checks.append(kernel_check._replace(with_gradients=False, size=LARGE))
    pairs = ((x.results(recurrence, layer), x.results(equations, layer)) for x in checks)
    return float(np.max([_difference(*pair) for pair in pairs]))


def is_plain_softmax(spec: ModelSpec) -> bool:
    """Whether the head's `log_probs` are what the softmax's kernels compute."""
    tail = len(spec.layout.tail)
    drawn = _drawing()
    if not isinstance(spec.head, FullSoftmax) or spec.head.params(WIDTH):
        return False
    hidden = drawn(ROWS, WIDTH) * np.geomspace(1, LARGE, ROWS, dtype=np.float32)[:, None]
    p = Params({})
    parts = []
    with tf.device("/CPU:0"):
        for cluster in spec.layout.clusters:
            classes = UNITS + (0 if cluster.number else tail)
            table, bias, projection = drawn(classes, WIDTH), drawn(classes), drawn(WIDTH, WIDTH)
            own = {cluster.table: table, cluster.bias: bias, cluster.projection: projection}
            p.update({name: tf.constant(x) for name, x in own.items() if name in spec.params})
            scores = (hidden @ projection if cluster.projection in p else hidden) @ table.T
            scores += bias * (cluster.bias in p)
            parts.append(scores - np.logaddexp.reduce(scores, 1, keepdims=True))
        found = spec.log_probs(p, tf.constant(hidden)).numpy()
    first, *within = parts
    tails = (first[:, UNITS + i, None] + x for i, x in enumerate(within))
    expected = np.hstack([first[:, :UNITS], *tails])
    return _difference(found, list(expected)) < IN_FLOAT32


# What a part computes from fixed inputs: whether a head is normalised, and whether a user's code
# still does what a run was trained with.
#
# Run folders store the fingerprints, so the inputs and the sums here must not change.


SCALES = np.array([[0.3], [1], [5], [25]], np.float32)
"""Of the inputs' rows. The large ones show an equation that clips."""
PERIOD, SUMS = 10_007, 4
ROUNDING = 1e-3
"""The relative difference that another machine may explain."""
SUM_TOLERANCE = 0.01
"""Leaves room for the small constant that a head may add to each probability before the log."""
Fingerprint = list[list[float]]


def _drawn(name: str, *shape: int) -> NDArray[np.float32]:
    """Between -1 and 1. NumPy keeps RandomState's numbers the same in every version."""
    random = np.random.RandomState(zlib.crc32(name.encode()))
    return np.resize(random.uniform(-1, 1, PERIOD).astype(np.float32), shape)


def _rows(name: str, width: int) -> Tensor:
    return tf.constant(SCALES * _drawn(name, len(SCALES), width))


def _weights(params: Iterable[Param]) -> Params:
    weights = Params({})
    for param in params:
        value = _drawn(param.name, *param.shape)
        if param.is_matrix:
            value *= param.shape[-1 if param.role == "table" else 0] ** -0.5
        weights[param.name] = tf.constant(1 + value / 2 if param.role == "gain" else value)
    return weights


def _probe_cell(_config: Config, spec: ModelSpec) -> list[Tensor]:
    check_step(spec, with_mask=False)
    results = list[Tensor]()
    width = spec.settings.embedding_size
    for layer in spec.layers:
        state = tuple(_rows(f"state {i}", size) for i, (_, size) in enumerate(layer.state_sizes))
        results += spec.cell.step(_weights(layer.params), _rows("input", width), state)
        width = layer.state_sizes[0][1]
    return results


def _log_probs(spec: ModelSpec) -> Tensor:
    projection = spec.params.get(PROJECTION)
    width = projection.shape[1] if projection else spec.layers[-1].state_sizes[0][1]
    params = _weights(x for name, x in spec.params.items() if name.startswith(SCOPE))
    try:
        return spec.log_probs(params, _rows("hidden", width))
    except Exception as error:
        place = failure_in(type(spec.head).log_probs.__code__.co_filename, error)
        raise UserError(f"{type(spec.head).__name__}.log_probs fails: {place}") from None


def _probe_head(_config: Config, spec: ModelSpec) -> list[Tensor]:
    return [_log_probs(spec)] if spec.softmaxes else []


def _probe_optimizer(config: Config, _spec: ModelSpec) -> list[Tensor]:
    """Only its moments are stored. Its direction may change, as the learning rate may."""
    optimizer = OPTIMIZER.of(config.optimizer)
    param = matrix(PROJECTION, len(SCALES), 16)
    moments = {name: tf.abs(_rows(name, 16)) for name in optimizer.moment_names(param)}
    update = Update(param, _rows("weight", 16), _rows("gradient", 16), moments, tf.constant(3.0))
    new = optimizer.next_moments(update)
    return [new[name] for name in sorted(new)]


PROBES: dict[Slot[Any], Callable[[Config, ModelSpec], list[Tensor]]] = {
    CELL: _probe_cell,
    HEAD: _probe_head,
    OPTIMIZER: _probe_optimizer,
}


def check_normalised(spec: ModelSpec) -> None:
    with tf.device("/CPU:0"):
        log_probs = np.asarray(_log_probs(spec), np.float64)[0]
    with np.errstate(over="ignore"):
        total = np.exp(log_probs).sum()
    if not abs(total - 1) < SUM_TOLERANCE:
        raise UserError(
            f"{type(spec.head).__name__}.log_probs gives probabilities that sum to {total:.4g}, not to "
            "1, so its losses would mean nothing. Return tf.nn.log_softmax of the logits."
        )


def _fingerprint(slot: Slot[Any], config: Config, spec: ModelSpec) -> Fingerprint:
    """For each row of each result: its norm, and a few sums with fixed weights."""
    with tf.device("/CPU:0"):
        results = [np.asarray(x, np.float64) for x in PROBES[slot](config, spec)]
    rows = (np.nan_to_num(row, posinf=0, neginf=0) for x in results for row in np.atleast_2d(x))
    return [[float(np.linalg.norm(x)), *(_drawn("sums", SUMS, len(x)) @ x).tolist()] for x in rows]


def _agree(one: Fingerprint, other: Fingerprint) -> bool:
    return len(one) == len(other) and all(
        np.allclose(a, b, rtol=0, atol=ROUNDING * a[0] + 1e-6)
        for a, b in zip(one, other, strict=True)
    )


def part_fingerprints(config: Config, spec: ModelSpec) -> dict[str, Fingerprint]:
    """Of the user's parts. One that draws random numbers of its own has none."""
    found = {}
    for slot in filter(config.users_parts.__contains__, PROBES):
        first, second = (_fingerprint(slot, config, spec) for _ in range(2))
        if _agree(first, second):
            found[slot.name] = first
    return found


def changed_parts(
    stored: Mapping[str, Fingerprint], config: Config, spec: ModelSpec
) -> list[Slot[Any]]:
    slots = (slot for slot in PROBES if slot.name in stored)
    return [x for x in slots if not _agree(stored[x.name], _fingerprint(x, config, spec))]
