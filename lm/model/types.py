"""The model's types. In shapes, T is time steps, B rows of the batch, and N tokens (T x B)."""

from collections.abc import Iterable
from typing import Annotated, NewType, TypeAlias

from lm.runtime import tf

Tensor: TypeAlias = tf.Tensor
Scalar: TypeAlias = Annotated[Tensor, ""]
TokenIds: TypeAlias = Annotated[Tensor, "T B"]
Activations: TypeAlias = Annotated[Tensor, "T B width"]
Vectors: TypeAlias = Annotated[Tensor, "B width"]

Params = NewType("Params", dict[str, Tensor])
"""Weights by name, in float32; or a value for each weight, such as its gradient."""
LayerState: TypeAlias = tuple[Vectors, ...]
"""What a layer remembers, in float32: (h, c) for an LSTM. The first part is its last output."""
State: TypeAlias = tuple[LayerState, ...]


def only(params: Params, names: Iterable[str]) -> Params:
    """Those of `names` that are there."""
    return Params({name: params[name] for name in names if name in params})
