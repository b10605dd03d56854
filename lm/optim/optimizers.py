"""The optimizers: `optimizer.kind`."""

from abc import abstractmethod
from typing import ClassVar, NamedTuple

from pydantic import PositiveFloat

from lm.model.weights import Param
from lm.util.framework import tf
from lm.util.setting import Part, Rate, Slot
from lm.util.tensors import Scalar, Tensor

Moments = dict[str, Tensor]
"""What a rule remembers of one weight's gradients. Each has the weight's shape, and starts at zero."""


class Update(NamedTuple):
    """One weight's. Under a sampled softmax, a table's tensors hold only the touched words' rows."""

    param: Param
    weight: Tensor
    gradient: Tensor
    moments: Moments
    """From before this gradient."""
    number: Scalar
    """Of this update, from 1, in float32."""


class Rule(Part):
    """An optimizer's update rule. Clipping, weight decay and the learning rate are applied around it."""

    default_weight_decay: ClassVar[float] = 0.0

    def moment_names(self, param: Param) -> list[str]:
        return []

    def next_moments(self, u: Update) -> Moments:
        return {}

    @abstractmethod
    def direction(self, u: Update, new: Moments) -> Tensor:
        """What to subtract from the weight, in learning rates. `new` is from `next_moments`."""


class SGD(Rule):
    """Stochastic gradient descent, with or without momentum."""

    momentum: Rate = 0.0
    """Decay of the running sum of steps"""
    nesterov: bool = False
    """Nesterov momentum"""

    def moment_names(self, param: Param) -> list[str]:
        return ["mean"] if self.momentum else []

    def next_moments(self, u: Update) -> Moments:
        return {"mean": self.momentum * u.moments["mean"] + u.gradient} if self.momentum else {}

    def direction(self, u: Update, new: Moments) -> Tensor:
        if not self.momentum:
            return u.gradient
        return u.gradient + self.momentum * new["mean"] if self.nesterov else new["mean"]


class Adam(Rule):
    """Adam (Kingma and Ba 2015), and AdamW (Loshchilov and Hutter 2019)."""

    beta1: Rate = 0.9
    """Decay of the mean gradient"""
    beta2: Rate = 0.999
    """Decay of the mean square"""
    epsilon: PositiveFloat = 1e-8
    """Guards the division by the root mean square"""

    def moment_names(self, param: Param) -> list[str]:
        return ["mean", "square"]

    def next_moments(self, u: Update) -> Moments:
        g = u.gradient
        return {
            "mean": self.beta1 * u.moments["mean"] + (1 - self.beta1) * g,
            "square": self.beta2 * u.moments["square"] + (1 - self.beta2) * g * g,
        }

    def direction(self, u: Update, new: Moments) -> Tensor:
        root = tf.sqrt(new["square"] * (1 / (1 - self.beta2**u.number)))
        return new["mean"] * (1 / (1 - self.beta1**u.number)) / (root + self.epsilon)


class AdamW(Adam):
    default_weight_decay = 0.01


class RMSProp(SGD):
    """RMSProp, as TensorFlow 1 has it: SGD on the gradient over its root mean square."""

    beta2: Rate = 0.999
    """Decay of the mean square"""
    epsilon: PositiveFloat = 1e-8
    """Added to the mean square"""

    def moment_names(self, param: Param) -> list[str]:
        return [*super().moment_names(param), "square"]

    def _scaled(self, u: Update, square: Tensor) -> Update:
        """beta2 ** number is what remains of a mean square that started at 1."""
        factor = tf.math.rsqrt(square + self.beta2**u.number + self.epsilon)
        return u._replace(gradient=u.gradient * factor)

    def next_moments(self, u: Update) -> Moments:
        square = self.beta2 * u.moments["square"] + (1 - self.beta2) * u.gradient * u.gradient
        return super().next_moments(self._scaled(u, square)) | {"square": square}

    def direction(self, u: Update, new: Moments) -> Tensor:
        return super().direction(self._scaled(u, new["square"]), new)


class Adagrad(Rule):
    """Adagrad (Duchi et al. 2011)."""

    initial_accumulator: PositiveFloat = 0.1
    """The first sum of squares"""

    def moment_names(self, param: Param) -> list[str]:
        return ["square"]

    def next_moments(self, u: Update) -> Moments:
        return {"square": u.moments["square"] + u.gradient * u.gradient}

    def direction(self, u: Update, new: Moments) -> Tensor:
        return u.gradient * tf.math.rsqrt(self.initial_accumulator + new["square"])


ROLES = ("input_matrix", "recurrent_matrix")
NEWTON_SCHULZ = (3.4445, -4.7750, 2.0315)
NEWTON_SCHULZ_STEPS = 5


class Muon(Adam):
    """Muon (Jordan et al. 2024) for the recurrent layers' two large matrices, and Adam for the rest."""

    muon_scale: PositiveFloat = 0.2
    """Root mean square of a Muon update, in learning rates"""

    def moment_names(self, param: Param) -> list[str]:
        return ["mean"] if param.role in ROLES else super().moment_names(param)

    def next_moments(self, u: Update) -> Moments:
        if u.param.role not in ROLES:
            return super().next_moments(u)
        return {"mean": self.beta1 * u.moments["mean"] + u.gradient}

    def direction(self, u: Update, new: Moments) -> Tensor:
        if u.param.role not in ROLES:
            return super().direction(u, new)
        size = self.muon_scale * max(u.gradient.shape) ** 0.5
        return size * orthogonalised(u.gradient + self.beta1 * new["mean"])


def orthogonalised(matrix: Tensor) -> Tensor:
    """Push every singular value toward 1."""
    if matrix.shape[0] > matrix.shape[1]:
        return tf.transpose(orthogonalised(tf.transpose(matrix)))
    a, b, c = NEWTON_SCHULZ
    x = matrix / (tf.norm(matrix) + 1e-12)
    for _ in range(NEWTON_SCHULZ_STEPS):
        gram = tf.matmul(x, x, transpose_b=True)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


OPTIMIZER = Slot[Rule](
    "optimizer",
    "kind",
    Rule,
    {
        "adam": Adam,
        "adamw": AdamW,
        "sgd": SGD,
        "rmsprop": RMSProp,
        "adagrad": Adagrad,
        "muon": Muon,
    },
)
