import sys

import pytest

import lm
from lm.config.overrides import override
from lm.runs.folder import RunFolder
from tests.support import assert_identical, config, metrics, python_blocks


def test_a_callback_sees_each_line_and_can_stop_a_run_that_then_goes_on(trained, tmp_path):
    settings, seen = override(RunFolder(trained).config, {"logdir": tmp_path / "run"}), []
    result = lm.train(
        settings, callbacks=[lambda record: record.pop("split") == "valid", seen.append]
    )
    assert (result["step"], result["stopped"]) == (100, "callback")
    assert seen == metrics(tmp_path / "run") and len(seen) == 11

    def fails(record):
        raise ZeroDivisionError

    with pytest.raises(ZeroDivisionError):
        lm.train(settings, continue_learning=True, callbacks=[fails])
    assert max(RunFolder(tmp_path / "run").checkpoints.steps()) == 110
    with pytest.raises(SystemExit):
        lm.train(settings, continue_learning=True, callbacks=[sys.exit])
    assert max(RunFolder(tmp_path / "run").checkpoints.steps()) == 120
    assert lm.train(settings, continue_learning=True)["stopped"] is None
    assert_identical(tmp_path / "run", trained)
    with pytest.raises(lm.UserError, match="a list of functions"):
        lm.train(settings, callbacks=print)


def test_the_manuals_search_prunes(text_folder, tmp_path, monkeypatch):
    optuna, scope, rates = pytest.importorskip("optuna"), {}, iter([0.02, 1e-4])
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(optuna.Trial, "suggest_float", lambda *_, **__: next(rates))
    monkeypatch.setattr(
        lm, "load_config", lambda _, x: config(x, data_root=text_folder, eval_steps=10)
    )
    exec(python_blocks("extending.md")[1].replace("n_trials=20", "n_trials=2"), scope)
    assert [trial.state.name for trial in scope["study"].trials] == ["COMPLETE", "PRUNED"]
    assert metrics(tmp_path / "runs/search/1")[-1]["step"] == 10
