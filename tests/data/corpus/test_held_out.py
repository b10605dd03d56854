"""Held-out text is never trained on, and a split that we make resembles the text."""

import random
import re
import shutil
import textwrap

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import lm
from lm.config.settings import Data
from lm.data.corpus import holdout
from lm.data.corpus.prepare import prepare
from lm.tasks.classifier.labelled import LabelledText

WORDS = [a + b + c for a in "bdfgklmnprst" for b in "aeiou" for c in "lmnrst"]


def lines(count, seed=0, words=9):
    draw = random.Random(seed)
    return [" ".join(draw.choices(WORDS, k=words)) for _ in range(count)]


def write(folder, **files):
    folder.mkdir(exist_ok=True)
    for name, content in files.items():
        (folder / f"{name}.txt").write_text("".join(f"{line}\n" for line in content))
    return folder


def splits(root=None, **data):
    corpus = prepare(lm.Config(data_root=root, data=data, tokenizer={"kind": "char"}))
    return {x: corpus.tokenizer.decode(corpus.ids(x)).splitlines() for x in corpus.sizes}


def shared(found):
    return {*found["valid"], *found["test"]} & set(found["train"])


COPIES = {
    "as it is": lambda x: x,
    "shuffled": lambda x: random.Random(1).sample(x, len(x)),
    "wrapped anew, in capitals": lambda x: textwrap.wrap(" ".join(x).upper(), 25),
    "on one line": lambda x: [" ".join(x)],
}


@pytest.mark.parametrize("copy", COPIES)
def test_a_given_split_that_is_in_the_training_text_is_refused(copy, tmp_path):
    valid = lines(100, 1)
    write(tmp_path, a=lines(300), b=COPIES[copy](valid[:40]), dev=valid)
    with pytest.raises(lm.UserError) as error:
        splits(tmp_path, train="[ab].txt", valid="dev.txt")
    found = re.match(r"(\d+)% of the valid split \(dev.txt\) .* too \(b.txt\)", str(error.value))
    assert 38 <= int(found[1]) <= 40
    assert splits(tmp_path, train="[ab].txt", valid="dev.txt", max_overlap=0.5)["valid"] == valid


def test_short_lines_and_a_few_long_ones_recur_in_an_honest_split(tmp_path):
    common = ["Thank you."] * 200 + ["-" * 30] * 9
    valid = [*lines(95, 1), *lines(5), *common]
    assert splits(write(tmp_path, train=lines(300) + common, valid=valid))["valid"] == valid


def test_a_large_given_split_is_sampled(tmp_path, monkeypatch):
    monkeypatch.setattr(holdout, "MAX_COMPARED_BYTES", 4000)
    write(tmp_path, train=lines(2000), **{f"valid-{i:02}": lines(10, i + 1) for i in range(32)})
    write(tmp_path, **{f"valid-{i}": lines(2000)[10 * i : 10 * i + 10] for i in range(32, 64)})
    with pytest.raises(lm.UserError, match="50% of the valid split"):
        splits(tmp_path)


def test_texts_that_a_program_gives_are_compared_too(tmp_path):
    texts = lines(300)
    with pytest.raises(lm.UserError, match="100% of the test split"):
        lm.train(lm.Config(logdir=tmp_path / "run"), train=texts, test=texts[::-7])


def test_our_splits_come_from_all_over_the_text_and_lose_nothing(tmp_path):
    text = [f"{i} {line}" for i, line in enumerate(lines(4000))]
    found = splits(write(tmp_path, book=text))
    assert sorted(x for split in found.values() for x in split) == sorted(text)
    assert found["train"] == [line for line in text if line in set(found["train"])]
    for split in ("valid", "test"):
        tenths = [int(line.split()[0]) // 400 for line in found[split]]
        assert 195 <= len(tenths) <= 205 and set(tenths) == set(range(10))
        assert tenths != sorted(tenths)  # So its start is a sample too.


@pytest.mark.parametrize("hold_out", ["blocks", "end"])
@pytest.mark.parametrize(("copies", "words"), [(2, 9), (5, 9), (2, 3)])
def test_copies_of_a_book_leave_none_of_our_splits_in_training(copies, words, hold_out, tmp_path):
    book = lines(1500, words=words)
    found = splits(write(tmp_path, **{f"book{i}": book for i in range(copies)}), hold_out=hold_out)
    assert min(len(set(found[x])) for x in ("valid", "test")) > 20
    assert len(set(found["train"])) > 0.85 * len(book)
    assert not shared(found)


def test_boilerplate_stays_in_training_and_out_of_our_splits(tmp_path):
    footer = "This message is meant for the person to whom it was sent."
    text = [x for line in lines(1000) for x in (line, footer)]
    found = splits(write(tmp_path, mail=text))
    assert not shared(found) and found["train"].count(footer) == 1000
    assert sum(map(len, found.values())) == len(text) and len(found["valid"]) > 40


def test_a_text_of_nothing_but_repeats_is_split_and_that_is_said(tmp_path, capsys):
    found = splits(write(tmp_path, chant=lines(2) * 200))
    assert sum(map(len, found.values())) == 400 and "over and over" in capsys.readouterr().err


def test_no_source_of_a_mix_trains_on_what_another_holds_out(tmp_path):
    own = lines(800, 1)
    write(tmp_path / "general", train=lines(900) + own, valid=lines(30, 2), test=lines(30, 3))
    write(tmp_path, mine=own)
    found = splits(tmp_path, mix={"general": 2, "mine.txt": 1})
    assert not shared(found) and len(set(found["valid"]) & set(own)) > 10
    write(tmp_path, mine=own + lines(30, 2))
    with pytest.raises(lm.UserError, match=r"valid.txt of general.* too \(mine.txt of mine.txt"):
        splits(tmp_path, mix={"general": 2, "mine.txt": 1})


@settings(max_examples=40)
@given(st.lists(st.text("aé日 \n", min_size=1, max_size=30), max_size=40), st.integers(1, 400))
def test_any_text_is_split_between_characters_and_keeps_them_all(tmp_path_factory, parts, repeats):
    text = "".join(part * repeats for part in parts)
    (path := tmp_path_factory.mktemp("any") / "train").write_bytes(text.encode())
    holdout.split_texts([holdout.Spooled(path, ["valid", "test"])], Data(max_overlap=1))
    found = "".join(path.with_name(x).read_text() for x in ("train", "valid", "test"))
    assert [found.count(x) for x in "aé日 "] == [text.count(x) for x in "aé日 "]


def labelled(folder, **files):
    for name, texts in files.items():
        rows = "".join(f"{text},{text < 'k'}\n" for text in texts)
        (folder / f"{name}.csv").write_text(f"text,label\n{rows}")
    corpus = prepare(lm.Config(task="classifier", data_root=folder), reader=LabelledText())
    return {x: {tuple(ids) for ids in corpus.examples(x).texts()} for x in corpus.sizes}


def test_a_classifier_is_not_validated_on_its_training_texts(tmp_path):
    found = labelled(tmp_path, train=lines(100) * 3)
    assert len(found["valid"]) >= 8 and not found["valid"] & found["train"]
    with pytest.raises(lm.UserError, match=r"25% of the valid split \(valid.csv"):
        labelled(tmp_path, valid=lines(10) + lines(30, 1))


def test_a_resumed_run_keeps_its_way_of_splitting(tiny, command, untrained, tmp_path):
    text = write(tmp_path / "text", book=lines(400))
    flags = [tiny, f"--data_root={text}", f"--processed_data_folder={tmp_path / 'ids'}"]
    flags += [f"--logdir={tmp_path / 'run'}", "--continue_learning=auto"]
    command(*flags, "--data.hold_out=end")
    shutil.rmtree(tmp_path / "ids")
    assert "Resuming from step 30" in command(*flags).err
    assert (
        "corpus or its tokenizer has changed"
        in command(*flags, "--data.hold_out=blocks", code=2).err
    )
