"""A prepared corpus on disk: corpus.json, the tokenizer, token counts, and ids for each split."""

import hashlib
from collections.abc import Iterable
from dataclasses import asdict, dataclass
from functools import cached_property
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from lm.errors import UserError
from lm.storage import digest, read_json, write_json
from lm.text.tokenizer import Ids, Tokenizer

FORMAT = 1
ID_TYPE = np.dtype("<u4")
MANIFEST = "corpus.json"
SAMPLE_TOKENS = 100_000


@dataclass
class Size:
    """How much text there is, in three units. A line's end counts as a word and as a byte."""

    tokens: int = 0
    words: int = 0
    bytes: int = 0

    def add(self, block: str, tokens: int, tokenizer: Tokenizer) -> None:
        self.tokens += tokens
        self.words += tokens if tokenizer.kind == "word" else len(block.split()) + block.count("\n")
        self.bytes += len(block.encode())


def _describe(
    folder: Path,
    tokenizer: Tokenizer,
    counts: NDArray[np.int64],
    origin: str,
    sizes: dict[str, Size],
    checksums: dict[str, str],
) -> None:
    tokenizer.save(folder)
    (folder / "counts.bin").write_bytes(counts.data)
    plain_sizes = {split: asdict(size) for split, size in sizes.items()}
    manifest = {"origin": origin, "sizes": plain_sizes, "checksums": checksums}
    write_json(folder / MANIFEST, FORMAT, manifest)


class Corpus:
    """Opens a prepared folder. It pickles as its path."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        manifest = read_json(folder / MANIFEST, FORMAT)
        self.origin = manifest["origin"]
        self.sizes = {split: Size(**size) for split, size in manifest["sizes"].items()}
        self.checksums: dict[str, str] = manifest["checksums"]
        # Mapped now, so that a running job keeps its ids if the folder is prepared anew.
        self._ids = {split: self._map(split) for split in self.sizes}

    def __reduce__(self) -> tuple[type, tuple[Path]]:
        return Corpus, (self.folder,)

    def _map(self, split: str) -> Ids:
        path = self.folder / f"{split}.bin"
        if not path.exists() or path.stat().st_size != self.sizes[split].tokens * ID_TYPE.itemsize:
            raise UserError(f"{path} is missing or cut off. Delete {self.folder} and run again.")
        return np.memmap(path, ID_TYPE, mode="r").view(np.ndarray)

    def ids(self, split: str) -> Ids:
        if split not in self._ids:
            raise UserError(f"The corpus has no {split} split. Use --input=FILE for other text.")
        return self._ids[split]

    @cached_property
    def tokenizer(self) -> Tokenizer:
        return Tokenizer.load(self.folder)

    @cached_property
    def counts(self) -> NDArray[np.int64]:
        """How often each id occurs in the training split."""
        return np.fromfile(self.folder / "counts.bin", "<i8")

    @property
    def fingerprint(self) -> str:
        """Follows the content alone, not where or how it was stored."""
        return digest(self.checksums)

    def copy_for_evaluation(self, folder: Path) -> None:
        """Fill `folder` with this corpus, but of the training split only the start."""
        sizes = {**self.sizes, "train": Size(min(SAMPLE_TOKENS, self.sizes["train"].tokens))}
        for split, size in sizes.items():
            (folder / f"{split}.bin").write_bytes(self.ids(split)[: size.tokens].data)
        _describe(folder, self.tokenizer, self.counts, self.origin, sizes, self.checksums)

    def summary(self) -> dict[str, int]:
        tokens = {
            split: self.sizes.get(split, Size()).tokens for split in ("train", "valid", "test")
        }
        return {"vocab_size": len(self.counts)} | {f"{k}_tokens": n for k, n in tokens.items()}


class Writer:
    """Fills an empty folder: `add` each split, then `finish`."""

    def __init__(self, folder: Path, tokenizer: Tokenizer) -> None:
        self.folder = folder
        self.tokenizer = tokenizer
        self.sizes: dict[str, Size] = {}
        self.checksums = {"tokenizer": tokenizer.fingerprint}
        self.counts = np.zeros(len(tokenizer), "<i8")

    def add(self, split: str, chunks: Iterable[Ids], size: Size) -> None:
        checksum = hashlib.sha256()
        with (self.folder / f"{split}.bin").open("wb") as out:
            for chunk in chunks:
                stored = chunk.astype(ID_TYPE).data
                out.write(stored)
                checksum.update(stored)
                if split == "train":
                    self.counts += np.bincount(chunk, minlength=len(self.counts))
        self.sizes[split] = size
        self.checksums[split] = checksum.hexdigest()

    def finish(self, origin: str) -> None:
        _describe(self.folder, self.tokenizer, self.counts, origin, self.sizes, self.checksums)
