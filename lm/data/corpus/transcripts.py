"""Files in which what was said stands among ids and times: subtitles and transcripts."""

import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lm.data.corpus import subtitles
from lm.data.corpus.files import no_text
from lm.errors import UserError

SCLITE = (".trn", ".stm")
SUFFIXES = (*subtitles.SUFFIXES, *SCLITE)
AFTER_AN_ID = re.compile(r"\s*(?P<id>\S+)\s*(?P<text>.*)")
TRN_LINE = re.compile(r"(?P<text>.*)\(\s*(?P<id>[^()\s]+)\s*\)\s*")
STM_LINE = re.compile(
    r"\s*(?P<id>\S+)\s+\S+\s+\S+\s+[\d.]+\s+[\d.]+(?:\s+<[^<>\s]*,[^<>\s]*>|\s+<[oO]>)?\s*(?P<text>.*)"
)
"""The recording, its channel, the speaker, two times, and perhaps a list of labels."""
NOT_SCORED = re.compile(r"(?i)ignore_time_segment_in_scoring|inter_segment_gap")
AN_ID = re.compile(r"(?=.*\d)(?=.*([-_]|[A-Za-z]\d))[A-Za-z\d][\w.-]{,98}", re.ASCII)
"""As LibriSpeech's 31-502-0000, AISHELL's BAC009S0002W0122 or phrase1, and unlike a year."""
A_DATE = re.compile(r"\d{4}-\d\d-\d\d.*|\d\d?-\d\d?-(1[5-9]|20)?\d\d")
FEWEST_IDS = 3
MARK_OR_WORD = re.compile(r"\{[^{}/]*\}|[{}/]|[^\s{}/]+")
"""Braces with no slash between them, as in {COUGH}, are no choice."""
OPTIONAL = re.compile(r"(?<![^\s{/])\(([^()\s]+)\)(?![^\s}/])")
DEEPEST_CHOICE = 50


class Words(NamedTuple):
    text: str
    is_optional: bool = False
    """It was said, but to leave it out is no error."""


class Choice(NamedTuple):
    alternatives: list["Marked"]


Marked = list[Words | Choice]
"""A transcript in sclite's notation, where `{ a / b c / @ }` is a choice, `@` no word, and `(uh)`
an optional word."""


def _words(text: str) -> Marked:
    parts = enumerate(OPTIONAL.split(text))
    return [Words(part, is_optional=i % 2 == 1) for i, part in parts if part.strip()]


def marked(text: str, place: str) -> Marked:
    whole: Marked = []
    unclosed = [Choice([whole])]
    start = 0
    for match in MARK_OR_WORD.finditer(text):
        mark, is_within = match[0], len(unclosed) > 1
        if mark not in ("{", "}") and not (is_within and mark in ("/", "@")):
            continue
        current = unclosed[-1].alternatives[-1]
        current += _words(text[start : match.start()])
        start = match.end()
        if mark == "{" and len(unclosed) < DEEPEST_CHOICE:
            unclosed.append(Choice([[]]))
            current.append(unclosed[-1])
        elif mark == "/":
            unclosed[-1].alternatives.append([])
        elif mark == "}" and is_within:
            unclosed.pop()
        elif mark != "@":
            break
    else:
        if len(unclosed) == 1:
            return whole + _words(text[start:])
    raise UserError(f"{place}: its braces do not pair up. A choice is written {{ a / b c / @ }}.")


def as_said(parts: Marked) -> str:
    """With the optional words, and the first of each choice."""
    texts = (x.text if isinstance(x, Words) else as_said(x.alternatives[0]) for x in parts)
    return " ".join(filter(None, map(str.strip, texts)))


def _shape(word: str) -> str:
    return re.sub(r"\d+", "0", word)


def begin_with_ids(start: str) -> bool:
    """Whether each line of a file's `start` has an id of its own, and most go on with a word of
    another shape."""
    rows = [line.split(maxsplit=2) for line in start.split("\n")[:1000] if line.strip()]
    ids = [row[0] for row in rows[: -1 if len(rows) > FEWEST_IDS else None]]
    if not (len(set(ids)) == len(ids) >= FEWEST_IDS and all(map(AN_ID.fullmatch, ids))):
        return False
    said = [row[0] for row in rows if len(row) > 1 and _shape(row[1]) != _shape(row[0])]
    return 2 * sum(not A_DATE.fullmatch(word) for word in said) > len(rows)


def _of_lines(lines: Iterable[str], name: str, suffix: str) -> Iterator[tuple[str, str, str]]:
    form = {".trn": TRN_LINE, ".stm": STM_LINE}.get(suffix, AFTER_AN_ID)
    for number, line in enumerate(lines, 1):
        if not line.strip() or line.startswith(";;") or NOT_SCORED.search(line):
            continue
        place = f"{name}, line {number}"
        if not (match := form.fullmatch(line)):
            raise UserError(
                f"{place} is not in the form of {suffix}. If it is plain text, name it .txt."
            )
        text = match["text"].strip()
        yield place, match["id"], as_said(marked(text, place)) if suffix in SCLITE else text


def utterances(lines: Iterable[str], name: str, suffix: str) -> Iterator[tuple[str, str, str]]:
    """Each one's place, id and words. Unless the `suffix` says otherwise, a line is an id and its words."""
    found = _of_lines(lines, name, suffix)
    if suffix in subtitles.SUFFIXES:
        turns = subtitles.turns(lines, name, suffix)
        found = ((f"{name}, cue {number}", str(number), text) for number, text in turns)
    has_text = False
    for place, key, text in found:
        has_text = has_text or bool(text)
        yield place, key, text
    if not has_text:
        raise no_text(name, "no cue or utterance with words")
