"""Running text as a sentence a line, wherever its own lines were wrapped."""

import re
from collections.abc import Iterable, Iterator

import sentencex

from lm.data.corpus.reading import BLOCK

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


def one_a_line(blocks: Iterable[str], language: str) -> Iterator[str]:
    """A block's last sentence may go on in the next, so it waits for that."""
    waiting = ""
    for block in blocks:
        sentences = _sentences(waiting + block, language)
        goes_on = sentences and len(sentences[-1]) < BLOCK
        waiting = sentences.pop().strip() + block[len(block.rstrip()) :] if goes_on else ""
        if lines := _as_lines(sentences):
            yield lines
    if lines := _as_lines([waiting]):
        yield lines
