"""The export formats: for each, how to write `step`, and how to run it in the format's own runtime."""

import contextlib
import importlib
import io
import logging
import warnings
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple

from lm.runtime import quiet, tf

Step = Callable[[Any, Any], tuple[Any, Any]]


class Format(NamedTuple):
    file: str
    write: Callable[[tf.Module, Path], None]
    """Takes a module whose `step` is a tf.function with an input signature."""
    open: Callable[[Path], Step]
    modules: tuple[str, ...] = ()
    extra: str = ""


def _by_name(function: Callable[..., Any]) -> Step:
    def step(ids: Any, state: Any) -> tuple[Any, Any]:
        outputs = function(ids=ids, state=state)
        return outputs["log_probs"], outputs["state"]

    return step


def _write_saved_model(module: tf.Module, path: Path) -> None:
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures=module.step, options=options)


def _open_saved_model(path: Path) -> Step:
    loaded = tf.saved_model.load(str(path))
    return _by_name(lambda **inputs: loaded.step(**inputs))


def _write_litert(module: tf.Module, path: Path, int8: bool = False) -> None:
    converter = tf.lite.TFLiteConverter.from_concrete_functions(
        [module.step.get_concrete_function()], module
    )
    converter.target_spec.supported_ops = [tf.lite.OpsSet.TFLITE_BUILTINS]
    if int8:  # Weights are stored in int8; activations are quantised as they come.
        converter.optimizations = [tf.lite.Optimize.DEFAULT]
    with quiet(), contextlib.redirect_stdout(io.StringIO()):
        path.write_bytes(converter.convert())


def _open_litert(path: Path) -> Step:
    with quiet():
        interpreter = importlib.import_module("ai_edge_litert.interpreter").Interpreter(str(path))
        interpreter.allocate_tensors()
    return _by_name(interpreter.get_signature_runner())


def _write_onnx(module: tf.Module, path: Path) -> None:
    logging.getLogger("tf2onnx").setLevel(logging.ERROR)
    with quiet(), warnings.catch_warnings(action="ignore"):
        convert = importlib.import_module("tf2onnx.convert")
        # ONNX has one namespace, so the new state cannot be called `state` too.
        step = tf.function(
            lambda ids, state: dict(
                zip(("log_probs", "new_state"), _by_name(module.step)(ids, state), strict=True)
            ),
            autograph=False,
        )
        convert.from_function(step, module.step.input_signature, opset=17, output_path=str(path))


def _open_onnx(path: Path) -> Step:
    with quiet():
        session = importlib.import_module("onnxruntime").InferenceSession(
            path, providers=["CPUExecutionProvider"]
        )
    return lambda ids, state: session.run(["log_probs", "new_state"], {"ids": ids, "state": state})


FORMATS = {
    "savedmodel": Format("savedmodel", _write_saved_model, _open_saved_model),
    "litert": Format("model.tflite", _write_litert, _open_litert, ("ai_edge_litert",), "litert"),
    "litert_int8": Format(
        "model-int8.tflite",
        lambda module, path: _write_litert(module, path, int8=True),
        _open_litert,
        ("ai_edge_litert",),
        "litert",
    ),
    "onnx": Format("model.onnx", _write_onnx, _open_onnx, ("tf2onnx", "onnxruntime"), "onnx"),
}
