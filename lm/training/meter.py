"""Throughput, arithmetic rate, time spent waiting for data, and memory."""

import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy as np

from lm.data.pipeline.feed import StepInput
from lm.parallel import devices
from lm.training.learner import Learner
from lm.training.sparse_rows import size_in_a_step


def bytes_exchanged(learner: Learner, touched: int) -> int:
    """The gradients that one replica hands to the all-reduce in a step with so many touched words."""
    if learner.replicas.count == 1:
        return 0
    values = sum(size_in_a_step(learner.spec, x, touched) for x in learner.train_step.trained)
    return values * np.dtype(learner.config.cluster.wire_dtype).itemsize


def _peak_rss_gib() -> float:
    unit = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30


class Meter:
    """Measures from one `read` to the next. The caller first waits for the device."""

    def __init__(self, learner: Learner) -> None:
        self.learner = learner
        self._flops = learner.spec.flops_per_token(learner.corpus.counts)
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._waited = 0.0
        self._steps, self._tokens, self._bytes = 0, 0.0, 0

    def count(self, given: StepInput) -> None:
        learner, pipeline = self.learner, self.learner.pipeline
        self._waited += given.data_wait
        self._steps += 1
        tokens_a_row = pipeline.share_of_tokens(given.shape) * pipeline.tokens_a_row
        self._tokens += tokens_a_row * learner.global_batch
        self._bytes += bytes_exchanged(learner, given.touched)

    @contextmanager
    def paused(self) -> Iterator[None]:
        began = time.perf_counter()
        yield
        self._started += time.perf_counter() - began

    def read(self) -> dict[str, Any]:
        seconds = time.perf_counter() - self._started
        reading = {
            "seconds": seconds,
            "tokens_per_second": self._tokens / seconds,
            "flops_per_second": self._tokens * self._flops / seconds,
            "data_wait_share": self._waited / seconds,
            "bytes_per_step": self._bytes // max(1, self._steps),
            "peak_rss_gib": _peak_rss_gib(),
        }
        self._restart()
        return reading | devices.peak_memory(self.learner.replicas.devices)
