"""A line in, a line out."""

import gzip
import itertools
import json
import os
import select
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest

import lm
from lm import cli
from lm.inference import inputs
from lm.inference.inputs import available_batches
from tests.support import wait_for

LINES = ["w0 w3 w24", "", "é w1 ", "w5"]


@contextmanager
def talking_to(monkeypatch, *flags, code=0):
    """The command in a thread, between two real pipes. `ask` sends bytes, and reads a line."""
    (its_in, our_out), (our_in, its_out) = os.pipe(), os.pipe()
    with (
        open(its_in) as stdin,
        open(its_out, "w") as stdout,
        open(our_in, "rb", buffering=0) as answers,
        monkeypatch.context() as patch,
        ThreadPoolExecutor(1) as thread,
        open(our_out, "wb", buffering=0) as questions,
    ):
        patch.setattr(sys, "stdin", stdin)
        patch.setattr(sys, "stdout", stdout)
        done = thread.submit(cli.main, flags)

        def ask(data):
            questions.write(data)
            assert select.select([answers], [], [], 60)[0], "No answer came."
            return json.loads(answers.readline())

        yield ask
        if code:  # It must end by itself.
            done.result(60)
    assert done.result() == code


def rounded(value):
    if isinstance(value, dict):
        return {key: rounded(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(rounded, value))
    return pytest.approx(value, abs=1e-4) if isinstance(value, float) else value


@pytest.mark.parametrize("is_json", [False, True])
@pytest.mark.parametrize("mode", ["score", "complete", "infer"])
def test_each_line_is_answered_as_in_a_file(mode, is_json, request, command, monkeypatch, tmp_path):
    if mode == "infer":
        folder = request.getfixturevalue("classifier_run")
    else:
        folder = request.getfixturevalue("spoken_run") / "export"
    flags = [f"--logdir={folder}", f"--mode={mode}"]
    # An empty line after a record must not hold back its answer.
    lines = [json.dumps({"text": x}) + "\n\n" if is_json else f"{x}\r\n" for x in LINES]
    (tmp_path / "in.txt").write_bytes("".join(lines).encode())
    expected = command(*flags, f"--input={tmp_path / 'in.txt'}").out.splitlines()
    with talking_to(monkeypatch, *flags) as ask:
        assert [ask(x.encode()) for x in lines] == rounded(list(map(json.loads, expected)))


def test_half_a_line_waits_and_a_bad_one_ends_it(spoken_run, monkeypatch, capsys):
    with talking_to(monkeypatch, f"--logdir={spoken_run}/export", "--mode=score", code=2) as ask:
        assert ask(b'\xef\xbb\xbf{"text": "w0"}\n{"text": "\xc3')["text"] == "w0"
        assert ask(b'\xa9"}\nw1\n')["text"] == "é"
    assert "stdin, line 3 is not JSON" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("data", "encoding"),
    [
        (b'\n{"text": "a"}\n{"text": "b"}', "utf-8"),
        (gzip.compress(b"a\r\nb\r"), "utf-8"),
        ("a\nb\n".encode("utf-16"), "utf-16"),
    ],
    ids=["json", "gzip", "utf-16"],
)
def test_a_named_pipe_is_read_as_a_file_is(data, encoding, tmp_path):
    os.mkfifo(path := tmp_path / "pipe")
    threading.Thread(target=path.write_bytes, args=[data], daemon=True).start()
    assert inputs.is_pipe(path) and not inputs.is_pipe(__file__)
    assert list(inputs.items(path, lm.Config(encoding=encoding))) == ["a", "b"]


@pytest.mark.parametrize(("text", "size"), [("a", 50), ("a" * 100, 10)])
def test_a_fast_writer_is_batched_and_held_back(text, size, monkeypatch):
    monkeypatch.setattr(inputs, "MAX_ITEMS", 50)
    monkeypatch.setattr(inputs, "MAX_CHARACTERS", 1000)
    read = []
    batches = available_batches((read.append(x) or x for x in itertools.repeat(text)), len)
    first = next(batches)
    wait_for(lambda: len(read) > len(first) + size, seconds=20)
    assert len(read) == len(first) + size + 1 and len(next(batches)) == size
    batches.close()
