"""The two promises: what a release stored still opens, and what it offered still works.

`v1/` was written by the first release (commit 2269dc0), through `record.py`.
"""

import inspect
import json
import operator
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm.cli import arguments
from lm.config import files
from lm.config.overrides import flatten, override
from lm.corpus.prepare import prepare
from lm.text import pieces
from tests.support import contents

STORED = Path(__file__).with_name("v1")
EXPECTED = json.loads((STORED / "expected.json").read_bytes())
INTERFACE = EXPECTED["interface"]


@pytest.fixture
def stored(tmp_path, monkeypatch):
    """A copy, as the working folder: the runs name their text by a relative path."""
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "v1"))
    return Path.cwd()


def assert_same(found, expected, tolerance=1e-5):
    """Later releases may add keys."""
    for key, value in expected.items():
        assert found[key] == (
            pytest.approx(value, rel=tolerance) if type(value) is float else value
        )


@pytest.mark.parametrize("name", EXPECTED["runs"])
def test_a_stored_run_opens_scores_the_same_and_resumes(name, stored, command):
    expected, run, before = EXPECTED["runs"][name], f"--logdir={name}", contents(stored)
    assert_same(command(run, "--mode=eval").result, expected["eval"])
    cached = command(run, "--mode=eval", "--eval.cache_size=30")
    assert_same(cached.result, expected["cache"])
    assert "Tuning" not in cached.err
    scores = lm.load(name).score([line["text"] for line in expected["scores"]])
    for found, line in zip(scores, expected["scores"], strict=True):
        assert [each.token for each in found.tokens] == [each["token"] for each in line["tokens"]]
        assert [each.log_prob for each in found.tokens] == pytest.approx(
            [each["log_prob"] for each in line["tokens"]], abs=1e-5
        )
    assert contents(stored) == before

    resumed = command(run, "--mode=train_eval", "--continue_learning", "--max_steps=30")
    assert "Resuming from step 20" in resumed.err
    assert_same(resumed.result, expected["resumed"], 1e-4)


def test_a_run_resumes_on_its_own_pieces_where_others_would_be_learnt_now(
    stored, command, monkeypatch
):
    monkeypatch.setattr(pieces, "DEFAULT_SIZE", 290)
    run = ["--logdir=adaptive-mogrifier-sentencepiece", "--processed_data_folder=anew"]
    assert "Resuming from step 20" in command(*run, "--continue_learning").err
    assert len(list(Path("anew").glob("*/"))) == 2


def test_a_stored_corpus_opens_and_equals_one_prepared_now(stored, command):
    result = command("--processed_data_folder=prepared", "--mode=prepare").result
    assert result == EXPECTED["prepared"]
    old, new = (
        prepare(lm.Config(processed_data_folder="prepared")),
        prepare(lm.Config(data_root="text")),
    )
    assert old.folder != new.folder and old.fingerprint == new.fingerprint
    np.testing.assert_equal([old.ids("train"), old.counts], [new.ids("train"), new.counts])


def test_the_python_names_take_the_same_arguments():
    assert {name for name in INTERFACE["names"] if "." not in name} <= set(lm.__all__)
    members = {name: operator.attrgetter(name)(lm) for name in INTERFACE["names"]}
    for name, old in INTERFACE["signatures"].items():
        new = list(inspect.signature(members[name]).parameters.values())
        assert [[p.name, p.kind.name, repr(p.default)] for p in new[: len(old)]] == old
        assert all(added.default is not added.empty for added in new[len(old) :])


def test_flags_and_settings_keep_their_names_defaults_and_choices():
    flags, _ = arguments.parse([])
    now = flatten(lm.Config().model_dump(mode="json")) | flags.model_dump(mode="json")
    then = INTERFACE["settings"] | INTERFACE["flags"]
    assert {name: now[name] for name in then} == then
    for name, choices in INTERFACE["choices"].items():
        for choice in choices:
            flags, changes = arguments.parse([f"--{name}={choice}"])
            assert (
                operator.attrgetter(name)(override(lm.Config(), changes) if changes else flags)
                == choice
            )
    assert all(files.find(name).is_file() for name in INTERFACE["configs"])
