"""An engine computes an opened model's probabilities, from NumPy to NumPy.

All else in this package steps a model through what is here: `unroll` for lines, `Engine.score` for lines
that share prefixes, and `Node` for a search, which does not know its next tokens beforehand.
"""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

import numpy as np

from lm.data.text.tokenizer import Floats, Ids, Tokenizer
from lm.evaluation.segments import Segments, inputs_for
from lm.util.tensors import round_up

STEP_LOGITS = 1 << 22
"""The most that one step computes. They bound its rows."""
CACHED_LOGITS = 1 << 25
"""The most that a search keeps."""
MIN_ROWS, MAX_ROWS = 8, 512
MAX_TREE_SEGMENTS = 8192
"""In one prefix tree, which holds a state for each."""
Step = Callable[[Ids, Floats], tuple[Floats, Floats]]
Picked = tuple[Floats, Floats | None, Floats]
"""The wanted log-probabilities; their `Scores.predictions`, if asked for; and every row's new state."""
Q = TypeVar("Q")
A = TypeVar("A")
R = TypeVar("R")


class Scores(NamedTuple):
    log_probs: Floats
    """[ids]"""
    predictions: Floats | None
    """[ids, 2], if asked for. Of the distribution that predicted each token: its entropy, and its
    probability of a token that ends a word (`Tokenizer.ends_word`)."""


@dataclass(eq=False, slots=True, weakref_slot=True)
class Node:
    """A token in a search's tree. Most are pruned before `Engine.forward` has to read them."""

    token: int
    before: Floats
    """The state."""
    output: tuple[Floats, Floats] | None = None
    """The next token's log-probabilities, and the state after this one."""
    children: dict[int, "Node"] = field(default_factory=dict)

    @property
    def log_probs(self) -> Floats:
        assert self.output
        return self.output[0]

    @property
    def state(self) -> Floats:
        assert self.output
        return self.output[1]

    def child(self, token: int) -> "Node":
        if token not in self.children:
            self.children[token] = Node(token, self.state)
        return self.children[token]


class Engine(ABC):
    threads = 1
    """That `score` spreads its rows over."""

    def __init__(self, tokenizer: Tokenizer, state_size: int, resets_at_eos: bool) -> None:
        """`resets_at_eos` is `data.sentences`: the model was trained on each line from a zero state."""
        self.tokenizer = tokenizer
        self.state_size = state_size
        self.resets_at_eos = resets_at_eos
        self.max_rows = min(MAX_ROWS, max(MIN_ROWS, STEP_LOGITS // len(tokenizer)))
        self.tree_rows = self.max_rows
        """For each of `score`'s threads."""

    @abstractmethod
    def step(self, ids: Ids, state: Floats) -> tuple[Floats, Floats]:
        """From `[B]` ids and a `[B, state_size]` state, to `[B, vocabulary]` log-probabilities for
        the next token, and the new state. A classifier's are of the classes."""

    def zero_state(self, rows: int = 1) -> Floats:
        return np.zeros((rows, self.state_size), np.float32)

    def prefill(self, ids: Ids, state: Floats) -> Floats:
        """The state `[1, state_size]` after one row has read all of `ids`."""
        for one in ids[:, None]:
            state = self.step(one, state)[1]
        return state

    def unroll(
        self, lines: Sequence[Ids] | Ids, resets: bool = False, step: Step | None = None
    ) -> Iterator[tuple[int, Ids, Floats]]:
        """Read `lines` from a zero state, in batches of like length. Each step gives its time, the numbers
        of the lines that are still going, and their log-probabilities. With `resets`, so does each end of
        line start from a zero state. `step` is an export's, to be compared with this engine's."""
        lengths = np.array([len(line) for line in lines])
        order = np.argsort(-lengths, kind="stable")
        for first in range(0, len(order), self.max_rows):
            rows = order[first : first + self.max_rows]
            state = self.zero_state(len(rows))
            for time in range(lengths[rows[0]]):
                rows = rows[lengths[rows] > time]
                ids = np.array([lines[row][time] for row in rows.tolist()])
                state = np.asarray(state)[: len(rows)]
                if resets:
                    state = state * (ids != self.tokenizer.eos)[:, None]
                log_probs, state = (step or self.step)(ids, state)
                yield time, rows, np.asarray(log_probs)

    def token_log_probs(self, ids: Ids) -> list[float]:
        """Of each id after the first, read step by step from a zero state."""
        steps = self.unroll([ids[:-1]])
        return [float(log_probs[0, ids[time + 1]]) for time, _, log_probs in steps]

    def classify(self, texts: Sequence[Ids]) -> Floats:
        """A classifier's `[texts, classes]` log-probabilities."""
        last: dict[int, Floats] = {}
        for _, rows, log_probs in self.unroll([np.append(self.tokenizer.eos, x) for x in texts]):
            last.update(zip(rows.tolist(), log_probs, strict=True))
        return np.array([last[row] for row in range(len(texts))])

    def forward(self, nodes: list[Node]) -> list[Node]:
        """Give each its `output`."""
        for first in range(0, len(nodes), self.max_rows):
            batch = nodes[first : first + self.max_rows]
            ids = np.array([node.token for node in batch])
            outputs = self.step(ids, np.stack([node.before for node in batch]))
            for node, log_probs, state in zip(batch, *outputs, strict=True):
                node.output = log_probs.copy(), state.copy()  # A view would keep the whole batch.
        return nodes

    def score(self, ids: Ids, segments: Segments, detailed: bool = False) -> Scores:
        """Each distinct prefix is read once: a recogniser's hypotheses mostly differ in a word or two.
        The prefixes form a tree, and each of its levels is a batch."""
        blank = np.full(len(ids), np.nan, np.float32)
        scores = Scores(blank, np.stack([blank, blank], 1) if detailed else None)
        with ThreadPoolExecutor(self.threads) as pool:
            for first in range(0, len(segments), MAX_TREE_SEGMENTS):
                positions, stops = segments[first : first + MAX_TREE_SEGMENTS].T
                nodes = np.zeros_like(stops)
                states = self.zero_state()
                while len(positions):
                    nodes, states = self._score_level(pool, ids, positions, nodes, states, scores)
                    going = positions + 1 < stops
                    positions = positions[going] + 1
                    stops = stops[going]
                    nodes = nodes[going]
        return scores

    def _score_level(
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
        parents, inputs = np.divmod(edges, size)
        order = np.argsort(nodes, kind="stable")
        in_order = nodes[order]
        states = np.empty((len(edges), self.state_size), np.float32)
        detailed = scores.predictions is not None

        def score_batch(start: int, stop: int) -> None:
            first, last = np.searchsorted(in_order, [start, stop])
            at = positions[order[first:last]]
            rows = in_order[first:last] - start
            scores.log_probs[at], predictions, states[start:stop] = self.step_and_pick(
                inputs[start:stop], before[parents[start:stop]], rows, ids[at], detailed
            )
            if scores.predictions is not None:
                scores.predictions[at] = predictions

        batches = -(-len(edges) // self.tree_rows)
        if batches == 1:
            score_batch(0, len(edges))
        else:
            batches = min(len(edges), round_up(batches, self.threads))
            bounds = np.linspace(0, len(edges), batches + 1).astype(int)
            list(pool.map(score_batch, bounds[:-1], bounds[1:]))
        return nodes, states

    def step_and_pick(
        self, ids: Ids, state: Floats, rows: Ids, targets: Ids, detailed: bool
    ) -> Picked:
        return self.pick(*self.step(ids, state), rows, targets, detailed)

    def pick(
        self, log_probs: Floats, after: Floats, rows: Ids, targets: Ids, detailed: bool
    ) -> Picked:
        if not detailed:
            return log_probs[rows, targets], None, after
        probs = np.exp(log_probs)
        both = [-(probs * log_probs).sum(1), (probs * self.tokenizer.ends_word).sum(1)]
        return log_probs[rows, targets], np.stack(both, 1)[rows], after


def run_batched(
    searches: Iterable[Generator[list[Q], list[A], R]],
    answer: Callable[[list[Q]], Sequence[A]],
    width: int,
) -> Iterator[tuple[int, R]]:
    """Run `width` searches at once, so that one step of the model serves them all. A search yields a list
    of questions whenever it needs the model, and is sent the answers. Gives each one's number and result."""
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
