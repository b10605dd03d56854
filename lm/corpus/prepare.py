"""Turn a source into a prepared corpus, once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from filelock import FileLock, Timeout

from lm.config import Config
from lm.console import progress, say, warn
from lm.corpus import holdout, reading, sources, vocabulary
from lm.corpus.splits import SPLITS, WHOLE
from lm.corpus.store import MANIFEST, Corpus, Size, Writer
from lm.errors import Damaged, UserError
from lm.places import data_folder
from lm.storage import atomic_folder, digest
from lm.text.tokenizer import Ids, Tokenizer, composed


def cached(folder: Path, origin: Any, build: Callable[[Path], Writer]) -> Corpus:
    """The corpus in `folder`, built first unless it came from the same `origin`.

    The lock lies beside the folder, so one process for each file system builds while others wait.
    """
    origin = digest(origin)

    def current() -> Corpus | None:
        with suppress(Damaged):
            if (corpus := Corpus(folder)).origin == origin:
                return corpus.checked()
        return None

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
        if corpus := current():
            return corpus
        if folder.exists() and not Corpus.if_whole(folder):
            warn(f"{folder} is damaged, and is prepared again.")
        with atomic_folder(folder) as partial:
            build(partial).finish(origin)
        return Corpus(folder).checked()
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
    encodings, field = dict.fromkeys(files, config.encoding), config.data.text_field
    if WHOLE in files:
        whole = reading.read_blocks(files.pop(WHOLE), config.encoding, field)
        lossless = (tokenizer or config.tokenizer).kind == "sentencepiece"
        held = [] if "valid" in files else [x for x in ("valid", "test") if x not in files]
        parts = holdout.split_text(whole if lossless else map(composed, whole), work, held)
        files = {split: (files | parts)[split] for split in SPLITS if split in files | parts}
        encodings |= dict.fromkeys(parts, "utf-8")

    def blocks(split: str) -> Iterator[str]:
        characters, blank = 0, True
        with progress(f"Reading {split}", None) as update:
            for block in reading.read_blocks(files[split], encodings[split], field):
                yield block
                characters += len(block)
                blank = blank and block.isspace()
                update(characters // 10**6, f"{characters / 1e6:,.0f} million characters")
        if blank:
            raise UserError(
                f"The {split} split of {source.location} is empty. Give it some text; text with "
                "no splits of its own needs enough to spare a twentieth each for validation and test."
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
    return Corpus(found[0].parent).checked()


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
        config.data.model_dump(include={*SPLITS, "text_field"}),
        tokenizer.fingerprint if tokenizer else config.tokenizer.model_dump(),
    ]
    names = [
        config.tokenizer.vocabulary,
        config.tokenizer.model,
        config.data.valid,
        config.data.test,
    ]
    given = [Path(name) for name in names if name]  # The last two may lie outside an archive.
    stamps = source.stamps + [path.stat().st_mtime_ns for path in given if path.is_file()]

    def build(folder: Path) -> Writer:
        say(f"Preparing {source.location}")
        with tempfile.TemporaryDirectory(dir=folder) as work:
            return _build(source, config, tokenizer, folder, Path(work))

    return cached(home / f"corpus-{digest(recipe)}", stamps, build)
