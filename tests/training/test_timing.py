from types import SimpleNamespace

import pytest

from lm.training import timing
from lm.training.learner import Learner
from tests.support import assert_identical


@pytest.fixture
def speed(monkeypatch):
    """A clock on which a step takes `speed.seconds`, and nothing else takes any time."""
    machine, step = SimpleNamespace(seconds=0.5, now=0.0), Learner.step

    def timed(*arguments, **more):
        machine.now += machine.seconds
        step(*arguments, **more)

    monkeypatch.setattr(Learner, "step", timed)
    monkeypatch.setattr(timing, "time", SimpleNamespace(perf_counter=lambda: machine.now))
    return machine


def test_minutes_fix_the_steps_once(speed, tiny, command, tmp_path):
    flags = [tiny, "--mode=train_eval", "--schedule.kind=cosine", "--save_checkpoint_steps=50"]
    flags += ["--model.softmax=sampled", "--optimizer.kind=adamw", "--averaging.kind=moving"]
    timed, counted = (f"--logdir={tmp_path / name}" for name in ("timed", "counted"))
    steps = command(*flags, timed, "--train_minutes=1").result["step"]
    spare = 60 * timing.SPARE_SHARE + timing.SPARE_SECONDS
    assert speed.now == pytest.approx(60 - spare, abs=speed.seconds) and 100 < steps < 105
    command(*flags, counted, f"--max_steps={steps}")
    assert_identical(tmp_path / "timed", tmp_path / "counted")

    speed.seconds = 3  # It is killed, and goes on on a slower machine.
    max((tmp_path / "timed/checkpoints").glob("step-*")).unlink()
    resumed = command(timed, "--mode=train_eval", "--continue_learning")
    assert "Resuming from step 100" in resumed.err and "Measuring" not in resumed.err
    assert_identical(tmp_path / "timed", tmp_path / "counted")
    longer = command(timed, "--continue_learning", "--train_minutes=2")
    assert longer.result["step"] in (2 * steps - 1, 2 * steps)  # Each is rounded up.


def test_a_disturbed_timing_is_corrected_while_the_rate_holds(
    speed, tiny, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(timing, "step_seconds", lambda *_: 3 * speed.seconds)
    monkeypatch.setattr("lm.training.meter.time", timing.time)
    flags = [tiny, "--schedule.kind=polynomial", "--schedule.hold_fraction=0.4"]
    timed, counted = (f"--logdir={tmp_path / name}" for name in ("timed", "counted"))
    steps = command(*flags, timed, "--train_minutes=1").result["step"]
    assert 50 < speed.now < 55
    command(*flags, counted, f"--max_steps={steps}")
    assert_identical(tmp_path / "timed", tmp_path / "counted")
