"""A checkpoint's weights, run by TensorFlow on a CPU or a GPU. Exports are written from this."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np

from lm.data.text.tokenizer import Ids, Tokenizer
from lm.framework import exact_float32, forgetting_gradients, tf
from lm.inference.engine import Floats
from lm.model.network import token_by_token
from lm.model.spec import ModelSpec
from lm.tensors import Params, Tensor


class Evaluated(NamedTuple):
    """Some entries of `step`'s `[T, B, outputs]` log-probabilities, as evaluation works them out."""

    places: tuple[Ids, Ids, Ids]
    log_probs: Floats
    shares: Floats
    """In the mean loss."""


class CheckpointEngine(ABC):
    state_size: int
    writes_text = False
    """Its `decode` predicts the next token."""
    reads_lines_alone = False
    exported_settings: tuple[str, ...] = ()
    """Beyond those that are marked as exported."""

    def __init__(
        self, spec: ModelSpec, tokenizer: Tokenizer, weights: Mapping[str, Any], device: str
    ) -> None:
        spec.check_fits(weights)
        self.tokenizer, self.device, self.network = tokenizer, device, token_by_token(spec)
        with tf.device(device):
            self.params = Params({name: tf.identity(value) for name, value in weights.items()})

    @abstractmethod
    def decode(self, params: Params, ids: Tensor, state: Tensor) -> tuple[Tensor, Tensor]:
        """What an export holds: from `[B]` ids and a flat state, to log-probabilities and the next state."""

    @abstractmethod
    def evaluated(self, ids: Ids) -> Evaluated:
        """For `[T + 1, B]` ids that begin with an end of line."""

    @abstractmethod
    def worked_example(self, line: str, tokenizer: Tokenizer) -> dict[str, Any]:
        """For a model card: the ids that `step` reads for a line, and what it should give."""

    def words_seen(self) -> list[str]:
        """For an export's filter."""
        return []

    def recited(self, lines: Mapping[int, str]) -> list[int]:
        """The numbers of those that the model would write out."""
        return []

    def _traced(self, function: Callable[..., Any], *more: Any) -> Any:
        """Not compiled: XLA would compile each batch size, and a shrinking beam meets them all."""
        types = [tf.TensorSpec([None], tf.int64), tf.TensorSpec([None, self.state_size]), *more]
        return tf.function(forgetting_gradients()(function), types, autograph=False)

    @cached_property
    def _step(self) -> Any:
        return self._traced(lambda *x: self.decode(self.params, *x))

    def along(self, ids: Ids) -> Floats:
        """`step`'s `[T, outputs]` log-probabilities for one row, from a zero state."""
        state, found = np.zeros((1, self.state_size), np.float32), []
        for one in ids[:, None]:
            log_probs, state = self.step(one, state)
            found.append(log_probs[0])
        return np.array(found)

    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        with tf.device(self.device), exact_float32():
            log_probs, after = self._step(tf.constant(ids, tf.int64), tf.constant(state))
        return log_probs.numpy(), after.numpy()
