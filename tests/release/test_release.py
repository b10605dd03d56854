"""The two promises: what a release stored still opens, and what it offered still works.

`record.py` had the first release (commit 2269dc0) write `v1/`, the second (e22a6ee) `v2/`, and the
third (4977679) `v3/`.
"""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

import lm
from lm import resolve
from lm.cli import arguments
from lm.config import files
from lm.config.settings import FIELDS
from lm.data.corpus.prepare import prepare
from lm.data.text import pieces
from lm.data.text.tokenizer import Tokenizer
from lm.runs.folder import RunFolder
from tests.release.record import COMMON
from tests.release.record import RUNS as RECORDED
from tests.support import contents, last_checkpoint

HERE = Path(__file__).parent
RELEASES = {x: json.loads((HERE / x / "expected.json").read_bytes()) for x in ("v1", "v2", "v3")}
RUNS = [
    pytest.param(release, name, marks=[pytest.mark.slow] * (number > 0 or release != "v3"))
    for release, expected in RELEASES.items()
    for number, name in enumerate(expected["runs"])
]
each_release = pytest.mark.parametrize("release", RELEASES)


@pytest.fixture
def stored(release, tmp_path, monkeypatch):
    """A copy, as the working folder: the runs name their text by a relative path."""
    monkeypatch.chdir(shutil.copytree(HERE / release, tmp_path / release))
    return Path.cwd()


def assert_same(found, expected, tolerance=1e-5):
    """Later releases may add keys."""
    for key, value in expected.items():
        assert found[key] == (
            pytest.approx(value, rel=tolerance) if type(value) is float else value
        )


def assert_used_alike(model, expected):
    texts = [line["text"] for line in expected]
    if isinstance(model, lm.Classifier):
        for found, line in zip(model.classify(texts), expected, strict=True):
            assert found.label == line["label"]
            assert found.probabilities == pytest.approx(line["probabilities"], abs=1e-5)
        return
    for found, line in zip(model.score(texts), expected, strict=True):
        assert [each.token for each in found.tokens] == [each["token"] for each in line["tokens"]]
        assert [each.log_prob for each in found.tokens] == pytest.approx(
            [each["log_prob"] for each in line["tokens"]], abs=1e-5
        )


@pytest.mark.parametrize(("release", "name"), RUNS)
def test_a_stored_run_opens_scores_the_same_and_resumes(release, name, stored, command):
    expected, run, before = RELEASES[release]["runs"][name], f"--logdir={name}", contents(stored)
    assert_same(command(run, "--mode=eval").result, expected["eval"])
    if "cache" in expected:
        cached = command(run, "--mode=eval", "--eval.cache_size=30")
        assert_same(cached.result, expected["cache"])
        assert "Tuning" not in cached.err
    assert_used_alike(lm.load(name), expected["scores"])
    if "exported" in expected:
        assert_used_alike(lm.load(f"{name}/export"), expected["exported"])
    assert contents(stored) == before

    resumed = command(run, "--mode=train_eval", "--continue_learning", "--max_steps=30")
    assert "Resuming from step 20" in resumed.err
    assert_same(resumed.result, expected["resumed"], 1e-4)
    if release != "v1":
        found = last_checkpoint(Path(name))
        for key, weights in np.load(f"{name}-resumed.npz").items():
            np.testing.assert_allclose(found[key], weights, atol=2e-4, err_msg=key)


@pytest.mark.parametrize("release", ["v1"])
def test_a_run_resumes_on_its_own_pieces_where_others_would_be_learnt_now(
    stored, command, monkeypatch
):
    monkeypatch.setattr(pieces, "DEFAULT_SIZE", 290)
    monkeypatch.setattr(Tokenizer, "is_outdated", False)  # As if only SentencePiece had changed.
    run = ["--logdir=adaptive-mogrifier-sentencepiece", "--processed_data_folder=anew"]
    assert "Resuming from step 20" in command(*run, "--continue_learning").err
    assert len(list(Path("anew").glob("*/"))) == 2


@pytest.mark.parametrize("release", ["v3"])
@pytest.mark.parametrize("name", ["adaptive-mogrifier-sentencepiece", "sampled-gru-spoken"])
def test_a_runs_corpus_is_prepared_again_by_the_rules_that_it_had(stored, name, monkeypatch):
    # Its language may be refused by now.
    monkeypatch.setattr("lm.data.text.spoken.check_language", pytest.fail)
    run = RunFolder(name)
    config = run.config.model_copy(update={"logdir": name, "processed_data_folder": "anew"})
    _, corpus = resolve.corpus_for(config)
    assert corpus.fingerprint == run.corpus.fingerprint
    assert len(list(Path("anew").glob("*/"))) == 1
    _, given = resolve.corpus_for(config, {"train": ["w1 w2"] * 9, "valid": ["w3"]})
    assert given.tokenizer == run.corpus.tokenizer


@pytest.mark.parametrize("release", ["v3"])
def test_a_run_keeps_the_split_that_it_was_given_under_a_config_of_today(
    stored, command, untrained
):
    Path("today.py").write_text("import lm\nconfig = lm.Config(processed_data_folder='anew')")
    flags = [f"--{key}={value}" for key, value in (COMMON | RECORDED["held-out-by-us"]).items()]
    flags += ["--config_file=today.py", "--logdir=held-out-by-us"]
    assert "Resuming from step 20" in command(*flags, "--continue_learning").err


@each_release
def test_a_stored_corpus_opens_and_equals_one_prepared_now(release, stored, command):
    result = command("--processed_data_folder=prepared", "--mode=prepare").result
    assert result == RELEASES[release]["prepared"]
    old, new = (
        prepare(lm.Config(processed_data_folder="prepared")),
        prepare(lm.Config(data_root="text")),
    )
    assert old.folder != new.folder and old.fingerprint == new.fingerprint
    np.testing.assert_equal([old.ids("train"), old.counts], [new.ids("train"), new.counts])


@each_release
def test_the_documented_names_are_still_there(release):
    interface = RELEASES[release]["interface"]
    assert {name for name in interface["names"] if "." not in name} <= set(lm.__all__)
    assert {*interface["settings"], *interface["flags"]} <= {*FIELDS, *arguments.FLAGS}
    assert all(files.find(name).is_file() for name in interface["configs"])
