"""Export the compiled pieces of lstm-wkt103-mixed as StableHLO, for a machine without TensorFlow.

    python -m benchmarks.stablehlo_export FOLDER [ROWS TIME]

`stablehlo_run` then checks and times them with JAX.
"""

import dataclasses
import json
import sys
from pathlib import Path

import lm
from lm.kernels.fused import FusedLSTM
from lm.kernels.heads import WholeInXla
from lm.model import heads
from lm.model.network import Masks, model_spec
from lm.model.ops import compiled, f32
from lm.optim import loss_scale
from lm.runtime import tf
from lm.spec.layout import Band
from lm.spec.params import matrix
from lm.training.state import Controls, Counters, Log, TrainState
from lm.training.update import apply_update

WIDTH, UNITS, WORDS, NEGATIVES, BLOCK = 320, 1024, 267_735, 8192, 26_624
CLUSTER_WORDS, CLUSTER_WIDTH = 80_000, 80
CONFIG = lm.load_config("lstm-wkt103-mixed", {"loss_scaling": 1})
SPEC = model_spec(CONFIG.model, WORDS)


def _head(function, band, x, dtype, *more):
    params = {getattr(band, name): x[name] for name in ("table", "bias", "projection") if name in x}
    tokens = heads.base.Tokens(
        tf.cast(x["hidden"], dtype), x["targets"], tf.ones(x["targets"].shape)
    )
    result = function(WholeInXla(), band, params, tokens, *more)
    return [result.losses, f32(result.d_hidden), result.gradients[band.table]]


def sampled(x, dtype):
    return _head(
        heads.sampled.sampled, SPEC.layout.bands[0], x, dtype, tf.range(NEGATIVES), x["log_chances"]
    )


def full(x, dtype):
    return _head(heads.full.softmax, SPEC.layout.bands[0], x, dtype)


def cluster(x, dtype):
    band, members = Band(2, 0, CLUSTER_WORDS, CLUSTER_WIDTH), tf.range(x["targets"].shape[0])
    return _head(heads.adaptive.cluster, band, x, dtype, members)


def recurrence(x, dtype):
    weights = {name: x[name] for name in ("kernel", "recurrent", "bias")}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        state = (tf.zeros([x["x"].shape[1], UNITS]),) * 2
        y, _ = FusedLSTM(lambda *_: False)(
            SPEC.layers[1], weights, tf.cast(x["x"], dtype), state, Masks()
        )
    return [f32(y), *tape.gradient(y, [x["kernel"], x["recurrent"]], tf.cast(x["dy"], dtype))]


def adam(x, _dtype):
    spec = dataclasses.replace(SPEC, params={"w": matrix("w", 1, 1)})
    moments = {"w": {"mean": x["mean"], "square": x["root"] ** 2}}
    counters, log = (
        Counters(*tf.unstack(tf.zeros(4, tf.int64))),
        Log(*tf.unstack(tf.zeros(3, tf.float64))),
    )
    state = TrainState(
        {"w": x["weight"]}, moments, {}, None, (), loss_scale.initial(CONFIG), counters, log
    )
    new = apply_update(CONFIG, spec, state, {"w": x["gradient"]}, tf.ones([]), Controls(0.01, 0.0))
    return [new.params["w"], new.moments["w"]["mean"], new.moments["w"]["square"]]


def _stablehlo(piece, inputs, dtype):
    specs = [tf.TensorSpec(shape, "int32" if top else "float32") for shape, *top in inputs.values()]
    function = compiled(lambda *x: piece(dict(zip(inputs, x, strict=True)), dtype))
    return function.experimental_get_compiler_ir(*specs)(stage="stablehlo")


def main(folder, rows=224, time=96):
    rows, time = int(rows), int(time)
    count = rows * time

    def head(tokens, words, width=WIDTH):  # An integer's entry ends with its upper limit.
        return {
            "hidden": [[tokens, WIDTH]],
            "targets": [[tokens], words],
            "table": [[words, width]],
            "bias": [[words]],
        }

    layer = {
        "kernel": [[UNITS, 4 * UNITS]],
        "recurrent": [[UNITS, 4 * UNITS]],
        "bias": [[4 * UNITS]],
    }
    pieces = {
        sampled: head(count, BLOCK) | {"log_chances": [[NEGATIVES]]},
        full: head(count, WORDS),
        cluster: head(max(8, count // 16), CLUSTER_WORDS, CLUSTER_WIDTH)
        | {"projection": [[WIDTH, CLUSTER_WIDTH]]},
        recurrence: layer | {name: [[time, rows, UNITS]] for name in ("x", "dy")},
        adam: {name: [[24_000_000]] for name in ("weight", "mean", "root", "gradient")},
    }
    Path(folder).mkdir(parents=True, exist_ok=True)
    for piece, inputs in pieces.items():
        for dtype in ["float32"] if piece is adam else ["float16", "bfloat16"]:
            text = _stablehlo(piece, inputs, dtype)
            content = {"piece": piece.__name__, "dtype": dtype, "inputs": inputs, "stablehlo": text}
            Path(folder, f"{piece.__name__}-{dtype}.json").write_text(json.dumps(content))


if __name__ == "__main__":
    main(*sys.argv[1:])
