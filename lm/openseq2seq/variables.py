"""OpenSeq2Seq's variables: their names, and their values in our layout."""

import re
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.model.weights import HostParams
from lm.util.errors import UserError

SCOPE = "ForwardPass/rnn_encoder_awd/"
CELL = "decoder/multi_rnn_cell/cell_{}/weight_drop_layer_norm_basic_lstm_cell/"
GRU_CELL = "decoder/multi_rnn_cell/cell_{}/gru_cell/"
NORMS = ("input", "forget", "transform", "output", "state")  # In our order: i, f, g, o, c.
Array = NDArray[np.float32]


class Origin(NamedTuple):
    old_names: list[str]
    convert: Callable[..., Array]
    """From those variables to our weight."""


def _gates(x: Array) -> Array:
    """From input, candidate, forget, output to our input, forget, candidate, output."""
    i, g, f, o = np.split(x, 4, axis=-1)
    return np.concatenate([i, f, g, o], -1)


def origins(layers: int, layer_norm: bool, tied: bool, forget_bias: float = 0) -> dict[str, Origin]:
    """For each of our weights. OpenSeq2Seq adds `forget_bias` at every step, and we store it."""

    def with_forget_bias(bias: Array, parts: int) -> Array:
        bias.reshape(parts, -1)[1] += forget_bias
        return bias

    found = {
        "output/table": Origin(["dense/kernel"], np.transpose),
        "output/bias": Origin(["dense/bias"], np.asarray),
    }
    if not tied:
        found["input/table"] = Origin(["EncoderEmbeddingMatrix"], np.asarray)
    for i in range(layers):
        cell = CELL.format(i)
        own = {  # Their kernel is both of our matrices, one above the other.
            "kernel": Origin([cell + "kernel"], lambda x: _gates(x[: -(x.shape[1] // 4)])),
            "recurrent": Origin([cell + "kernel"], lambda x: _gates(x[-(x.shape[1] // 4) :])),
        }
        if layer_norm:
            gammas, betas = (
                [f"{cell}{norm}/{last}" for norm in NORMS] for last in ("gamma", "beta")
            )
            own["norm_gain"] = Origin(gammas, lambda *x: np.stack(x))
            own["norm_bias"] = Origin(betas, lambda *x: with_forget_bias(np.stack(x), 5))
        else:
            own["bias"] = Origin([cell + "bias"], lambda x: with_forget_bias(_gates(x), 4))
        found |= {f"layer_{i}/{name}": origin for name, origin in own.items()}
    return {
        name: Origin([SCOPE + x for x in olds], convert) for name, (olds, convert) in found.items()
    }


def old_names(layers: int, cell: str, tied: bool) -> dict[str, list[str]]:
    """For each of our weights, the variables that hold it there."""
    names = {
        name: each.old_names for name, each in origins(layers, cell == "layer_norm", tied).items()
    }
    for i in range(layers if cell == "gru" else 0):
        gates, candidate = (
            f"{SCOPE}{GRU_CELL.format(i)}{part}/" for part in ("gates", "candidate")
        )
        kernels = [gates + "kernel", candidate + "kernel"]
        names[f"layer_{i}/kernel"] = names[f"layer_{i}/recurrent"] = kernels
        names[f"layer_{i}/bias"] = [gates + "bias", candidate + "bias"]
        names[f"layer_{i}/candidate_bias"] = [candidate + "bias"]
    return names


def read(prefix: str) -> tuple[dict[str, Array], bool]:
    """A checkpoint's variables below SCOPE, in float32, with any cell class's name made CELL's; and
    whether cuDNN trained them. It saves each layer as a plain cell too, beside its packed weights."""
    from lm.util.framework import tf

    try:
        reader = tf.train.load_checkpoint(prefix)
        stored = {}
        # Sorted so that a float32 master copy comes after its float16 variable, and replaces it.
        for name in sorted(
            reader.get_variable_to_shape_map(), key=lambda n: "FP32-master-copy" in n
        ):
            last = r"(kernel|bias|gamma|beta|EncoderEmbeddingMatrix)"
            if match := re.search(rf"rnn_encoder_awd/((?!.*rnn_encoder_awd/)(.*/)?{last})$", name):
                own = re.sub(r"^.*cell_(\d+)/[^/]+/", lambda m: CELL.format(m[1]), match[1])
                stored[SCOPE + own] = name
        arrays = {own: reader.get_tensor(name).astype(np.float32) for own, name in stored.items()}
        return arrays, any("cudnn_compatible_lstm_cell" in name for name in stored.values())
    except (tf.errors.OpError, ValueError, RuntimeError, IndexError) as error:
        raise UserError(f"Cannot read the checkpoint {prefix}: {error}") from None


def converted(prefix: str, forget_bias: float) -> tuple[HostParams, dict[str, Any]]:
    """A checkpoint as our weights, and the model settings that it implies."""
    old, cudnn = read(prefix)
    forget_bias = 0.0 if cudnn else forget_bias
    layers = sum(bool(re.search(r"cell_\d+/[^/]+/kernel$", name)) for name in old)
    if f"{SCOPE}{CELL.format(0)}gates/kernel" in old:
        raise UserError(
            f"{prefix} holds a GRU, and only LSTM checkpoints are read. Its config file trains a new one."
        )
    if not layers or SCOPE + "dense/kernel" not in old:
        raise UserError(f"{prefix} is not a checkpoint of OpenSeq2Seq's LSTM language model.")
    layer_norm = f"{SCOPE}{CELL.format(0)}state/gamma" in old
    tied = SCOPE + "EncoderEmbeddingMatrix" not in old
    weights = HostParams({})
    for name, (sources, convert) in origins(layers, layer_norm, tied, forget_bias).items():
        if name != "output/bias" or sources[0] in old:
            weights[name] = np.ascontiguousarray(convert(*(old[each] for each in sources)))
    return weights, {
        "model.embedding_size": len(weights["layer_0/kernel"]),
        "model.layers": [len(weights[f"layer_{i}/recurrent"]) for i in range(layers)],
        "model.cell": "layer_norm" if layer_norm else "lstm",
        "model.tied": tied,
        "model.forget_bias": forget_bias,
        "model.output_bias": "output/bias" in weights,
    }
