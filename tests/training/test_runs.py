"""Whole runs through the command line: what they write, how they stop, and how they go on."""

import errno
import shutil
import signal

import numpy as np
import pytest

import lm
from lm.runs.folder import RunFolder
from lm.training.learner import Learner
from lm.util.framework import tf
from tests.support import (
    RUN,
    assert_identical,
    contents,
    finish,
    has_saved,
    metrics,
    started,
    wait_for,
    write_corpus,
)


def test_a_finished_run(trained, command):
    records = metrics(trained)
    assert [r["step"] for r in metrics(trained, "train")] == list(range(10, 201, 10))
    assert (records[-1]["step"], records[-1]["split"]) == (200, "valid")
    assert records[0].keys() >= {
        "tokens_per_second",
        "flops_per_second",
        "data_wait_share",
        "peak_rss_gib",
    }
    assert command("--mode=eval", f"--logdir={trained}").result["loss"] == records[-1]["loss"] < 3.4
    events = tf.compat.v1.train.summary_iterator(str(next(trained.glob("tensorboard/events*"))))
    assert {"train/loss", "valid/perplexity"} <= {
        v.tag for event in events for v in event.summary.value
    }
    log = next(trained.glob("logs/*/output.log")).read_text()
    assert all(
        word in log
        for word in ("Devices:", "Replicas:", "Kernel:", "Precision:", "Parameters:", "tokens/s")
    )
    assert "lm.Config" in next(trained.glob("logs/*/config.py")).read_text()


@pytest.mark.slow
def test_killed_and_stopped_runs_end_bit_identical(tiny, tmp_path, command):
    flags = [
        tiny,
        "--mode=train_eval",
        "--max_steps=600",
        "--save_checkpoint_steps=7",
        "--eval_steps=60",
    ]
    flags += [
        "--model.softmax=sampled",
        "--dtype=mixed",
        "--loss_scale.window=40",
        "--optimizer.kind=adamw",
    ]
    flags += [
        "--averaging.kind=asgd",
        "--averaging.patience=1",
        "--schedule.plateau_patience=1",
        "--data.varied_windows",
    ]
    flags += ["--data.max_train_tokens=600"]  # It overfits, so validation is sure to get worse.
    plain, run = tmp_path / "plain", tmp_path / "run"
    said = command(*flags, f"--logdir={plain}").err
    assert "plateau" in said and "averaging begins" in said
    flags += [f"--logdir={run}", "--continue_learning=auto"]
    with started([RUN + flags]) as processes:
        wait_for(has_saved(run, 100), processes)
        processes[0].send_signal(signal.SIGSTOP)  # Or it might finish before the kill.
        assert "Another job" in command(*flags, code=2).err
        processes[0].kill()
        err = finish(processes, -signal.SIGKILL)[0][1]
    assert err.startswith("Devices:")  # TensorFlow itself says nothing.
    assert max(RunFolder(run).checkpoints.steps()) < 600
    assert "Resuming from step" in command(*flags).err
    assert_identical(run, plain)
    assert len(RunFolder(run).checkpoints.steps()) == 3


@pytest.mark.parametrize("number", [signal.SIGTERM, signal.SIGUSR1, signal.SIGINT, signal.SIGHUP])
def test_a_signal_saves_and_exits_with_75(number, tiny, tmp_path, command, monkeypatch, request):
    monkeypatch.setattr(Learner, "step", lambda *_: signal.raise_signal(number))
    before = signal.signal(number, signal.SIG_DFL)  # These tests may run under nohup.
    request.addfinalizer(lambda: signal.signal(number, before))
    assert command(tiny, f"--logdir={tmp_path}", code=75).result == {"step": 1, "stopped": "signal"}
    assert list(RunFolder(tmp_path).checkpoints.steps()) == [1]


@pytest.mark.slow
def test_max_minutes_then_another_replica_count(tiny, tmp_path, command):
    flags = [tiny, "--mode=train_eval", f"--logdir={tmp_path / 'run'}"]
    stopped = command(*flags, "--max_minutes=0.0001").result
    assert (stopped["step"], stopped["stopped"], stopped["split"]) == (1, "max_minutes", "valid")
    ended = command(*flags, "--continue_learning", "--num_gpus=2", "--batch_size_per_gpu=3").result
    config = lm.load_config(tiny.partition("=")[2], {"logdir": tmp_path / "plain"})
    assert ended["loss"] == pytest.approx(lm.train(config)["loss"], abs=1e-3)


def test_a_damaged_checkpoint_falls_back_and_a_full_disk_loses_nothing(
    trained, tiny, command, monkeypatch
):
    flags = [tiny, f"--logdir={trained}", "--continue_learning", "--print_loss_steps=1"]
    command(*flags, "--max_steps=204", "--save_checkpoint_steps=2")
    newest = trained / "checkpoints/step-00000204.npz"
    content = bytearray(newest.read_bytes())
    content[len(content) // 4] ^= 1
    newest.write_bytes(content)
    before = contents(trained / "checkpoints")

    def fill_the_disk(out, **_):
        out.write(b"the start")
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(np, "savez", fill_the_disk)
    err = command(*flags, "--max_steps=203", code=2).err
    assert "step-00000204.npz is damaged" in err and "Resuming from step 202" in err
    assert "No space left on device" in err
    assert contents(trained / "checkpoints") == before
    assert [record["step"] for record in metrics(trained)][-3:] == [201, 202, 203]


def test_bad_continuations_are_refused_and_change_nothing(trained, tiny, tmp_path, command):
    before, resume = contents(trained), "--continue_learning"
    for flags, cause in [
        ([], "--continue_learning"),
        (["--no_dir_check"], "already holds a run"),
        ([resume, "--model.layers=32"], "model.layers was (24,), is (32,)"),
        (
            [resume, f"--data_root={write_corpus(tmp_path / 'other', seed=1)}"],
            "corpus or its tokenizer has changed",
        ),
        ([resume, "--batch_size_per_gpu=4"], "global batch of 6"),
        ([resume, "--global_batch_size=7"], "Give --global_batch_size=6"),
    ]:
        assert cause in command(tiny, f"--logdir={trained}", *flags, code=2).err
    assert contents(trained) == before


def test_a_validations_decision_reaches_the_very_next_step(tiny, tmp_path, command, monkeypatch):
    """Although its controls had been sent ahead."""
    sent = []

    def step(learner, given):  # The model stays as it is, so each validation is on a plateau.
        sent.append(learner.loader.unpacked(given.packed[0], 0, given.shape)[1].numpy().tolist())

    monkeypatch.setattr(Learner, "step", step)
    flags = ["--mode=train_eval", "--max_steps=12", "--eval_steps=3", "--optimizer.learning_rate=1"]
    flags += ["--schedule.plateau_patience=1", "--schedule.plateau_factor=0.5"]
    command(
        tiny, f"--logdir={tmp_path}", *flags, "--averaging.kind=asgd", "--averaging.start_step=4"
    )
    rates = [1] * 6 + [0.5] * 3 + [0.25] * 3
    assert sent == [[rate, step >= 4] for step, rate in enumerate(rates)]


def test_bad_starts_leave_no_run_folder(tiny, tmp_path, command):
    for flags, cause in [
        (["--batch_size_per_gpu=5000"], "larger than the corpus"),
        (["--device=auto", "--num_gpus=64"], "GPUs"),
        (["--continue_learning"], "holds no run to continue"),
        ([f"--load_model={tmp_path}"], "is not a run folder"),
    ]:
        assert cause in command(tiny, f"--logdir={tmp_path / 'run'}", *flags, code=2).err
    assert not (tmp_path / "run").exists()


@pytest.mark.slow
def test_running_out_of_memory_names_the_settings(tiny, tmp_path, command, monkeypatch):
    monkeypatch.setattr(Learner, "step", lambda *_: tf.zeros([2**24, 2**24]))
    err = command(tiny, f"--logdir={tmp_path}", code=2).err
    assert "Out of device memory. Set --batch_size_per_gpu=3 --global_batch_size=6:" in err


def test_many_skipped_steps_stop_the_run(tiny, tmp_path, command):
    flags = ["--dtype=mixed", "--loss_scaling=16777216", "--loss_scale.max_skips=5"]
    assert "steps were skipped" in command(tiny, f"--logdir={tmp_path}", *flags, code=2).err


def test_early_stopping_the_best_checkpoint_and_the_profiler(tiny, tmp_path, command):
    flags = [
        "--data.max_train_tokens=120",
        "--max_steps=500",
        "--eval_steps=5",
        "--schedule.stop_patience=2",
    ]
    result = command(
        tiny, f"--logdir={tmp_path}", "--mode=train_eval", "--profile_steps=3-4", *flags
    ).result
    best = min(metrics(tmp_path, "valid"), key=lambda record: record["loss"])
    assert result["step"] == best["step"] + 10 < 500
    assert (
        command("--mode=eval", f"--logdir={tmp_path}", "--restore_best_checkpoint").result["loss"]
        == best["loss"]
    )
    assert list(tmp_path.glob("tensorboard/plugins/profile/*/*.xplane.pb"))


def test_a_resume_keeps_the_growing_gaps_between_validations(tiny, tmp_path, command):
    flags = [tiny, "--mode=train_eval", "--eval_steps=2", "--eval_growth=0.5", "--max_steps=24"]
    flags += ["--save_checkpoint_steps=10", "--model.spelling_vectors=8"]
    command(*flags, f"--logdir={tmp_path / 'whole'}")
    cut = shutil.copytree(tmp_path / "whole", tmp_path / "cut")
    for step in (20, 24):
        (cut / f"checkpoints/step-{step:08}.npz").unlink()
    assert "from step 10" in command(*flags, f"--logdir={cut}", "--continue_learning").err
    assert [each["step"] for each in metrics(cut, "valid")] == [2, 4, 6, 10, 16, 24]
    assert_identical(tmp_path / "whole", cut)
    assert command("--mode=eval", f"--logdir={cut}").result["loss"] == metrics(cut)[-1]["loss"]


def test_the_benchmark_writes_nothing(tiny, tmp_path, command):
    result = command(
        tiny, f"--logdir={tmp_path}", "--benchmark", "--bench_steps=5", "--bench_start=2"
    ).result
    assert result["tokens_per_second"] * result["seconds"] == pytest.approx(3 * 60)
    assert result["peak_rss_gib"] > 0 and not contents(tmp_path)


def test_fine_tuning(trained, tmp_path, command, untrained):
    other = write_corpus(tmp_path / "other", words=130, seed=1)
    flags = [
        f"--load_model={trained}",
        f"--data_root={other}",
        "--max_steps=1",
        "--optimizer.learning_rate=0",
        "--device=cpu",
    ]
    source = RunFolder(trained)
    weights, words = source.read_model(False).weights, source.corpus.tokenizer

    command(*flags, f"--logdir={tmp_path / 'kept'}")
    kept = RunFolder(tmp_path / "kept")
    assert kept.corpus.tokenizer.tokens == words.tokens
    np.testing.assert_equal(kept.read_model(False).weights, weights)

    command(*flags, f"--logdir={tmp_path / 'new'}", "--keep_tokenizer=false")
    new = RunFolder(tmp_path / "new")
    table, index = (
        new.read_model(False).weights["output/table"],
        new.corpus.tokenizer.index,
    )
    known = [word for word in words.tokens if word in index]
    assert len(table) > len(known) > 90
    np.testing.assert_equal(
        table[[index[w] for w in known]], weights["output/table"][words.lookup(known)]
    )
    assert (
        "layer_0" in command(*flags, f"--logdir={tmp_path / 'x'}", "--model.layers=8", code=2).err
    )


def test_fine_tuning_an_adaptive_softmax_on_a_new_vocabulary(tiny, tmp_path, command, untrained):
    flags = [tiny, "--model.softmax=adaptive", "--max_steps=1", "--optimizer.learning_rate=0"]
    command(*flags, f"--logdir={tmp_path / 'old'}", "--random_seed=1")
    flags += [
        f"--data_root={write_corpus(tmp_path / 'other', words=130, seed=1)}",
        "--keep_tokenizer=false",
    ]
    command(*flags, f"--logdir={tmp_path / 'new'}", f"--load_model={tmp_path / 'old'}")

    def vectors(run):
        """Each word's or cluster's table and vector; and the other weights."""
        weights = run.read_model(False).weights
        tables = [weights.pop(f"output/table{suffix}") for suffix in ("", "_1", "_2")]
        entries = [(i, tuple(vector)) for i, table in enumerate(tables) for vector in table]
        tokens = run.corpus.tokenizer.tokens
        words = [*tokens[:10], "cluster 1", "cluster 2", *tokens[10:]]
        return dict(zip(words, entries, strict=True)), {
            k: v for k, v in weights.items() if v.ndim == 2
        }

    (old, old_others), (new, new_others) = (
        vectors(RunFolder(tmp_path / x)) for x in ("old", "new")
    )
    stayed = {word for word in new if word in old and old[word][0] == new[word][0]}
    assert {word for word in new if new[word] in old.values()} == stayed
    assert all(new[word] == old[word] for word in stayed) and 30 < len(stayed) < len(old) - 10
    np.testing.assert_equal(new_others, old_others)
