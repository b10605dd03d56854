"""A prepared corpus on disk: corpus.json, the tokenizer, token counts, and ids for each split.

Each file is checked when it is first used, so damage stops only the work that needs that file.
"""

import hashlib
import shutil
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from lm.data.text.tokenizer import INHERITED_FILTERS, PIECE_MODEL, UNK, WORD_LIST, Ids, Tokenizer
from lm.storage import (
    checksum_matches,
    digest,
    read_json,
    sha256,
    with_checksum,
    write_json,
    write_text,
)
from lm.util.errors import Damaged, UserError

FORMAT = 4
"""Format 2 adds labels, 3 a mix's sources, and 4 the held-out splits' unknown words."""
ID_TYPE = np.dtype("<u4")
MANIFEST, COUNTS = "corpus.json", "counts.bin"
GIVEN = "corpus-given-"
"""How the folder's name begins if the text came from a program, and so cannot be read again."""
SAMPLE_TOKENS = 100_000
PREPARE_AGAIN = "Give --data_root, and it is prepared again."


@dataclass(frozen=True)
class Size:
    """How much text there is, in three units. A line's end counts as a word and as a byte."""

    tokens: int = 0
    words: int = 0
    bytes: int = 0
    oov_tokens: tuple[str, ...] = field(default=(), repr=False, compare=False)
    """Of held-out text that is being cut: the token behind each <unk> of its ids."""

    def __add__(self, other: "Size") -> "Size":
        return Size(
            self.tokens + other.tokens,
            self.words + other.words,
            self.bytes + other.bytes,
            self.oov_tokens + other.oov_tokens,
        )

    def scaled_to(self, tokens: int) -> "Size":
        """Of so many tokens of a text like this one."""
        share = tokens / self.tokens
        return Size(tokens, round(self.words * share), round(self.bytes * share))


class MixSource(NamedTuple):
    """One source of a mix. In a held-out split, each one's text follows the one before."""

    name: str
    share: float
    sizes: dict[str, Size]
    """Of its own splits, each read once."""


class Examples(NamedTuple):
    """Labelled texts. Each one's ids end with an end of line."""

    ids: Ids
    ends: NDArray[np.int64]
    labels: NDArray[np.int64]
    """Indices into the corpus's classes."""

    def text(self, number: int) -> Ids:
        return self.ids[self.ends[number - 1] if number else 0 : self.ends[number]]

    def texts(self) -> list[Ids]:
        return np.split(self.ids, self.ends[:-1])[: len(self.ends)]


def _labels_file(split: str) -> str:
    """For each text, two int64: where its ids end, and its label."""
    return f"{split}-labels.bin"


def _unknown_file(split: str) -> str:
    """A line for each <unk> of a held-out split, with the token behind it."""
    return f"{split}-unknown.txt"


def _stored(sizes: dict[str, Size]) -> dict[str, Any]:
    return {k: {"tokens": x.tokens, "words": x.words, "bytes": x.bytes} for k, x in sizes.items()}


def _sizes(stored: dict[str, Any]) -> dict[str, Size]:
    return {split: Size(**size) for split, size in stored.items()}


def _describe(
    folder: Path,
    tokenizer: Tokenizer,
    counts: NDArray[np.int64],
    origin: str,
    sizes: dict[str, Size],
    checksums: dict[str, str],
    classes: Sequence[str],
    sources: Sequence[MixSource],
    seen_once: int | None,
    more_files: Iterable[str] = (),
) -> None:
    tokenizer.save(folder)
    (folder / COUNTS).write_bytes(counts.data)
    names = [COUNTS, PIECE_MODEL, WORD_LIST, INHERITED_FILTERS]
    names += [*map(_unknown_file, sizes), *more_files]
    paths = (folder / name for name in names)
    manifest: dict[str, Any] = {
        "origin": origin,
        "sizes": _stored(sizes),
        "checksums": checksums,
        "seen_once": seen_once,
        "files": {path.name: sha256(path) for path in paths if path.exists()},
    }
    if classes:
        manifest["classes"] = list(classes)
    if sources:
        manifest["sources"] = [[*x[:2], _stored(x.sizes)] for x in sources]
    write_json(folder / MANIFEST, FORMAT, with_checksum(manifest))


class Corpus:
    """Opens a prepared folder. It pickles as its path."""

    def __init__(self, folder: Path, remedy: str = PREPARE_AGAIN) -> None:
        """`remedy` is the advice to give if a file is damaged."""
        self.folder = folder
        self.remedy = remedy
        with self._reading(MANIFEST):
            manifest = read_json(folder / MANIFEST, FORMAT)
            self._require(checksum_matches(manifest))
            self._require({"tokenizer", "train"} <= set(manifest["checksums"]))
            self.origin = manifest["origin"]
            self.sizes = _sizes(manifest["sizes"])
            self.checksums: dict[str, str] = manifest["checksums"]
            """Of the content: the tokenizer, and each whole split."""
            self.classes: list[str] = manifest.get("classes", [])
            """Empty unless the texts have labels."""
            sources = manifest.get("sources", [])
            self.sources = [MixSource(name, share, _sizes(sizes)) for name, share, sizes in sources]
            """Empty unless it is a mix."""
            self._seen_once: int | None = manifest.get("seen_once")
            self._files: dict[str, str] = manifest.get("files", {})
            """Checksums of the files that those do not cover. Not every corpus has them."""
        self._ids: dict[str, Ids] = {}

    def __reduce__(self) -> tuple[type, tuple[Path, str]]:
        return Corpus, (self.folder, self.remedy)

    @contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        path = self.folder / name
        try:
            yield
        except (
            Damaged,
            FileNotFoundError,
            ValueError,
            KeyError,
            TypeError,
            AttributeError,
            RuntimeError,
        ):
            state = "damaged or cut off" if path.exists() else "missing"
            raise Damaged(f"{path} is {state}. {self.remedy}") from None

    @staticmethod
    def _require(condition: object) -> None:
        if not condition:
            raise ValueError

    def _check_file(self, name: str) -> None:
        self._require(name not in self._files or self._files[name] == sha256(self.folder / name))

    def ids(self, split: str) -> Ids:
        """Memory-mapped, so a running job keeps them if the folder is prepared anew."""
        if split not in self.sizes:
            raise UserError(f"The corpus has no {split} split. Use --input=FILE for other text.")
        if split not in self._ids:
            only_the_start = not self.sizes[split].bytes  # See `copy_for_evaluation`.
            counts = self.counts if only_the_start else None
            with self._reading(name := f"{split}.bin"):
                ids = np.memmap(self.folder / name, ID_TYPE, mode="r").view(np.ndarray)
                self._require(len(ids) == self.sizes[split].tokens)
                if counts is None:
                    self._require(sha256(self.folder / name) == self.checksums[split])
                else:
                    self._check_file(name)
                    self._require(ids.max() < len(counts))
                    self._require((np.bincount(ids, minlength=len(counts)) <= counts).all())
            self._ids[split] = ids
        return self._ids[split]

    def oov_tokens(self, split: str) -> list[str] | None:
        """The token behind each <unk> of a held-out split; None if that was not recorded."""
        if (name := _unknown_file(split)) in self._files:
            with self._reading(name):
                self._check_file(name)
                return (self.folder / name).read_bytes().decode().split("\n")[:-1]
        count = int((self.ids(split) == self.tokenizer.index[UNK]).sum())
        if not count or self.tokenizer.has_byte_fallback or self._is_wikitext(split):
            return [UNK] * count
        return None

    def _is_wikitext(self, split: str) -> bool:
        """Whether the ids give back a published split byte for byte, so that each <unk> is literal."""
        from lm.data.corpus.wikitext import TEXT_SHA256

        lines = self.tokenizer.decode(self.ids(split).tolist()).split("\n")[:-1]
        text = "".join(f" {line} \n" if line else " \n" for line in lines).encode()
        published = {x for splits in TEXT_SHA256.values() for x in splits.values()}
        is_as_long = len(text) == self.sizes[split].bytes
        return is_as_long and hashlib.sha256(text).hexdigest() in published

    def copy_oov_tokens(self, same: "Corpus") -> None:
        """Copy those that it lacks from a later preparation of the same text."""
        names = {_unknown_file(x) for x, size in same.sizes.items() if self.sizes.get(x) == size}
        if not (gained := {x: same._files[x] for x in (names & {*same._files}) - {*self._files}}):
            return
        for name in gained:
            write_text(self.folder / name, (same.folder / name).read_bytes().decode())
        self._files |= gained
        manifest = read_json(self.folder / MANIFEST, FORMAT) | {"files": self._files}
        manifest.pop("seal", None)
        write_json(self.folder / MANIFEST, FORMAT, with_checksum(manifest))

    def examples(self, split: str) -> Examples:
        ids = self.ids(split)
        with self._reading(name := _labels_file(split)):
            self._require(sha256(self.folder / name) == self.checksums[name])
            return Examples(ids, *np.fromfile(self.folder / name, "<i8").reshape(-1, 2).T)

    @cached_property
    def tokenizer(self) -> Tokenizer:
        for name in (PIECE_MODEL, WORD_LIST, INHERITED_FILTERS):
            with self._reading(name):
                self._check_file(name)
        with self._reading("tokenizer.json"):
            tokenizer = Tokenizer.load(self.folder)
            self._require(tokenizer.fingerprint == self.checksums["tokenizer"])
        with self._reading(PIECE_MODEL):
            self._require(tokenizer.has_its_pieces())
        return tokenizer

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """How often each id occurs in the training split."""
        words = len(self.tokenizer)
        with self._reading(COUNTS):
            self._check_file(COUNTS)
            counts = np.fromfile(self.folder / COUNTS, "<i8")
            self._require(len(counts) == words and counts.sum() >= self.sizes["train"].tokens)
        return counts

    @property
    def seen_once(self) -> int:
        """How many of the vocabulary's tokens occurred only once in the text that it was learnt from."""
        return int((self.counts == 1).sum()) if self._seen_once is None else self._seen_once

    def inherit(self, base: Tokenizer, seen_once: int) -> None:
        """From the model whose tokenizer it has: one that goes on from there has seen its words too.
        This stays out of the prepared folder, which other models may share."""
        self._seen_once = seen_once
        if not self.classes:
            words = {*self.tokenizer.word_list.split(), *base.word_list.split()}
            word_list = "".join(f"{x}\n" for x in sorted(words))
            self.tokenizer = replace(
                self.tokenizer, word_list=word_list, inherited_filters=base.filters
            )

    def checked(self) -> "Corpus":
        """Itself, once every file has been found intact."""
        for split in self.sizes:
            self.examples(split) if self.classes else self.ids(split)
            with self._reading(name := _unknown_file(split)):
                self._check_file(name)
        _ = self.counts
        return self

    @staticmethod
    def if_intact(folder: Path) -> "Corpus | None":
        with suppress(Damaged):
            return Corpus(folder).checked()
        return None

    @property
    def fingerprint(self) -> str:
        """Follows the content alone, not where or how it was stored."""
        return digest(self.checksums)

    def copy_for_evaluation(self, folder: Path) -> None:
        """Fill `folder` with this corpus, but of the training split only the start."""
        sizes = {**self.sizes, "train": Size(min(SAMPLE_TOKENS, self.sizes["train"].tokens))}
        for split, size in sizes.items():
            (folder / f"{split}.bin").write_bytes(self.ids(split)[: size.tokens].data)
            if self.classes:
                shutil.copyfile(self.folder / _labels_file(split), folder / _labels_file(split))
            if (name := _unknown_file(split)) in self._files:
                shutil.copyfile(self.folder / name, folder / name)
        facts = self.origin, sizes, self.checksums, self.classes, self.sources, self._seen_once
        _describe(folder, self.tokenizer, self.counts, *facts, ["train.bin"])

    def summary(self) -> dict[str, Any]:
        tokens = {x: self.sizes.get(x, Size()).tokens for x in ("train", "valid", "test")}
        facts: dict[str, Any] = {"vocab_size": len(self.counts)}
        facts |= {f"{split}_tokens": count for split, count in tokens.items()}
        if self.classes:
            facts["classes"] = len(self.classes)
            facts |= {f"{split}_examples": len(self.examples(split).ends) for split in self.sizes}
        if self.sources:
            facts["sources"] = {
                name: {"share": share} | {f"{k}_tokens": size.tokens for k, size in sizes.items()}
                for name, share, sizes in self.sources
            }
        return facts


class Writer:
    """Fills an empty folder: `add` each split and enter it in `sizes`, then `finish`."""

    def __init__(
        self,
        folder: Path,
        tokenizer: Tokenizer,
        classes: Sequence[str] = (),
        seen_once: int | None = None,
    ) -> None:
        self.folder = folder
        self.classes = classes
        self.tokenizer = tokenizer
        self.sizes: dict[str, Size] = {}
        self.checksums = {"tokenizer": tokenizer.fingerprint}
        if classes:
            self.checksums["classes"] = digest(list(classes))
        self.counts = np.zeros(len(tokenizer), "<i8")
        self.sources: Sequence[MixSource] = ()
        self._seen_once = seen_once

    def add(self, split: str, chunks: Iterable[Ids], counts: Ids | None = None) -> None:
        """The training split's ids are counted here, unless their `counts` are given."""
        if counts is not None:
            self.counts += counts
        checksum = hashlib.sha256()
        with (self.folder / f"{split}.bin").open("wb") as out:
            for chunk in chunks:
                stored = chunk.astype(ID_TYPE).data
                out.write(stored)
                checksum.update(stored)
                if split == "train" and counts is None:
                    self.counts += np.bincount(chunk, minlength=len(self.counts))
        self.checksums[split] = checksum.hexdigest()

    def label(self, split: str, lengths: Sequence[int], labels: Sequence[int]) -> None:
        """Say how many of the split's ids each text has, and its class."""
        path = self.folder / _labels_file(split)
        path.write_bytes(np.stack([np.cumsum(lengths), labels], 1).astype("<i8").tobytes())
        self.checksums[path.name] = sha256(path)

    def mixed(self, sources: Sequence[MixSource]) -> None:
        self.sources = sources
        self.checksums["sources"] = digest([[x.share, _stored(x.sizes)] for x in sources])

    def finish(self, origin: str) -> None:
        for split, size in self.sizes.items():
            if lines := "".join(f"{token}\n" for token in size.oov_tokens):
                write_text(self.folder / _unknown_file(split), lines)
        facts = origin, self.sizes, self.checksums, self.classes, self.sources, self._seen_once
        _describe(self.folder, self.tokenizer, self.counts, *facts)
