"""The manual's links, and its recipes as they stand."""

import json
import os
import re
import shlex
import shutil
import sys
import tarfile
from pathlib import Path

import pytest

import lm
from tests.support import ROOT, execute, python_blocks, write_corpus


def follow(page, command, changes=("", "")):
    """Run its commands and then its Python. Gives what each command printed."""
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs" / page).read_text()))
    lines = script.replace(*changes).splitlines()
    printed, names = [command(*shlex.split(x.partition(" > ")[0])[1:]).out for x in lines], {}
    for block in python_blocks(page):
        if "Popen" not in block:  # `test_a_subprocess` runs that one.
            exec(block, names)
    return printed, names


@pytest.fixture
def run(trained, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    return trained.rename("RUN")


def test_scoring(run, spoken_run, command):
    shutil.copytree(spoken_run / "export", "GENERAL")
    Path("stimuli.csv").write_text("item,sentence\n1,w0 w3\n")
    Path("pairs.jsonl").write_text('{"sentence_good": "w0 w3", "sentence_bad": "w77 w0"}\n')
    Path("crawl.jsonl").write_text('{"id": 1, "text": "w0 w3 w24"}\n')
    (scores, table, pairs, ranked), names = follow("scoring.md", command)
    assert json.loads(scores)["item"] == "1" and len(table.splitlines()) == 4
    assert pairs.endswith('{"pairs": 1, "accuracy": 1.0, "ties": 0, "unknown_share": 0.0}\n')
    assert names["chosen"] == [json.loads(ranked)]


@pytest.mark.slow
def test_serving_and_keras(run, command):
    command("--logdir=RUN", "--mode=export", "--export.formats=savedmodel,keras")
    names = follow("export.md", command)[1]
    assert names["scores"]["token_log_probs"].shape == (2, 4) and names["words"].shape == (1, 5)
    assert len(names["model"].history.history["loss"]) == 3


@pytest.mark.slow
def test_a_subprocess(spoken_run, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PATH", str(Path(sys.executable).parent), prepend=os.pathsep)
    monkeypatch.delenv("PYTHONUNBUFFERED", raising=False)
    shutil.copytree(spoken_run / "export", "RUN/export")
    (block,) = (x for x in python_blocks("export.md") if "Popen" in x)
    printed = execute(sys.executable, "-c", block)[0]
    expected = lm.load("RUN/export").score(["The value is true .", "True is value the ."])
    assert list(map(float, printed.split())) == pytest.approx([x.log_prob for x in expected])


@pytest.mark.slow
def test_the_keyboard(command, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text = (write_corpus(tmp_path / "text") / "train.txt").read_text()
    Path("book.txt").write_text(text.replace("\n", "\nI am going to the house.\n"))
    with tarfile.open("novels.tar.xz", "w:xz") as archive:
        archive.add("book.txt")
    shorter = "max_steps=80 --data.max_overlap=1"  # The sentence is to be in the held-out text too.
    (_, typed, _, words), _ = follow("keyboard.md", command, ("num_epochs=2", shorter))
    assert json.loads(typed)["keystroke_saving"] > 0.4 and json.loads(words)[0] == "house"


def test_each_link_leads_somewhere():
    def anchors(page):
        titles = re.findall(r"(?m)^#+ (.*)", page.read_text())
        return {re.sub(r"[^\w -]", "", x).lower().replace(" ", "-") for x in titles}

    broken = []
    for page in [*ROOT.glob("*.md"), *ROOT.glob("docs/*.md")]:
        for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)#?([\w-]*)\)", page.read_text()):
            target = page.parent / name if name else page
            if not target.exists() or (anchor and anchor not in anchors(target)):
                broken.append(f"{page.name}: {name}#{anchor}")
    assert broken == []
