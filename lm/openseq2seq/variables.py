"""OpenSeq2Seq's variables: their names, and their values in our layout."""

import re
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError

SCOPE = "ForwardPass/rnn_encoder_awd/"
CELL = "decoder/multi_rnn_cell/cell_{}/weight_drop_layer_norm_basic_lstm_cell/"
NORMS = ("input", "forget", "transform", "output", "state")  # In our order: i, f, g, o, c.
Arrays = dict[str, NDArray[np.float32]]


def old_names(layers: int, layer_norm: bool, tied: bool) -> dict[str, list[str]]:
    """For each of our variables, the old ones that it is made from."""
    names = {"output/table": ["dense/kernel"], "output/bias": ["dense/bias"]}
    if not tied:
        names["input/table"] = ["EncoderEmbeddingMatrix"]
    for i in range(layers):
        cell = CELL.format(i)
        names[f"layer_{i}/kernel"] = names[f"layer_{i}/recurrent"] = [cell + "kernel"]
        if layer_norm:
            names[f"layer_{i}/norm_gain"] = [f"{cell}{norm}/gamma" for norm in NORMS]
            names[f"layer_{i}/norm_bias"] = [f"{cell}{norm}/beta" for norm in NORMS]
        else:
            names[f"layer_{i}/bias"] = [cell + "bias"]
    return {name: [SCOPE + old for old in olds] for name, olds in names.items()}


def read(prefix: str) -> tuple[Arrays, bool]:
    """A checkpoint's variables below SCOPE, in float32, with any cell class's name made CELL's; and
    whether cuDNN trained them. It saves each layer as a plain cell too, beside its packed weights."""
    from lm.runtime import tf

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


def _gates(x: NDArray[np.float32]) -> NDArray[np.float32]:
    """From input, candidate, forget, output to our input, forget, candidate, output."""
    i, g, f, o = np.split(x, 4, axis=-1)
    return np.concatenate([i, f, g, o], -1)


def converted(prefix: str, forget_bias: float) -> tuple[Arrays, dict[str, Any]]:
    """A checkpoint as our weights, and the model settings that it implies."""
    old, cudnn = read(prefix)
    forget_bias = 0.0 if cudnn else forget_bias
    layers = sum(bool(re.search(r"cell_\d+/[^/]+/kernel$", name)) for name in old)
    if not layers or SCOPE + "dense/kernel" not in old:
        raise UserError(f"{prefix} is not a checkpoint of OpenSeq2Seq's LSTM language model.")
    layer_norm, tied = (
        any("gamma" in name for name in old),
        SCOPE + "EncoderEmbeddingMatrix" not in old,
    )
    weights = {}
    for name, sources in old_names(layers, layer_norm, tied).items():
        if name == "output/bias" and sources[0] not in old:
            continue
        value = np.stack([old[source] for source in sources]) if "norm" in name else old[sources[0]]
        if name == "output/table":
            value = value.T
        elif name.endswith(("kernel", "recurrent")):
            units = value.shape[1] // 4
            value = _gates(value[:-units] if name.endswith("kernel") else value[-units:])
        elif name.startswith("layer") and name.endswith("bias"):
            value = value if layer_norm else _gates(value)
            value.reshape(4 + layer_norm, -1)[1] += forget_bias  # They add it at every step.
        weights[name] = np.ascontiguousarray(value)
    return weights, {
        "model.embedding_size": len(weights["layer_0/kernel"]),
        "model.layers": [len(weights[f"layer_{i}/recurrent"]) for i in range(layers)],
        "model.cell": "layer_norm" if layer_norm else "lstm",
        "model.tied": tied,
        "model.forget_bias": forget_bias,
        "model.output_bias": "output/bias" in weights,
    }
