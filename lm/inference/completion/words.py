"""What a word is to a keyboard: letters and digits, with single apostrophes and hyphens between them.
In a script without spaces, each token is a word."""

import re
import unicodedata
from collections.abc import Iterable
from dataclasses import dataclass

from lm.data.text.numbers import SPACES, UNSPACED

LONGEST = 40
"""Characters. A longer word gets no suggestion."""
INVISIBLE = "\u034f\u115f\u1160\u17b4\u17b5\u3164\uffa0"
"""The letters and marks among Unicode's default ignorable code points."""
ZERO_WIDTH = "\u200c\u200d"
"""They shape the letters of Arabic and Indic scripts: between two of them, or after a virama."""
MARKS = "".join(
    x
    for x in map(chr, range(0x300, 0xE00))
    if unicodedata.category(x)[0] == "M" and x not in INVISIBLE
)
VIRAMAS = "".join(x for x in MARKS if unicodedata.combining(x) == 9)
BASE = rf"[^\W_{UNSPACED}{INVISIBLE}]"
LETTER = rf"(?>{BASE}|[{VIRAMAS}][{ZERO_WIDTH}]|[{MARKS}])"
JOINER = rf"(?:['’-]|(?<![^\u0600-\u0dff])[{ZERO_WIDTH}])"
SPACED = rf"{BASE}{LETTER}*(?:{JOINER}{LETTER}+)*"
WORD = re.compile(rf"{SPACED}|(?:(?![{INVISIBLE}])[{UNSPACED}])+")
UNFINISHED = re.compile(rf"(?:{SPACED}{JOINER}?)?")
GOES_ON = re.compile(rf"{JOINER}?{LETTER}|{JOINER}\Z")
"""What follows a word that has not ended."""
GAP = re.compile(rf"(?<=\S)[{SPACES}]+")
APOSTROPHE = re.compile("['’]")


@dataclass(frozen=True, slots=True)
class Completion:
    word: str
    probability: float
    """Given the text, with the letters of the word that it has already."""


def unfinished(text: str) -> str:
    """The word at the text's end, or as much of it as shows that it is too long."""
    end = text[-LONGEST - 3 :]
    return next((x[0] for x in UNFINISHED.finditer(end) if x.end() == len(end)), "")


def first_apostrophe(texts: Iterable[str]) -> str:
    """Among a vocabulary's tokens, which are in order of frequency, it is the model's usual one."""
    return next((found[0] for text in texts if (found := APOSTROPHE.search(text))), "'")


def with_apostrophe(text: str, apostrophe: str = "'") -> str:
    return APOSTROPHE.sub(apostrophe, text)
