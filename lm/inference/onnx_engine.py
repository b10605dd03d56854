"""An exported step, run by ONNX Runtime on the CPU."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import onnxruntime

from lm.data.text.tokenizer import Floats, Ids, Tokenizer
from lm.evaluation.segments import Segments
from lm.inference.engines import PrefixTree, Scores, StepOutput
from lm.tasks.classifier.pooling import framed
from lm.util.machine import own_cores

ERRORS_ONLY = 3
ROWS_A_THREAD = 32
CACHED_LOGITS = 1 << 19
"""A thread's rows have so many, which stay in its cache from the product to the softmax."""


def session(path: Path) -> onnxruntime.InferenceSession:
    options = onnxruntime.SessionOptions()
    options.log_severity_level = ERRORS_ONLY
    # Our own threads take some rows each, which scales better, and leaves none to be lost in a fork.
    options.intra_op_num_threads = 1
    options.enable_mem_pattern = False  # It keeps a plan for each batch size, and ours all differ.
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


class OnnxEngine:
    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self._session = session(path)
        self._tokenizer = tokenizer
        self._cores = own_cores()
        self.state_size: int = next(
            each.shape[1] for each in self._session.get_inputs() if each.name == "state"
        )

    def _run(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        inputs = {"ids": ids.astype(np.int32), "state": state}
        log_probs, after = self._session.run(["log_probs", "new_state"], inputs)
        return log_probs, after

    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        if (threads := min(self._cores, len(ids) // ROWS_A_THREAD)) < 2:
            return self._run(ids, state)
        with ThreadPoolExecutor(threads) as pool:
            shares = pool.map(
                self._run, np.array_split(ids, threads), np.array_split(state, threads)
            )
            log_probs, after = map(np.concatenate, zip(*shares, strict=True))
        return log_probs, after

    def read(self, ids: Ids, state: Floats) -> Floats:
        for one in ids[:, None]:
            state = self.step(one, state)[1]
        return state

    def score(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        def read(ids: Ids, state: Floats, rows: Ids, targets: Ids) -> StepOutput:
            log_probs, after = self._run(ids, state)
            if not detailed:
                return log_probs[rows, targets], None, after
            probs = np.exp(log_probs)
            both = [-(probs * log_probs).sum(1), (probs * self._tokenizer.ends_a_word).sum(1)]
            return log_probs[rows, targets], np.stack(both, 1)[rows], after

        rows = max(ROWS_A_THREAD, CACHED_LOGITS // len(self._tokenizer))
        tree = PrefixTree(read, self.state_size, self._tokenizer, rows, self._cores)
        return tree.score(ids, segments, detailed)


# A classifier's export, run a token at a time.


TEXTS_AT_ONCE = 128


class OnnxClassifier:
    def __init__(self, path: Path, tokenizer: Tokenizer) -> None:
        self._engine = OnnxEngine(path, tokenizer)
        self._eos = tokenizer.eos

    def _side_by_side(self, texts: list[Ids]) -> list[Floats]:
        """`texts` are in order of length. Each leaves the batch at its end."""
        state = np.zeros((len(texts), self._engine.state_size), np.float32)
        results: list[Floats] = []
        for time in range(len(texts[-1])):
            going = texts[len(results) :]
            log_probs, state = self._engine.step(np.array([x[time] for x in going]), state)
            ended = sum(len(text) == time + 1 for text in going)
            results = [*results, *log_probs[:ended]]
            state = state[ended:]
        return results

    def classify(self, texts: Sequence[Ids]) -> Floats:
        order = np.argsort(list(map(len, texts)))
        results = []
        for start in range(0, len(texts), TEXTS_AT_ONCE):
            some = order[start : start + TEXTS_AT_ONCE]
            results += self._side_by_side([framed(texts[i], self._eos) for i in some])
        return np.array(results)[np.argsort(order)]
