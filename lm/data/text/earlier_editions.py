"""How stored tokenizers spell out: those of the first edition, and those of the second outside English.
They must go on giving the ids that they gave, so none of this may change."""

import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from lm.data.text.numbers import NumberNames, Substitution, apart, pattern
from lm.util.errors import UserError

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
SIGNS = {"&": "and", "%": "percent", "$": "dollar", "£": "pound", "€": "euro"}
ENGLISH_NUMBER = (
    r"(?P<sign>[$£€])?(?P<whole>[0-9]{1,3}(?:,[0-9]{3})+(?![0-9])|[0-9]+)"
    r"(?:\.(?P<fraction>[0-9]+)|(?P<ordinal>(?i:st|nd|rd|th))\b)?"
    r"(?(sign)(?P<scale> (?i:thousand|[mb]illion)\b)?)"
)
MAX_NUMBER_LENGTH = 12
"""One with more digits is read digit by digit, as is one that starts with 0."""
YEARS = range(1100, 2100)


def _apart(match: re.Match[str], words: str) -> str:
    """`words` in place of the match, kept from running into its neighbours."""
    before = match.string[match.start() - 1 : match.start()]
    after = match.string[match.end() : match.end() + 1]
    return " " * before.isalnum() + words + " " * after.isalnum()


def _abbreviation(match: re.Match[str]) -> str:
    short = match[0].removesuffix(".")
    word = (TITLES | ONLY_WITH_A_STOP)[short.lower()]
    cased = word.upper() if short.isupper() else word.capitalize() if short[0].isupper() else word
    return _apart(match, cased)


@dataclass(frozen=True)
class FirstEdition:
    language: str

    def _said(self, number: Any, kind: str = "cardinal") -> str:
        from num2words import num2words  # Slow to import, and most hypotheses have no digit.

        try:
            return str(num2words(number, lang=self.language, to=kind))
        except NotImplementedError:
            raise UserError(
                f"Numbers cannot be spelt out in tokenizer.language={self.language}. Give one of "
                "num2words' codes, such as en, de or fr, or set --tokenizer.spell_out=false."
            ) from None

    def _digits(self, digits: str) -> str:
        return " ".join(self._said(int(digit)) for digit in digits)

    def _whole(self, digits: str, kind: str = "cardinal") -> str:
        one_by_one = len(digits) > MAX_NUMBER_LENGTH or digits.startswith("0")
        return self._digits(digits) if one_by_one else self._said(int(digits), kind)

    def _english(self, match: re.Match[str]) -> str:
        whole = match["whole"]
        fraction = match["fraction"]
        sign = match["sign"]
        is_year = match[0] == whole and len(whole) == 4 and int(whole) in YEARS
        kind = "ordinal" if match["ordinal"] else "year" if is_year else "cardinal"
        words = self._whole(whole.replace(",", ""), kind)
        is_price = sign and len(fraction or "") == 2 and not match["scale"]
        if fraction and not is_price:
            words += f" point {self._digits(fraction)}"
        if sign:
            words += match["scale"] or ""
            words += f" {SIGNS[sign]}" + ("s" if words != "one" else "")
        if is_price and int(fraction):
            words += f" {self._said(int(fraction))}"
        return _apart(match, words)

    @property
    def rules(self) -> list[Substitution]:
        if self.language != "en":
            return [("[0-9]+", lambda match: _apart(match, self._whole(match[0])))]
        titles = rf"(?:{'|'.join(TITLES)})\b\.?|(?:{'|'.join(ONLY_WITH_A_STOP)})\."
        return [
            (rf"(?<![\w'’])(?ai:{titles})", _abbreviation),
            (ENGLISH_NUMBER, self._english),
            ("[&%]", lambda match: _apart(match, SIGNS[match[0]])),
        ]


def _point(names: NumberNames) -> str:
    with suppress(Exception):  # Not every language has a rule for fractions.
        if found := re.fullmatch(rf"{names.said(2)}\s*(\S+?)\s*{names.said(5)}", names.said("2.5")):
            return found[1].replace("・", "点")
    return ""


def second_edition(language: str, written: Mapping[str, str]) -> list[Substitution]:
    """`written` has the decimal and group marks, and a template for each sign."""
    names = NumberNames(language)

    def spelt(match: re.Match[str]) -> str:
        words = names.whole(re.sub(r"\D", "", match["whole"]))
        if match["fraction"]:
            words = names.joined(words, _point(names), names.digits(match["fraction"]))
        if sign := match["before"] or match["after"]:
            forms = written[sign.replace("％", "%")].split()
            words = names.joined(*(x.replace("{}", words) for x in forms))
        return apart(match, words)

    return [(pattern(written["decimal"], written["group"], "$£€%％"), spelt)]
