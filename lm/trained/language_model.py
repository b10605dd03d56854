"""A trained language model: each of its uses, as a front for the files of `inference`."""

from __future__ import annotations

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any, NoReturn, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm.config import Config
from lm.config.effects import USING
from lm.config.overrides import override
from lm.data.corpus import reading
from lm.inference import inputs
from lm.inference.complete import KEYSTROKE_MEASURES, Completer, Completion, measure_keystrokes
from lm.inference.ctc import Alphabet, Decoder, Frames, Labels, LookAhead, utterances_of
from lm.inference.fusion import DECODING_WEIGHTS, PyctcdecodeScorer, WordScorer
from lm.inference.generate import TextGenerator
from lm.inference.rescore import Rescored, Rescorer, RescoringWeights
from lm.inference.score import (
    LineScorer,
    Result,
    ScoreLines,
    as_json,
    as_table,
    evaluate_export,
    file_blocks,
    score_items,
    score_pairs,
    token_entries,
    with_accuracy,
)
from lm.model.spec import model_spec
from lm.trained.arguments import checked
from lm.trained.base import OpenModel
from lm.util.errors import UserError
from lm.util.framework import tf

if TYPE_CHECKING:
    from lm.inference.checkpoint_engine import NextTokenEngine

BEAM = 32
HOW_TO_CLASSIFY = (
    "To make a classifier of it, train with --config_file=lstm-classifier, --load_model set to it, "
    "labelled text as --data_root, and a new --logdir."
)


@dataclass(frozen=True, slots=True)
class TokenScore:
    token: str
    log_prob: float
    unknown: bool
    """The token is not in the vocabulary, and was scored as <unk>."""
    entropy: float | None = None
    """Of the prediction that this token met, in nats; only if asked for."""


@dataclass(frozen=True, slots=True)
class LineScore:
    text: str
    log_prob: float
    tokens: list[TokenScore]
    unseen_words: int = 0
    """How many of its words training never saw."""


class LanguageModel(OpenModel):
    """Made by `lm.load`. All log-probabilities are natural and exact."""

    noun = "a language model"
    modes = USING
    other_uses = HOW_TO_CLASSIFY

    def _from_checkpoint(self, weights: Mapping[str, Any], device: str) -> NextTokenEngine:
        from lm.inference.checkpoint_engine import NextTokenEngine

        return NextTokenEngine(self.config, self._tokenizer, weights, device)

    @cached_property
    def _scorer(self) -> LineScorer:
        return LineScorer(self._engine)

    @cached_property
    def _generator(self) -> TextGenerator:
        return TextGenerator(self._scorer)

    @cached_property
    def _completer(self) -> Completer:
        return Completer(self._tokenizer, self._engine, self.config.data.sentences)

    @cached_property
    def _look_ahead(self) -> LookAhead:
        return LookAhead(self._tokenizer, self.folder.counts)

    def _scorer_for(self, config: Config, detailed: bool) -> ScoreLines:
        carries = config.score.carry_state
        carries = not self.config.data.sentences if carries is None else carries
        return lambda lines: self._scorer(lines, detailed, carries)

    @property
    def vocabulary(self) -> Sequence[str]:
        """The tokens, in the order of their ids."""
        return self._tokenizer.tokens

    @property
    def eos_id(self) -> int:
        return self._tokenizer.eos

    @checked
    def encode(self, text: str) -> list[int]:
        """A newline is the end-of-line token; none is added."""
        return self._tokenizer.encode(text).tolist()

    @checked
    def rewrite(self, text: str) -> str:
        """The text as the model reads it: after `tokenizer.replacements`, and in its spoken form."""
        return self._tokenizer.rewrite(text)

    @checked
    def decode(self, ids: Iterable[int]) -> str:
        ids = list(ids)
        self._check_ids(ids)
        return self._tokenizer.decode(ids)

    @checked
    def score_stream(self, lines: Iterable[str], *, entropy: bool = False) -> Iterator[LineScore]:
        """`score` for input of any length: results come in order, a batch at a time."""
        for line in self._scorer_for(self.config, entropy)(lines):
            entropies = [None] * len(line.tokens)
            if line.predictions is not None:
                entropies = line.predictions[:, 0].tolist()
            columns = line.tokens, line.log_probs.tolist(), line.unknown.tolist(), entropies
            tokens = map(TokenScore, *columns)
            yield LineScore(line.text, line.log_prob, list(tokens), line.unseen_words)

    @overload
    def score(self, text: str, *, entropy: bool = False) -> LineScore: ...
    @overload
    def score(self, text: list[str], *, entropy: bool = False) -> list[LineScore]: ...
    @checked
    def score(self, text: str | list[str], *, entropy: bool = False) -> LineScore | list[LineScore]:
        """Score a line, or each of a list, from a zero state. The end of the line is scored too."""
        scores = list(self.score_stream([text] if isinstance(text, str) else text, entropy=entropy))
        return scores[0] if isinstance(text, str) else scores

    def _results(
        self, source: Any, config: Config, against: LanguageModel | None
    ) -> Iterator[Result]:
        settings = config.score
        is_table = config.score.format == "table"
        batches = inputs.batches(source, config.encoding, settings.pair or [config.data.text_field])
        if settings.pair and (is_table or against):
            raise UserError(
                "score.pair goes with neither score.against nor the table. Score each field on its own."
            )
        scorer = self._scorer_for(config, is_table)
        other = against._scorer_for(config, False) if against else None
        return itertools.chain.from_iterable(
            score_pairs(x, scorer) if settings.pair else score_items(x, scorer, other)
            for x in batches
        )

    @checked
    def score_records(
        self,
        source: str | Path | Iterable[Mapping[str, Any]],
        *,
        field: str | None = None,
        against: LanguageModel | None = None,
        **settings: Any,
    ) -> Iterator[dict[str, Any]]:
        """As `--mode=score`, with `score.*` as keywords: each record of a file or an iterable, with the
        scores of its `field`."""
        config = self._with("score", settings)
        config = override(config, {"data.text_field": field} if field else {})
        for result in self._results(source, config, against):
            if config.score.tokens and result.line:
                yield result.fields(["tokens"]) | {"tokens": token_entries(result.line)}
            else:
                yield result.fields()

    @checked
    def initial_state(self, batch: int = 1) -> NDArray[np.float32]:
        """`[batch, state size]`. Rows are independent, so a beam can pick and copy them."""
        return self._engine.zero_state(batch)

    @checked
    def step(
        self, ids: ArrayLike, state: ArrayLike
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Read one id for each row; give the next token's `[batch, vocabulary]` log-probabilities
        and the new state. A line begins with `eos_id` and `initial_state`."""
        ids = np.asarray(ids)
        state = np.asarray(state, np.float32)
        if ids.ndim != 1 or state.shape != self.initial_state(len(ids)).shape:
            raise UserError(
                "step takes ids of shape [batch], and a state like initial_state(batch)."
            )
        self._check_ids(ids.tolist())
        return self._engine.step(ids.astype(np.int64), state)

    @checked
    def evaluate(
        self, split: str = "valid", *, input: str | Path | None = None, **settings: Any
    ) -> dict[str, Any]:
        """As `--mode=eval`, with `eval.*` as keywords: on a held-out split, or on the file `input`."""
        config = self._with("eval", settings)
        blocks: Iterable[str] = file_blocks(input, config, self._tokenizer) if input else ()
        if config.eval.keystrokes:
            blocks = list(blocks)  # They are read twice, and may come from a pipe.
        if input and self.folder.is_export and not (config.eval.cache_size or config.eval.dynamic):
            written = "".join(blocks)
            result = evaluate_export(str(input), written, config, self._engine)
            return result | self._typed(written, config, is_rewritten=False)
        run = self.folder.as_run("Evaluation on a split, with a cache or dynamic")
        from lm.evaluation.perplexity import Evaluator, text_to_evaluate
        from lm.evaluation.tuning import Adaptation

        text = text_to_evaluate(run.corpus, config, split, input, blocks)
        spec = model_spec(config.model, len(self._tokenizer))
        method = None
        with self._on_replicas(config, spec) as (replicas, params):
            evaluator = Evaluator(config, spec, self.eos_id, replicas)
            if config.eval.cache_size or config.eval.dynamic:
                with tf.device(replicas.devices[0]):
                    method = Adaptation(run, self._stored, evaluator, params[0]).log_probs
            result = evaluator.evaluate(params, text, method)
        if replicas.is_chief and config.eval.keystrokes:
            typed = "".join(blocks) if input else text.as_read()
            result |= self._typed(typed, config, is_rewritten=not input)
        return self._evaluated(result, replicas, split == "test" and not (input or method))

    def _typed(self, text: str | None, config: Config, is_rewritten: bool) -> dict[str, Any]:
        if not (k := config.eval.keystrokes):
            return {}
        if text is None:
            return dict.fromkeys(KEYSTROKE_MEASURES)
        return measure_keystrokes(self._tokenizer, self._engine, text, k, is_rewritten)

    @checked
    def rescore(
        self,
        lists: str | Path | Iterable[dict[str, Any]],
        references: str | Path | None = None,
        *,
        tune: bool = False,
        **settings: Any,
    ) -> Rescored:
        """As `--mode=rescore`, with `score.*` as keywords. `lists` are a recogniser's folder, a file of
        JSON Lines, or dicts with `id`, `text` and `acoustic_score`."""
        rescorer = Rescorer(self._with("score", settings), lists, references, tune)
        return rescorer(self.folder, self._scorer, self._stored)

    def _decoding_weights(self, given: Mapping[str, float]) -> RescoringWeights:
        """Not those that were tuned on lists: a recogniser that writes lists has its own language model."""
        if others := set(given) - set(DECODING_WEIGHTS):
            raise UserError(
                f"A search has no weight {min(others)}, only {', '.join(DECODING_WEIGHTS)}."
            )
        checked = self._with("score", DECODING_WEIGHTS | dict(given)).score
        return RescoringWeights(graph_weight=0, **checked.model_dump(include=set(DECODING_WEIGHTS)))

    def _decoder(
        self,
        utterances: Sequence[Frames],
        labels: Labels,
        blank: int | str | None,
        beam: int,
        weights: Mapping[str, float],
    ) -> Decoder:
        alphabet = Alphabet(labels, utterances[0].shape[1] if utterances else None, blank)
        words = WordScorer(self._engine, self.folder.counts, alphabet.letters, alphabet.gap)
        return Decoder(alphabet, words, self._look_ahead, self._decoding_weights(weights), beam)

    def decode_ctc(
        self,
        log_probs: Any,
        labels: Labels,
        beam: int = BEAM,
        *,
        lengths: ArrayLike | None = None,
        blank: int | str | None = None,
        **weights: float,
    ) -> Any:
        """The best text for a CTC model's `[frames, labels]`, or a list of them for a list or a batch.

        Logits and probabilities will do too. `lengths` are the utterances' frames before padding.
        `blank` is the blank's column or label, for `labels` that leave it in doubt.
        """
        utterances, is_one = utterances_of(log_probs, lengths)
        found = self._decoder(utterances, labels, blank, beam, weights)(utterances)
        texts = [next(iter(each)) for each in found]
        return texts[0] if is_one else texts

    def tune_ctc(
        self,
        log_probs: Any,
        labels: Labels,
        references: Sequence[str],
        beam: int = BEAM,
        *,
        lengths: ArrayLike | None = None,
        blank: int | str | None = None,
        **fixed: float,
    ) -> dict[str, float]:
        """The weights with which `decode_ctc` makes the fewest errors on these utterances."""
        utterances, _ = utterances_of(log_probs, lengths)
        decoder = self._decoder(utterances, labels, blank, beam, fixed)
        weights = decoder.tuned(utterances, references, fixed)._asdict()
        return {name: weights[name] for name in DECODING_WEIGHTS}

    @checked
    def for_pyctcdecode(self, **weights: float) -> PyctcdecodeScorer:
        """The second argument of `pyctcdecode.BeamSearchDecoderCTC`."""
        # It does not show its labels, which nearly always have one case.
        words = WordScorer(self._engine, self.folder.counts, ["a"])
        return PyctcdecodeScorer(words, self._decoding_weights(weights), self.folder.is_export)

    @checked
    def score_lines(self, input: str | Path | None, against: LanguageModel | None) -> Iterator[str]:
        """What `--mode=score` prints."""
        results = self._results(input, self.config, against)
        settings = self.config.score
        if settings.format == "table":
            return as_table(results, self._tokenizer)
        return with_accuracy(results) if settings.pair else as_json(results, settings.tokens)

    @checked
    def infer_lines(self, prompt: str | None, input: str | Path | None) -> Iterator[str]:
        config = self.config
        given = config.generate.prompts if prompt is None else [prompt]
        texts = inputs.items(input, config) if input else given
        prompts = [reading.text_value(x, "prompt", "The command") for x in texts]
        settings = config.generate.model_dump(exclude={"prompts"})
        numbered = enumerate(prompts, config.random_seed)
        return (self.generate(x, seed=seed, **settings) for seed, x in numbered)

    def classify(self, texts: object) -> NoReturn:
        """Only a `Classifier` does."""
        raise UserError(f"{self.config.logdir} holds a language model. {HOW_TO_CLASSIFY}")

    def _check_ids(self, ids: Iterable[float]) -> None:
        size = len(self._tokenizer)
        if not all(0 <= each < size and each == int(each) for each in ids):
            raise UserError(f"Ids must be whole numbers from 0 to {size - 1}.")

    @checked
    def next_token_probs(self, prompt: str = "") -> NDArray[np.float32]:
        """The probability of each token of `vocabulary` after `prompt`, which begins a line."""
        return np.exp(self._generator.after_prompt(prompt, start_of_line=True)[1])

    @checked
    def generate(
        self,
        prompt: str = "",
        *,
        max_tokens: int = 100,
        temperature: float = 1.0,
        top_k: int | None = None,
        top_p: float = 1.0,
        stop_at_eos: bool = False,
        start_of_line: bool = True,
        seed: int | None = 0,
    ) -> str:
        """`prompt` and its continuation. Temperature 0 is greedy."""
        chosen = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
            "stop_at_eos": stop_at_eos,
            "start_of_line": start_of_line,
        }
        settings = override(Config(), {f"generate.{k}": v for k, v in chosen.items()}).generate
        return self._generator.continued(prompt, settings, seed)

    @checked
    def complete(self, text: str, k: int = 3, block: str | Iterable[str] = ()) -> list[Completion]:
        """The `k` likeliest words that finish the text's last one, or that follow a space; the best first.
        None is of those in `block`. What the last call read is not read again."""
        return self._completer(text, k, block)
