"""The recurrent cells: `model.cell`."""

from abc import abstractmethod

from pydantic import PositiveFloat, PositiveInt

from lm.model.weights import Filled, Param, Uniform, matrix
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.setting import Part, Slot
from lm.util.tensors import LayerState, Params, Vectors


class Cell(Part):
    @abstractmethod
    def params(self, width: int, units: int) -> list[Param]:
        """Its weights, for a layer of `units` with `width` inputs."""

    @abstractmethod
    def state_sizes(self, units: int) -> dict[str, int]:
        """The parts of its state, in order. The first is also the layer's output."""

    @abstractmethod
    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        """One time step, in float32: from `x` `[B, width]` and the state to the next state.

        If each matrix is used once, as `something @ p[name]`, kernels take those products over, to
        run them in 16 bits and to sum their gradients over the window in one go.
        """


class Gated(Cell):
    forget_bias: float = 0.0
    """The first bias of the gate that keeps the old state"""


def gate_matrices(width: int, outputs: int, units: int, gates: int) -> list[Param]:
    """A cell's two large matrices: from its `width` inputs, and from its own `outputs`."""
    init = Uniform(units**-0.5)
    return [
        Param("kernel", (width, gates * units), "input_matrix", init),
        Param("recurrent", (outputs, gates * units), "recurrent_matrix", init),
    ]


class LSTM(Gated):
    """The LSTM (Hochreiter and Schmidhuber 1997), with a forget gate (Gers et al. 2000) and, if it is
    asked for, a projection of its output (Sak et al. 2014).
    """

    recurrent_projection: PositiveInt | None = None
    """Project each layer's output to this many values before it recurs and goes on"""

    def params(self, width: int, units: int) -> list[Param]:
        outputs = self.state_sizes(units)["h"]
        first_biases = Filled((0, self.forget_bias, 0, 0), (-1, 1, 0, 0))
        bias = Param("bias", (4 * units,), "bias", first_biases)
        projection = [matrix("projection", units, outputs)] if self.recurrent_projection else []
        return [*gate_matrices(width, outputs, units, gates=4), bias, *projection]

    def state_sizes(self, units: int) -> dict[str, int]:
        if (self.recurrent_projection or 0) >= units:
            raise UserError(
                f"model.recurrent_projection must be below each layer's units, and one has {units}."
            )
        return {"h": self.recurrent_projection or units, "c": units}

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        h, c = state
        i, f, g, o = tf.split(x @ p["kernel"] + h @ p["recurrent"] + p["bias"], 4, axis=1)
        c = tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g) * candidate_mask
        h = tf.sigmoid(o) * tf.tanh(c)
        return h @ p["projection"] if self.recurrent_projection else h, c


class GRU(Gated):
    """The gated recurrent unit (Cho et al. 2014), in cuDNN's form: the reset gate acts after the
    recurrent product and that product's own bias.
    """

    def params(self, width: int, units: int) -> list[Param]:
        return [
            *gate_matrices(width, units, units, gates=3),
            Param("bias", (3 * units,), "bias", Filled((0, self.forget_bias, 0), (0, 1, 0))),
            Param("candidate_bias", (units,), "bias", Filled()),
        ]

    def state_sizes(self, units: int) -> dict[str, int]:
        return {"h": units}

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        (h,) = state
        x_reset, x_update, x_candidate = tf.split(x @ p["kernel"] + p["bias"], 3, axis=1)
        h_reset, h_update, h_candidate = tf.split(h @ p["recurrent"], 3, axis=1)
        reset, update = tf.sigmoid(x_reset + h_reset), tf.sigmoid(x_update + h_update)
        candidate = tf.tanh(x_candidate + reset * (h_candidate + p["candidate_bias"]))
        return (update * h + (1 - update) * candidate * candidate_mask,)


class LayerNormLSTM(Gated):
    """The LSTM with layer normalisation (Ba et al. 2016), in OpenSeq2Seq's form: each gate is normalised
    on its own, and so is the cell state that is carried on.
    """

    norm_epsilon: PositiveFloat = 1e-5
    """Added to the variance"""

    def params(self, width: int, units: int) -> list[Param]:
        shape = (5, units)  # For i, f, g, o and c.
        return [
            *gate_matrices(width, units, units, gates=4),
            Param("norm_gain", shape, "gain", Filled((1,))),
            Param(
                "norm_bias", shape, "bias", Filled((0, self.forget_bias, 0, 0, 0), (-1, 1, 0, 0, 0))
            ),
        ]

    def state_sizes(self, units: int) -> dict[str, int]:
        return {"h": units, "c": units}

    def _normalised(self, x: Vectors, p: Params, which: int) -> Vectors:
        x -= tf.reduce_mean(x, 1, keepdims=True)
        x *= tf.math.rsqrt(tf.reduce_mean(x * x, 1, keepdims=True) + self.norm_epsilon)
        return x * p["norm_gain"][which] + p["norm_bias"][which]

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        h, c = state
        gates = tf.split(x @ p["kernel"] + h @ p["recurrent"], 4, axis=1)
        i, f, g, o = (self._normalised(gate, p, which) for which, gate in enumerate(gates))
        c = self._normalised(tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g) * candidate_mask, p, 4)
        h = tf.sigmoid(o) * tf.tanh(c)
        return h, c


class Mogrifier(LSTM):
    """The Mogrifier LSTM (Melis et al. 2020): x and h gate each other in turn, before an LSTM step."""

    mogrifier_rounds: PositiveInt = 5
    """Rounds of mutual gating"""
    mogrifier_rank: PositiveInt = 48
    """Rank of each round's matrix"""

    def params(self, width: int, units: int) -> list[Param]:
        params = super().params(width, units)
        outputs = self.state_sizes(units)["h"]
        for turn in range(self.mogrifier_rounds):
            source, target = (width, outputs) if turn % 2 else (outputs, width)
            params.append(matrix(f"down_{turn}", source, self.mogrifier_rank))
            params.append(matrix(f"up_{turn}", self.mogrifier_rank, target))
        return params

    def step(
        self, p: Params, x: Vectors, state: LayerState, candidate_mask: Vectors | float = 1.0
    ) -> LayerState:
        h, c = state
        for turn in range(self.mogrifier_rounds):
            down = p[f"down_{turn}"]
            up = p[f"up_{turn}"]
            if turn % 2:
                h *= 2 * tf.sigmoid(x @ down @ up)
            else:
                x *= 2 * tf.sigmoid(h @ down @ up)
        return super().step(p, x, (h, c), candidate_mask)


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
