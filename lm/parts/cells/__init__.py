"""Recurrent cells: `model.cell`."""

from lm.parts.cells.base import Cell
from lm.parts.cells.gru import GRU
from lm.parts.cells.layer_norm import LayerNormLSTM
from lm.parts.cells.lstm import LSTM
from lm.parts.cells.mogrifier import Mogrifier
from lm.parts.slots import Slot

CELL = Slot[Cell](
    "model",
    "cell",
    Cell,
    {
        "lstm": LSTM,
        "gru": GRU,
        "layer_norm": LayerNormLSTM,
        "mogrifier": Mogrifier,
    },
)
