"""The model in stock Keras 3 layers: `[batch, time]` ids to `[batch, time, vocabulary]` logits."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import numpy as np

from lm.data.text.tokenizer import Floats
from lm.export.source import ExportSource, Parity, needs_a_language_model
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.model.cells import GRU, LSTM
from lm.model.heads import AdaptiveSoftmax, FullSoftmax, SampledSoftmax
from lm.model.spec import INPUT_TABLE, PROJECTION, Layer


def unsupported_reason(engine: CheckpointEngine) -> str:
    spec = engine.network.spec
    if reason := needs_a_language_model(engine):
        return reason
    if type(spec.cell) not in (LSTM, GRU):
        return (
            f"has stock layers for an LSTM and a GRU, but none for model.cell={spec.settings.cell}"
        )
    if spec.layout.tail or type(spec.head) not in (FullSoftmax, SampledSoftmax, AdaptiveSoftmax):
        return f"has no stock layer for model.softmax={spec.settings.softmax}"
    return ""


def _applied(layer: Any, x: Any, *weights: Floats) -> Any:
    y = layer(x)
    layer.set_weights(weights)
    return y


def _dense(name: str, x: Any, kernel: Floats, *bias: Floats) -> Any:
    from keras import layers

    return _applied(layers.Dense(kernel.shape[1], use_bias=bool(bias), name=name), x, kernel, *bias)


def _recurrent(layer: Layer, p: dict[str, Floats], x: Any) -> Any:
    from keras import layers

    options = {
        "units": layer.units,
        "return_sequences": True,
        "name": layer.name,
        "recurrent_initializer": "zeros",
    }
    if "candidate_bias" in p:  # Keras has the update gate before the reset gate.
        order = np.arange(3 * layer.units).reshape(3, -1)[[1, 0, 2]].ravel()
        biases = np.stack([p["bias"], np.pad(p["candidate_bias"], (2 * layer.units, 0))])
        reordered = (w[:, order] for w in (p["kernel"], p["recurrent"], biases))
        return _applied(layers.GRU(**options), x, *reordered)
    if "projection" not in p:
        return _applied(layers.LSTM(**options), x, p["kernel"], p["recurrent"], p["bias"])
    # With m the output before its projection P, h U = m (P U): a plain LSTM over m.
    recurrent = p["projection"] @ p["recurrent"]
    m = _applied(layers.LSTM(**options), x, p["kernel"], recurrent, p["bias"])
    return _dense(f"{layer.name}_projection", m, p["projection"])


@contextmanager
def _in_float32() -> Iterator[None]:
    """A layer takes the global policy, which the calling program may have set to mixed precision."""
    import keras

    policy = keras.config.dtype_policy()
    keras.config.set_dtype_policy("float32")
    try:
        yield
    finally:
        keras.config.set_dtype_policy(policy)


@_in_float32()
def write(source: ExportSource, path: Path) -> None:
    import keras

    spec = source.engine.network.spec
    weights = source.weights
    (words,) = spec.layout.clusters
    ids = keras.Input([None], dtype="int32", name="ids")
    table = weights.get(INPUT_TABLE, weights[words.table]) * np.float32(spec.settings.input_scale)
    x = _applied(keras.layers.Embedding(*table.shape, name="embedding"), ids, table)
    for layer in spec.layers:
        y = _recurrent(layer, {p.name: weights[layer.full_name(p)] for p in layer.params}, x)
        x = keras.layers.Add(name=f"{layer.name}_residual")([x, y]) if layer.residual else y
    if PROJECTION in weights:
        x = _dense("projection", x, weights[PROJECTION])
    bias = [weights[words.bias]] if words.bias in weights else []
    keras.Model(ids, _dense("logits", x, weights[words.table].T, *bias), name="lstm_lm").save(path)


@_in_float32()
def check(source: ExportSource, path: Path) -> Parity:
    """The last layer runs a time step at a time, as all logits at once can take gigabytes."""
    import keras

    model = keras.saving.load_model(path)
    for layer in model.layers:
        layer.use_cudnn = False  # Or Keras would take a GPU, whatever the device in force.
    last = model.layers[-1]
    hidden = keras.Model(model.inputs[0], last.input)(source.ids[:-1].T).numpy()
    by_time = iter(hidden.swapaxes(0, 1))

    def step(_ids: Any, state: Any) -> tuple[Any, Any]:
        return keras.ops.convert_to_numpy(keras.ops.log_softmax(last(next(by_time)))), state

    return source.compare(step)
