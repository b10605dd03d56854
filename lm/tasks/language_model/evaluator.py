"""Evaluation: every token of a text is scored once, and the replicas share the work."""

from collections.abc import Callable, Iterable, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm import console
from lm.config import Config
from lm.data.corpus.cutting import Cutter
from lm.data.corpus.store import Corpus, Size
from lm.data.text import coverage
from lm.data.text.tokenizer import UNK, Ids, Tokenizer
from lm.errors import UserError
from lm.inference.measures import PerToken, measures
from lm.inference.segments import Segments, covered, segments_of
from lm.model.spec import ModelSpec
from lm.parallel.replicas import Replicas, summed_over_replicas
from lm.tasks.language_model.scorer import Observer, Scorer, Window
from lm.tensors import Params

Method = Callable[[Params, Ids, Segments, Sequence[Observer]], NDArray[np.floating]]


class Text(NamedTuple):
    name: str
    ids: Ids
    size: Size
    tokenizer: Tokenizer
    behind_unk: Sequence[str] | None
    """The token behind each <unk> of the ids, unless the corpus has no record of them."""
    sources: tuple[tuple[float, "Text"], ...] = ()
    """Of a mix's split: each source's share, and its own part of the text."""

    def part(self, name: str, start: int, size: Size) -> "Text":
        ids, unk = self.ids[start : start + size.tokens], self.tokenizer.index[UNK]
        before, count = (int((x == unk).sum()) for x in (self.ids[:start], ids))
        if self.behind_unk is None:
            return Text(name, ids, size, self.tokenizer, None if count else [])
        return Text(name, ids, size, self.tokenizer, self.behind_unk[before : before + count])

    def start(self, tokens: int | None) -> "Text":
        """Of a mix, the start of each source."""
        if self.sources:
            return _mixed(self.name, [(share, x.start(tokens)) for share, x in self.sources])
        return self.part(self.name, 0, self.size.scaled_to(len(self.ids[:tokens])))

    def as_read(self) -> str | None:
        """After the tokenizer's rules, and with its unknown words, if they were recorded."""
        if self.behind_unk is None:
            return None
        tokens = np.array(self.tokenizer.tokens, object)[self.ids]
        tokens[self.ids == self.tokenizer.index[UNK]] = self.behind_unk
        return self.tokenizer.join(tokens)


def _mixed(name: str, sources: Sequence[tuple[float, Text]]) -> Text:
    texts = [text for _, text in sources]
    ids = np.concatenate([x.ids for x in texts])
    size = sum((x.size for x in texts), Size())
    is_recorded = all(x.behind_unk is not None for x in texts)
    behind_unk = [token for x in texts for token in x.behind_unk or ()] if is_recorded else None
    return Text(name, ids, size, texts[0].tokenizer, behind_unk, tuple(sources))


def split_text(corpus: Corpus, split: str, config: Config) -> Text:
    ids, sources, start = corpus.ids(split), [], 0
    text = Text(split, ids, corpus.sizes[split], corpus.tokenizer, corpus.behind_unk(split))
    for name, share, sizes in corpus.sources:
        if size := sizes.get(split):
            sources.append((share, text.part(name, start, size)))
            start += size.tokens
    text = _mixed(split, sources) if sources else text
    return text.start(config.data.max_valid_tokens if split == "valid" else None)


def file_text(name: str, blocks: Iterable[str], tokenizer: Tokenizer) -> Text:
    cutter = Cutter(tokenizer)
    if not (chunks := list(cutter(blocks))):
        raise UserError(f"{name} is empty: there is nothing to evaluate.")
    return Text(name, np.concatenate(chunks), cutter.size, tokenizer, cutter.size.behind_unk)


def text_to_evaluate(
    corpus: Corpus, config: Config, split: str, file: str | Path | None, blocks: Iterable[str]
) -> Text:
    """`blocks` are the file's, if there is one."""
    text = (
        file_text(str(file), blocks, corpus.tokenizer)
        if file
        else split_text(corpus, split, config)
    )
    coverage.warn_if_unknown(
        corpus.tokenizer, np.bincount(text.ids), str(file or f"the {split} split")
    )
    if text.behind_unk is None:
        console.note(
            f"The {split} split was stored without the words that became {UNK}, so the figures that "
            "need them are null. To get those, give its text as --input."
        )
    return text


class Evaluator:
    def __init__(self, config: Config, spec: ModelSpec, eos: int, replicas: Replicas) -> None:
        self.config, self.replicas = config, replicas
        self.scorer = Scorer(config, spec, eos, replicas.devices[0])

    def evaluate(
        self, params: Sequence[Params], text: Text, method: Method | None = None
    ) -> dict[str, Any]:
        """`params` are on each local device. `method` replaces the model's plain log-probabilities.

        A mix's sources count by their shares of training, whatever the lengths of their texts."""
        shares, texts = zip(*text.sources or [(1.0, text)], strict=True)
        nats, tokens = np.array([self._totals(params, each, method) for each in texts]).T
        means = [
            PerToken.of(own, x.size, x.behind_unk, x.tokenizer)
            for x, own in zip(texts, nats, strict=True)
        ]
        mean = PerToken(*np.average(means, 0, shares).tolist())
        result = measures(text.name, round(tokens.sum()), mean)
        losses = {x.name: own for x, own in zip(texts, (nats / tokens).tolist(), strict=True)}
        return result | ({"sources": losses} if text.sources else {})

    def _totals(
        self, params: Sequence[Params], text: Text, method: Method | None
    ) -> NDArray[np.float64]:
        """The text's nats and tokens."""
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

        def share(index: int) -> NDArray[np.float64]:
            """This replica's nats and tokens."""
            own = segments[np.arange(len(segments)) % sharers == replicas.local[index]]
            log_probs = (method or self.scorer.log_probs)(params[index], text.ids, own, [observe])
            scored = log_probs[covered(own, len(text.ids))]
            return np.array([-scored.sum(dtype=np.float64), len(scored)])

        with console.progress(f"Evaluating {text.name}", len(text.ids)) as show:
            return summed_over_replicas(replicas, share)
