"""Throughput, arithmetic rate, time spent waiting for data, and memory."""

import math
import resource
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from lm.model.ops import Weights
from lm.model.weights import is_bias
from lm.runtime import tf
from lm.training.trainer import Trainer


def flops_per_token(trainer: Trainer) -> float:
    """Six for each weight that a token meets in a matrix product, forward and backward."""
    layout, counts = trainer.layout, trainer.corpus.counts
    sizes = {k: math.prod(v) for k, v in trainer.shapes.items() if not is_bias(k)}
    met = float(
        sum(size for name, size in sizes.items() if name.startswith(("layer", "projection")))
    )
    met += layout.num_sampled * layout.bands[0].width or sizes["output/table"]
    for band in layout.clusters:
        share = counts[band.start : band.stop].sum() / counts.sum()
        met += share * sum(
            sizes.get(f"output/{name}{band.suffix}", 0) for name in ("table", "projection")
        )
    return 6 * met


def peak_memory(trainer: Trainer) -> dict[str, float]:
    unit = 1 if sys.platform == "darwin" else 1024
    peaks = {"peak_rss_gib": resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit / 2**30}
    if trainer.replicas.gpu:
        used = map(tf.config.experimental.get_memory_info, trainer.replicas.devices)
        peaks["peak_gpu_gib"] = max(each["peak"] for each in used) / 2**30
    return peaks


class Meter:
    """Measures from one `read` to the next. The caller first waits for the device."""

    def __init__(self, trainer: Trainer) -> None:
        self.trainer = trainer
        self._flops = flops_per_token(trainer)
        self._restart()

    def _restart(self) -> None:
        self._started = time.perf_counter()
        self._waited = 0.0
        self._steps = self._tokens = self._bytes = 0

    def take(self, feed: Iterator[tuple[Weights, ...]]) -> tuple[Weights, ...]:
        asked = time.perf_counter()
        batches = next(feed)
        self._waited += time.perf_counter() - asked
        self._steps += 1
        self._tokens += batches[0]["inputs"].shape[1] * self.trainer.rows
        self._bytes += self.trainer.bytes_exchanged(batches[0])
        return batches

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
        }
        self._restart()
        return reading | peak_memory(self.trainer)
