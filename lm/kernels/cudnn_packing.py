"""The cells that cuDNN runs, and their weights in its layout.

cuDNN takes one flat vector: matrices as `[outputs, inputs]`, then a bias for the input's product and
one for the recurrent product.
"""

from collections.abc import Callable
from dataclasses import dataclass

from lm.model.cells import Cell
from lm.model.cells.gru import GRU
from lm.model.cells.lstm import LSTM
from lm.model.cells.projected_lstm import ProjectedLSTM
from lm.model.types import Params, Tensor
from lm.runtime import tf


@dataclass(frozen=True)
class Packing:
    mode: str
    """TensorFlow's `rnn_mode`."""
    parts: Callable[[Params], list[Tensor]]
    """In cuDNN's order, and in our orientation."""
    example: Cell
    """One of its kind that suits a layer of 16 units, for the start-up check."""
    projection: str | None = None
    """The name of the matrix that projects the cell's output."""


def _lstm(p: Params) -> list[Tensor]:
    return [p["kernel"], p["recurrent"], tf.zeros_like(p["bias"]), p["bias"]]


def _projected_lstm(p: Params) -> list[Tensor]:
    """See `Cudnn._with_projection`."""
    kernel, recurrent = (
        tf.concat([p["kernel"], p["recurrent"]], 0),
        p["projection"] @ p["recurrent"],
    )
    return _lstm(Params({"kernel": kernel, "recurrent": recurrent, "bias": p["bias"]}))


def _gru(p: Params) -> list[Tensor]:
    none = tf.zeros_like(p["candidate_bias"])
    return [p["kernel"], p["recurrent"], p["bias"], none, none, p["candidate_bias"]]


PACKINGS: dict[type[Cell], Packing] = {
    LSTM: Packing("lstm", _lstm, LSTM()),
    ProjectedLSTM: Packing("lstm", _projected_lstm, ProjectedLSTM(LSTM(), 8), "projection"),
    GRU: Packing("gru", _gru, GRU()),
}
