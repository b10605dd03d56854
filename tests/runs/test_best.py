"""Which checkpoint a run is used by."""

import errno
import json
import os
import shutil
import signal

import pytest

import lm
from lm import cli, resolve, storage
from lm.config.overrides import override
from lm.data.text.tokenizer import OPENSEQ2SEQ_REPLACEMENTS
from lm.parallel.replicas import Replicas
from lm.runs.checkpoints import Checkpoint, as_model
from lm.runs.folder import RunFolder
from lm.tasks import choice, task_for
from tests.support import last_wins, metrics


@pytest.fixture(scope="module")
def _overfit(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("overfit") / "run"
    flags = [
        "--mode=train_eval",
        "--data.max_train_tokens=120",
        "--max_steps=60",
        "--eval_steps=10",
    ]
    assert cli.main(last_wins([tiny, f"--logdir={run}", *flags])) == 0
    return run


@pytest.fixture
def overfit(_overfit, tmp_path):
    return shutil.copytree(_overfit, tmp_path / "run")


def step_in_use(run, **changes):
    return resolve.opened(None, {"logdir": run, **changes}, "eval")._stored.step


def test_every_use_takes_the_best_and_says_so(overfit, command):
    best = min(metrics(overfit, "valid"), key=lambda record: record["loss"])
    assert best["step"] < 60
    done = command(f"--logdir={overfit}", "--mode=eval")
    assert done.result["loss"] == pytest.approx(best["loss"])
    assert f"step {best['step']} in {overfit}: the best by validation" in done.err
    command(f"--logdir={overfit}", "--mode=export", "--export.formats=savedmodel")
    assert json.loads((overfit / "export/export.json").read_bytes())["step"] == best["step"]
    default, chosen, latest = (
        lm.load(overfit, best=x).next_token_probs() for x in (None, True, False)
    )
    assert (default == chosen).all() and (default != latest).any()
    source = RunFolder(overfit)
    start = task_for(source.config, source.corpus, Replicas(["/CPU:0"])).starting_weights(source)
    assert (start["output/table"] == source.checkpoints.read_best().weights["output/table"]).all()


def leave_unvalidated(run, step, weights):
    """As a kill does."""
    checkpoints = RunFolder(run).checkpoints
    checkpoints.save(Checkpoint({"step": step}, as_model(weights)), keep=3)
    checkpoints.wait()


def test_a_later_checkpoint_is_validated_once_and_taken_only_if_it_is_better(
    overfit, _trained, command, monkeypatch
):
    run, evaluate = RunFolder(overfit), [f"--logdir={overfit}", "--mode=eval"]
    best = run.checkpoints.read_best()
    leave_unvalidated(overfit, 70, run.checkpoints.read_latest().weights)
    first, second = command(*evaluate), command(*evaluate)
    assert first.err.count("Validating") == 1 and "Validating" not in second.err
    assert first.result["loss"] == second.result["loss"] == pytest.approx(best.validation["loss"])

    def read_only(*_):
        raise OSError(errno.EROFS, "Read-only file system")

    better = RunFolder(_trained).checkpoints.read_best().weights
    leave_unvalidated(overfit, 70, better)
    monkeypatch.setattr(choice, "write_json", read_only)
    assert step_in_use(overfit) == 70
    start = task_for(run.config, run.corpus, Replicas(["/CPU:0"])).starting_weights(run)
    assert (start["output/table"] == better["output/table"]).all()
    assert step_in_use(overfit, restore_best_checkpoint="true") == best.step
    run.checkpoints.best.unlink()
    leave_unvalidated(overfit, 80, best.weights)
    assert step_in_use(overfit) == 80


def test_a_later_training_is_measured_as_the_best_was(overfit, command, untrained):
    best = min(metrics(overfit, "valid"), key=lambda record: record["loss"])
    resume = [f"--logdir={overfit}", "--continue_learning", "--max_steps=61"]
    result = command(*resume, "--data.max_valid_tokens=3").result
    for name in ("step", "loss", "perplexity", "bits_per_byte"):
        assert result[f"best_{name}"] == best[name]
    assert result["step"] == 61 and step_in_use(overfit) == best["step"]
    report = (overfit / "report.html").read_text()
    assert f"<b>{best['step']}</b>step of the checkpoint in use" in report
    assert f"<b>{best['perplexity']:,.1f}</b>its validation perplexity" in report


def test_the_last_line_after_a_signal_describes_the_checkpoint_in_use(_trained, tmp_path):
    def stop(record):
        if record["step"] == 30:
            os.kill(os.getpid(), signal.SIGUSR1)

    settings = override(RunFolder(_trained).config, {"logdir": tmp_path, "eval_steps": 20})
    before = signal.signal(signal.SIGUSR1, lambda *_: None)
    try:
        result = lm.train(settings, callbacks=[stop])
    finally:
        signal.signal(signal.SIGUSR1, before)
    assert (result["stopped"], result["best_step"], step_in_use(tmp_path)) == ("signal", 31, 31)
    assert result["best_loss"] == pytest.approx(lm.load(tmp_path).evaluate()["loss"])


def test_a_classifier_is_used_and_reported_by_its_best(
    classifier_run, command, tmp_path, untrained
):
    run = shutil.copytree(classifier_run, tmp_path / "run")
    best = RunFolder(run).checkpoints.read_best()
    with (run / "metrics.jsonl").open("a") as out:
        print(json.dumps({"step": 1, "split": "valid", "loss": 9, "accuracy": 1.5}), file=out)
    result = command(f"--logdir={run}", "--continue_learning", "--max_steps=301").result
    assert result["best_accuracy"] == best.validation["accuracy"]
    shown = f"<b>{result['best_accuracy']:.1%}</b>its validation accuracy"
    assert shown in (run / "report.html").read_text()
    leave_unvalidated(run, 310, {name: 0 * x for name, x in best.weights.items()})
    assert step_in_use(run) == best.step


@pytest.mark.parametrize("openseq2seq", [False, True])
def test_format_1_stored_its_default_as_if_it_were_chosen(openseq2seq, overfit):
    best, settings = step_in_use(overfit), json.loads((overfit / "run.json").read_bytes())["config"]
    settings["restore_best_checkpoint"] = False
    settings["score"] |= {"lm_weight": 1.0, "length_bonus": 0.5}
    settings["tokenizer"]["replacements"] = OPENSEQ2SEQ_REPLACEMENTS * openseq2seq
    for version in (1, 2):
        storage.write_json(overfit / "run.json", version, {"config": settings})
        assert step_in_use(overfit) == (best if version == 1 and not openseq2seq else 60)
        score = RunFolder(overfit).config.score
        assert (score.lm_weight, score.length_bonus) == (None if version == 1 else 1, 0.5)
