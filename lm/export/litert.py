"""LiteRT, formerly TensorFlow Lite."""

import contextlib
import importlib
import io
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.export.source import ExportSource, Parity, by_name
from lm.util.framework import quiet, tf


def _with_tied_tables_once(content: bytes) -> bytes:
    """The converter rounds a table twice: with one scale for the lookup, and with one for each word for
    the softmax's product. The product gets the lookup's bytes."""
    import flatbuffers

    schema = importlib.import_module("ai_edge_litert.schema_py_generated")
    model = schema.ModelT.InitFromPackedBuf(content, 0)
    in_int8 = (x for x in model.subgraphs[0].tensors if x.type == schema.TensorType.INT8)
    stored = [x for x in in_int8 if model.buffers[x.buffer].data is not None]

    def values(tensor: Any) -> NDArray[np.int8]:
        return model.buffers[tensor.buffer].data.view(np.int8).reshape(tensor.shape)

    for looked_up, other in itertools.permutations(stored, 2):
        scales = other.quantization.scale
        has_same_shape = tuple(looked_up.shape) == tuple(other.shape)
        if has_same_shape and len(looked_up.quantization.scale) == 1 < len(scales):
            rescaled = values(other) * (scales / scales.max())[:, None]
            if abs(rescaled - values(looked_up)).max() <= 1.01:
                model.buffers[other.buffer].data = None
                other.buffer = looked_up.buffer
                other.quantization.scale = np.full_like(scales, scales.max())
    builder = flatbuffers.Builder(len(content))
    builder.Finish(model.Pack(builder), file_identifier=b"TFL3")
    return bytes(builder.Output())


def write(source: ExportSource, path: Path, int8: bool = False) -> None:
    step = source.module.step.get_concrete_function()
    converter = tf.lite.TFLiteConverter.from_concrete_functions([step], source.module)
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if int8:  # Weights are stored in int8; activations are quantised as they come.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    with quiet(), contextlib.redirect_stdout(io.StringIO()):
        content = converter.convert()
    path.write_bytes(_with_tied_tables_once(content) if int8 else content)


def check(source: ExportSource, path: Path) -> Parity:
    with quiet():
        interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter(str(path))
        interpreter.allocate_tensors()
    return source.compare(by_name(interpreter.get_signature_runner()))
