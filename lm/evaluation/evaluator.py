"""Evaluation: every token of a text is scored once, and the replicas share the work."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm import console
from lm.config import Config
from lm.corpus.store import Corpus, Size
from lm.distribute.replicas import Replicas
from lm.evaluation.scorer import Observer, Scorer, Segments, Window
from lm.model.ops import Weights
from lm.runs.metrics import perplexity
from lm.runtime import tf
from lm.spec.layout import Layout
from lm.text.tokenizer import Ids

MIN_STREAM = 256
"""A short text is read in fewer streams, so that each has at least this many tokens."""
Method = Callable[[Weights, Ids, Segments, Sequence[Observer]], NDArray[np.floating]]


class Text(NamedTuple):
    name: str
    ids: Ids
    size: Size


def split_text(corpus: Corpus, split: str, config: Config) -> Text:
    ids = corpus.ids(split)[: config.data.max_valid_tokens if split == "valid" else None]
    whole = corpus.sizes[split]
    share = len(ids) / whole.tokens
    return Text(split, ids, Size(len(ids), round(whole.words * share), round(whole.bytes * share)))


def between(cuts: Any, length: int) -> Segments:
    edges = np.unique(np.concatenate([[0, length], cuts]).astype(np.int64))
    return np.stack([edges[:-1], edges[1:]], 1)


def segments_of(ids: Ids, config: Config, eos: int, in_order: bool = False) -> Segments:
    """They follow from the config and the text alone, never from the hardware. Dynamic evaluation
    must read `in_order`: streams side by side would let later text inform earlier text."""
    if config.data.sentences:
        return between(np.flatnonzero(ids == eos) + 1, len(ids))
    if not config.eval.carry_state:  # Window k reads the ids from k x bptt on.
        return between(np.arange(1, len(ids), config.eval.bptt or config.bptt), len(ids))
    streams = 1 if in_order else max(1, min(config.eval.streams, len(ids) // MIN_STREAM))
    return between(np.arange(streams) * len(ids) // streams, len(ids))


class Evaluator:
    def __init__(self, config: Config, layout: Layout, eos: int, replicas: Replicas) -> None:
        self.config, self.replicas = config, replicas
        self.scorer = Scorer(config, layout, eos, replicas.gpu)

    def evaluate(
        self, weights: Sequence[Weights], text: Text, method: Method | None = None
    ) -> dict[str, Any]:
        """`weights` are on each local device. `method` replaces the model's plain log-probabilities."""
        replicas = self.replicas
        in_order = method is not None and self.config.eval.dynamic
        segments = segments_of(text.ids, self.config, self.scorer.eos, in_order)
        sharers = 1 if in_order else replicas.count
        done = 0

        def observe(window: Window) -> None:
            nonlocal done
            replicas.watchdog.beat()
            done += int((window.positions >= 0).sum()) * replicas.processes
            show(done)

        def share(index: int) -> float:
            own = segments[np.arange(len(segments)) % sharers == replicas.local[index]]
            with tf.device(replicas.devices[index]):
                log_probs = (method or self.scorer.log_probs)(
                    weights[index], text.ids, own, [observe]
                )
            return float(log_probs.sum(dtype=np.float64))

        with (
            console.progress(f"Evaluating {text.name}", len(text.ids)) as show,
            ThreadPoolExecutor() as pool,
        ):
            others = [pool.submit(share, index) for index in range(1, len(weights))]
            nats = -float(replicas.total(share(0) + sum(other.result() for other in others))[0])
        return {
            "split": text.name,
            "loss": nats / text.size.tokens,
            "perplexity": perplexity(nats / text.size.tokens),
            "tokens": text.size.tokens,
            "word_perplexity": perplexity(nats / text.size.words),
            "bits_per_byte": nats / math.log(2) / text.size.bytes,
        }
