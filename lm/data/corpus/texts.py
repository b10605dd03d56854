"""A source's splits as text to read, with parts of its training text held out where it has none."""

import dataclasses
import functools
import re
from collections.abc import Iterable, Iterator, Sequence
from pathlib import Path

from lm.config import Config
from lm.config.settings import Data
from lm.data.corpus import holdout, reading, splits
from lm.data.corpus.files import File
from lm.data.corpus.holdout import GivenSplits
from lm.data.corpus.reading import BLOCK
from lm.data.corpus.splits import SPLITS, WHOLE, Splits
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import Tokenizer, nfc
from lm.util.console import progress
from lm.util.errors import UserError

STOPS = re.compile("[.!?…。！？।؟።]")
MAX_CHARACTERS_PER_STOP = 1000
"""Text with fewer stops is taken for transcripts, whose lines are all that parts its utterances."""
ENCLOSING = re.compile(r"""["“”„«»「」『』()\[\]_]|(?<!\w)['‘’`]|['’](?!\w)""")
CLOSING = re.compile(r"""["”»」』)\]_'’]*""")
PARAGRAPH_END = re.compile(r"\n[^\S\n]*\n")
# Chinese and Japanese lines are wrapped anywhere, and have no space there.
UNSPACED_WRAP = re.compile("(?<=[\u3000-\u9fff\uff00-\uffef])\n(?=[\u3000-\u9fff\uff00-\uffef])")


def _segmented(paragraph: str, language: str) -> Iterator[str]:
    """sentencex keeps a quotation in one piece, and one that is never closed would be endless. So it
    is shown the text with a space for each mark."""
    import sentencex

    start = 0
    bare = ENCLOSING.sub(" ", paragraph)
    for sentence in sentencex.segment(language.partition("_")[0], bare):
        found = bare.find(sentence.strip(), start) + len(sentence.strip())
        end = CLOSING.match(paragraph, found).end()  # type: ignore[union-attr]
        yield paragraph[start:end]
        start = end
    if start < len(paragraph):
        yield paragraph[start:]


def _sentences(text: str, language: str) -> list[str]:
    if len(STOPS.findall(text)) * MAX_CHARACTERS_PER_STOP < len(text):
        return text.removesuffix("\n").split("\n")
    paragraphs = (" ".join(x.split()) for x in PARAGRAPH_END.split(UNSPACED_WRAP.sub("", text)))
    return [each for paragraph in paragraphs for each in _segmented(paragraph, language)]


def _as_lines(sentences: Iterable[str]) -> str:
    return "".join(f"{each.strip()}\n" for each in sentences if re.search(r"[^\W_]", each))


def sentence_per_line(blocks: Iterable[str], language: str) -> Iterator[str]:
    """Running text as a sentence a line, wherever its own lines were wrapped. A block's last sentence may
    go on in the next, so it waits for that."""
    waiting = ""
    for block in blocks:
        sentences = _sentences(waiting + block, language)
        goes_on = sentences and len(sentences[-1]) < BLOCK
        waiting = sentences.pop().strip() + block[len(block.rstrip()) :] if goes_on else ""
        if lines := _as_lines(sentences):
            yield lines
    if lines := _as_lines([waiting]):
        yield lines


def read_text(files: Iterable[File], config: Config, spoken: Spoken) -> Iterator[str]:
    """In blocks. No sentence goes on from one record or file to the next."""
    read = functools.partial(
        reading.read_blocks, encoding=config.encoding, field=config.data.text_field
    )
    if not spoken.split_sentences:
        yield from read(files)
        return
    for some in [files] if spoken.edition == 1 else ([file] for file in files):
        yield from sentence_per_line(read(some, gap="\n"), spoken.language)


class Texts:
    def __init__(
        self, name: str, files: Splits, config: Config, tokenizer: Tokenizer | None, work: Path
    ) -> None:
        """`tokenizer` is given unless one is to be learnt."""
        self.name = name
        self.config = config
        self._work = work
        self._spoken = tokenizer.spoken if tokenizer else Spoken.of(config.tokenizer)
        self._composes = not config.tokenizer.model and (not tokenizer or tokenizer.composes)
        self._files = {"train" if split == WHOLE else split: x for split, x in files.items()}
        self._is_whole = WHOLE in files
        self._is_spooled = False
        self._held = [] if "valid" in files else [x for x in SPLITS[1:] if x not in files]
        self.splits = [split for split in SPLITS if split in (*self._files, *self._held)]
        self._to_compare: GivenSplits | None = None

    @staticmethod
    def separate(sources: Sequence["Texts"], settings: Data) -> None:
        """Make the splits that the sources lack, and keep all held-out text apart from all training
        text. A split that was given is compared when the training text is first read."""
        if settings.max_overlap < 1:
            held_out = (x for each in sources for x in each._given())
            given = GivenSplits(held_out, settings.max_overlap)
            for each in sources:
                each._to_compare = given
        may_lose_lines = settings.max_overlap < 1 and any(each._held for each in sources)
        spooled = [each._spool() for each in sources if each._is_whole or may_lose_lines]
        if any(each.held for each in spooled):
            holdout.split_texts(spooled, settings)

    def _place(self, names: str) -> str:
        return f"{names} of {self.name}" if self.config.data.mix else names

    def _given(self) -> Iterator[tuple[str, str, Iterator[str]]]:
        for split in SPLITS[1:]:
            if files := self._files.get(split):
                yield split, self._place(splits.listing(files)), self._from_the_files(split)

    def _from_the_files(self, split: str) -> Iterator[str]:
        names = [""]

        def files_as_they_begin() -> Iterator[File]:
            for file in self._files[split]:
                names[0] = self._place(file.name)
                yield file

        given = self._to_compare if split == "train" else None
        for block in read_text(files_as_they_begin(), self.config, self._spoken):
            if given:
                given.compare(block, names[0])
            yield block
        if given:
            given.check()
            self._to_compare = None

    def _spool(self) -> holdout.Spooled:
        with (path := self._work / "train").open("wb") as out:
            for block in self._from_the_files("train"):
                out.write((nfc(block) if self._composes else block).encode())
        self._is_spooled = True
        return holdout.Spooled(path, self._held)

    def blocks(self, split: str) -> Iterator[str]:
        characters = 0
        blank = True
        read = self._from_the_files(split)
        if self._is_spooled and split in ("train", *self._held):
            file = dataclasses.replace(File.on_disk(self._work / split, split), is_plain=True)
            read = reading.read_blocks([file], "utf-8", "text")
        with progress(f"Reading {split}", None) as update:
            for block in read:
                yield block
                characters += len(block)
                blank = blank and block.isspace()
                update(characters // 10**6, f"{characters / 1e6:,.0f} million characters")
        if blank:
            raise UserError(
                f"The {split} split of {self.name} is empty. Give it some text; text with no "
                "splits of its own needs enough to spare a twentieth each for validation and test."
            )
