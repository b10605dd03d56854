"""An exported step, run by ONNX Runtime on the CPU."""

from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from lm.data.text.tokenizer import Floats, Ids, Tokenizer
from lm.inference.engines import Engine, Picked
from lm.util.machine import own_cores

ERRORS_ONLY = 3
ROWS_PER_THREAD = 32
CPU_CACHE_FLOATS = 1 << 19
"""A thread's rows have so many logits, which stay in its cache from the product to the softmax."""


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    # Our own threads take some rows each, which scales better, and leaves none to be lost in a fork.
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # It keeps a plan for each batch size, and ours all differ.
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxEngine(Engine):
    def __init__(self, path: Path, tokenizer: Tokenizer, resets_at_eos: bool) -> None:
        self._session = session(path)
        shapes = {each.name: each.shape for each in self._session.get_inputs()}
        super().__init__(tokenizer, shapes["state"][1], resets_at_eos)
        self.threads = own_cores()
        cached_rows = max(ROWS_PER_THREAD, CPU_CACHE_FLOATS // len(tokenizer))
        self.tree_rows = min(self.max_rows, cached_rows)

    def _run(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        inputs = {"ids": ids.astype(np.int32), "state": state}
        log_probs, after = self._session.run(["log_probs", "new_state"], inputs)
        return log_probs, after

    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        if (threads := min(self.threads, len(ids) // ROWS_PER_THREAD)) < 2:
            return self._run(ids, state)
        with ThreadPoolExecutor(threads) as pool:
            shards = pool.map(self._run, *(np.array_split(x, threads) for x in (ids, state)))
            log_probs, after = map(np.concatenate, zip(*shards, strict=True))
        return log_probs, after

    def step_and_pick(
        self, ids: Ids, state: Floats, rows: Ids, targets: Ids, detailed: bool
    ) -> Picked:
        """`score` has threads of its own."""
        return self.pick(*self._run(ids, state), rows, targets, detailed)
