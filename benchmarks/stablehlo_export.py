"""Export the compiled pieces of lstm-wkt103-mixed as StableHLO, for a machine without TensorFlow.

    python -m benchmarks.stablehlo_export FOLDER [ROWS TIME]

`stablehlo_run` then checks and times them with JAX.
"""

import json
import sys
from pathlib import Path
from types import SimpleNamespace

import lm
from lm.kernels.fused import Loop
from lm.model import heads
from lm.model.ops import compiled, f32
from lm.runtime import tf
from lm.spec.layout import Band
from lm.training.update import update

WIDTH, UNITS, WORDS, NEGATIVES, BLOCK = 320, 1024, 267_735, 8192, 26_624
CLUSTER_WORDS, CLUSTER_WIDTH = 80_000, 80
CONFIG = lm.load_config("lstm-wkt103-mixed", {"loss_scaling": 1})


def _tokens(x, dtype):
    return {
        "hidden": tf.cast(x["hidden"], dtype),
        "targets": x["targets"],
        "weights": tf.ones(x["targets"].shape),
    }


def _table(x, suffix=""):
    return {
        f"output/{name}{suffix}": x[name] for name in ("table", "bias", "projection") if name in x
    }


def _outputs(result, suffix=""):
    return [result.losses, f32(result.d_hidden), result.gradients[f"output/table{suffix}"]]


def sampled(x, dtype):
    return _outputs(
        heads.sampled(_tokens(x, dtype), _table(x), tf.range(NEGATIVES), x["log_chances"])
    )


def full(x, dtype):
    return _outputs(heads.full(_tokens(x, dtype), _table(x)))


def cluster(x, dtype):
    members = tf.range(x["targets"].shape[0])
    band = Band(0, CLUSTER_WORDS, CLUSTER_WIDTH, "_2")
    return _outputs(heads.cluster(_tokens(x, dtype), _table(x, "_2"), members, band), "_2")


def recurrence(x, dtype):
    weights = {name: x[name] for name in ("kernel", "recurrent", "bias")}
    with tf.GradientTape() as tape:
        tape.watch(weights)
        zeros = tf.zeros([x["x"].shape[1], UNITS])
        y, _ = Loop(CONFIG.model)(tf.cast(x["x"], dtype), weights, (zeros, zeros), {})
    return [f32(y), *tape.gradient(y, [x["kernel"], x["recurrent"]], tf.cast(x["dy"], dtype))]


def adam(x, _dtype):
    values = {"weights/w": x["weight"], "mean/w": x["mean"], "square/w": x["root"] ** 2}
    values |= {
        f"count/{name}": tf.zeros([], tf.int64)
        for name in ("updates", "averaged", "skipped", "skipped_in_a_row")
    }
    values |= {
        f"log/{name}": tf.zeros([], tf.float64) for name in ("loss_sum", "steps", "grad_norm")
    }
    no_variables = SimpleNamespace(variables={}, by_row=[], lazy=False)
    new = update(CONFIG, no_variables, values, {"w": x["gradient"]}, tf.ones([]), 0.01, 0.0)
    return [new["weights/w"], new["mean/w"], new["square/w"]]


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
