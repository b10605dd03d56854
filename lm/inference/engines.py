"""What computes an opened model's probabilities, and how it shares the work on common prefixes."""

import itertools
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, TypeVar

import numpy as np

from lm.data.text.tokenizer import Floats, Ids, Tokenizer
from lm.evaluation.segments import Segments, inputs_for
from lm.util.tensors import round_up

# What a model needs besides its tokenizer. NumPy goes in, and NumPy comes out.


class Scores(NamedTuple):
    log_probs: Floats
    """[ids]"""
    predictions: Floats | None
    """[ids, 2], if asked for. Of the prediction that each token met: its entropy, and its probability of
    a token that `Tokenizer.ends_a_word`."""


class Engine(Protocol):
    @property
    def state_size(self) -> int: ...

    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        """From `[B]` ids and a `[B, state_size]` state, to `[B, vocabulary]` log-probabilities for
        the next token, and the new state."""

    def read(self, ids: Ids, state: Floats) -> Floats:
        """The state `[1, state_size]` after one row has read all of `ids`."""

    def score(self, ids: Ids, segments: Segments, detailed: bool) -> Scores: ...


# Score segments a token at a time, and pay once for each prefix that they share.
#
# A recogniser's hypotheses for one utterance mostly differ in a word or two. The distinct prefixes
# form a tree, and each level of the tree is a batch.


MOST_SEGMENTS = 8192
"""In one tree, which holds a state for each."""
MOST_ROWS = 512
StepOutput = tuple[Floats, Floats | None, Floats]
"""The wanted log-probabilities; their `Scores.predictions`, if asked for; and every row's new state."""


def shared_fraction(ids: Ids, segments: Segments) -> float:
    """The share of the tokens that lie in a prefix which an earlier segment has too."""
    from rapidfuzz.distance.Prefix import similarity as common_prefix_length

    lines = sorted(ids[start:stop].tolist() for start, stop in segments[:MOST_SEGMENTS].tolist())
    common = sum(itertools.starmap(common_prefix_length, itertools.pairwise(lines)))
    return common / max(1, sum(map(len, lines)))


@dataclass(frozen=True)
class PrefixTree:
    read: Callable[[Ids, Floats, Ids, Ids], StepOutput]
    """Step some ids and states, and pick from the results by rows and targets."""
    state_size: int
    tokenizer: Tokenizer
    rows: int
    """At once, on each of the `threads`."""
    threads: int

    def score(self, ids: Ids, segments: Segments, detailed: bool) -> Scores:
        blank = np.full(len(ids), np.nan, np.float32)
        scores = Scores(blank, np.stack([blank, blank], 1) if detailed else None)
        with ThreadPoolExecutor(self.threads) as pool:
            for first in range(0, len(segments), MOST_SEGMENTS):
                positions, stops = segments[first : first + MOST_SEGMENTS].T
                nodes = np.zeros_like(stops)
                states = np.zeros((1, self.state_size), np.float32)
                while len(positions):
                    nodes, states = self._level(pool, ids, positions, nodes, states, scores)
                    going = positions + 1 < stops
                    positions = positions[going] + 1
                    stops = stops[going]
                    nodes = nodes[going]
        return scores

    def _level(
        self,
        pool: ThreadPoolExecutor,
        ids: Ids,
        positions: Ids,
        nodes: Ids,
        before: Floats,
        scores: Scores,
    ) -> tuple[Ids, Floats]:
        """Each segment that is still being read has a position, and a node in the level above."""
        size = len(self.tokenizer)
        edges = nodes * size + inputs_for(ids, positions, self.tokenizer.eos)
        edges, nodes = np.unique(edges, return_inverse=True)
        (parents, inputs) = np.divmod(edges, size)
        order = np.argsort(nodes, kind="stable")
        states = np.empty((len(edges), self.state_size), np.float32)
        in_order = nodes[order]

        def read(start: int, stop: int) -> None:
            first, last = np.searchsorted(in_order, [start, stop])
            at = positions[order[first:last]]
            some = slice(start, stop)
            rows = in_order[first:last] - start
            scores.log_probs[at], predictions, states[some] = self.read(
                inputs[some], before[parents[some]], rows, ids[at]
            )
            if scores.predictions is not None:
                scores.predictions[at] = predictions

        turns = -(-len(edges) // min(self.rows, MOST_ROWS))
        if turns == 1:
            read(0, len(edges))
        else:
            bounds = np.linspace(
                0, len(edges), min(len(edges), round_up(turns, self.threads)) + 1
            ).astype(int)
            list(pool.map(read, bounds[:-1], bounds[1:]))
        return nodes, states


# Run several searches at once, so that one step of the model serves them all.
#
# A search is a generator. It yields a list of questions whenever it needs the model, and is sent the answers.


Q = TypeVar("Q")
A = TypeVar("A")
R = TypeVar("R")


def side_by_side(
    searches: Iterable[Generator[list[Q], list[A], R]],
    answer: Callable[[list[Q]], Sequence[A]],
    width: int,
) -> Iterator[tuple[int, R]]:
    """Each search's number and result, as it ends."""
    waiting = ((number, search, None) for number, search in enumerate(searches))
    ready: list[tuple[int, Generator[list[Q], list[A], R], Any]] = []
    while ready := [*ready, *itertools.islice(waiting, width - len(ready))]:
        asking = []
        for number, search, reply in ready:
            try:
                asking.append((number, search, search.send(reply)))
            except StopIteration as end:
                yield number, end.value
        answers = iter(answer([x for *_, own in asking for x in own]))
        ready = [(n, search, [next(answers) for _ in own]) for n, search, own in asking]
