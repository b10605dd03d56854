"""Evaluation: the exact log-probability of every token of a text."""

from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.batches import feed_arrays
from lm.data.corpus.store import Corpus, Size
from lm.data.corpus.vocabulary import TextEncoder
from lm.data.text.tokenizer import UNK, Ids, Tokenizer, warn_if_unknown
from lm.evaluation.segments import PerToken, Segments, covered, inputs_for, measures, segments_of
from lm.kernels.plan import Plan, plan_for
from lm.kernels.softmax import ExactLogProbs, SoftmaxBatch
from lm.model.network import Network, Output, zero_state
from lm.model.spec import ModelSpec
from lm.parallel.replicas import Replicas, summed_over_replicas
from lm.util import console
from lm.util.errors import UserError
from lm.util.framework import exact_float32, tf
from lm.util.tensors import Activations, Params, State, Tensor

SHORT_WINDOW, LONG_WINDOW = 16, 128
HELD_TOKENS = 16384
"""The softmax runs once the network's outputs for this many are at hand."""


class ScoredWindow(NamedTuple):
    positions: NDArray[np.int64]
    """[T, B]: where in the text each prediction's target is; -1 for padding."""
    hidden: Activations
    features: Activations
    first: bool
    """Whether the rows begin new segments."""


Observer = Callable[[ScoredWindow], Any]


class PendingWindow(NamedTuple):
    """A `ScoredWindow` before it is read."""

    positions: NDArray[np.int64]
    first: bool


class ScoringBatch(NamedTuple):
    """Windows of about `HELD_TOKENS` in all, and their softmax. Its input takes one copy."""

    windows: list[PendingWindow]
    softmax_batches: list[SoftmaxBatch]
    """Their tokens index the windows' positions, flattened and joined."""


def _groups(segments: Segments, most: int) -> Iterator[Segments]:
    """Segments of like length, longest first, so that little of a batch is padding."""
    segments = segments[np.argsort(segments[:, 0] - segments[:, 1], kind="stable")]
    lengths = segments[:, 1] - segments[:, 0]
    start = 0
    while start < len(segments):
        alike = lengths[start : start + most] * 2 + LONG_WINDOW >= lengths[start]
        yield segments[start : start + alike.sum()]
        start += alike.sum()


class Scorer:
    def __init__(self, config: Config, spec: ModelSpec, eos: int, device: str) -> None:
        self.config = config
        self.spec = spec
        self.eos = eos
        self.device = device

    @cached_property
    def plan(self) -> Plan:
        return plan_for(self.device, self.config, self.spec, "score")

    @cached_property
    def forward(self) -> Callable[..., Output]:
        return Network.shared(self.spec, self.plan.recurrence, self.plan.dtype).traced

    def _windows(self, segments: Segments) -> Iterator[PendingWindow]:
        rows = 0
        max_rows = self.config.eval_batch_size_per_gpu
        for group in _groups(segments, max_rows):
            longest = group[0, 1] - group[0, 0]
            time = LONG_WINDOW if longest >= 4 * LONG_WINDOW else SHORT_WINDOW
            # Each shape is compiled, so rows come in powers of two, and a short rest takes the last.
            if time == LONG_WINDOW or len(group) > rows:
                rows = min(max_rows, 1 << (len(group) - 1).bit_length())
            starts, stops = np.pad(group, [(0, rows - len(group)), (0, 0)]).T
            for offset in range(0, longest, time):
                positions = starts + offset + np.arange(time)[:, None]
                positions[positions >= stops] = -1
                yield PendingWindow(positions, offset == 0)

    def _batches(
        self, exact: ExactLogProbs, ids: Ids, segments: Segments
    ) -> Iterator[ScoringBatch]:
        """Padding never reaches the softmax."""
        windows = self._windows(segments)
        for first in windows:
            held = [first]
            count = first.positions.size
            while count < HELD_TOKENS and (window := next(windows, None)):
                held.append(window)
                count += window.positions.size
            positions = _joined(held)
            real = np.flatnonzero(positions >= 0)
            targets = ids[positions[real]].astype(np.int64)
            yield ScoringBatch(held, exact.softmax_batches(real, targets))

    def first_features(self, params: Params, ids: Ids, segments: Segments) -> Activations:
        positions = next(self._windows(segments)).positions
        inputs = tf.constant(inputs_for(ids, positions, self.eos))
        return self.forward(params, inputs, zero_state(self.spec, positions.shape[1])).features

    @exact_float32()
    def log_probs(
        self, params: Params, ids: Ids, segments: Segments, observers: Sequence[Observer] = ()
    ) -> NDArray[np.float32]:
        """One for each id; NaN for what was not scored. Only these leave the device, at the end."""

        def arrays_of(batch: ScoringBatch) -> list[NDArray[np.int64]]:
            inputs = [inputs_for(ids, window.positions, self.eos) for window in batch.windows]
            return inputs + [
                x for each in batch.softmax_batches for x in (each.tokens, each.targets)
            ]

        exact = self.plan.exact
        zeros = cache(partial(zero_state, self.spec))
        queued: list[tuple[ScoringBatch, Tensor]] = []
        state: State = ()
        for batch, tensors in feed_arrays(self._batches(exact, ids, segments), arrays_of):
            given = iter(tensors)
            outputs = []
            for positions, first in batch.windows:
                state = zeros(positions.shape[1]) if first else state
                hidden, features, state, _ = self.forward(params, next(given), state)
                outputs.append(tf.reshape(hidden, [positions.size, -1]))
                for observe in observers:
                    observe(ScoredWindow(positions, hidden, features, first))
            hidden = tf.concat(outputs, 0)
            terms = [
                exact(params, tokens.cluster, tf.gather(hidden, next(given)), next(given))
                for tokens in batch.softmax_batches
            ]
            queued.append((batch, tf.concat(terms, 0)))

        result = np.full(len(ids), np.nan, np.float32)
        for batch, tensor in queued:
            positions = _joined(batch.windows)
            values = tensor.numpy()
            result[positions[positions >= 0]] = 0
            for part in batch.softmax_batches:
                result[positions[part.tokens[: part.real]]] += values[: part.real]
                values = values[len(part.tokens) :]
        return result


def _joined(windows: Sequence[PendingWindow]) -> NDArray[np.int64]:
    return np.concatenate([window.positions.ravel() for window in windows])


Method = Callable[[Params, Ids, Segments, Sequence[Observer]], NDArray[np.floating]]


class EvalText(NamedTuple):
    name: str
    ids: Ids
    size: Size
    tokenizer: Tokenizer
    oov_tokens: Sequence[str] | None
    """The token behind each <unk> of the ids, unless the corpus has no record of them."""
    sources: tuple[tuple[float, "EvalText"], ...] = ()
    """Of a mix's split: each source's share, and its own part of the text."""

    def part(self, name: str, start: int, size: Size) -> "EvalText":
        ids = self.ids[start : start + size.tokens]
        unk = self.tokenizer.index[UNK]
        before, count = (int((x == unk).sum()) for x in (self.ids[:start], ids))
        if self.oov_tokens is None:
            return EvalText(name, ids, size, self.tokenizer, None if count else [])
        return EvalText(name, ids, size, self.tokenizer, self.oov_tokens[before : before + count])

    def start(self, tokens: int | None) -> "EvalText":
        """Of a mix, the start of each source."""
        if self.sources:
            return _mixed(self.name, [(share, x.start(tokens)) for share, x in self.sources])
        return self.part(self.name, 0, self.size.scaled_to(len(self.ids[:tokens])))

    def as_read(self) -> str | None:
        """After the tokenizer's rules, and with its unknown words, if they were recorded."""
        if self.oov_tokens is None:
            return None
        tokens = np.array(self.tokenizer.tokens, object)[self.ids]
        tokens[self.ids == self.tokenizer.index[UNK]] = self.oov_tokens
        return self.tokenizer.join(tokens)


def _mixed(name: str, sources: Sequence[tuple[float, EvalText]]) -> EvalText:
    texts = [text for _, text in sources]
    ids = np.concatenate([x.ids for x in texts])
    size = sum((x.size for x in texts), Size())
    is_recorded = all(x.oov_tokens is not None for x in texts)
    oov_tokens = [token for x in texts for token in x.oov_tokens or ()] if is_recorded else None
    return EvalText(name, ids, size, texts[0].tokenizer, oov_tokens, tuple(sources))


def split_text(corpus: Corpus, split: str, config: Config) -> EvalText:
    ids = corpus.ids(split)
    sources = []
    start = 0
    text = EvalText(split, ids, corpus.sizes[split], corpus.tokenizer, corpus.oov_tokens(split))
    for name, share, sizes in corpus.sources:
        if size := sizes.get(split):
            sources.append((share, text.part(name, start, size)))
            start += size.tokens
    text = _mixed(split, sources) if sources else text
    return text.start(config.data.max_valid_tokens if split == "valid" else None)


def file_text(name: str, blocks: Iterable[str], tokenizer: Tokenizer) -> EvalText:
    encoder = TextEncoder(tokenizer)
    if not (chunks := list(encoder(blocks))):
        raise UserError(f"{name} is empty: there is nothing to evaluate.")
    return EvalText(name, np.concatenate(chunks), encoder.size, tokenizer, encoder.size.oov_tokens)


def text_to_evaluate(
    corpus: Corpus, config: Config, split: str, file: str | Path | None, blocks: Iterable[str]
) -> EvalText:
    """`blocks` are the file's, if there is one."""
    tokenizer = corpus.tokenizer
    text = file_text(str(file), blocks, tokenizer) if file else split_text(corpus, split, config)
    warn_if_unknown(tokenizer, np.bincount(text.ids), str(file or f"the {split} split"))
    if text.oov_tokens is None:
        console.note(
            f"The {split} split was stored without the words that became {UNK}, so the figures that "
            "need them are null. To get those, give its text as --input."
        )
    return text


class Evaluator:
    """Evaluation: every token of a text is scored once, and the replicas share the work."""

    def __init__(self, config: Config, spec: ModelSpec, eos: int, replicas: Replicas) -> None:
        self.config = config
        self.replicas = replicas
        self.scorer = Scorer(config, spec, eos, replicas.devices[0])

    def evaluate(
        self, params: Sequence[Params], text: EvalText, method: Method | None = None
    ) -> dict[str, Any]:
        """`params` are on each local device. `method` replaces the model's plain log-probabilities.

        A mix's sources count by their shares of training, whatever the lengths of their texts."""
        shares, texts = zip(*text.sources or [(1.0, text)], strict=True)
        nats, tokens = np.array([self._totals(params, each, method) for each in texts]).T
        pairs = zip(texts, nats, strict=True)
        means = [PerToken.of(own, x.size, x.oov_tokens, x.tokenizer) for x, own in pairs]
        mean = PerToken(*np.average(means, 0, shares).tolist())
        result = measures(text.name, round(tokens.sum()), mean)
        losses = {x.name: own for x, own in zip(texts, (nats / tokens).tolist(), strict=True)}
        return result | ({"sources": losses} if text.sources else {})

    def _totals(
        self, params: Sequence[Params], text: EvalText, method: Method | None
    ) -> NDArray[np.float64]:
        """The text's nats and tokens."""
        replicas = self.replicas
        in_order = method is not None and self.config.eval.dynamic
        segments = segments_of(text.ids, self.config, self.scorer.eos, in_order)
        sharers = 1 if in_order else replicas.count
        done = 0

        def observe(window: ScoredWindow) -> None:
            nonlocal done
            replicas.watchdog.heartbeat()
            done += int((window.positions >= 0).sum()) * replicas.processes
            show(done)

        def share(index: int) -> NDArray[np.float64]:
            """This replica's nats and tokens."""
            own = segments[np.arange(len(segments)) % sharers == replicas.local[index]]
            log_probs = (method or self.scorer.log_probs)(params[index], text.ids, own, [observe])
            scored = log_probs[covered(own, len(text.ids))]
            return np.array([-scored.sum(dtype=np.float64), len(scored)])

        with console.progress(f"Evaluating {text.name}", len(text.ids)) as show:
            return summed_over_replicas(replicas, share)
