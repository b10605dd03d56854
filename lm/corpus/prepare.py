"""Turn a source into a prepared corpus, once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.config import Config
from lm.console import progress, say
from lm.corpus import holdout, reading, sources, vocabulary
from lm.corpus.store import MANIFEST, Corpus, Size, Writer
from lm.errors import UserError
from lm.places import data_folder
from lm.storage import atomic_folder, digest
from lm.text.tokenizer import Ids, Tokenizer, composed


def cached(folder: Path, origin: Any, build: Callable[[Path], Writer]) -> Corpus:
    """The corpus in `folder`, built first unless it came from the same `origin`.

    The lock lies beside the folder, so one process for each file system builds while others wait.
    """
    origin = digest(origin)

    def current() -> Corpus | None:
        corpus = Corpus(folder) if (folder / MANIFEST).exists() else None
        return corpus if corpus and corpus.origin == origin else None

    if corpus := current():
        return corpus
    folder.parent.mkdir(parents=True, exist_ok=True)
    lock = FileLock(folder.with_suffix(".lock"))
    try:
        lock.acquire(timeout=0)
    except Timeout:
        say(f"Waiting for another process to prepare {folder}")
        lock.acquire()
    try:
        if not current():
            with atomic_folder(folder) as partial:
                build(partial).finish(origin)
        return Corpus(folder)
    finally:
        lock.release()


def encode(blocks: Iterable[str], tokenizer: Tokenizer, size: Size) -> Iterator[Ids]:
    """Each block's ids; `size` grows as they are taken."""
    for block in blocks:
        ids = tokenizer.encode(block)
        size.add(block, len(ids), tokenizer)
        yield ids


def _build(
    source: sources.Source, config: Config, tokenizer: Tokenizer | None, folder: Path, work: Path
) -> Writer:
    files = sources.opened(source, config.data, work)
    encoding, field = config.encoding, config.data.text_field
    if sources.WHOLE in files:
        whole = reading.read_blocks(files[sources.WHOLE], encoding, field)
        lossless = (tokenizer or config.tokenizer).kind == "sentencepiece"
        files = holdout.split_text(whole if lossless else map(composed, whole), work)
        encoding = "utf-8"

    def blocks(split: str) -> Iterator[str]:
        characters, blank = 0, True
        with progress(f"Reading {split}", None) as update:
            for block in reading.read_blocks(files[split], encoding, field):
                yield block
                characters += len(block)
                blank = blank and block.isspace()
                update(characters // 10**6, f"{characters / 1e6:,.0f} million characters")
        if blank:
            raise UserError(
                f"The {split} split of {source.location} is empty. Give it some text; a single "
                "file needs enough to spare a twentieth each for validation and test."
            )

    if tokenizer is None:
        draft = vocabulary.draft(config.tokenizer, config.encoding, blocks("train"))
        tally = vocabulary.Tally(draft, blocks("train"), work / "provisional")
        writer = Writer(folder, tally.tokenizer(config.tokenizer))
        writer.add("train", tally.final_ids(writer.tokenizer), tally.size)
    else:
        writer = Writer(folder, tokenizer)
    for split in files:
        if split not in writer.sizes:
            size = Size()
            writer.add(split, encode(blocks(split), writer.tokenizer, size), size)
    return writer


def _without_source(home: Path | None) -> Corpus:
    found = [*home.glob(MANIFEST), *home.glob(f"corpus-*/{MANIFEST}")] if home else []
    if len(found) != 1:
        several = f", or point --processed_data_folder at one corpus in {home}" if found else ""
        raise UserError(f"No corpus was given. Set --data_root{several}.")
    return Corpus(found[0].parent)


def prepare(config: Config, tokenizer: Tokenizer | None = None) -> Corpus:
    """The config's corpus, under `tokenizer` as it stands if one is given."""
    chosen = Path(config.processed_data_folder) if config.processed_data_folder else None
    if not config.data_root:
        return _without_source(chosen)
    home = chosen or data_folder() / "prepared"
    source = sources.find(config.data_root, config.data, skip=home)
    recipe = [
        source.location,
        config.encoding,
        config.data.model_dump(include={*sources.SPLITS, "text_field"}),
        tokenizer.fingerprint if tokenizer else config.tokenizer.model_dump(),
    ]
    given = [Path(name) for name in (config.tokenizer.vocabulary, config.tokenizer.model) if name]
    stamps = source.stamps + [path.stat().st_mtime_ns for path in given if path.exists()]

    def build(folder: Path) -> Writer:
        say(f"Preparing {source.location}")
        with tempfile.TemporaryDirectory(dir=folder) as work:
            return _build(source, config, tokenizer, folder, Path(work))

    return cached(home / f"corpus-{digest(recipe)}", stamps, build)
