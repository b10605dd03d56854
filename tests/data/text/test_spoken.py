"""Books to the form in which a recogniser writes."""

import dataclasses
import functools
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import lm
from lm.config.settings import Tokenization
from lm.data.corpus import reading
from lm.data.corpus.prepare import prepare
from lm.data.corpus.texts import sentence_per_line
from lm.data.text import english
from lm.data.text.numbers import WORDS, SpokenNames
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import Tokenizer
from tests.bigrams import LINES, corpus_of, model_of, table

SETTINGS = {"split_sentences": True, "spell_out": True, "drop_punctuation": True, "case": "upper"}
PARAGRAPH = """“Mr. Darcy came in 1813,” she said. “It wasn’t
the 2nd time!” Dr. Grey--who paid £5--didn't
stay.

CHAPTER 12

* * *

Was it _really_ so? It was.

"""
SPOKEN = """MISTER DARCY CAME IN EIGHTEEN THIRTEEN SHE SAID
IT WASN'T THE SECOND TIME
DOCTOR GREY WHO PAID FIVE POUNDS DIDN'T STAY
CHAPTER TWELVE
WAS IT REALLY SO
IT WAS
"""


def said(text, **changes):
    return Tokenizer("word", spoken=Spoken.of(Tokenization(**SETTINGS | changes))).rewrite(text)


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        ("Mrs Smith & Capt. Cook, of St. Ives", "MISSUS SMITH AND CAPTAIN COOK OF SAINT IVES"),
        ("the gen was a col", "THE GEN WAS A COL"),
        (
            "1,250 or 3.14, 7%",
            "ONE THOUSAND TWO HUNDRED AND FIFTY OR THREE POINT ONE FOUR SEVEN PERCENT",
        ),
        ("$1, $2.50, $3 million", "ONE DOLLAR TWO DOLLARS FIFTY CENTS THREE MILLION DOLLARS"),
        ("007 on the 21st, B12", "ZERO ZERO SEVEN ON THE TWENTY FIRST B TWELVE"),
        ("9" * 5000, " ".join(["NINE"] * 5000)),
        ("'Tis the boys' o’clock <unk>", "TIS THE BOYS O'CLOCK <unk>"),
        ("cafe\u0301 soft\u00adly\u00a0straße", "CAFÉ SOFTLY STRASSE"),
        ("हिन्दी, भाषा।", "हिन्दी भाषा"),
        ("the 1870s and '90s", "THE EIGHTEEN SEVENTIES AND NINETIES"),
        ("at 7:00, 7:05 p.m. or 18:30", "AT SEVEN O'CLOCK SEVEN OH FIVE P M OR EIGHTEEN THIRTY"),
        ("$0.40 or £0.01", "FORTY CENTS OR ONE PENNY"),
        ("1914-18, May 3", "NINETEEN FOURTEEN TO EIGHTEEN MAY THIRD"),
        ("Baker St. was -4°C", "BAKER STREET WAS MINUS FOUR DEGREES CELSIUS"),
        ("2 1/2 cups, Chapter XIV", "TWO AND A HALF CUPS CHAPTER FOURTEEN"),
        ("so [LAUGHTER] the <UNK> {BREATH} was %HESITATION [noise] shut", "SO THE WAS SHUT"),
        ("[He goes out.] So.", "HE GOES OUT SO"),
    ],
    ids=lambda text: text[:12],
)
def test_what_is_said(written, spoken):
    assert said(written) == spoken == said(spoken)


def test_each_setting_acts_alone_and_numbers_follow_the_language():
    text, off = "Mr. Li, 2.", Spoken().stored()
    assert [said(text, **off | {name: SETTINGS[name]}) for name in SETTINGS] == [
        text,
        "Mister Li, two.",
        "Mr Li 2",
        "MR. LI, 2.",
    ]
    with pytest.raises(lm.UserError, match=r"tokenizer\.language=xx"):
        said("1", language="xx")


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [
        (
            "de",
            "Mr 21 Äpfel, 7.000 und 3,5",
            "mr einundzwanzig äpfel siebentausend und drei komma fünf",
        ),
        ("fr", "2\u202f000 ou 80 %", "deux mille ou quatre vingts pour cent"),
        ("tr", "İnce Işık", "ince ışık"),
        ("ja", "昨日、本を5冊読んだ。", "昨日本を五冊読んだ"),
        ("zh", "101人，0.5，3％，$20", "一百零一人零点五百分之三二十美元"),
        ("zh_TW", "20001.5", "二萬零一點五"),
        ("ja", "0.5%", "零点五パーセント"),
        ("ko", "5%, $3", "오 퍼센트 삼 달러"),
        ("ar", "٣٠٠ 5% ٢٫٥٪", "ثلاثمائة خمسة بالمائة اثنان فاصلة خمسة بالمائة"),
        ("pt", "2,5 e 7 $", "dois vírgula cinco e sete dólares"),
        (
            "pl",
            "3,14 i 22 $ i 5 $",
            "trzy przecinek jeden cztery i dwadzieścia dwa dolary i pięć dolarów",
        ),
        ("cs", "3,5 a 3 %", "tři čárka pět a tři procenta"),
        ("ru", "2,5 и 1,01%", "две целых пять десятых и одна целая одна сотая процента"),
        ("ru", "21 $, 0,25", "двадцать один доллар ноль целых двадцать пять сотых"),
        ("fr_CH", "1 $ ou 70 €", "un dollar ou septante euros"),
        ("tr", "%5", "yüzde beş"),
        ("nb", "1100", "tusen ett hundre"),
        ("da", "100 2100", "hundrede to tusind ethundrede"),
        ("fil", "2", "dalawá"),
        ("en_US", "Mr. Li, 1999", "mister li nineteen ninety nine"),
        ("en_IN", "2,00,000", "two lakh"),
    ],
)
def test_other_languages(language, written, spoken):
    assert said(written, language=language, case="lower") == spoken


@pytest.mark.parametrize("language", ["en", "en_IN", "zh", "de", "ja", "ru", "tr"])
def test_a_number_of_any_length_is_spelt(language):
    text = " x ".join("7" * length for length in range(1, 16))
    assert not any(map(str.isdigit, set(said(text, language=language)) & set("0123456789")))


def test_each_listed_language_has_a_word_for_each_mark():
    for code, words in WORDS.items():
        names = SpokenNames(code)
        found = [names.amount("12", "5", sign) for sign in ("", *"%$£€")]
        assert len(set(found)) == len(words.split("; ")) == 5
        assert not re.search(r"[\d%/{}]", "".join(found))


@pytest.mark.parametrize("language", ["am", "lt", "zu"])
def test_a_language_whose_numbers_would_be_wrong_is_refused(language):
    with pytest.raises(lm.UserError, match=rf"language={language}.*spell_out=false"):
        said("1", language=language)
    assert said("1", language=language, spell_out=False) == "1"


@pytest.mark.parametrize(
    ("language", "written", "spoken"),
    [("zh", "101.5%", "一百〇一点五%"), ("pl", "2.5", "dwa pięć"), ("am", "200", "ሁለት መቶ")],
)
def test_the_second_edition_keeps_its_numbers(language, written, spoken):
    conventions = {"decimal": ".", "group": ",", "%": "{}%"}
    stored = Spoken(spell_out=True, language=language, edition=2, conventions=conventions)
    assert Tokenizer("word", spoken=stored).rewrite(written) == spoken


def test_a_stored_tokenizer_keeps_the_rules_that_it_was_made_with(tmp_path):
    stored = {
        "kind": "char",
        "replacements": [],
        "tokens": [],
        "spoken": SETTINGS | {"language": "en"},
    }
    (tmp_path / "tokenizer.json").write_text(json.dumps(stored | {"format": 2}))
    Tokenizer.load(tmp_path).save(tmp_path)
    found = Tokenizer.load(tmp_path).rewrite("[NOISE] at 9:00, $2.50")
    assert found == "NOISE AT NINE ZERO ZERO TWO DOLLARS FIFTY"


@pytest.mark.parametrize("block", [40, 97, 1 << 18])
def test_sentences_do_not_depend_on_wrapping_or_blocks(block, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", block)
    lines = sentence_per_line(reading.in_blocks([PARAGRAPH * 9]), "en")
    assert said("".join(lines)) == SPOKEN * 9


def test_transcripts_without_stops_keep_their_lines():
    assert "".join(sentence_per_line([SPOKEN * 30], "en")) == SPOKEN * 30


@pytest.fixture(scope="module", params=["word", "char", "sentencepiece"])
def books(request, tmp_path_factory):
    return corpus_of(
        PARAGRAPH * 60, tmp_path_factory.mktemp("books"), kind=request.param, **SETTINGS
    )


def test_the_rules_are_stored_and_applied_to_what_is_scored(books):
    assert books.tokenizer.decode(books.ids("train").tolist()).startswith(SPOKEN * 2)
    assert json.loads((books.folder / "tokenizer.json").read_bytes())["format"] == 4
    written, spoken, new = model_of(books).score(
        ["Dr. Grey, twelve?", "DOCTOR GREY TWELVE", "Dr. Gay, 13"]
    )
    assert written.tokens == spoken.tokens
    assert (written.unseen_words, new.unseen_words) == (0, 1)


@given(LINES | st.text("Mr. 12,$%'a", max_size=12))
def test_the_table_keeps_the_written_words(books, line):
    rows = table(books, line)
    bits = -model_of(books).score(line).log_prob / np.log(2)
    assert len(rows) == len(line.split()) + 1
    assert sum(float(row[3]) for row in rows) == pytest.approx(bits, abs=1e-4 * len(rows))


def test_a_line_longer_than_a_block_gets_the_tokens_that_it_has_whole(books, tmp_path, monkeypatch):
    monkeypatch.setattr(reading, "BLOCK", 50)
    text = " ".join(SPOKEN.split() * 40) + "\n"
    for split in ("train", "valid"):
        (tmp_path / f"{split}.txt").write_text(text)
    tokenizer = dataclasses.replace(
        books.tokenizer, spoken=Spoken(**SETTINGS | {"split_sentences": False})
    )
    corpus = prepare(lm.Config(data_root=tmp_path), tokenizer)
    assert corpus.ids("train").tolist() == tokenizer.encode(text).tolist()


def test_fine_tuning_adds_to_the_word_list_and_damage_is_noticed(tmp_path):
    first = corpus_of("old words\n" * 99, tmp_path)
    (tmp_path / "more").write_text("new words\n" * 99)
    second = prepare(lm.Config(data_root=tmp_path / "more"), first.tokenizer)
    second.inherit(first.tokenizer, first.seen_once)
    assert second.tokenizer.word_list.split() == ["new", "old", "words"]
    (second.folder / "words.txt").write_text("words\n")
    with pytest.raises(lm.UserError, match=r"words\.txt"):
        type(second)(second.folder).checked()


@given(
    st.lists(
        st.sampled_from(
            [
                *sorted(english.MAY_CHANGE),
                *english.ONLY_WITH_A_STOP,
                "ii",
                "no",
                "it's",
                "mr's",
                "a",
            ]
        )
    )
)
def test_the_quick_test_passes_only_what_the_rules_leave_alone(words):
    for case in ("upper", "lower"):
        spoken, text = (
            Spoken.of(Tokenization(**SETTINGS | {"case": case})),
            getattr(" ".join(words), case)(),
        )
        plainly = functools.reduce(lambda x, rule: re.sub(*rule, x), spoken.rules, text)
        assert Tokenizer("word", spoken=spoken).rewrite(text) == plainly
