"""The parts that a config chooses: a cell, a head, an optimizer's rule and a schedule.

Ours are written as a user's would be, on the names here. docs/extending.md shows how.
"""

from lm.model.cells import GRU, LSTM, Cell, gate_matrices
from lm.model.heads import Head, logits
from lm.model.weights import Filled, Param, Uniform, matrix
from lm.optim.optimizers import Adam, Rule, Update
from lm.optim.schedules import Now, Schedule
from lm.util.setting import Is

__all__ = [
    "GRU",
    "LSTM",
    "Adam",
    "Cell",
    "Filled",
    "Head",
    "Is",
    "Now",
    "Param",
    "Rule",
    "Schedule",
    "Uniform",
    "Update",
    "gate_matrices",
    "logits",
    "matrix",
]
