"""Numbers in words, by the rules of Unicode's CLDR: unicode-rbnf has their names, and babel how they
are written.
"""

import functools
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from decimal import Decimal
from typing import Any

from lm.util.errors import UserError

Substitution = tuple[str, str | Callable[[re.Match[str]], str]]
"""The first two arguments of `re.sub`. Rules have this form so that `words` can follow them."""
UNSPACED = (
    "\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3005-\u3007\u3040-\u30ff\u3400-\u9fff\uff66-\uff9f"
)
"""The letters of Thai, Lao, Burmese, Khmer, Japanese and Chinese, which have no spaces between words."""
MAX_NUMBER_LENGTH = 12
"""One with more digits is read digit by digit, as is one that starts with 0."""
SPACES = " \u00a0\u202f"


def apart(match: re.Match[str], words: str) -> str:
    """`words` in place of the match, kept from running into its neighbours."""

    def gap(neighbour: str) -> str:
        return " " if neighbour.isalnum() and not re.match(f"[{UNSPACED}]", neighbour) else ""

    text = match.string
    start, end = match.span()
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

    known = RbnfEngine.get_supported_languages()
    plain = language.partition("_")[0]
    code = language if language in known else {"nb": "no"}.get(plain, plain)
    return RbnfEngine.for_language(code)


@dataclass(frozen=True)
class NumberNames:
    language: str

    def said(self, number: int | str, rules: str | None = None) -> str:
        """By CLDR's set of `rules`, such as ordinal; by default, as in counting."""
        rulesets = rules and [f"spellout-{rules}"]
        found = _engine(self.language).format_number(number, ruleset_names=rulesets)
        return " ".join(found.text.replace(",", "").replace("\u200b", "").split())

    def joined(self, *words: str) -> str:
        gap = "" if re.match(f"[{UNSPACED}]", self.said(1)) else " "
        return gap.join(filter(None, words))

    def digits(self, digits: str) -> str:
        return self.joined(*(self.said(int(digit)) for digit in digits))

    def whole(self, digits: str, rules: str | None = None) -> str:
        one_by_one = len(digits) > MAX_NUMBER_LENGTH or not int(digits[0])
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


# Numbers as they are spoken outside English.
#
# CLDR has the names of whole numbers. Its words around them are for print, such as "US dollars" or the
# sign % itself, so those are listed here. A language is listed only if its whole numbers come out rightly.


WORDS = {
    "ar": "فاصلة; بالمائة; دولار; جنيه; يورو",
    "cs": (
        "čárka; procento/procenta/procent/procenta; dolar/dolary/dolarů/dolaru; "
        "libra/libry/liber/libry; euro/eura/eur/eura"
    ),
    "da": "komma; procent; dollar; pund; euro",
    "de": "Komma; Prozent; Dollar; Pfund; Euro",
    "el": "κόμμα; τοις εκατό; δολάριο/δολάρια; λίρα/λίρες; ευρώ",
    "eo": "komo; procento/procentoj; dolaro/dolaroj; pundo/pundoj; eŭro/eŭroj",
    "es": "coma; por ciento; dólar/dólares; libra/libras; euro/euros",
    "et": "koma; protsent/protsenti; dollar/dollarit; nael/naela; euro/eurot",
    "fa": "ممیز; درصد; دلار; پوند; یورو",
    "fi": "pilkku; prosentti/prosenttia; dollari/dollaria; punta/puntaa; euro/euroa",
    "fil": "tuldok; porsyento; dolyar; pound; euro",
    "fr": "virgule; pour cent; dollar/dollars; livre/livres; euro/euros",
    "he": "נקודה; אחוז; דולר; פאונד; אירו",
    "hi": "दशमलव; प्रतिशत; डॉलर; पाउंड; यूरो",
    "hr": "zarez; posto; dolar/dolara; funta/funte/funti/funte; euro/eura",
    "hu": "egész; százalék; dollár; font; euró",
    "id": "koma; persen; dolar; pound; euro",
    "it": "virgola; per cento; dollaro/dollari; sterlina/sterline; euro",
    "ja": "点; パーセント; ドル; ポンド; ユーロ",
    "ka": "მძიმე; პროცენტი; დოლარი; ფუნტი; ევრო",
    "ko": "점; 퍼센트; 달러; 파운드; 유로",
    "lv": "komats; procents/procenti; dolārs/dolāri; mārciņa/mārciņas; eiro",
    "ms": "perpuluhan; peratus; dolar; paun; euro",
    "nl": "komma; procent; dollar; pond; euro",
    "nn": "komma; prosent; dollar; pund; euro",
    "no": "komma; prosent; dollar; pund; euro",
    "pl": (
        "przecinek; procent/procent/procent/procenta; dolar/dolary/dolarów/dolara; "
        "funt/funty/funtów/funta; euro"
    ),
    "pt": "vírgula; por cento; dólar/dólares; libra/libras; euro/euros",
    "ru": (
        "запятая; процент/процента/процентов/процента; доллар/доллара/долларов/доллара; "
        "фунт/фунта/фунтов/фунта; евро"
    ),
    "sq": "presje; për qind; dollar/dollarë; paund; euro",
    "sr": "запета; посто; долар/долара; фунта/фунте/фунти/фунте; евро/евра",
    "sv": "komma; procent; dollar; pund; euro",
    "sw": "nukta; asilimia {}; dola {}; pauni {}; yuro {}",
    "th": "จุด; เปอร์เซ็นต์; ดอลลาร์; ปอนด์; ยูโร",
    "tr": "virgül; yüzde {}; dolar; sterlin; euro",
    "uk": (
        "кома; відсоток/відсотки/відсотків/відсотка; долар/долари/доларів/долара; "
        "фунт/фунти/фунтів/фунта; євро"
    ),
    "vi": "phẩy; phần trăm; đô la; bảng; euro",
    "yue": "點; 百分之{}; 美元; 英鎊; 歐元",
    "yue_Hans": "点; 百分之{}; 美元; 英镑; 欧元",
    "zh": "点; 百分之{}; 美元; 英镑; 欧元",
    "zh_Hant": "點; 百分之{}; 美元; 英鎊; 歐元",
}
"""For the decimal mark, %, $, £ and €. A unit follows its number, unless {} stands for that. Its forms
are for one and for any other number; or for one, for a few, for many and for a fraction."""
SIGNS = {"%": 1, "％": 1, "٪": 1, "$": 2, "£": 3, "€": 4}
"""Each one's place among those words."""
CLDR_CODES = {
    "nb": "no",
    "yue_CN": "yue_Hans",
    "zh_HK": "zh_Hant",
    "zh_MO": "zh_Hant",
    "zh_TW": "zh_Hant",
}
ERRATA = {
    "ar": [("إثن", "اثن"), ("(ثلاث|أربع|خمس|ست|سبع|ثمان|تسع)ي?ة مائة", r"\1مائة")],
    "cs": [("dva miliardy", "dvě miliardy")],
    "da": [(r"(?<=.)\bhundrede", "ethundrede")],
    "el": [("χίλιάδες", "χιλιάδες")],
    "ja": [("〇", "零")],
    "no": [(r"(tusen|million|millioner|milliard|milliarder) hundre", r"\1 ett hundre")],
}
"""Where CLDR's names are misspelt, or are not the spoken ones."""
RUSSIAN_PLACES = ("десят", "сот", "тысячн", "десятитысячн", "стотысячн", "миллионн")


def _code(language: str) -> str:
    plain = language.partition("_")[0]
    return CLDR_CODES.get(language) or CLDR_CODES.get(plain, plain)


def check_language(language: str) -> None:
    if _code(language) not in ("en", *WORDS):
        codes = sorted(x for x in ("en", *WORDS) if x.isalpha())
        raise UserError(
            f"Numbers cannot be spelt out rightly in tokenizer.language={language}. Set "
            "--tokenizer.spell_out=false, and write the text's numbers as words yourself. They can "
            f"be in: {', '.join(codes)}."
        )


class SpokenNames(NumberNames):
    """`language` is a key of `WORDS`, perhaps with a region."""

    @property
    def _key(self) -> str:
        return self.language if self.language in WORDS else _code(self.language)

    def said(self, number: int | str, rules: str | None = None) -> str:
        # The default rules for Chinese write zero as a circle, and not as the spoken 零.
        words = super().said(number, rules or ("cardinal" if self._key[:2] == "zh" else None))
        for wrong, right in ERRATA.get(self._key, ()):
            words = re.sub(wrong, right, words)
        return words

    def _form(self, forms: str, number: Decimal) -> str:
        from unicode_rbnf.plural_rules import get_plural_category

        category = get_plural_category(self.language, number)
        match forms.split("/"):
            case [one, few, many, of_a_fraction]:
                is_whole = number.as_tuple().exponent == 0
                return {"one": one, "few": few}.get(category, many) if is_whole else of_a_fraction
            case [one, other]:
                return one if category == "one" else other
        return forms

    def _in_russian(self, whole: str, fraction: str) -> str:
        """2,5 is two wholes and five tenths."""
        words = []
        for digits, stem in ((whole, "цел"), (fraction, RUSSIAN_PLACES[len(fraction) - 1])):
            words.append(self.whole(digits.lstrip("0") or "0", "cardinal-feminine"))
            words.append(stem + self._form("ая/ых", Decimal(digits[-9:])))
        return self.joined(*words)

    def amount(self, whole: str, fraction: str, sign: str) -> str:
        """The last two may be empty."""
        own = WORDS[self._key].split("; ")
        if not fraction:
            words = self.whole(whole)
        elif self._key == "ru" and len(fraction) <= len(RUSSIAN_PLACES):
            words = self._in_russian(whole, fraction)
        else:
            words = self.joined(self.whole(whole), own[0], self.digits(fraction))
        if not sign:
            return words
        # No plural rule looks at more of a number, and one of any length must do.
        number = Decimal(f"{whole[-9:]}.{fraction[:9]}")
        unit = self._form(own[SIGNS[sign]], number)
        return unit.format(words) if "{}" in unit else self.joined(words, unit)


def rules_for_language(language: str, written: Mapping[str, str]) -> list[Substitution]:
    """`written` are the language's `conventions`."""
    code = _code(language)
    names = SpokenNames(language if language.partition("_")[0] == code else code)
    decimal = written["decimal"]
    group = written["group"]
    if code in ("ar", "fa"):  # Their own digits come with marks of their own.
        decimal += "٫"
        group += "٬"

    def spelt(match: re.Match[str]) -> str:
        whole = re.sub(r"\D", "", match["whole"])
        sign = match["before"] or match["after"] or ""
        return apart(match, names.amount(whole, match["fraction"] or "", sign))

    return [(pattern(decimal, group, "".join(SIGNS)), spelt)]
