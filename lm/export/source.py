"""What the formats are written from, and checked against."""

import logging
import os
import warnings
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import Floats
from lm.export.recogniser import TokenMap
from lm.inference.checkpoint_engine import CheckpointEngine, ReferenceScores
from lm.inference.engines import Step
from lm.util.framework import quiet, tf
from lm.util.tensors import Params, Tensor

OPSET = 17


def by_name(function: Callable[..., Any]) -> Step:
    def step(ids: Any, state: Any) -> tuple[Any, Any]:
        outputs = function(ids=ids, state=state)
        return outputs["log_probs"], outputs["state"]

    return step


def needs_a_language_model(engine: CheckpointEngine) -> str:
    return "" if engine.is_language_model else "takes a language model, and this run holds none"


class Parity(NamedTuple):
    max_difference: float
    perplexity_ratio: float


@dataclass
class ExportSource:
    engine: CheckpointEngine
    ids: NDArray[np.int32]
    """[time, batch] of validation text, which begins with an end of line."""
    recogniser: TokenMap | None

    @cached_property
    def weights(self) -> dict[str, Floats]:
        return {name: value.numpy() for name, value in self.engine.params.items()}

    @cached_property
    def _evaluated(self) -> ReferenceScores:
        return self.engine.evaluated(self.ids)

    def _inputs(self) -> list[tf.TensorSpec]:
        state = tf.TensorSpec([None, self.engine.state_size], tf.float32, "state")
        return [tf.TensorSpec([None], tf.int32, "ids"), state]

    @cached_property
    def module(self) -> tf.Module:
        """Its `step` is a tf.function with an input signature."""
        module = tf.Module()
        module.weights = {k: tf.Variable(v, trainable=False) for k, v in self.weights.items()}

        def step(ids: Tensor, state: Tensor) -> dict[str, Tensor]:
            values = Params({name: each.read_value() for name, each in module.weights.items()})
            log_probs, state = self.engine.decode(values, ids, state)
            return {"log_probs": log_probs, "state": state}

        module.step = tf.function(step, self._inputs(), autograph=False)
        return module

    @cached_property
    def onnx(self) -> Any:
        """The step as an ONNX model. The converter is shown the weights as inputs, or it would store
        a tied table twice, once transposed."""
        names = {f"weight_{i}": name for i, name in enumerate(self.weights)}
        more = [tf.TensorSpec(self.weights[name].shape, name=key) for key, name in names.items()]

        def step(ids: Tensor, state: Tensor, *weights: Tensor) -> dict[str, Tensor]:
            params = Params(dict(zip(self.weights, weights, strict=True)))
            log_probs, state = self.engine.decode(params, ids, state)
            return {"log_probs": log_probs, "new_state": state}  # ONNX has one namespace.

        logging.getLogger("tf2onnx").setLevel(logging.ERROR)
        log_level = os.environ["TF_CPP_MIN_LOG_LEVEL"]
        with quiet(), warnings.catch_warnings(action="ignore"):
            from onnx import numpy_helper
            from tf2onnx import convert

            # That import sets it to 3, under which child processes would hide their errors.
            os.environ["TF_CPP_MIN_LOG_LEVEL"] = log_level
            function = tf.function(step, autograph=False)
            model, _ = convert.from_function(function, [*self._inputs(), *more], opset=OPSET)
        del model.graph.input[2:]
        for key, name in names.items():
            model.graph.initializer.append(numpy_helper.from_array(self.weights[name], key))
        return model

    def compare(self, step: Step) -> Parity:
        """With what evaluation gives, where that has a value, and everywhere with the checkpoint's step."""
        (times, rows, entries), expected, shares = self._evaluated
        lines = self.ids[:-1].T
        largest = []
        found = np.empty_like(expected)
        both = zip(self.engine.unroll(lines), self.engine.unroll(lines, step=step), strict=True)
        for (time, _, stepped), (_, _, log_probs) in both:
            now = times == time
            found[now] = log_probs[rows[now], entries[now]]
            largest.append(np.abs(stepped - log_probs).max())
        largest.append(np.abs(expected - found).max())
        return Parity(float(np.max(largest)), float(np.exp(shares @ (expected - found))))
