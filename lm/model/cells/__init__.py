"""Recurrent cells. `--model.cell=NAME` is the file NAME.py here, which defines `build(settings)`."""

import importlib
from typing import Protocol

from lm.config.groups import Model
from lm.model.types import LayerState, Params, Vectors
from lm.spec.model import CellShapes


class Cell(CellShapes, Protocol):
    @property
    def mixes_input(self) -> bool:
        """False if `step` uses x only as `x @ p[its input matrix]`, which a kernel can then work
        out for a whole window at once."""

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        """One time step, in float32. The first part of the new state is the output.

        Use each matrix once, as `something @ p[name]`: kernels take those products over, to run
        them in 16 bits and to sum their gradients over the window in one go.
        """


def cell_for(settings: Model) -> Cell:
    name = "projected_lstm" if settings.recurrent_projection else settings.cell
    cell: Cell = importlib.import_module(f"{__name__}.{name}").build(settings)
    return cell
