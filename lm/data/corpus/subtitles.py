"""What was said in subtitles: WebVTT, and by pysubs2 SubRip and SubStation Alpha.

pysubs2 reads WebVTT as SubRip, and so takes the names of cues, notes and inline times for text.
"""

import html
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from lm.errors import UserError

SUFFIXES = (".srt", ".vtt", ".ass", ".ssa")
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
        events = pysubs2.SSAFile.from_string(text + "\n0\n" * (form == "srt"), form)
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


def turns(lines: Iterable[str], name: str, suffix: str) -> Iterator[tuple[int, str]]:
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
