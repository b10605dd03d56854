"""OpenSeq2Seq's processed_data_folder, read as it is into a prepared corpus in the data folder."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np

from lm.data.corpus import reading
from lm.data.corpus.reuse import cached
from lm.data.corpus.splits import SPLITS
from lm.data.corpus.store import Corpus, Size, Writer
from lm.data.text.tokenizer import EOS, OPENSEQ2SEQ_REPLACEMENTS, UNK, Ids, Tokenizer
from lm.places import data_folder
from lm.storage import digest
from lm.util.errors import UserError

REPLACEMENTS = OPENSEQ2SEQ_REPLACEMENTS
FIELDS = ("text",)
"""All that such a folder holds."""


def is_openseq2seq(folder: str | Path | None) -> bool:
    names = "vocab.txt", "train.ids"
    return folder is not None and all(Path(folder, name).is_file() for name in names)


def read_vocabulary(folder: Path) -> list[str]:
    """`<unk>` may be listed twice. Our tokenizer then uses the later id, as OpenSeq2Seq does."""
    path = folder / "vocab.txt"
    words = []
    with path.open("rb") as stream:
        lines = reading.in_lines(reading.decoded(stream, str(path), "utf-8"))
        for number, line in enumerate(lines, 1):
            fields = line.split("\t")
            if len(fields) == 3 and fields[0] == str(number - 1):
                words.append(fields[1])
            elif line.strip() not in (
                "",
                str(len(words)),
            ):  # The size, on the last line, is optional.
                raise UserError(f"{path}, line {number}: expected id, word and count between tabs.")
    return words + [special for special in (UNK, EOS) if special not in words]


def _ids(path: Path, word_bytes: Ids, sizes: list[Size]) -> Iterator[Ids]:
    with path.open("rb") as stream:
        for block in reading.in_blocks(reading.decoded(stream, str(path), "utf-8")):
            try:
                ids = np.array(block.split(), np.uint32)
                sizes.append(Size(len(ids), len(ids), int(word_bytes[ids].sum())))
            except (ValueError, IndexError, OverflowError):
                raise UserError(
                    f"{path} holds something other than ids of its vocab.txt."
                ) from None
            yield ids
    if not any(size.tokens for size in sizes):
        raise UserError(
            f"{path} is empty. Prepare the text again in a new --processed_data_folder."
        )


def converted(folder: Path) -> Corpus:
    paths = {split: path for split in SPLITS if (path := folder / f"{split}.ids").exists()}
    if "valid" not in paths:
        raise UserError(f"{folder} has no valid.ids. Copy the processed folder whole.")

    def build(target: Path, _work: Path) -> Writer:
        words = read_vocabulary(folder)
        writer = Writer(target, Tokenizer("word", words, REPLACEMENTS))
        word_bytes = np.array([1 + len(word.encode()) * (word != EOS) for word in words])
        for split, path in paths.items():
            sizes: list[Size] = []
            writer.add(split, _ids(path, word_bytes, sizes))
            writer.sizes[split] = sum(sizes, Size())
        return writer

    stats = (path.stat() for path in (folder / "vocab.txt", *paths.values()))
    stamps = [(x.st_size, x.st_mtime_ns) for x in stats]
    name = f"openseq2seq-{digest(folder.resolve())}"
    return cached(data_folder() / "prepared" / name, stamps, build)
