import shutil
import threading

import pytest

from lm.runs import mirror
from lm.runs.mirror import Remote
from lm.training.learner import Learner
from tests.support import assert_identical, contents, wait_for


def steps_in(url):
    return sorted(Remote(str(url), lambda: None).names("checkpoints"))


@pytest.mark.slow
def test_a_run_whose_folder_is_gone_resumes_from_s3(bucket, tiny, command, tmp_path):
    flags = [
        "--mode=train_eval",
        "--eval_steps=10",
        "--save_checkpoint_steps=5",
        "--num_checkpoints=1",
    ]
    command(tiny, *flags, f"--logdir={tmp_path / 'plain'}")
    run, url = tmp_path / "run", f"{bucket}/a/run"
    flags += [f"--logdir={run}", f"--mirror={url}"]
    command(tiny, *flags, "--max_steps=20", "--continue_learning=auto")
    shutil.rmtree(run)
    assert "already holds another run. Add --continue" in command(tiny, *flags, code=2).err
    err = command(*flags, "--max_steps=30", "--continue_learning", "--device=cpu").err
    assert "Fetching step-00000020.npz" in err and "Resuming from step 20" in err
    assert_identical(run, tmp_path / "plain")
    assert steps_in(url) == ["best.npz", "step-00000030.npz"]


def test_a_silent_store_delays_no_step_and_catches_up(tiny, command, tmp_path, monkeypatch):
    """The first copy hangs until the last step, and then fails."""
    put, step, asked, last_step = Remote.put, Learner.step, threading.Event(), threading.Event()

    def failing_put(*arguments):
        if not asked.is_set():
            asked.set()
            assert last_step.wait(200)
            raise ConnectionError("it is down")
        put(*arguments)

    def counted_step(learner, *arguments):
        if learner.read().updates == 29:
            assert asked.wait(200) and not (tmp_path / "copy").exists()
            wait_for((tmp_path / "run/checkpoints/step-00000025.npz").exists)
            last_step.set()
            wait_for((tmp_path / "copy/checkpoints/step-00000025.npz").exists)
        step(learner, *arguments)

    monkeypatch.setattr(Remote, "put", failing_put)
    monkeypatch.setattr(Learner, "step", counted_step)
    places = [f"--logdir={tmp_path / 'run'}", f"--mirror={tmp_path / 'copy'}"]
    err = command(tiny, *places, "--save_checkpoint_steps=5").err
    assert err.count("failed (it is down)") == 1 and "has caught up" in err
    assert steps_in(tmp_path / "copy") == ["step-00000025.npz", "step-00000030.npz"]
    assert len(steps_in(tmp_path / "run")) == 3
    command(f"--logdir={tmp_path / 'copy'}", "--mode=infer", "--generate.max_tokens=1")


def test_no_run_is_lost_to_a_store_that_is_down_or_is_anothers(
    tiny, trained, command, tmp_path, monkeypatch
):
    copy = tmp_path / "copy"
    flags = [tiny, f"--mirror={copy}", "--max_steps=200"]
    for _ in range(2):  # A finished run gets a mirror, and knows it again.
        command(*flags, f"--logdir={trained}", "--continue_learning")
    assert "folder itself" in command(*flags, f"--logdir={copy}", "--continue_learning", code=2).err
    before, names = contents(copy), Remote.names
    assert copy / "checkpoints/step-00000200.npz" in before

    def down_at_the_start(*arguments):
        if not (tmp_path / "new/run.json").exists():
            threading.Event().wait(2)
        return names(*arguments)

    flags += [f"--logdir={tmp_path / 'new'}", "--max_steps=2"]
    with monkeypatch.context() as patch:
        patch.setattr(Remote, "names", down_at_the_start)
        patch.setattr(mirror, "ANSWER_SECONDS", 1)
        assert "it is not known whether" in command(*flags, "--continue_learning=auto", code=2).err
        err = command(*flags, code=2).err
    assert "cannot be reached (no answer" in err and "last checkpoint (it holds another run)" in err
    assert "another run. Choose another" in command(*flags, "--continue_learning", code=2).err
    assert contents(copy) == before and steps_in(tmp_path / "new") == ["step-00000002.npz"]
