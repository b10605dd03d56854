"""What a part computes from fixed inputs: whether a head is normalised, and whether a user's code
still does what a run was trained with.

Run folders store the fingerprints, so the inputs and the sums here must not change.
"""

import zlib
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.errors import UserError
from lm.framework import tf
from lm.kernels.scan import check_step
from lm.model.spec import PROJECTION, ModelSpec
from lm.parts.cells import CELL
from lm.parts.heads import HEAD
from lm.parts.heads.layout import SCOPE
from lm.parts.optimizers import RULE
from lm.parts.optimizers.base import Update
from lm.parts.slots import Slot, failure_in
from lm.parts.weights import Param, matrix
from lm.tensors import Params, Tensor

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


def _of_the_cell(_config: Config, spec: ModelSpec) -> list[Tensor]:
    check_step(spec, with_mask=False)
    results, width = list[Tensor](), spec.settings.embedding_size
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


def _of_the_head(_config: Config, spec: ModelSpec) -> list[Tensor]:
    return [_log_probs(spec)] if spec.softmaxes else []


def _of_the_rule(config: Config, _spec: ModelSpec) -> list[Tensor]:
    """Only its moments are stored. Its direction may change, as the learning rate may."""
    rule, param = RULE.of(config.optimizer), matrix(PROJECTION, len(SCALES), 16)
    moments = {name: tf.abs(_rows(name, 16)) for name in rule.moment_names(param)}
    update = Update(param, _rows("weight", 16), _rows("gradient", 16), moments, tf.constant(3.0))
    new = rule.next_moments(update)
    return [new[name] for name in sorted(new)]


PROBES: dict[Slot[Any], Callable[[Config, ModelSpec], list[Tensor]]] = {
    CELL: _of_the_cell,
    HEAD: _of_the_head,
    RULE: _of_the_rule,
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


def fingerprints(config: Config, spec: ModelSpec) -> dict[str, Fingerprint]:
    """Of the user's parts. One that draws random numbers of its own has none."""
    found = {}
    for slot in filter(config.users_parts.__contains__, PROBES):
        first, second = (_fingerprint(slot, config, spec) for _ in range(2))
        if _agree(first, second):
            found[slot.name] = first
    return found


def changed(stored: Mapping[str, Fingerprint], config: Config, spec: ModelSpec) -> list[Slot[Any]]:
    return [
        slot
        for slot in PROBES
        if slot.name in stored and not _agree(stored[slot.name], _fingerprint(slot, config, spec))
    ]
