"""Nothing destroys a model, and a failure is named truly."""

import errno
import os
import signal
import subprocess

import numpy as np
import pytest
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator

import lm
from lm.evaluation.perplexity import Evaluator
from lm.export.writing import FORMATS
from lm.runs.folder import RunFolder
from lm.training.learner import Learner
from lm.util.framework import tf
from tests.support import RUN, contents, metrics, write_corpus


def best_step(run):
    return RunFolder(run).read_model(best=True).step


def raising(error):
    def fail(*_, **__):
        raise error

    return fail


def test_a_start_without_step_checkpoints_keeps_a_better_best(trained, tiny, command):
    for path in trained.glob("checkpoints/step-*"):
        path.unlink()
    flags = [tiny, f"--logdir={trained}", "--mode=train_eval", "--max_steps=5"]
    assert "already holds a run" in command(*flags, code=2).err
    flags.append("--continue_learning=auto")
    assert "model.layers was" in command(*flags, "--model.layers=8", code=2).err
    assert "best.npz is kept" in command(*flags).err and best_step(trained) == 200
    # The checkpoint of step 5 knows of no such best. Nor can losses on other text be compared.
    err = command(*flags, "--max_steps=6", "--data.max_valid_tokens=100").err
    assert "validated again" in err and best_step(trained) == 200


def test_a_failed_start_does_not_block_its_command_and_a_failed_validation_loses_no_step(
    tiny, tmp_path, command, monkeypatch
):
    flags = [tiny, f"--logdir={tmp_path}", "--mode=train_eval", "--max_steps=3"]
    out_of_memory = raising(tf.errors.ResourceExhaustedError(None, None, "OOM"))
    with monkeypatch.context() as patch:
        patch.setattr(Learner, "step", out_of_memory)
        command(*flags, code=2)
    monkeypatch.setattr(Evaluator, "evaluate", out_of_memory)
    assert "Saved at step 3" in command(*flags, code=2).err
    assert list(RunFolder(tmp_path).checkpoints.steps()) == [3]


@pytest.mark.slow
def test_training_goes_on_when_its_reader_has_gone(tiny, tmp_path):
    words = [*RUN, tiny, f"--logdir={tmp_path}"]
    with subprocess.Popen(words, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as process:
        process.stdout.readline()
        process.stdout.close()
    assert process.returncode == 141 and list(RunFolder(tmp_path).checkpoints.steps()) == [30]


@pytest.mark.slow
def test_an_export_folder_always_holds_one_whole_export(trained, command, monkeypatch, tmp_path):
    flags, folder = [f"--logdir={trained}", "--mode=export"], trained / "export"
    command(*flags, "--export.formats=savedmodel")
    (folder / "model.onnx").write_text("of the earlier export")
    (folder / "notes.txt").write_text("the user's")
    before = contents(folder)
    full = tf.errors.ResourceExhaustedError(None, None, "No space left on device")
    for error, code, cause in [(KeyboardInterrupt(), 130, ""), (full, 2, "No space left")]:
        with monkeypatch.context() as patch:
            patch.setitem(
                FORMATS, "onnx", FORMATS["onnx"]._replace(write=raising(error), modules=())
            )
            assert cause in command(*flags, "--export.formats=savedmodel,onnx", code=code).err
        assert contents(folder) == before
    assert (
        "Removed from the earlier export: model.onnx"
        in command(*flags, "--export.formats=savedmodel").err
    )
    assert sorted(os.listdir(folder)) == [
        "README.md",
        "counts.bin",
        "export.json",
        "model.safetensors",
        "notes.txt",
        "savedmodel",
        "tokenizer.json",
    ]

    before = contents(trained)
    assert (
        "would be replaced" in command(*flags, f"--export.folder={trained / 'corpus'}", code=2).err
    )
    for name in ("checkpoints/best.npz", "metrics.jsonl", "rescoring.json", "export/counts.bin"):
        target = f"--infer_output_file={trained / name}"
        for logdir in (trained, folder):
            assert (
                "would replace" in command(f"--logdir={logdir}", "--mode=infer", target, code=2).err
            )
    target = f"--infer_output_file={RunFolder(trained).config.data_root}/test.txt"
    assert "a part of the corpus" in command(flags[0], "--mode=infer", target, code=2).err
    assert contents(trained) == before


def test_a_full_disk_is_named(tiny, tmp_path, command, monkeypatch):
    full = tf.errors.ResourceExhaustedError(None, None, "/tmp/x.pb; No space left on device")
    monkeypatch.setattr(Learner, "step", raising(full))
    err = command(tiny, f"--logdir={tmp_path}", code=2).err
    assert "A disk is full" in err and "device memory" not in err


def test_fine_tuning_starts_gently_and_must_beat_step_0(trained, command, tmp_path):
    other = write_corpus(tmp_path / "other", seed=1)
    flags = [
        f"--load_model={trained}",
        f"--data_root={other}",
        "--device=cpu",
        "--mode=train_eval",
        "--max_steps=20",
    ]
    assert "another model." not in command(*flags, f"--logdir={tmp_path / 'gentle'}").err
    first, last = metrics(tmp_path / "gentle", "valid")
    assert first["step"] == 0 and last["loss"] < first["loss"]
    rough = ["--optimizer.learning_rate=1", "--model.input_scale=2"]
    err = command(*flags, f"--logdir={tmp_path / 'rough'}", *rough).err
    assert "give --model.input_scale=1.0" in err
    assert "made the model worse" in err and best_step(tmp_path / "rough") == 0


@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_the_python_function_saves_and_then_passes_a_signal_on(number, tiny, tmp_path, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: signal.raise_signal(number))
    before = signal.signal(number, signal.default_int_handler)
    try:
        with pytest.raises(KeyboardInterrupt):
            lm.train(lm.load_config(tiny.partition("=")[2], {"logdir": tmp_path}))
    finally:
        signal.signal(number, before)
    assert list(RunFolder(tmp_path).checkpoints.steps()) == [1]


@pytest.mark.parametrize(
    ("number", "advice"),
    [
        (errno.ENOSPC, "Free some space"),
        (errno.EROFS, "can be written to"),
        (errno.EACCES, "permissions"),
    ],
)
def test_a_failed_write_gets_the_advice_that_fits(
    number, advice, tiny, tmp_path, command, monkeypatch, untrained
):
    monkeypatch.setattr(np, "savez", raising(OSError(number, os.strerror(number))))
    err = command(tiny, f"--logdir={tmp_path}", code=2).err
    assert os.strerror(number) in err and advice in err
    assert ("Free some space" in err) == (number == errno.ENOSPC) and "device memory" not in err


def test_tensorboard_drops_abandoned_steps_and_its_failure_ends_no_run(
    tiny, tmp_path, command, untrained
):
    flags = [tiny, f"--logdir={tmp_path}", "--continue_learning=auto", "--save_checkpoint_steps=10"]
    command(*flags, "--max_steps=40")
    for step in (30, 40):
        (tmp_path / f"checkpoints/step-{step:08}.npz").unlink()
    command(*flags, "--max_steps=25")
    events = EventAccumulator(str(tmp_path / "tensorboard")).Reload()
    assert [event.step for event in events.Tensors("train/loss")] == [10, 20, 25]

    (tmp_path / "tensorboard").rename(tmp_path / "moved")
    (tmp_path / "tensorboard").write_text("in the way")
    done = command(*flags)
    assert done.err.count("Writing for TensorBoard has stopped") == 1 and done.result["step"] == 30


def test_a_resume_after_plateaus_and_an_early_stop(tiny, tmp_path, command):
    flags = [
        tiny,
        f"--logdir={tmp_path}",
        "--mode=train_eval",
        "--continue_learning=auto",
        "--eval_steps=5",
    ]
    flags += [
        "--data.max_train_tokens=120",
        "--schedule.plateau_patience=1",
        "--print_loss_steps=1",
    ]
    stopped = command(*flags, "--max_steps=500", "--schedule.stop_patience=2").result
    assert stopped["stopped"] == "early_stopping"
    again = command(*flags, "--max_steps=900", "--schedule.stop_patience=2")
    assert again.result == stopped and "raise --schedule.stop_patience" in again.err
    assert "of the schedule's" in again.err
    command(*flags, f"--max_steps={stopped['step'] + 1}", "--optimizer.learning_rate=0.005")
    assert metrics(tmp_path, "train")[-1]["learning_rate"] == 0.005
