"""What training needs of a language model."""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.data.pipeline import WindowPipeline
from lm.evaluation.perplexity import Evaluator, split_text
from lm.evaluation.segments import cut
from lm.kernels.backward import WindowPass
from lm.kernels.plan import Plan
from lm.model.heads import HEAD
from lm.model.spec import model_spec
from lm.parallel.replicas import Replicas
from lm.runs.report import Page
from lm.tasks.base import Training
from lm.util.framework import tf
from lm.util.tensors import Params

SAMPLE_TOKENS = 240


class LanguageModelTraining(Training):
    figures = ("perplexity", "bits_per_byte")

    def __init__(self, config: Config, corpus: Corpus, replicas: Replicas) -> None:
        self.config = config
        self.corpus = corpus
        self.device = replicas.devices[0]
        self.spec = model_spec(config.model, len(corpus.counts))
        eos = corpus.tokenizer.eos
        layout = self.spec.layout
        ids = corpus.ids("train")
        self.pipeline = WindowPipeline(config, layout, ids, corpus.counts, eos, replicas.count)
        is_whole = config.model.softmax in HEAD.ours and not (layout.tail or layout.num_sampled)
        kind = "full" if is_whole else config.model.softmax
        self.head = f"{kind} softmax over {layout.vocab_size:,}"
        self._evaluator = Evaluator(config, self.spec, eos, replicas)
        self.starts_trained = bool(config.load_model)
        self.validation_rows = config.eval_batch_size_per_gpu
        if config.eval.carry_state and not config.data.sentences:
            self.validation_rows = min(self.validation_rows, config.eval.streams)

    def objective(self, plan: Plan, trained: Sequence[str]) -> WindowPass:
        return WindowPass(self.spec, plan, trained)

    @property
    def valid_tokens(self) -> int:
        return len(split_text(self.corpus, "valid", self.config).ids)

    def validate(self, params: list[Params], most_tokens: int | None = None) -> dict[str, Any]:
        text = split_text(self.corpus, "valid", self.config)
        of_each_source = most_tokens and -(-most_tokens // max(1, len(text.sources)))
        return self._evaluator.evaluate(params, text.start(of_each_source))

    def headline(self, result: Mapping[str, Any]) -> str:
        sources = (f"  {name} {loss:.4f}" for name, loss in result.get("sources", {}).items())
        return f"perplexity {result['perplexity']:.2f}{''.join(sources)}"

    def for_the_report(self, params: Params) -> Page:
        """The start of the validation text, with each token's surprisal."""
        tokenizer = self.corpus.tokenizer
        ids = self.corpus.ids("valid")[:SAMPLE_TOKENS]
        segments = cut(len(ids), np.flatnonzero(ids == tokenizer.eos) + 1)
        with tf.device(self.device):
            bits = -self._evaluator.scorer.log_probs(params, ids, segments) / math.log(2)
        scored = [(tokenizer.tokens[x], own) for x, own in zip(ids, bits.tolist(), strict=True)]
        lines = [scored[start:stop] for start, stop in segments if ids[start] != tokenizer.eos]
        return Page(
            "tasks/language_model/report.html", {"lines": lines, "spaced": tokenizer.kind == "word"}
        )
