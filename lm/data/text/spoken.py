"""Written text as a recogniser would put it: numbers as words, no punctuation, one letter case.

Stored tokenizers rely on these rules. To change what one gives, add an edition.
"""

import re
import unicodedata
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property
from typing import Any

from lm.config.settings import Tokenization
from lm.data.text import numbers
from lm.data.text.earlier_editions import FirstEdition, second_edition
from lm.data.text.english import MAY_CHANGE, English
from lm.data.text.numbers import UNSPACED, Substitution, check_language, rules_for_language

EDITION = 3
SETTINGS = {"split_sentences", "spell_out", "drop_punctuation", "case", "language"}
NOISE = (
    r"(?!<unk>)(?:\[(?:[\w/-]{2,30}|[A-Z][A-Z _-]{1,40})\]|</?[A-Za-z_/-]{1,30}>"
    r"|\{[A-Z_]{2,30}\}|\+\+\w{1,30}\+\+|\(?%[A-Z]{2,30}\)?)"
)
"""Transcribers' tags, such as [NOISE], <UNK>, {BREATH} and %HESITATION."""
PLAIN = {
    case: re.compile(rf"[{x}]++(?:[ '][{x}]++)*\n?")
    for case, x in (("upper", "A-Z"), ("lower", "a-z"))
}
DOTTED_I = ("tr", "az")
"""In Unicode's SpecialCasing, these pair i with İ, and ı with I."""


def _unless_part_of_a_word(match: re.Match[str]) -> str:
    """Python's \\w leaves out the vowel signs and joiners that many scripts spell with."""
    if match[0] == "<unk>" or match[0] in "\u200c\u200d":
        return match[0]
    kind = unicodedata.category(match[0])
    return match[0] if kind[0] == "M" else "" if kind == "Cf" else " "


@dataclass(frozen=True)
class Spoken:
    """The first five are the `tokenizer` settings of the same names."""

    split_sentences: bool = False
    spell_out: bool = False
    drop_punctuation: bool = False
    case: str = "keep"
    language: str = "en"
    edition: int = 1
    conventions: dict[str, str] = field(default_factory=dict, hash=False)

    @staticmethod
    def of(settings: Tokenization) -> "Spoken":
        if not (spoken := Spoken(**settings.model_dump(include=SETTINGS), edition=EDITION)):
            return Spoken()
        if not spoken.spell_out:
            return spoken
        check_language(spoken.language)
        return replace(spoken, conventions=numbers.conventions(spoken.language))

    def __bool__(self) -> bool:
        return (
            self.split_sentences or self.spell_out or self.drop_punctuation or self.case != "keep"
        )

    def stored(self) -> dict[str, Any]:
        return {name: x for name, x in asdict(self).items() if self.edition > 1 or name in SETTINGS}

    @cached_property
    def rules(self) -> list[Substitution]:
        rules = list[Substitution]()
        is_first = self.edition == 1
        if self.drop_punctuation and not is_first:
            rules.append((NOISE, " "))
        if self.spell_out:
            rules += self._spelling()
        if self.drop_punctuation:
            if not is_first:
                rules.append((rf"(?<=[{UNSPACED}])[^\w\s]+(?=[{UNSPACED}])", _without_marks))
            rules += [
                ("[’ʼ]", "'"),
                (r"<unk>|[^\w\s']|_", _unless_part_of_a_word),
                (r"(?<!\w)'|'(?!\w)|[^\S\n ]", " "),
                (r"(?m)^ +| +(?= |$)", ""),
            ]
        if self.case != "keep":
            if not is_first and self.language.partition("_")[0] in DOTTED_I:
                pairs = {"i": "İ"} if self.case == "upper" else {"I": "ı", "İ": "i"}
                rules.append((f"[{''.join(pairs)}]", lambda match: pairs[match[0]]))
            elif not is_first and self.case == "lower":
                rules.append(("İ", "i"))
            fold = str.upper if self.case == "upper" else str.lower
            unfolded = rf"(<unk>)|[^\s<'{fold('a-z')}]+"
            rules.append((unfolded, lambda match: match[1] or fold(match[0])))
        return rules

    def leaves_alone(self, text: str) -> bool:
        """A quick test, which most of a recogniser's lines pass."""
        plain = PLAIN.get(self.case) if self.edition > 1 else None
        if not (plain and plain.fullmatch(text)):
            return False
        return MAY_CHANGE.isdisjoint(text.lower().replace("'", " ").split())

    def _spelling(self) -> list[Substitution]:
        if self.edition == 1:
            return FirstEdition(self.language).rules
        if self.language.partition("_")[0] == "en":
            return English(self.language).rules
        if self.edition == 2:
            return second_edition(self.language, self.conventions)
        return rules_for_language(self.language, self.conventions)


def _without_marks(match: re.Match[str]) -> str:
    """Between two letters of a script without spaces, punctuation leaves none."""
    return "".join(x for x in match[0] if unicodedata.category(x)[0] == "M")
