"""The sum of a step's gradients over the replicas, a group at a time while the backward pass goes on.

The groups are the head's weights, then each layer's from the top, and last the first layer's with
the input's. A tied table is the input's. To send the head's share of its gradient early would add to
the bytes, and leave nearly as many for the end.
"""

from collections.abc import Collection
from typing import Any

from lm.framework import tf
from lm.parallel.replicas import Replicas, Sum
from lm.tensors import Params, Scalar, Tensor, only


class Exchange:
    """One replica's, in one step."""

    def __init__(
        self, replicas: Replicas, wire_dtype: str, trained: Collection[str], earlier: Params
    ) -> None:
        """`earlier` are the gradients of the microbatches before the last."""
        self._replicas, self._wire_dtype = replicas, wire_dtype
        self._trained, self._earlier = trained, earlier
        self._waiting = Params({})
        self._sums = Params({})
        self._last: Sum | None = None

    def add(self, gradients: Params) -> None:
        """These are complete, and go with the next group."""
        for name, gradient in gradients.items():
            if name not in self._sums and name not in self._waiting:
                self._waiting[name] = self.total(name, gradient)

    def total(self, name: str, gradient: Tensor) -> Tensor:
        """Over this replica's microbatches, of which `gradient` is the last one's."""
        return self._earlier[name] + gradient if name in self._earlier else gradient

    def boundary(self, weights: Params, x: Tensor) -> tuple[Params, Tensor]:
        """In the forward pass, where `weights` are about to act on `x`. When the backward pass comes
        by, it starts the sum of their gradients, and then goes on."""
        own = only(weights, self._trained)
        if self._replicas.count == 1:
            return weights, x

        def backward(d_x: Tensor, *gradients: Tensor) -> list[Tensor]:
            self.add(Params(dict(zip(own, gradients, strict=True))))
            return [self._start().queued_before(d_x) if self._waiting else d_x, *gradients]

        @tf.custom_gradient
        def identity(*tensors: Tensor) -> Any:
            return list(tensors), backward

        x, *passed = identity(x, *own.values())
        return Params(weights | dict(zip(own, passed, strict=True))), x

    def finish(self, loss: Scalar, gradients: Params) -> tuple[Scalar, Params]:
        """The sums of the loss and of all `gradients`."""
        self.add(gradients)
        return self._start(loss).tensors[-1], self._sums

    def _start(self, *more: Tensor) -> Sum:
        group = [tf.cast(gradient, self._wire_dtype) for gradient in self._waiting.values()]
        self._last = self._replicas.sum([*group, *more], self._last)
        self._sums.update(zip(self._waiting, self._last.tensors, strict=False))
        self._waiting.clear()
        return self._last
