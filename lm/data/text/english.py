"""What is particular to spoken English: titles, years, times, prices and the like."""

import functools
import itertools
import re
import unicodedata
from collections.abc import Callable

from lm.data.text.numbers import NumberNames, Substitution, apart

TITLES = {"mr": "mister", "mrs": "missus", "ms": "miss", "dr": "doctor", "messrs": "messieurs"}
ONLY_WITH_A_STOP = {
    "capt": "captain",
    "col": "colonel",
    "etc": "et cetera",
    "gen": "general",
    "hon": "honorable",
    "jr": "junior",
    "lieut": "lieutenant",
    "lt": "lieutenant",
    "mlle": "mademoiselle",
    "mme": "madame",
    "mt": "mount",
    "prof": "professor",
    "rev": "reverend",
    "sgt": "sergeant",
    "sr": "senior",
    "st": "saint",
    "vs": "versus",
}
"""Without its full stop, each might be a word or a name."""
AFTER_A_NAME = {"st": "street", "dr": "drive", "ave": "avenue", "rd": "road"}
MAY_CHANGE = {*TITLES, *AFTER_A_NAME, "chapter", "volume", "book", "part", "war"}
"""Text of nothing but letters changes only if it has one of these."""
MONEY = {
    "$": ("dollar", "cent", "cents"),
    "£": ("pound", "penny", "pence"),
    "€": ("euro", "cent", "cents"),
}
SIGNS = {
    "&": "and",
    "%": "percent",
    "°C": "degrees Celsius",
    "°F": "degrees Fahrenheit",
    "°": "degrees",
}
SCALES = {"k": "thousand", "m": "million", "bn": "billion"}
ROMAN = dict(zip("IVXLC", (1, 5, 10, 50, 100), strict=True))
NUMERAL = r"(?=[IVXLC])C{0,3}(?:XC|XL|L?X{0,3})(?:IX|IV|V?I{0,3})(?<=[IVXLC])(?![\w'’])"
MONTHS = "January|February|March|April|May|June|July|August|September|October|November|December"
YEAR = r"(?:1[1-9]|20)\d\d"
WHOLE = r"(?:\d{1,3}(?:,\d\d)*(?:,\d{3})+(?!\d)|\d+)"
ALONE = r"(?<![\w.,:/$£€])"
"""Before a number that is no part of a longer thing."""


class English:
    def __init__(self, language: str) -> None:
        self.names = NumberNames(language if language == "en_IN" else "en")

    @property
    def rules(self) -> list[Substitution]:
        short = "|".join(AFTER_A_NAME)
        titles = rf"(?:{'|'.join(TITLES)})\b\.?|(?:{'|'.join(ONLY_WITH_A_STOP)})\."
        scale = r"(?P<scale> (?i:thousand|[mb]illion|trillion)\b|(?i:k|m|bn)\b)?"
        rules: list[tuple[str, Callable[[re.Match[str]], str]]] = [
            (rf"(?<![\w'’])(?:(?P<place>(?ai:{short})\b\.?)|(?ai:{titles}))", _abbreviation),
            (
                rf"\b(?:(?<=(?i:chapter) )|(?<=(?i:volume) )|(?<=(?i:book|part) )|(?<=War )){NUMERAL}",
                self._heading,
            ),
            (r"\bNo\.(?= ?\d)|#(?=\d)", lambda _: "number"),
            (
                rf"(?=\d){ALONE}(?P<hour>[01]?\d|2[0-4]):(?P<minute>[0-5]\d)(?![\d:])"
                r"(?P<half> ?(?i:[ap]\.?m)\b)?",
                self._time,
            ),
            (rf"(?=\d){ALONE}(?P<decade>{YEAR}(?<=0)|[1-9]0)['’]?[sS]\b", self._decade),
            (rf"(?=\d){ALONE}(?P<first>{YEAR})[-–](?P<last>{YEAR}|\d\d)\b(?![-–/])", self._years),
            (r"–(?<=\d–)(?=\d)", lambda _: "to"),
            (r"[-−](?<![^\s(].)(?=\d)", lambda _: "minus"),
            (
                rf"(?=\d){ALONE}(?P<above>[1-9])[/⁄](?P<below>[2-9]|10|16)(?![\d/])|[¼-¾⅐-⅞]",
                self._fraction,
            ),
            (rf"(?P<sign>[$£€])(?P<whole>{WHOLE})(?:\.(?P<fraction>\d+))?{scale}", self._price),
            (
                rf"(?P<whole>{WHOLE})(?:(?P<fraction>(?:\.\d+)+)|(?P<ordinal>(?i:st|nd|rd|th))\b)?",
                self._number,
            ),
            (r"[&%]|°(?:[CF]\b)?", lambda match: SIGNS[match[0]]),
        ]
        return [(pattern, functools.partial(_in_place, spell)) for pattern, spell in rules]

    def _count(self, digits: str, kind: str = "cardinal") -> str:
        # The verbose form has "and" after the hundreds.
        verbose = "-verbose" if self.names.language == "en" else ""
        return self.names.whole(digits.replace(",", ""), kind + verbose)

    def _year(self, digits: str) -> str:
        if 2000 <= int(digits) < 2010:
            return self._count(digits)
        return NumberNames("en").said(int(digits), "numbering-year")

    def _number(self, match: re.Match[str]) -> str:
        whole = match["whole"]
        before = match.string[max(0, match.start() - 10) : match.start()]
        if match["fraction"]:
            fractions = map(self.names.digits, match["fraction"][1:].split("."))
            return " point ".join([self._count(whole), *fractions])
        is_day = len(whole) < 3 and 0 < int(whole) < 32 and re.search(rf"\b(?:{MONTHS}) $", before)
        if match["ordinal"] or is_day:
            return self._count(whole, "ordinal")
        return self._year(whole) if re.fullmatch(YEAR, whole) else self._count(whole)

    def _heading(self, match: re.Match[str]) -> str:
        """A lone I within a sentence is the pronoun."""
        if match[0] == "I" and re.match(r" +\w", match.string[match.end() : match.end() + 9]):
            return "I"
        values = [ROMAN[letter] for letter in match[0]]
        total = sum(a if a >= b else -a for a, b in itertools.pairwise([*values, 0]))
        return self._count(str(total))

    def _time(self, match: re.Match[str]) -> str:
        hour, minute = int(match["hour"]), int(match["minute"])
        half = " ".join(re.findall(r"\w", match["half"] or ""))
        on_the_hour = "" if half else "o'clock" if 1 <= hour <= 12 else "hundred"
        minutes = (
            ("oh " if minute < 10 else "") + self.names.said(minute) if minute else on_the_hour
        )
        return self.names.joined(self.names.said(hour), minutes, half)

    def _decade(self, match: re.Match[str]) -> str:
        decade = match["decade"]
        words = self._year(decade) if len(decade) == 4 else self._count(decade)
        return re.sub("y$", "ie", words) + "s"

    def _years(self, match: re.Match[str]) -> str:
        last = match["last"]
        return f"{self._year(match['first'])} to {self._year(last) if len(last) == 4 else self._count(last)}"

    def _fraction(self, match: re.Match[str]) -> str:
        above, below = map(int, re.findall(r"\d+", unicodedata.normalize("NFKC", match[0])))
        name = {2: "half", 4: "quarter"}.get(below) or self._count(str(below), "ordinal")
        words = f"{self.names.said(above)} {name if above == 1 else name.replace('half', 'halve') + 's'}"
        before = match.string[max(0, match.start() - 2) : match.start()]
        follows_a_number = re.search(r"\d ?$", before)
        return f"and {re.sub('^one ', 'a ', words)}" if follows_a_number else words

    def _price(self, match: re.Match[str]) -> str:
        unit, one, several = MONEY[match["sign"]]
        fraction = match["fraction"] or ""
        words = self._count(match["whole"])
        scale = (match["scale"] or "").strip().lower()
        if scale or len(fraction) not in (0, 2):
            point = fraction and f"point {self.names.digits(fraction)}"
            return self.names.joined(words, point, SCALES.get(scale, scale), f"{unit}s")
        cents = int(fraction or 0)
        large = f"{words} {unit}{'s' * (words != 'one')}" if words != "zero" or not cents else ""
        small = f"{self.names.said(cents)} {one if cents == 1 else several}"
        return self.names.joined(large, small if cents else "")


def _in_place(spell: Callable[[re.Match[str]], str], match: re.Match[str]) -> str:
    return apart(match, spell(match))


def _abbreviation(match: re.Match[str]) -> str:
    """St. and Dr. are a saint and a doctor before a name, and a street and a drive after one."""
    text = match.string
    start, end = match.span()
    short = match[0].removesuffix(".")
    word = (TITLES | ONLY_WITH_A_STOP).get(short.lower())
    if match["place"]:
        before = text[max(0, start - 30) : start]
        after_a_name = re.search(r"\b(?:[A-Z][a-z]+|\d+(?:st|nd|rd|th)) $", before)
        before_a_name = re.match(r" ?[A-Z]", text[end : end + 2])
        if after_a_name and short[0].isupper() and not (before_a_name and word):
            word = AFTER_A_NAME[short.lower()]
        elif short.lower() == "st" and not (before_a_name and short == "St") and short == match[0]:
            word = None
    if not word:
        return match[0]
    return word.upper() if short.isupper() else word.capitalize() if short[0].isupper() else word
