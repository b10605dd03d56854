"""The Mogrifier LSTM (Melis et al. 2020): x and h gate each other in turn, before an LSTM step."""

from dataclasses import dataclass

from lm.config.groups import Model
from lm.model.cells.lstm import LSTM
from lm.model.types import LayerState, Params, Vectors
from lm.runtime import tf
from lm.spec.params import Param, matrix


@dataclass(frozen=True)
class Mogrifier:
    lstm: LSTM
    rounds: int
    rank: int
    mixes_input = True

    def params(self, width: int, units: int) -> list[Param]:
        params = self.lstm.params(width, units)
        for turn in range(self.rounds):
            source, target = (width, units) if turn % 2 else (units, width)
            params.append(matrix(f"down_{turn}", source, self.rank))
            params.append(matrix(f"up_{turn}", self.rank, target))
        return params

    def state_sizes(self, units: int) -> dict[str, int]:
        return self.lstm.state_sizes(units)

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        h, c = state
        for turn in range(self.rounds):
            down, up = p[f"down_{turn}"], p[f"up_{turn}"]
            if turn % 2:
                h *= 2 * tf.sigmoid(x @ down @ up)
            else:
                x *= 2 * tf.sigmoid(h @ down @ up)
        return self.lstm.step(p, x, (h, c), candidate_mask)


def build(settings: Model) -> Mogrifier:
    return Mogrifier(LSTM(settings.forget_bias), settings.mogrifier_rounds, settings.mogrifier_rank)
