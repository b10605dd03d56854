"""Files in which what was said stands among ids and times: subtitles and transcripts."""

import html
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lm.data.corpus.files import no_text
from lm.util.errors import UserError

# What was said in subtitles: WebVTT, and by pysubs2 SubRip and SubStation Alpha.
#
# pysubs2 reads WebVTT as SubRip, and so takes the names of cues, notes and inline times for text.


SUBTITLE_SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
TIME = r"(?:(\d{1,9}):)?(\d\d?):(\d\d?)(?:[.,](\d{1,9}))?"
"""WebVTT asks for leading zeros and three decimals, and meeting programs leave them out."""
TIMES = re.compile(rf"\s*{TIME}\s*-->\s*{TIME}(?:\s.*)?")
NOT_A_CUE = re.compile(r"\ufeff?(WEBVTT|NOTE|STYLE|REGION)(\s|$)")
VOICE = re.compile(r"<v[\s.][^<>]*>")
MARKUP = re.compile(r"<rt\b[^<>]*>[^<]*|</?[A-Za-z\d][^<>]*>|\{\\[^{}]*\}")
"""A ruby's reading, a tag or an inline time, and a style that a converter has left."""
NEW_SPEAKER = "\n- "
FRAME = 50
"""The longest that a picture of a video lasts, in milliseconds."""


class Cue(NamedTuple):
    start: int
    """In milliseconds."""
    end: int
    text: str


def _milliseconds(hours: str, minutes: str, seconds: str, decimals: str) -> int:
    whole = 3600 * int(hours) + 60 * int(minutes) + int(seconds)
    return 1000 * whole + int(decimals.ljust(3, "0")[:3])


def _bad_times(place: str, line: str) -> UserError:
    return UserError(
        f"{place}: the times in {line.strip()[:80]!r} cannot be read. Write them as "
        "00:01:02.500 --> 00:01:04.000 on a line of their own, and an arrow in a text as --&gt;."
    )


def _blocks(lines: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Each with its first line's number. An empty line ends a block, and a line of times begins
    one, unless it follows a cue's name. Automatic captions begin with a row of spaces, so such a
    row counts as empty only after text."""
    block: list[str] = []
    for number, line in enumerate([*lines, ""], 1):
        follows_times = bool(line and block) and "-->" in block[-1]
        precedes_a_name = "-->" in "".join(lines[number + 1 : number + 2])
        ends = not line.strip() and (precedes_a_name or not follows_times)
        if block and (ends or ("-->" in line and (len(block) > 1 or "-->" in block[0]))):
            yield number - len(block), block
            block = []
        if not ends:
            block.append(line)


def _webvtt(lines: list[str], name: str) -> Iterator[Cue]:
    for number, block in _blocks(lines):
        row = next((i for i, line in enumerate(block[:2]) if "-->" in line), None)
        if row is None:
            if NOT_A_CUE.match(block[0].lstrip()):
                continue
            raise UserError(
                f"{name}, line {number}: {block[0][:60]!r} is in no cue. A cue begins with its times, "
                "and an empty line ends it. If the file is plain text, name it .txt."
            )
        if not (match := TIMES.fullmatch(block[row])):
            raise _bad_times(f"{name}, line {number + row}", block[row])
        times = match.groups("0")
        text = MARKUP.sub("", VOICE.sub(NEW_SPEAKER, "\n".join(block[row + 1 :])))
        yield Cue(_milliseconds(*times[:4]), _milliseconds(*times[4:]), text)


def _by_pysubs2(lines: list[str], name: str) -> Iterator[Cue]:
    import pysubs2

    text = "\n".join(lines) + "\n"
    try:
        form = pysubs2.formats.autodetect_format(text[:10000])
        # It drops a SubRip cue's last line if that is a number, so the last cue gets one to drop.
        events = pysubs2.SSAFile.from_string(text + ("\n0\n" if form == "srt" else ""), form)
    except pysubs2.Pysubs2Error:
        raise UserError(
            f"{name} holds no subtitles that can be read. If it is plain text, name it .txt."
        ) from None
    if form == "srt":
        stamp = pysubs2.time.TIMESTAMP
        for number, line in enumerate(lines, 1):
            # It would take such a line for text, or before the first cue drop what follows.
            if re.match(r"\s*\d+:[\d:.,\s]*-->", line) and len(stamp.findall(line)) != 2:
                raise _bad_times(f"{name}, line {number}", line)
    return (Cue(each.start, each.end, each.plaintext) for each in events.get_text_events())


def _rows(cue: Cue) -> list[str]:
    return [" ".join(row.split()) for row in html.unescape(cue.text).split("\n") if row.strip()]


def _new_rows(cue: Cue, before: Cue) -> list[str]:
    """Rolling captions keep the last rows on the screen, above a new one. Between two such cues,
    they show the old rows alone for less than a frame."""
    rows, old = _rows(cue), _rows(before)
    most = 0
    if cue.end - cue.start < FRAME:
        most = len(rows)
    elif cue.start - before.end < FRAME:
        most = len(rows) - 1
    kept = next((n for n in range(min(most, len(old)), 0, -1) if rows[:n] == old[-n:]), 0)
    return rows[kept:]


def subtitle_turns(lines: Iterable[str], name: str, suffix: str) -> Iterator[tuple[int, str]]:
    """The cue's number and the words, for each cue or change of speaker."""
    lines = list(lines)
    first = next(filter(str.strip, lines), "")
    is_webvtt = suffix == ".vtt" or first.lstrip().startswith("WEBVTT")
    before = Cue(0, 0, "")
    for number, cue in enumerate((_webvtt if is_webvtt else _by_pysubs2)(lines, name), 1):
        for turn in re.split(r"(?m)^(?:[-–] *)+", "\n".join(_new_rows(cue, before))):
            if turn.strip():
                yield number, " ".join(turn.split())
        before = cue


SCLITE = (".trn", ".stm")
SUFFIXES = (*SUBTITLE_SUFFIXES, *SCLITE)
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
MIN_IDS = 3
MARK_OR_WORD = re.compile(r"\{[^{}/]*\}|[{}/]|[^\s{}/]+")
"""Braces with no slash between them, as in {COUGH}, are no choice."""
OPTIONAL = re.compile(r"(?<![^\s{/])\(([^()\s]+)\)(?![^\s}/])")
MAX_ALTERNATION_DEPTH = 50


class Words(NamedTuple):
    text: str
    is_optional: bool = False
    """It was said, but to leave it out is no error."""


class Alternation(NamedTuple):
    alternatives: list["Marked"]


Marked = list[Words | Alternation]
"""A transcript in sclite's notation, where `{ a / b c / @ }` is a choice, `@` no word, and `(uh)`
an optional word."""


def _words(text: str) -> Marked:
    parts = enumerate(OPTIONAL.split(text))
    return [Words(part, is_optional=i % 2 == 1) for i, part in parts if part.strip()]


def marked(text: str, place: str) -> Marked:
    whole: Marked = []
    unclosed = [Alternation([whole])]
    start = 0
    for match in MARK_OR_WORD.finditer(text):
        mark = match[0]
        is_within = len(unclosed) > 1
        if mark not in ("{", "}") and not (is_within and mark in ("/", "@")):
            continue
        current = unclosed[-1].alternatives[-1]
        current += _words(text[start : match.start()])
        start = match.end()
        if mark == "{" and len(unclosed) < MAX_ALTERNATION_DEPTH:
            unclosed.append(Alternation([[]]))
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


def spoken_text(parts: Marked) -> str:
    """With the optional words, and the first of each choice."""
    texts = (x.text if isinstance(x, Words) else spoken_text(x.alternatives[0]) for x in parts)
    return " ".join(filter(None, map(str.strip, texts)))


def _shape(word: str) -> str:
    return re.sub(r"\d+", "0", word)


def begin_with_ids(start: str) -> bool:
    """Whether each line of a file's `start` has an id of its own, and most go on with a word of
    another shape."""
    rows = [line.split(maxsplit=2) for line in start.split("\n")[:1000] if line.strip()]
    ids = [row[0] for row in rows[: -1 if len(rows) > MIN_IDS else None]]
    if not (len(set(ids)) == len(ids) >= MIN_IDS and all(map(AN_ID.fullmatch, ids))):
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
        yield place, match["id"], spoken_text(marked(text, place)) if suffix in SCLITE else text


def utterances(lines: Iterable[str], name: str, suffix: str) -> Iterator[tuple[str, str, str]]:
    """Each one's place, id and words. Unless the `suffix` says otherwise, a line is an id and its words."""
    found = _of_lines(lines, name, suffix)
    if suffix in SUBTITLE_SUFFIXES:
        turns = subtitle_turns(lines, name, suffix)
        found = ((f"{name}, cue {number}", str(number), text) for number, text in turns)
    has_text = False
    for place, key, text in found:
        has_text = has_text or bool(text)
        yield place, key, text
    if not has_text:
        raise no_text(name, "no cue or utterance with words")
