"""TensorFlow, imported quietly and set up for this job. Every module takes `tf` from here.

The import waits until `tf` is first used. So a file can hold both settings and the maths that they
steer, and still be read where TensorFlow is not installed.
"""

import functools
import importlib
import logging
import os
import subprocess
import sys
import tempfile
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING, Any

__all__ = [
    "cause_of",
    "exact_float32",
    "load",
    "quiet",
    "silence_onednn",
    "tf",
    "without_registering_gradients",
]

_QUIET = os.environ.get("TF_CPP_MIN_LOG_LEVEL", "2") in ("2", "3")
_WITNESS = """
import os, sys
if not os.read(0, 1):
    os.write(2, os.pread(int(sys.argv[1]), 1 << 24, 0))
"""


@contextmanager
def quiet() -> Iterator[None]:
    """Drop what native code writes to stderr whatever the log level, unless the block fails.

    An abort leaves no chance to print it, so a second process holds it, and prints it unless it is
    told that all went well.
    """
    if not _QUIET:
        yield
        return
    sys.stderr.flush()
    with tempfile.TemporaryFile() as noise:
        words = [sys.executable, "-IS", "-c", _WITNESS, str(noise.fileno())]
        with subprocess.Popen(
            words, stdin=subprocess.PIPE, pass_fds=[noise.fileno()], start_new_session=True
        ) as witness:
            stderr = os.dup(2)
            os.dup2(noise.fileno(), 2)
            try:
                yield
                witness.communicate(b".")
            finally:
                os.dup2(stderr, 2)
                os.close(stderr)


@functools.cache
def load() -> Any:
    # oneDNN doubles the rate of large products, and TensorFlow leaves it off on many CPUs.
    os.environ.setdefault("TF_ENABLE_ONEDNN_OPTS", "1")
    # Level 3 would hide errors too, and XLA logs the cause of an abort as an error.
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    if _QUIET:
        os.environ.setdefault("GRPC_VERBOSITY", "NONE")
    with quiet():
        import tensorflow

        tensorflow.config.list_physical_devices()
    # The arithmetic optimizer merges a chain of additions into one AddN, which starts from whichever
    # input's buffer is free at that moment. Rounding then depends on the threads: resumes are inexact.
    tensorflow.config.optimizer.set_experimental_options({"arithmetic_optimization": False})
    for name in ("tensorflow", "absl") if _QUIET else ():
        logging.getLogger(name).setLevel(logging.ERROR)
    return tensorflow


class _AtFirstUse:
    def __getattr__(self, name: str) -> Any:
        if name.startswith("_") and name != "__version__":  # As `inspect` and `typing` ask.
            raise AttributeError(name)
        setattr(self, name, value := getattr(load(), name))
        return value


if TYPE_CHECKING:
    import tensorflow as tf
else:
    tf = _AtFirstUse()


@functools.cache
def silence_onednn(dtype: "tf.DType") -> None:
    """Once in a process, oneDNN logs it as an error that the CPU lacks a type, even in a run
    on GPUs. Call this when the devices are chosen."""
    with quiet(), tf.device("/CPU:0"):
        tf.function(lambda x: tf.transpose(x @ x), autograph=False)(tf.zeros([2, 2], dtype))


_tf32_lock = threading.Lock()
_tf32_before: list[bool] = []


@contextmanager
def exact_float32() -> Iterator[None]:
    """Turn TF32 off: with it, recent GPUs round the operands of float32 products to 10 bits.

    The switch is the process's, and threads overlap, so the last to leave puts it back.
    """
    with _tf32_lock:
        _tf32_before.append(tf.config.experimental.tensor_float_32_execution_enabled())
        tf.config.experimental.enable_tensor_float_32_execution(False)
    try:
        yield
    finally:
        with _tf32_lock:
            tf.config.experimental.enable_tensor_float_32_execution(_tf32_before.pop())


@contextmanager
def without_registering_gradients() -> Iterator[None]:
    """For the trace of a function that captures weights, and that nothing will differentiate later.
    TensorFlow registers each traced `custom_gradient` for good, and so keeps its graph, with all
    that the graph has captured."""
    load()
    registry = importlib.import_module("tensorflow.python.framework.ops")._gradient_registry
    before = set(registry.list())
    try:
        yield
    finally:
        for name in set(registry.list()) - before:
            if name.startswith("CustomGradient"):
                registry._registry.pop(name, None)


def cause_of(error: "tf.errors.OpError") -> str:
    """The end of TensorFlow's long message, where it names the cause, on one line."""
    return " ".join(error.message.split())[-300:]
