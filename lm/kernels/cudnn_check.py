"""Before cuDNN is trusted on a GPU, it is compared there with the cell's own equations."""

import functools

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError
from lm.kernels.cudnn import Cudnn
from lm.kernels.cudnn_packing import Packing
from lm.model.cells import Cell
from lm.model.network import Masks, Recurrence
from lm.model.ops import f32
from lm.model.types import Activations, LayerState, Params
from lm.runtime import cause_of, exact_float32, tf
from lm.spec.model import Layer

TIME, ROWS, WIDTH, UNITS = 5, 4, 8, 16
TOLERANCE = 0.05
ADVICE = (
    "Check that the driver and cuDNN suit this GPU and TensorFlow (the `cuda` extra installs a "
    "matching cuDNN), or add --use_cudnn=false to run without it, more slowly."
)


def _step_by_step(
    cell: Cell, layer: Layer, p: Params, x: Activations, state: LayerState, masks: Masks
) -> tuple[Activations, LayerState]:
    outputs = []
    for now in tf.unstack(f32(x)):
        state = cell.step(p, now, state)
        outputs.append(state[0])
    return tf.stack(outputs), state


def _results(
    recurrence: Recurrence, cell: Cell, dtype: tf.DType, with_gradients: bool
) -> list[NDArray[np.float32]]:
    """For a small random layer, on the host."""
    random = np.random.default_rng(0)

    def drawn(*shape: int) -> tf.Tensor:
        return tf.constant(random.uniform(-0.5, 0.5, shape), tf.float32)

    sizes = tuple(cell.state_sizes(UNITS).items())
    layer = Layer("check", UNITS, tuple(cell.params(WIDTH, UNITS)), sizes, False)
    p = Params({param.name: drawn(*param.shape) for param in layer.params})
    state, x = (
        tuple(drawn(ROWS, size) for _, size in sizes),
        tf.cast(drawn(TIME, ROWS, WIDTH), dtype),
    )
    with tf.GradientTape() as tape:
        tape.watch(p if with_gradients else [])
        y, state = recurrence(layer, p, x, state, Masks())
        loss = tf.reduce_sum(tf.square(f32(y)))
    results = [f32(y), *state, *(tape.gradient(loss, p).values() if with_gradients else [])]
    flat = tf.concat([tf.reshape(each, [-1]) for each in results], 0).numpy()  # One copy.
    return np.split(flat, np.cumsum([each.shape.num_elements() for each in results])[:-1])


@functools.cache
def check(packing: Packing, device: str, dtype: tf.DType, with_gradients: bool) -> float:
    """Refuse a cuDNN that fails or computes something else. Returns its relative difference."""
    cell = packing.example
    with tf.device(device), exact_float32():
        expected = _results(functools.partial(_step_by_step, cell), cell, dtype, with_gradients)
        try:
            found = _results(Cudnn(packing, with_gradients), cell, dtype, with_gradients)
        except tf.errors.OpError as error:
            raise UserError(
                f"cuDNN does not run on {device} ({cause_of(error)}). {ADVICE}"
            ) from None
    pairs = zip(found, expected, strict=True)
    difference = float(np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs]))
    if not difference < TOLERANCE:
        raise UserError(
            f"cuDNN differs from the cell's equations by {difference:.0%} on {device}. {ADVICE}"
        )
    return difference
