"""Numbers in words, by the rules of Unicode's CLDR: unicode-rbnf has their names, and babel how they
are written."""

import functools
import re
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

Rule = tuple[str, str | Callable[[re.Match[str]], str]]
"""The first two arguments of `re.sub`. Rules have this form so that `words` can follow them."""
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f"
)
"""The letters of Thai, Lao, Burmese, Khmer, Japanese and Chinese, which have no spaces between words."""
LONGEST_NUMBER = 12
"""One with more digits is read digit by digit, as is one that starts with 0."""
SPACES = " \u00a0\u202f"


def apart(match: re.Match[str], words: str) -> str:
    """`words` in place of the match, kept from running into its neighbours."""

    def gap(neighbour: str) -> str:
        return " " * (neighbour.isalnum() and not re.match(f"[{UNSPACED}]", neighbour))

    text, (start, end) = match.string, match.span()
    return gap(text[start - 1 : start]) + words + gap(text[end : end + 1])


def conventions(language: str) -> dict[str, str]:
    """How numbers are written. A tokenizer stores these, so its use needs no babel."""
    import babel
    from babel import numbers

    try:
        locale = babel.Locale.parse(language)
    except babel.UnknownLocaleError:
        locale = babel.Locale.parse(language.partition("_")[0])
    return {
        "decimal": numbers.get_decimal_symbol(locale),
        "group": numbers.get_group_symbol(locale),
    }


@functools.cache
def _engine(language: str) -> Any:
    from unicode_rbnf import RbnfEngine  # Most hypotheses have no digit.

    known, plain = RbnfEngine.get_supported_languages(), language.partition("_")[0]
    return RbnfEngine.for_language(
        language if language in known else {"nb": "no"}.get(plain, plain)
    )


@dataclass(frozen=True)
class Names:
    language: str

    def said(self, number: int | str, rules: str | None = None) -> str:
        """By CLDR's set of `rules`, such as ordinal; by default, as in counting."""
        found = _engine(self.language).format_number(
            number, ruleset_names=rules and [f"spellout-{rules}"]
        )
        return " ".join(found.text.replace(",", "").replace("\u200b", "").split())

    def joined(self, *words: str) -> str:
        gap = "" if re.match(f"[{UNSPACED}]", self.said(1)) else " "
        return gap.join(filter(None, words))

    def digits(self, digits: str) -> str:
        return self.joined(*(self.said(int(digit)) for digit in digits))

    def whole(self, digits: str, rules: str | None = None) -> str:
        one_by_one = len(digits) > LONGEST_NUMBER or not int(digits[0])
        return self.digits(digits) if one_by_one else self.said(int(digits), rules)


def pattern(decimal: str, group: str, signs: str) -> str:
    """Of a number in any language, with one of `signs` before or after it. `decimal` and `group`
    are the characters that may serve as each."""
    by_twos = "," in group
    group = SPACES if group in SPACES else "'’" if group in "'’" else group
    decimal, group, signs = (f"[{re.escape(x)}]" for x in (decimal, group, signs))
    pairs = rf"(?:{group}\d\d)*" * by_twos
    return (
        rf"(?P<before>{signs})?(?P<whole>\d{{1,3}}{pairs}(?:{group}\d{{3}})+(?!\d)|\d+)"
        rf"(?:{decimal}(?P<fraction>\d+))?(?(before)|(?:[{SPACES}]?(?P<after>{signs}))?)"
    )
