"""`data.mix`: several sources as one corpus, in which each has its share of the training tokens.

The mixture is written out once. So training reads it as any other corpus: it resumes exactly, and is
the same on any number of replicas.
"""

import glob
import itertools
import math
import os
import posixpath
from collections.abc import Iterator, Sequence
from pathlib import Path

import numpy as np

from lm.config import Config
from lm.data.corpus import vocabulary
from lm.data.corpus.splits import SPLITS
from lm.data.corpus.store import ID_TYPE, MixSource, Size, Writer
from lm.data.corpus.texts import Texts
from lm.data.corpus.vocabulary import TextEncoder
from lm.data.text import pieces
from lm.data.text.tokenizer import Ids, Tokenizer
from lm.util.console import say
from lm.util.errors import UserError

RUN_TOKENS, MIN_RUNS = 1024, 400
"""Sources take turns in runs of about so many tokens, or of fewer in a short text."""
MAX_GROWTH, ALWAYS_ALLOWED = 20, 1 << 28
"""An epoch may be so many times as long as the sources together, or else have so many tokens."""
RUNS_PER_CHUNK = 2048


def located(name: str, data_root: str | None) -> str:
    """A source lies within data_root if it is there, and is otherwise a path or URL of its own."""
    name = os.path.expanduser(name)
    if not data_root or "://" in name or os.path.isabs(name):
        return name
    inside = posixpath.join(data_root, name)
    if "://" in data_root:
        return name if os.path.exists(name) else inside
    return inside if os.path.exists(inside) or glob.glob(inside) else name


def _sample(texts: Sequence[Texts], shares: Sequence[float]) -> Iterator[str]:
    """Lines from which to learn pieces. Their characters are in the mix's proportions."""
    most = pieces.SAMPLE_CHARACTERS
    samples = [
        pieces.sample(
            each.blocks("train"), math.ceil(share * most) + pieces.MAX_SENTENCE_LENGTH * 10
        )
        for each, share in zip(texts, shares, strict=True)
    ]
    total = min(most, max(sum(map(len, x)) / s for x, s in zip(samples, shares, strict=True)))
    for sentences, share in zip(samples, shares, strict=True):
        left = share * total
        for sentence in itertools.cycle(sentences):
            yield f"{sentence}\n"
            if (left := left - len(sentence)) <= 0:
                break


def _quotas(
    texts: Sequence[Texts], sizes: Sequence[int], shares: Sequence[float], config: Config
) -> list[int]:
    """Each source's tokens in an epoch, which is just long enough to hold all of each."""
    lengths = [size / share for size, share in zip(sizes, shares, strict=True)]
    total = max(lengths)
    limit = max(MAX_GROWTH * sum(sizes), ALWAYS_ALLOWED)
    if total > limit:
        total = config.data.max_train_tokens or total
    if total > limit:
        raise UserError(
            f"To read all of {texts[lengths.index(max(lengths))].name} at its share of data.mix, an epoch "
            f"would need {max(lengths):,.0f} tokens, and the limit is {limit:,}. Raise its "
            "share, or read only its start: --data.max_train_tokens sets the epoch's length."
        )
    return [max(1, round(share * total)) for share in shares]


def _edges(ids: Ids, quota: int, length: int, eos: int) -> list[int]:
    """Where the runs of `quota` tokens begin and end: at a line's end if one is near. The ids repeat."""
    edges = [0]
    while edges[-1] < quota:
        near = edges[-1] + length + np.arange(RUN_TOKENS)
        edges.append(min(quota, int(near[np.argmax(ids[(near - 1) % len(ids)] == eos)])))
    return edges


def _interleaved(all_ids: Sequence[Ids], quotas: Sequence[int], eos: int) -> Iterator[Ids]:
    """Each source's runs are spread evenly over the epoch, but at no fixed stride: rows that lay a
    multiple of that apart would all read the same source at once."""
    random = np.random.default_rng(0)
    runs = []
    length = max(1, min(RUN_TOKENS, sum(quotas) // MIN_RUNS))
    for source, (ids, quota) in enumerate(zip(all_ids, quotas, strict=True)):
        for start, stop in itertools.pairwise(_edges(ids, quota, length, eos)):
            runs.append((random.uniform(start, stop) / quota, source, start, stop))
    runs.sort()
    for first in range(0, len(runs), RUNS_PER_CHUNK):
        some = runs[first : first + RUNS_PER_CHUNK]
        yield np.concatenate([all_ids[i][np.arange(a, b) % len(all_ids[i])] for _, i, a, b in some])


def _spooled(chunks: Iterator[Ids], path: Path) -> Ids:
    with path.open("wb") as out:
        out.writelines(chunk.astype(ID_TYPE).data for chunk in chunks)
    return np.memmap(path, ID_TYPE, "r").view(np.ndarray)


def build(
    texts: Sequence[Texts], config: Config, tokenizer: Tokenizer | None, folder: Path, work: Path
) -> Writer:
    weights = list((config.data.mix or {}).values())
    shares = [weight / sum(weights) for weight in weights]
    blocks = [each.blocks("train") for each in texts]
    sample = _sample(texts, shares)
    trained = vocabulary.TrainingText(blocks, shares, sample, config, tokenizer, work)
    all_ids = [_spooled(trained.ids(i), work / f"source-{i}") for i in range(len(texts))]
    sizes = [{"train": size} for size in trained.sizes]
    quotas = _quotas(texts, list(map(len, all_ids)), shares, config)
    writer = Writer(folder, trained.tokenizer, seen_once=trained.seen_once)
    total = Size()
    writer.add("train", _interleaved(all_ids, quotas, trained.tokenizer.eos))
    for each, own, quota, share in zip(texts, trained.sizes, quotas, shares, strict=True):
        total += own.scaled_to(quota)
        say(
            f"{each.name}: {share:.1%} of the tokens, read {quota / own.tokens:,.2f} times an epoch"
        )
    writer.sizes["train"] = total

    def held_out(split: str) -> Iterator[Ids]:
        for each, own in zip(texts, sizes, strict=True):
            if split in each.splits:
                yield from (encoder := TextEncoder(trained.tokenizer))(each.blocks(split))
                own[split] = encoder.size

    for split in SPLITS[1:]:
        if any(split in each.splits for each in texts):
            writer.add(split, held_out(split))
            writer.sizes[split] = sum((own.get(split, Size()) for own in sizes), Size())
    writer.mixed(list(map(MixSource, [each.name for each in texts], shares, sizes)))
    return writer
