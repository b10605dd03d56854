"""The language model: it predicts each next token."""

import math
from collections.abc import Mapping, Sequence
from functools import cached_property, partial
from typing import Any

import numpy as np

from lm.config import Config
from lm.data.corpus.store import Corpus
from lm.data.pipeline import WindowPipeline
from lm.data.subword_dropout import segmentations
from lm.evaluation.perplexity import Evaluator, split_text
from lm.evaluation.segments import segments_at
from lm.kernels.backward import WindowPass
from lm.kernels.plan import Plan
from lm.model.heads import HEAD
from lm.model.spec import ModelSpec, model_spec
from lm.model.weights import HostParams
from lm.parallel.replicas import Replicas
from lm.runs.exported import ModelFolder
from lm.runs.report import Page
from lm.tasks import Task, choice, transfer
from lm.util.errors import UserError
from lm.util.framework import tf
from lm.util.tensors import Params

SAMPLE_TOKENS = 240
"""In the report."""


class LanguageModelTask(Task):
    figures = ("perplexity", "bits_per_byte")

    def __init__(self, config: Config, corpus: Corpus, replicas: Replicas) -> None:
        super().__init__(config, corpus, replicas)
        layout = self.spec.layout
        is_full = config.model.softmax in HEAD.ours and not (layout.tail or layout.num_sampled)
        kind = "full" if is_full else config.model.softmax
        self.head = f"{kind} softmax over {layout.vocab_size:,}"
        self.starts_trained = bool(config.load_model)
        if config.eval.carry_state and not config.data.sentences:
            self.validation_rows = min(self.validation_rows, config.eval.streams)
        self._evaluator = Evaluator(config, self.spec, self.eos, replicas)

    @staticmethod
    def spec_for(config: Config, vocab_size: int, classes: int) -> ModelSpec:
        return model_spec(config.model, vocab_size)

    @staticmethod
    def starting_config(config: Config, source: ModelFolder) -> Config:
        if (theirs := source.config.task) != config.task:
            raise UserError(
                f"{source.path} holds a {theirs}, from which no language model can start. Give "
                f"--task={theirs}, or a language model's run."
            )
        return config

    def starting_weights(self, source: ModelFolder) -> HostParams:
        config = self.config
        transfer.warn_of_changed_maths(source.config, config)
        old = choice.for_use(source, source.config, config.restore_best_checkpoint, self.replicas)
        return transfer.for_another_vocabulary(old.weights, source.tokenizer, config, self.corpus)

    @staticmethod
    def validation_settings(config: Config) -> dict[str, Any]:
        return {
            "data.max_valid_tokens": config.data.max_valid_tokens,
            "data.sentences": config.data.sentences,
            "eval.streams": config.eval.streams,
            "eval.carry_state": config.eval.carry_state,
            "eval.bptt": None if config.eval.carry_state else config.eval.bptt or config.bptt,
        }

    @cached_property
    def pipeline(self) -> WindowPipeline:
        ids = self.corpus.ids("train")
        counts = self.corpus.counts
        augmented = partial(segmentations, self.config, self.corpus)
        return WindowPipeline(
            self.config, self.spec.layout, ids, counts, self.eos, self.replicas.count, augmented
        )

    @property
    def valid_tokens(self) -> int:
        return len(split_text(self.corpus, "valid", self.config).ids)

    def objective(self, plan: Plan, trained: Sequence[str]) -> WindowPass:
        return WindowPass(self.spec, plan, trained)

    def validate(self, params: list[Params], max_tokens: int | None = None) -> dict[str, Any]:
        text = split_text(self.corpus, "valid", self.config)
        per_source = max_tokens and -(-max_tokens // max(1, len(text.sources)))
        return self._evaluator.evaluate(params, text.start(per_source))

    def headline(self, result: Mapping[str, Any]) -> str:
        sources = (f"  {name} {loss:.4f}" for name, loss in result.get("sources", {}).items())
        return f"perplexity {result['perplexity']:.2f}{''.join(sources)}"

    def report_page(self, params: Params) -> Page:
        """The start of the validation text, with each token's surprisal."""
        tokenizer = self.corpus.tokenizer
        ids = self.corpus.ids("valid")[:SAMPLE_TOKENS]
        segments = segments_at(len(ids), np.flatnonzero(ids == tokenizer.eos) + 1)
        with tf.device(self.replicas.devices[0]):
            bits = -self._evaluator.scorer.log_probs(params, ids, segments) / math.log(2)
        scored = [(tokenizer.tokens[x], own) for x, own in zip(ids, bits.tolist(), strict=True)]
        lines = [scored[start:stop] for start, stop in segments if ids[start] != tokenizer.eos]
        values = {"lines": lines, "spaced": tokenizer.kind == "word"}
        return Page("tasks/language_model.html", values)
