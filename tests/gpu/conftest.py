"""`make test-gpu` runs this folder: on real GPUs if there are two, else on null ones (null_gpu.py).

Null GPUs compute nothing, so values are checked only on real ones, and counts only on null ones.
"""

import ctypes
import os
from collections import Counter

import pytest

from lm.training.learner import Learner
from lm.util.framework import tf

NAMES = [
    *("launches", "products", "rnn_calls", "all_reduces", "to_device", "to_host", "on_device"),
    *("waits", "modules", "to_device_bytes", "to_host_bytes", "on_device_bytes"),
    *("all_reduce_bytes", "tf32_calls"),
]


@pytest.fixture(scope="session", autouse=True)
def real():
    if "LSTM_LM_GPUS" not in os.environ:
        pytest.skip("run `make test-gpu`")
    if len(tf.config.list_physical_devices("GPU")) < 2:
        pytest.fail("TensorFlow finds fewer than two GPUs. LSTM_LM_GPUS=null takes null ones.")
    return os.environ["LSTM_LM_GPUS"] == "real"


@pytest.fixture
def null(real):
    if real:
        pytest.skip("only null GPUs can show this: LSTM_LM_GPUS=null make test-gpu")


@pytest.fixture
def counts(real):
    """What this process has asked of its null GPUs so far. Subtract two readings."""
    if real:
        return Counter
    values = (ctypes.c_int64 * len(NAMES)).in_dll(ctypes.CDLL("libcuda.so.1"), "null_counts")
    return lambda: Counter(dict(zip(NAMES, values, strict=True)))


@pytest.fixture
def before_steps(counts, monkeypatch):
    """A reading from before each training step."""
    readings, step = [], Learner.step

    def observed(*arguments):
        readings.append(counts())
        step(*arguments)

    monkeypatch.setattr(Learner, "step", observed)
    return readings
