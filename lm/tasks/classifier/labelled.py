"""Prepare labelled texts for a classifier."""

import dataclasses
import hashlib
import itertools
import os
import tempfile
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.data.corpus import reading, sources, splits, vocabulary
from lm.data.corpus.files import File
from lm.data.corpus.holdout import ALL_COPIES, is_long, normalised, overlap_error
from lm.data.corpus.prepare import Opened, Reader
from lm.data.corpus.splits import SPLITS, WHOLE, Splits
from lm.data.corpus.store import Corpus, Examples, Size, Writer
from lm.data.text.tokenizer import Ids, Tokenizer
from lm.tasks.classifier import examples
from lm.tasks.classifier.examples import Example, as_line, encode_document
from lm.util.console import note, progress, say, warn
from lm.util.errors import UserError

MAX_CLASSES = 100_000
NO_LABELS = (None, "-1")
"""How data sets hide the labels of a test split."""
TEXTS_PER_BATCH = 4096


class LabelledText(Reader):
    fields = ("text", "label")

    def choice(self, config: Config) -> sources.SplitPatterns:
        return super().choice(config)._replace(assign=examples.assign)

    def recipe(self, config: Config) -> list[Any]:
        return [config.data.model_dump(include={"label_field", "label_pattern", "valid_share"})]

    def check(self, config: Config, prepared: Corpus | None) -> None:
        if config.data.mix:
            raise UserError("data.mix is for a language model; a classifier reads data_root.")
        if prepared and not prepared.classes:
            raise UserError(
                f"{prepared.folder} has no labels. Give --data_root: the labelled text."
            )

    def build(
        self,
        opened: Iterable[Opened],
        config: Config,
        tokenizer: Tokenizer | None,
        folder: Path,
        work: Path,
    ) -> Writer:
        ((name, files, _),) = opened
        return _build(name, files, config, tokenizer, folder, work)


def _read(files: Iterable[File], config: Config, name: str) -> Iterator[Example]:
    with progress(f"Reading {name}", None) as update:
        found = (each for file in files for each in examples.read(file, config))
        for number, example in enumerate(found):
            update(number, f"{number:,} texts")
            yield example


def _training_labels(files: list[File], config: Config) -> tuple[list[str], NDArray[np.int64]]:
    """The classes in order, and each text's number among them."""
    seen: dict[str, int] = {}
    places: dict[str, str] = {}
    labels = []
    place = ""
    has_text = False
    for example in _read(files, config, "train"):
        if example.label is None:
            raise examples.no_label(example, config)
        labels.append(seen.setdefault(example.label, len(seen)))
        places.setdefault(example.label, example.place)
        place = place or example.place
        has_text = has_text or bool(example.text.strip())
        if len(seen) > MAX_CLASSES or (len(seen) == len(labels) == MAX_CLASSES // 10):
            raise UserError(
                f"By {example.place} there are {len(seen):,} classes in {len(labels):,} texts. The "
                f"limit is {MAX_CLASSES:,}, each with several texts. Check --data.label_field."
            )
    if not has_text:
        raise UserError(f"The train split is empty: there is no text in {splits.listing(files)}.")
    examples.refuse_several(places)
    classes = examples.classes_of(dict(zip(seen, np.bincount(labels).tolist(), strict=True)))
    if len(classes) == 1:
        raise UserError(
            f"From {place} on, every training text has the label {classes[0]!r}. A "
            "classifier needs texts of two classes or more."
        )
    numbers = examples.numbers(classes)
    return classes, np.array([numbers[examples.folded(name)] for name in seen])[labels]


def _identity(example: Example) -> bytes | None:
    """The same for all copies of a long text. Short ones, such as "Great!", recur in any honest split."""
    text = example.text.replace("\n", " ").encode()
    return hashlib.sha256(normalised(text)).digest() if is_long(text) else None


def _originals(found: Iterable[Example]) -> NDArray[np.int64]:
    """For each text, the number of its first copy."""
    firsts: dict[bytes | int, int] = {}
    return np.array([firsts.setdefault(_identity(x) or i, i) for i, x in enumerate(found)])


def _check_overlap(files: Splits, config: Config) -> None:
    training = set(map(_identity, _read(files["train"], config, "train"))) - {None}
    for split in filter(files.__contains__, SPLITS[1:]):
        copied = [_identity(x) in training for x in _read(files[split], config, split)]
        if (share := sum(copied) / max(1, len(copied))) > config.data.max_overlap:
            names = (splits.listing(files[x]) for x in (split, "train"))
            raise overlap_error(split, share, *names)


def _held_out(
    labels: NDArray[np.int64], originals: NDArray[np.int64], share: float
) -> NDArray[np.bool_]:
    """`share` of each class, but never all of it. A text takes its copies with it, if there is room
    for them. The seed is fixed, so that runs with different seeds are validated on the same texts."""
    order = np.random.default_rng(0).permutation(len(labels))
    order = order[np.argsort(labels[order], kind="stable")]
    copies = np.bincount(originals)
    chosen = []
    for members in np.split(order, np.cumsum(np.bincount(labels))[:-1]):
        room = min(len(members) - 1, max(1, round(share * len(members))))
        for original in dict.fromkeys(originals[members].tolist()):
            if copies[original] <= room:
                chosen.append(original)
                room -= copies[original]
    held = np.isin(originals, chosen)
    if not held.any() and copies.max() > 1:
        warn(ALL_COPIES)
        return _held_out(labels, np.arange(len(labels)), share)
    if not held.any():
        raise UserError(
            "Each class has one text, so none can be held out for validation. Check "
            "--data.label_field, or give more texts."
        )
    say(f"There is no validation split: {held.sum():,} of {len(held):,} texts are held out.")
    return held


def _add(name: str, writer: Writer, split: str, found: Iterable[Example], config: Config) -> None:
    numbers = examples.numbers(writer.classes)
    size = Size()
    lengths = []
    labels = []

    def texts() -> Iterator[Ids]:
        nonlocal size
        for example in found:
            labels.append(examples.class_number(example, numbers, config))
            yield (ids := encode_document(example.text, writer.tokenizer))
            lengths.append(len(ids))
            size += Size(len(ids), len(example.text.split()) + 1, len(example.text.encode()) + 1)

    each = texts()
    chunks = iter(lambda: list(itertools.islice(each, TEXTS_PER_BATCH)), [])
    writer.add(split, map(np.concatenate, chunks))
    writer.sizes[split] = size
    if not labels:
        raise UserError(f"The {split} split of {name} has no texts.")
    writer.label(split, lengths, labels)


def _build(
    name: str, files: Splits, config: Config, tokenizer: Tokenizer | None, folder: Path, work: Path
) -> Writer:
    files = {"train" if split == WHOLE else split: group for split, group in files.items()}
    if "train" not in files:
        raise UserError(
            f"{name} has no train split. Put 'train' in the name of a file or folder, "
            "or give --data.train=GLOB."
        )
    classes, labels = _training_labels(files["train"], config)
    held = np.zeros(len(labels), bool)
    compares = config.data.max_overlap < 1
    if "valid" not in files:
        texts = _read(files["train"], config, "train")
        originals = _originals(texts) if compares else np.arange(len(labels))
        held = _held_out(labels, originals, config.data.valid_share)
    hidden = set(NO_LABELS) - set(classes)
    if "test" in files and all(x.label in hidden for x in _read(files["test"], config, "test")):
        note(f"{splits.listing(files.pop('test'))}: no labels, so there is no test split.")
    if compares and len(files) > 1:
        _check_overlap(files, config)

    def found(split: str) -> Iterator[Example]:
        if split != "train" and split in files:
            return _read(files[split], config, split)
        chosen = held == (split == "valid")
        return itertools.compress(_read(files["train"], config, split), chosen.tolist())

    def blocks() -> Iterator[str]:
        return reading.in_blocks(as_line(each.text) for each in found("train"))

    if tokenizer is None:
        tokenizer = vocabulary.TrainingText([blocks()], [1], blocks(), config, None, work).tokenizer
    writer = Writer(folder, dataclasses.replace(tokenizer, word_list=""), classes)
    for split in SPLITS:
        if split != "test" or split in files:
            _add(name, writer, split, found(split), config)
    return writer


def from_input(path: str, config: Config, tokenizer: Tokenizer, classes: Sequence[str]) -> Examples:
    """All the labelled texts of a file, folder or archive, whatever splits it names."""
    path = os.path.expanduser(path)
    if not os.path.exists(path):
        raise UserError(f"--input {path} is no file or folder. {examples.FORMS}")
    choice = sources.SplitPatterns(assign=examples.assign)
    texts = []
    labels = []
    numbers = examples.numbers(classes)
    with tempfile.TemporaryDirectory() as work:
        files = sources.opened(sources.find(path, choice), choice, Path(work))
        for example in _read(itertools.chain(*files.values()), config, path):
            labels.append(examples.class_number(example, numbers, config))
            texts.append(encode_document(example.text, tokenizer))
    if not texts:
        raise UserError(f"{path} is empty: there is nothing to evaluate.")
    return Examples(np.concatenate(texts), np.cumsum(list(map(len, texts))), np.array(labels))
