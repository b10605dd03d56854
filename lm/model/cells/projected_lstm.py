"""The LSTM whose output is projected to fewer values before it recurs (Sak et al. 2014)."""

from dataclasses import dataclass

from lm.config.groups import Model
from lm.model.cells.lstm import LSTM
from lm.model.types import LayerState, Params, Vectors
from lm.spec.params import Param, gate_matrices, matrix


@dataclass(frozen=True)
class ProjectedLSTM:
    lstm: LSTM
    outputs: int
    mixes_input = False

    def params(self, width: int, units: int) -> list[Param]:
        matrices = gate_matrices(width, self.outputs, units, gates=4)
        return [*matrices, self.lstm.bias(units), matrix("projection", units, self.outputs)]

    def state_sizes(self, units: int) -> dict[str, int]:
        return {"h": self.outputs, "c": units}

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        h, c = self.lstm.step(p, x, state, candidate_mask)
        return h @ p["projection"], c


def build(settings: Model) -> ProjectedLSTM:
    assert settings.recurrent_projection
    return ProjectedLSTM(LSTM(settings.forget_bias), settings.recurrent_projection)
