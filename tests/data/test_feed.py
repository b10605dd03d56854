import threading
from types import SimpleNamespace

import numpy as np
import pytest

from lm.data import batches
from lm.data.batches import HOST, Chunk, Packed, pack, unpack
from lm.util.framework import tf
from lm.util.tensors import map_leaves


def test_packing_keeps_every_bit():
    nest = {
        "keys": tf.constant([0, 1, 0x7F800001, 0xFFFFFFFF], tf.int64),  # As floats: denormal, NaNs.
        "floats": tf.constant([[-0.0, 1e-42], [np.inf, 0.1]]),
        "on the host": (tf.constant([[3, -4]]), None, tf.constant(7)),
        "empty": tf.zeros([2, 0], tf.int64),
    }
    words, header = pack(nest)
    padded = Packed(tf.pad(words, [[0, 3]]), tf.pad(header, [[0, 3]]))  # As a batch of steps is.
    specs = map_leaves(lambda x: tf.TensorSpec([None] * x.shape.rank, x.dtype), nest)

    def content(x):
        return x.dtype, x.shape, np.asarray(x).tobytes()

    assert map_leaves(content, unpack(padded, specs)) == map_leaves(content, nest)


@pytest.mark.parametrize(("slow", "wait"), [("tf.data", 5), ("copy", 0)])
def test_the_data_wait_counts_tf_data_and_not_the_copy(slow, wait, monkeypatch):
    """By a clock that only the slow stage moves, once the step has been asked for."""
    clock, asked, copied = [0], threading.Event(), batches._copied

    def now():
        time = clock[0]
        asked.set()
        return time

    def take_time(stage):
        asked.wait()
        clock[0] += 5 * (stage == slow)

    def chunks(*_):
        take_time("tf.data")
        yield Chunk([None] * 2, [0] * 2, (Packed(tf.zeros([2, 1]), tf.zeros([2, 1], tf.int32)),))

    monkeypatch.setattr(batches, "time", SimpleNamespace(perf_counter=now))
    monkeypatch.setattr(batches, "_copied", lambda *given: take_time("copy") or copied(*given))
    steps = batches.feed(SimpleNamespace(chunks=chunks), [HOST], range(2), None)
    assert [step.data_wait for step in steps] == [wait, 0] and clock == [5]
