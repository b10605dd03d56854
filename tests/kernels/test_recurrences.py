"""Each way of running a layer, against the float64 reference, with resets and dropout."""

import numpy as np
import pytest

from benchmarks.numpy_batches import split_at_eos
from lm import Config
from lm.kernels.cpu import FusedLSTM, SplitBatch
from lm.kernels.cudnn import Cudnn, packing_for
from lm.kernels.native import NativeLSTM
from lm.kernels.scan import Scan
from lm.model.cells import CELL
from lm.model.dropout import Dropout
from lm.model.network import Masks
from lm.model.spec import model_spec
from lm.util.framework import tf
from lm.util.tensors import map_leaves, traced
from tests import reference
from tests.graphs import documented_cudnn

TIME, ROWS, WIDTH, UNITS = 6, 4, 8, 12
CELLS = {
    "lstm": {},
    "projected": {"recurrent_projection": 5},
    "gru": {"cell": "gru"},
    "layer_norm": {"cell": "layer_norm"},
    "mogrifier": {"cell": "mogrifier", "mogrifier_rounds": 3, "mogrifier_rank": 4},
}
KERNELS = {
    "fused": lambda cell: FusedLSTM(lambda *_: False),
    "fused, small, in halves": lambda cell: SplitBatch(FusedLSTM(lambda *_: True), 2),
    "scan": lambda cell: Scan(cell, matrix_on_left=False),
    "scan for a CPU": lambda cell: SplitBatch(Scan(cell, matrix_on_left=True), 2),
    "cudnn": lambda cell: Cudnn(packing_for(cell), for_gradient=True),
}


def compare(cell, kernel, ends=0.3, dtype=tf.float32, scale=1, tolerance=2e-5):
    config = Config(
        model={"embedding_size": WIDTH, "layers": [UNITS], **CELLS[cell]}, dropout={"weight": 0.3}
    )
    model, random = config.model, np.random.default_rng(0)
    (layer,), (state,) = model_spec(model, 9).layers, reference.random_state(model, ROWS)
    weights = reference.within(reference.random_weights(model), "layer_0")
    inputs = {
        "x": tf.constant(scale * random.normal(size=(TIME, ROWS, WIDTH)), tf.float32),
        **weights,
    }
    dy = random.normal(size=(TIME, ROWS, state[0].shape[1]))
    is_end = random.random((2, TIME, ROWS)) < (ends or 0)
    lines = map_leaves(lambda x: tf.constant(x[1]), split_at_eos(is_end, True))
    assert min(lines.lengths) == 1  # See `split_at_eos`.
    candidate = (
        np.ones(TIME) if kernel == "cudnn" else 2.0 * random.integers(2, size=(TIME, ROWS, UNITS))
    )
    masks = Masks(
        None if ends is None else lines,
        None if kernel == "cudnn" else tf.constant(candidate, tf.float32),
    )
    dropout, recurrence = (
        Dropout(config.dropout, tf.constant(3, tf.int64)),
        KERNELS[kernel](CELL.of(model)),
    )

    def ours():
        with tf.GradientTape() as tape:
            tape.watch(inputs)
            p = dropout.weights(layer, weights)
            y, after = recurrence(layer, p, tf.cast(inputs["x"], dtype), state, masks)
        return y, after, tape.gradient(y, inputs, tf.constant(dy, dtype))

    weight_mask = dropout.weights(layer, map_leaves(tf.ones_like, weights))["recurrent"].numpy()
    w, parts, outputs = (
        reference.doubled(inputs),
        [part.numpy().astype(np.float64) for part in state],
        [],
    )
    with tf.GradientTape() as tape:
        dropped = w | {"recurrent": w["recurrent"] * weight_mask}
        for t, keep in enumerate(1.0 - is_end[1, ..., None]):
            parts = reference.cell(
                model, dropped, w["x"][t], [part * keep for part in parts], candidate[t]
            )
            outputs.append(parts[0])
        y = tf.stack(outputs)
    expected = y, parts, tape.gradient(y, w, tf.constant(dy))
    reference.assert_close(ours() if kernel == "cudnn" else traced(ours)(), expected, tolerance)


@pytest.mark.parametrize("kernel", ["fused", "fused, small, in halves", "scan"])
def test_the_lstms_loops(kernel):
    compare("lstm", kernel)


@pytest.mark.parametrize("ends", [None, 0.3])
def test_the_lstm_in_cpp(library, ends, monkeypatch):
    monkeypatch.setitem(KERNELS, "C++", lambda cell: NativeLSTM(library))
    compare("lstm", "C++", ends)


@pytest.mark.parametrize("cell", list(CELLS)[1:])
def test_any_cell_in_the_scan(cell):
    compare(cell, "scan for a CPU")


def test_layer_norm_stays_in_float32():
    """The gates' inputs fit float16, and their squares do not."""
    compare("layer_norm", "scan", dtype=tf.float16, scale=2000, tolerance=0.02)


@pytest.mark.parametrize(
    "ends", [None, 0, 0.3, 1], ids=["no lines", "no ends", "some", "blank lines"]
)
@pytest.mark.parametrize("cell", ["lstm", "projected", "gru"])
def test_cudnn_as_it_is_documented(cell, ends, monkeypatch):
    monkeypatch.setattr(tf.raw_ops, "CudnnRNNV3", documented_cudnn())
    compare(cell, "cudnn", ends)
