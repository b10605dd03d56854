"""A weight's description. What is done to a weight follows from its role, never from its name."""

from dataclasses import dataclass
from typing import Literal, NewType

import numpy as np
from numpy.typing import NDArray

HostParams = NewType("HostParams", dict[str, NDArray[np.float32]])
"""A model's weights by name, in NumPy."""
Role = Literal["table", "input_matrix", "recurrent_matrix", "matrix", "bias", "gain"]
"""A table has a vector for each word. A layer's input matrix multiplies what comes from below, and
its recurrent matrix the layer's own last output."""


@dataclass(frozen=True)
class Uniform:
    """Drawn within plus or minus `limit`."""

    limit: float


@dataclass(frozen=True)
class Filled:
    """The first axis is cut into equal parts, one for each of these values."""

    values: tuple[float, ...] = (0.0,)
    memory: tuple[int, ...] = ()
    """For gates' biases: 1 where the part keeps the old state, -1 where it lets the new one in."""


@dataclass(frozen=True)
class LogUnigram:
    """The log of each word's share of the training text, within this cluster of the vocabulary."""

    cluster: int


@dataclass(frozen=True)
class Param:
    name: str
    shape: tuple[int, ...]
    role: Role
    init: Uniform | Filled | LogUnigram

    @property
    def is_matrix(self) -> bool:
        """Tables are too. Weight decay and L2 reach these, and leave biases and gains alone."""
        return self.role not in ("bias", "gain")


def matrix(name: str, inputs: int, outputs: int) -> Param:
    return Param(name, (inputs, outputs), "matrix", Uniform(inputs**-0.5))
