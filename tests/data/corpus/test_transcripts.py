"""Subtitles, transcripts and records, as `--mode=prepare --output` shows that they were read."""

import pytest

from lm import Config, UserError
from lm.data.corpus import reading, sources
from lm.data.corpus.files import File
from lm.inference import inputs
from tests.files import write

SAID = "THE TIDE IS OUT\nWE CAN WALK ACROSS\nBRING A LAMP\n"
SRT = """1
00:00:01,000 --> 00:00:02,000
<i>The tide</i>
is out

2
00:00:03,000 --> 00:00:04,500
- We can walk across
- [WIND] Bring a lamp.
"""
FILES = {
    "a.srt": SRT,
    "saved on Windows.srt": "\ufeff" + SRT.replace("\n", "\r\n"),
    "a.vtt": "WEBVTT\n\n" + SRT.replace(",", "."),
    "7-12.trans.txt": "7-12-0000 THE TIDE IS OUT\n7-12-0001 WE CAN WALK ACROSS\n7-12-0002 BRING A LAMP\n",
    "ids.txt": "spk1_001 the tide is out\nspk1_002 we can walk across\nspk2_001 bring a lamp\n",
    "a.trn": "the tide is out (a-1)\nwe can <UNK> walk across (a-2)\nbring a lamp (b-1)\n",
    "a.stm": ";; a comment\nrec 1 ann 0.5 2.0 <o,f0,female> the tide is out\n"
    "rec 1 gap 2.0 3.0 ignore_time_segment_in_scoring\n"
    "rec 1 bo 3.0 4.5 we can walk across\nrec 1 bo 4.5 6 bring a lamp\n",
    "a.jsonl": '{"text": "The tide is out"}\n{"text": "We can walk across"}\n{"text": "Bring a lamp."}\n',
    "a.csv": "id,text\n1,The tide is out\n2,We can walk across\n3,Bring a lamp.\n",
}


@pytest.fixture
def prepare(command, tmp_path):
    def prepare(files, *flags, code=0):
        write(tmp_path / "text", files)
        write(tmp_path, {"held.txt": "A lamp.\n"})
        corpus = [f"--data_root={tmp_path / 'text'}", f"--data.valid={tmp_path / 'held.txt'}"]
        output = f"--output={tmp_path / 'read.txt'}"
        done = command(
            "--config_file=lstm-rescore", "--mode=prepare", *corpus, output, *flags, code=code
        )
        return done.err if code else (tmp_path / "read.txt").read_text()

    return prepare


@pytest.mark.parametrize("name", FILES)
def test_only_what_was_said_is_read_and_each_record_stays_apart(name, prepare):
    assert prepare({name: FILES[name]}, "--tokenizer.kind=word") == SAID


@pytest.mark.parametrize("kind", ["char", "sentencepiece"])
def test_no_sentence_goes_on_into_the_next_file(kind, prepare, monkeypatch):
    monkeypatch.setattr("lm.cli.outputs.IDS_PER_CHUNK", 25)
    files = {"a.txt": "The tide\nis out. We can walk across", "b.txt": "bring a lamp."}
    assert prepare(files, f"--tokenizer.kind={kind}") == SAID


def test_dates_and_years_are_not_taken_for_ids(prepare):
    diary = "2020-01-05 rain\n2020-01-06 sun\n2020-01-07 fog\n2020-01-08 fog\n"
    plain = [f"--tokenizer.{x}=false" for x in ("spell_out", "drop_punctuation")]
    assert prepare({"a.txt": diary}, *plain, "--tokenizer.case=keep") == diary


@pytest.mark.parametrize("name", ["a.srt", "a.vtt", "a.trn", "a.stm"])
def test_a_file_that_is_not_what_its_name_says_is_refused(name, prepare):
    assert "name it .txt" in prepare({name: "Only some words.\n"}, code=2)


def test_the_output_cannot_replace_or_join_the_corpus(prepare, tmp_path):
    for name in ("text/a.txt", "text/new.txt", "held.txt"):
        assert "corpus" in prepare({"a.txt": SAID}, f"--output={tmp_path / name}", code=2)
    assert [x.read_text() for x in (tmp_path / "text").iterdir()] == [SAID]


@pytest.fixture
def read(tmp_path):
    def read(name, text):
        file = File.on_disk(write(tmp_path, {name: text}) / name, name)
        return "".join(reading.read_blocks([file], "utf-8", "text")).splitlines()

    return read


WEBVTT = """WEBVTT - the harbour
Kind: captions

STYLE
::cue { color: red }

NOTE checked twice,
by two of us

f3a9/7-0
0:0:1.5 --> 0:0:2.25 align:start
<v.loud Ann Lee>The <c.wet>tide</c><00:00:02.000> is
out</v> <v Bo>Salt &amp; sand, 1 < 2

silence
00:03.000 --> 00:04.000

NOTE

the last
100:00:05.000 --> 100:00:06.000
<ruby>海<rt>うみ</rt></ruby> in
1984
"""


@pytest.mark.parametrize("name", ["a.vtt", "a.srt"])
@pytest.mark.parametrize("end", ["\n", "\r\n", " \n"])
def test_webvtt_gives_only_the_text_of_its_cues(name, end, read):
    text = WEBVTT.replace("\nNOTE\n", "") if end == " \n" else WEBVTT
    expected = ["The tide is out", "Salt & sand, 1 < 2", "海 in 1984"]
    assert read(name, text.replace("\n", end)) == expected


def cues(*rows):
    times = "00:00:{:06.3f} --> 00:00:{:06.3f}"
    return "".join(f"{n}\n{times.format(*x[:2])}\n{x[2]}\n\n" for n, x in enumerate(rows, 1))


@pytest.mark.parametrize("name", ["a.vtt", "a.srt"])
@pytest.mark.parametrize(
    ("rows", "expected"),
    [
        ([(0, 2, " \na"), (2, 2.01, "a\n "), (2.01, 4, "a\nb"), (4, 4.01, "b\n ")], "a|b"),
        ([(0, 2, " \na"), (2, 2.01, "a\n "), (2.01, 4, "a\na"), (4, 4.01, "a\n ")], "a|a"),
        ([(0, 1, "a"), (1, 2, "a\nb"), (2, 3, "a\nb\nc"), (3, 4, "b\nc\nd")], "a|b|c|d"),
        ([(0, 1, "No."), (1, 2, "No."), (5, 6, "No.\nNot in\n1984")], "No.|No.|No. Not in 1984"),
    ],
)
def test_a_row_that_rolls_up_is_read_once_and_one_said_again_twice(name, rows, expected, read):
    assert read(name, "WEBVTT\n\n" * (name == "a.vtt") + cues(*rows)) == expected.split("|")


@pytest.mark.parametrize(
    ("name", "text", "cause"),
    [
        ("a.vtt", "WEBVTT\n\n1s --> 2s\na\n", "line 3: the times in '1s --> 2s'"),
        ("a.srt", SRT.replace("00:00:03,000", "00:03"), "line 7: the times"),
        ("a.vtt", "WEBVTT\n\n00:01.000 --> 00:02.000\na\n\nb\n", "line 6: 'b' is in no cue"),
        ("a.vtt", "WEBVTT\n\nNOTE nothing yet\n", "a.vtt yields no text"),
        ("a.srt", cues((0, 1, "<i></i>")), "a.srt yields no text"),
        ("a.stm", ";; a comment\n", "a.stm yields no text"),
        ("a.csv", "id,text\n", "a.csv yields no text"),
        ("a.trn", "a { b / c (u1)\n", "line 1: its braces"),
        ("a.trn", "a b / c } (u1)\n", "line 1: its braces"),
    ],
)
def test_text_is_not_lost_in_silence(name, text, cause, read, tmp_path):
    with pytest.raises(UserError, match=cause):
        read(name, text)
    with pytest.raises(UserError, match=cause):
        list(inputs.items(str(tmp_path / name), Config()))


def test_records_that_are_all_empty_are_no_corpus(read):
    with pytest.raises(UserError, match="yields no text"):
        read("a.jsonl", '{"text": "", "body": "a"}\n' * 2)


@pytest.mark.parametrize(("name", "line"), [("a.trn", "{} (u1)"), ("a.stm", "r 1 ann 0 2 {}")])
def test_sclites_marks_are_not_words(name, line, read):
    text = "(uh) we're {going to/gonna} { @ / um } go { { in / to } / at } and/or {COUGH} f(x)"
    assert read(name, line.format(text)) == ["uh we're going to go in and/or {COUGH} f(x)"]


@pytest.mark.parametrize("form", ["phrase{}", "u{}", "a-{}", "19-{}-0001"])
@pytest.mark.parametrize("first", [1, 8, 11, 99])
def test_an_id_is_an_id_whatever_its_digits(form, first, read):
    said = SAID.splitlines() * 2
    text = "".join(f"{form.format(n)}\t{x}\n" for n, x in enumerate(said, first))
    assert read("a.txt", text) == said


def test_words_with_digits_are_not_taken_for_ids(read):
    lines = ["w1 w7 w2", "w20 w3", "w4 w1"]
    assert read("a.txt", "\n".join(lines)) == lines


def test_the_side_files_of_tensorflow_datasets_are_not_text(tmp_path):
    records = [f"x/1.0.0/x-{split}.tfrecord-00000-of-00001" for split in ("train", "test")]
    sides = ["dataset_info.json", "features.json", "label.labels.txt", "text.text.subwords"]
    write(tmp_path, dict.fromkeys([records[0], *(f"x/1.0.0/{x}" for x in sides)], "{\n}\n"))
    with pytest.raises(UserError, match="no valid split"):
        sources.find(str(tmp_path), sources.SplitPatterns())
    write(tmp_path, {records[1]: ""})
    found = sources.find(str(tmp_path), sources.SplitPatterns(valid="*-test.*")).files
    assert [file.name for group in found.values() for file in group] == records
