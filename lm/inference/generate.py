"""Continuing a prompt, a drawn token at a time."""

import numpy as np
from numpy.typing import NDArray

from lm.config.settings import Generate
from lm.data.text.tokenizer import Floats
from lm.inference.score import LineScorer


def draw(log_probs: NDArray[np.float32], settings: Generate, random: np.random.Generator) -> int:
    """Temperature first, then top-k, then top-p."""
    if not settings.temperature:
        return int(log_probs.argmax())
    probs = np.exp((log_probs.astype(np.float64) - log_probs.max()) / settings.temperature)
    candidates = np.arange(len(probs))
    if settings.top_k or settings.top_p < 1:
        candidates = np.argsort(-probs, kind="stable")[: settings.top_k]
        running = np.cumsum(probs[candidates])
        candidates = candidates[: np.searchsorted(running, settings.top_p * running[-1]) + 1]
    running = np.cumsum(probs[candidates])
    return int(candidates[np.searchsorted(running, random.random() * running[-1], side="right")])


class TextGenerator:
    def __init__(self, scorer: LineScorer) -> None:
        self._scorer = scorer
        self._tokenizer = scorer.tokenizer
        self._engine = scorer.engine

    def _forward(self, ids: list[int], state: Floats) -> tuple[Floats, Floats]:
        """The log-probabilities of what follows `ids`, and the state after them."""
        if self._engine.resets_at_eos and self._tokenizer.eos in ids:
            ids = ids[-1 - ids[::-1].index(self._tokenizer.eos) :]
            state = self._engine.zero_state()
        if len(ids) > 1:
            state = self._engine.prefill(np.array(ids[:-1]), state)
        log_probs, state = self._engine.step(np.array(ids[-1:]), state)
        return log_probs[0], state

    def after_prompt(self, prompt: str, start_of_line: bool) -> tuple[list[int], Floats, Floats]:
        """Its ids, the next token's log-probabilities, and the state.

        If a space is part of the piece after it, one at the prompt's end is not read. The next piece
        must then be one that begins with it.
        """
        tokenizer = self._tokenizer
        has_prefixes = tokenizer.piece_model and not tokenizer.whitespace_as_suffix
        leads = has_prefixes and tokenizer.begins_word.any()
        held_back = leads and prompt.endswith(" ")
        given = tokenizer.encode(prompt[:-1] if held_back else prompt).tolist()
        self._scorer.check_coverage(np.array(given, np.int64), "the prompt")
        context = [self._tokenizer.eos] if start_of_line or not given else []
        log_probs, state = self._forward(context + given, self._engine.zero_state())
        if held_back:
            log_probs = np.where(tokenizer.begins_word, log_probs, -np.inf)
            log_probs -= np.logaddexp.reduce(log_probs)
        return given, log_probs, state

    def continued(self, prompt: str, settings: Generate, seed: int | None) -> str:
        random = np.random.default_rng(seed)
        given, log_probs, state = self.after_prompt(prompt, settings.start_of_line)
        added: list[int] = []
        while len(added) < settings.max_tokens:
            token = draw(log_probs, settings, random)
            if settings.stop_at_eos and token == self._tokenizer.eos:
                break
            added.append(token)
            log_probs, state = self._forward([token], state)
        if not added:
            return prompt
        # The prompt is kept as it was typed, unknown words included. Either it or the decoded text
        # may have the space between the two.
        start = len(self._tokenizer.decode(given).rstrip(" "))
        continuation = self._tokenizer.decode(given + added)[start:]
        typed = prompt.rstrip(" ")
        words = continuation.lstrip(" ")
        spaces = max(len(prompt) - len(typed), len(continuation) - len(words))
        if self._tokenizer.kind == "word" and words.startswith("\n"):
            spaces = 0
        return typed + " " * spaces + words
