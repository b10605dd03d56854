"""A trained model for use from Python: score, generate, and step with explicit state."""

import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, overload

import numpy as np
from numpy.typing import ArrayLike, NDArray

from lm.batches.segments import cut
from lm.config import Config
from lm.config.overrides import override
from lm.errors import UserError
from lm.inference import generation
from lm.inference.engine import Engine
from lm.text.tokenizer import UNK, Ids, Tokenizer

BATCH_TOKENS = 100_000
"""Lines are read until they hold this many tokens, then batched by length and scored."""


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


class LanguageModel:
    """Made by `lm.load`. All log-probabilities are natural and exact."""

    def __init__(self, config: Config, tokenizer: Tokenizer, engine: Engine) -> None:
        self.config = config
        self._tokenizer, self._engine = tokenizer, engine

    @property
    def vocabulary(self) -> Sequence[str]:
        """The tokens, in the order of their ids."""
        return self._tokenizer.tokens

    @property
    def eos_id(self) -> int:
        return self._tokenizer.eos

    def encode(self, text: str) -> list[int]:
        """A newline is the end-of-line token; none is added."""
        return self._tokenizer.encode(text).tolist()

    def decode(self, ids: Iterable[int]) -> str:
        return self._tokenizer.decode(ids)

    def _score_batch(
        self, lines: list[tuple[str, list[str]]], entropy: bool
    ) -> Iterator[LineScore]:
        tokens = [token for _, line_tokens in lines for token in line_tokens]
        ids: Ids = self._tokenizer.lookup(tokens)
        segments = cut(len(ids), np.cumsum([len(line_tokens) for _, line_tokens in lines]))
        found = self._engine.score(ids, segments, entropy)
        log_probs = found.log_probs.tolist()
        unknown = (ids == self._tokenizer.index[UNK]).tolist()
        noted = [None] * len(ids) if found.entropies is None else found.entropies.tolist()
        scores = list(map(TokenScore, tokens, log_probs, unknown, noted))
        for (text, _), (start, stop) in zip(lines, segments, strict=True):
            yield LineScore(text, math.fsum(log_probs[start:stop]), scores[start:stop])

    def score_stream(self, lines: Iterable[str], *, entropy: bool = False) -> Iterator[LineScore]:
        """`score` for input of any length: results come in order, a batch at a time."""
        held: list[tuple[str, list[str]]] = []
        count = 0
        for line in lines:
            line = line.removesuffix("\n").removesuffix("\r")
            held.append((line, self._tokenizer.split(line + "\n")))
            count += len(held[-1][1])
            if count >= BATCH_TOKENS:
                yield from self._score_batch(held, entropy)
                held, count = [], 0
        if held:
            yield from self._score_batch(held, entropy)

    @overload
    def score(self, text: str, *, entropy: bool = False) -> LineScore: ...
    @overload
    def score(self, text: list[str], *, entropy: bool = False) -> list[LineScore]: ...
    def score(self, text: str | list[str], *, entropy: bool = False) -> LineScore | list[LineScore]:
        """Score a line, or each of a list, from a zero state. The end of the line is scored too."""
        scores = list(self.score_stream([text] if isinstance(text, str) else text, entropy=entropy))
        return scores[0] if isinstance(text, str) else scores

    def initial_state(self, batch: int = 1) -> NDArray[np.float32]:
        """`[batch, state size]`. Rows are independent, so a beam can pick and copy them."""
        return np.zeros((batch, self._engine.state_size), np.float32)

    def step(
        self, ids: ArrayLike, state: ArrayLike
    ) -> tuple[NDArray[np.float32], NDArray[np.float32]]:
        """Read one id for each row; give the next token's `[batch, vocabulary]` log-probabilities
        and the new state. A line begins with `eos_id` and `initial_state`."""
        ids, state = np.asarray(ids, np.int64), np.asarray(state, np.float32)
        if ids.ndim != 1 or state.shape != self.initial_state(len(ids)).shape:
            raise UserError(
                "step takes ids of shape [batch], and a state like initial_state(batch)."
            )
        if ((ids < 0) | (ids >= len(self._tokenizer))).any():
            raise UserError(f"Ids must be from 0 to {len(self._tokenizer) - 1}.")
        return self._engine.step(ids, state)

    def _read(self, ids: Iterable[int], state: Any) -> tuple[NDArray[np.float32], Any]:
        for token in ids:
            if token == self.eos_id and self.config.data.sentences:
                state = self.initial_state()
            log_probs, state = self.step([token], state)
        return log_probs[0], state

    def next_token_probs(self, prompt: str = "") -> NDArray[np.float32]:
        """The probability of each token of `vocabulary` after `prompt`, which begins a line."""
        return np.exp(self._read([self.eos_id, *self.encode(prompt)], self.initial_state())[0])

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
        seed: int = 0,
    ) -> str:
        """`prompt` and its continuation. Temperature 0 is greedy."""
        chosen = {
            "max_tokens": max_tokens,
            "temperature": temperature,
            "top_k": top_k,
            "top_p": top_p,
        }
        settings = override(Config(), {f"generate.{k}": v for k, v in chosen.items()}).generate
        random = np.random.default_rng(seed)
        given = self.encode(prompt)
        log_probs, state = self._read(
            [self.eos_id] * (start_of_line or not given) + given, self.initial_state()
        )
        added: list[int] = []
        while len(added) < max_tokens:
            token = generation.draw(log_probs, settings, random)
            if stop_at_eos and token == self.eos_id:
                break
            added.append(token)
            log_probs, state = self._read([token], state)
        # The prompt is kept as it was typed, unknown words included.
        continuation = self.decode(given + added)[len(self.decode(given)) :]
        return (prompt.rstrip(" ") if self._tokenizer.kind == "word" else prompt) + continuation
