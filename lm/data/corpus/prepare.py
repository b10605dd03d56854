"""Turn a source into a prepared corpus, once."""

import tempfile
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from lm.config import Config
from lm.config.overrides import defaults, override, without_secrets
from lm.config.roles import FILES, READING
from lm.config.settings import LEGACY_SPLITS
from lm.data.corpus import given, mixing, reading, sources, vocabulary
from lm.data.corpus.reuse import cached, work_folder
from lm.data.corpus.sources import Source, SplitPatterns
from lm.data.corpus.splits import SPLITS, WHOLE, Splits
from lm.data.corpus.store import GIVEN, MANIFEST, Corpus, Writer
from lm.data.corpus.texts import Texts
from lm.data.corpus.vocabulary import TextEncoder
from lm.data.text import spoken
from lm.data.text.tokenizer import Tokenizer
from lm.places import data_folder
from lm.storage import digest, read_json, write_json
from lm.util import urls
from lm.util.console import say, warn
from lm.util.errors import Damaged, Unreadable, UserError

Opened = tuple[str, Splits, Path]
"""A source's name, its files, and a folder for its work."""
Sizing = Callable[[int], Mapping[str, Any]]
"""From the bytes of the training text, to the tokenizer's settings that depend on them."""
SIZE_FORMAT = 1


class Reader:
    """How a task's text is read. This one takes running text."""

    fields: tuple[str, ...] = ("text",)
    """Of an element that a program hands over."""

    def choice(self, config: Config) -> SplitPatterns:
        return SplitPatterns(config.data.train, config.data.valid, config.data.test)

    def recipe(self, config: Config) -> list[Any]:
        """Further settings on which the prepared corpus depends."""
        data = config.data
        return [[list(data.mix.items()), data.max_train_tokens]] if data.mix else []

    def check(self, config: Config, prepared: Corpus | None) -> None:
        """Refuse what the task cannot train on."""

    def build(
        self,
        opened: Iterable[Opened],
        config: Config,
        tokenizer: Tokenizer | None,
        folder: Path,
        work: Path,
    ) -> Writer:
        texts = [
            Texts(urls.redact(name), files, config, tokenizer, own) for name, files, own in opened
        ]
        Texts.separate(texts, config.data)
        if config.data.mix:
            return mixing.build(texts, config, tokenizer, folder, work)
        return _plain(texts[0], config, tokenizer, folder, work)


def _plain(
    texts: Texts, config: Config, tokenizer: Tokenizer | None, folder: Path, work: Path
) -> Writer:
    text, sample = texts.blocks("train"), texts.blocks("train")
    trained = vocabulary.TrainingText([text], [1], sample, config, tokenizer, work)
    writer = Writer(folder, trained.tokenizer, seen_once=trained.seen_once)
    writer.add("train", trained.ids(0), trained.counts())
    writer.sizes["train"] = trained.sizes[0]
    for split in texts.splits[1:]:
        writer.add(split, (encoder := TextEncoder(trained.tokenizer))(texts.blocks(split)))
        writer.sizes[split] = encoder.size
    return writer


def _without_source(home: Path | None) -> Corpus:
    found = [*home.glob(MANIFEST), *home.glob(f"corpus-*/{MANIFEST}")] if home else []
    if len(found) != 1:
        several = f", or point --processed_data_folder at one corpus in {home}" if found else ""
        raise UserError(f"No corpus was given. Set --data_root{several}.")
    return Corpus(found[0].parent).checked()


def _home(config: Config) -> Path:
    return Path(config.processed_data_folder or data_folder() / "prepared")


def _recipe(config: Config, tokenizer: Tokenizer | None, reader: Reader) -> list[Any]:
    """It names the corpus's folder, so settings that came after format 1 are in it only where set."""
    config = without_secrets(config, urls.identity)
    later = spoken.SETTINGS
    settings = config.tokenizer.model_dump(exclude={*later, "hard_vocab_limit"})
    settings |= config.tokenizer.model_dump(include={"hard_vocab_limit"}, exclude_defaults=True)
    if given := config.tokenizer.model_dump(include=later, exclude_defaults=True):
        settings |= given | {"edition": spoken.EDITION}
    if config.tokenizer.kind == "sentencepiece" and not config.tokenizer.model:
        settings["composes"] = True
    recipe: list[Any] = [
        config.encoding,
        config.data.model_dump(include={*SPLITS, "text_field"})
        | config.data.model_dump(include={"max_held_out_bytes"}, exclude_defaults=True),
        tokenizer.fingerprint if tokenizer else settings,
    ]
    splitting = config.data.model_dump(include=set(LEGACY_SPLITS))
    return recipe + reader.recipe(config) + ([splitting] if splitting != LEGACY_SPLITS else [])


def _folder(identity: Any, config: Config, tokenizer: Tokenizer | None, reader: Reader) -> Path:
    start = "corpus-" if config.names_text else GIVEN
    return _home(config) / f"{start}{digest([identity, *_recipe(config, tokenizer, reader)])}"


def _size_file(identity: Any, config: Config) -> Path:
    data = without_secrets(config, urls.identity).data
    key = digest([identity, config.encoding, data.train, data.text_field])
    return _home(config) / f"size-{key}.json"


def _stored_size(path: Path) -> dict[str, Any]:
    with suppress(Damaged):
        return read_json(path, SIZE_FORMAT)
    return {}


def _training_bytes(opened: Iterable[Opened], config: Config) -> int:
    """Of the text as it is read, with what will be held out of it."""
    files = [x for _, each, _ in opened for split in (WHOLE, "train") for x in each.get(split, ())]
    blocks = reading.read_blocks(files, config.encoding, config.data.text_field)
    return sum(len(block.encode()) for block in blocks)


def _from_sources(
    found: Sequence[Source],
    identity: Any,
    config: Config,
    tokenizer: Tokenizer | None,
    reader: Reader,
    sizing: Sizing | None,
) -> Corpus:
    names = [config.tokenizer.vocabulary, config.tokenizer.model]
    names += [config.data.valid, config.data.test]
    paths = [Path(name) for name in names if name]  # The last two may lie outside an archive.
    stamps = [stamp for source in found for stamp in source.stamps]
    stamps += [path.stat().st_mtime_ns for path in paths if path.is_file()]
    counted: list[Opened] = []

    def opened(work: Path) -> Iterator[Opened]:
        for source, name in zip(found, config.data.mix or [found[0].location], strict=True):
            say(f"Preparing {source.location}")
            own = Path(tempfile.mkdtemp(dir=work))
            yield name, sources.opened(source, reader.choice(config), own), own

    def build(folder: Path, work: Path) -> Writer:
        return reader.build(counted or opened(work), config, tokenizer, folder, work)

    with ExitStack() as stack:
        if sizing:
            path = _size_file(identity, config)
            if _stored_size(path).get("origin") != digest(stamps):
                work = stack.enter_context(work_folder(path))
                if _stored_size(path).get("origin") != digest(stamps):  # Another rank may have.
                    counted += opened(work)  # What is downloaded for this serves `build` too.
                    size = _training_bytes(counted, config)
                    write_json(path, SIZE_FORMAT, {"origin": digest(stamps), "bytes": size})
            config = override(config, sizing(_stored_size(path)["bytes"]))
        return cached(_folder(identity, config, tokenizer, reader), stamps, build)


def stored_as(own: Corpus, config: Config) -> Corpus | None:
    """The whole corpus of which a run holds the copy `own`, if it is still there."""
    for path in sorted(_home(config).glob(f"corpus-*/{MANIFEST}")):
        with suppress(Damaged):
            if Corpus(path.parent).fingerprint == own.fingerprint:
                return Corpus(path.parent).checked()
    return None


def prepare(
    config: Config,
    tokenizer: Tokenizer | None = None,
    reader: Reader | None = None,
    sizing: Sizing | None = None,
) -> Corpus:
    """The config's corpus, under `tokenizer` as it stands if one is given."""
    reader = reader or Reader()
    if not config.names_text:
        corpus = _without_source(_home(config) if config.processed_data_folder else None)
        reader.check(config, corpus)
        return corpus
    reader.check(config, None)
    places = [mixing.located(name, config.data_root) for name in config.data.mix or ()]
    setting = "data.mix's source" if places else "data_root"
    locations = [sources.location_of(place) for place in places or [str(config.data_root)]]
    identity = list(map(urls.identity, locations)) if places else urls.identity(locations[0])
    addresses = [x for x in (*locations, *reader.choice(config)[:3]) if x and "://" in x]
    try:
        if masked := next(filter(urls.is_masked, addresses), None):
            raise Unreadable(f"The password or signature of {masked} is not stored. Give it again.")
        found = [sources.find(x, reader.choice(config), _home(config), setting) for x in locations]
    except Unreadable as error:  # A signed link expires, and what was prepared from it does not.
        if sizing and (size := _stored_size(_size_file(identity, config))):
            config = override(config, sizing(size["bytes"]))
        folder = _folder(identity, config, tokenizer, reader)
        if not (addresses and (earlier := Corpus.if_intact(folder))):
            raise
        if not masked:
            warn(f"{error}\nUsing the corpus that was prepared from it earlier.")
        return earlier
    return _from_sources(found, identity, config, tokenizer, reader, sizing)


def without_files(config: Config) -> Config:
    return override(config, defaults(FILES))


def from_given(
    texts: given.Given,
    config: Config,
    tokenizer: Tokenizer | None,
    reader: Reader,
    sizing: Sizing | None = None,
) -> Corpus:
    config = without_files(override(config, defaults(READING)))
    (home := _home(config)).mkdir(parents=True, exist_ok=True)
    with tempfile.TemporaryDirectory(dir=home) as work:
        source = given.spooled(texts, reader.fields, Path(work))
        return _from_sources([source], source.stamps, config, tokenizer, reader, sizing)
