"""Whole commands in processes of their own."""

import importlib.util
import json
import sys
from collections import Counter

import pytest

import lm
from benchmarks.timeline import our_copies
from lm.cli.check import write_text
from lm.data.batches import STEPS_PER_COPY
from tests.support import (
    ROOT,
    RUN,
    execute,
    finish,
    metrics,
    slurm_environments,
    started,
    worker_environments,
)

HEADLINE = [
    f"--config_file={ROOT}/configs/lstm-wkt103-mixed.py",
    "--mode=train_eval",
    "--enable_logs",
]


@pytest.fixture(scope="module")
def full_vocabulary(tmp_path_factory):
    folder = tmp_path_factory.mktemp("wikitext-sized")
    write_text(folder, 267_733)
    return f"--data_root={folder}"


def test_auto_plans_for_the_gpus_and_trains_on_them(full_vocabulary, command, tmp_path):
    flags = [full_vocabulary, "--tokenizer.kind=word", "--num_gpus=2"]
    planned = command(*flags, "--num_epochs=5", "--plan")
    assert planned.result["replicas"] == 2 and "extrapolated" in planned.err
    done = command(*flags, "--max_steps=3", f"--logdir={tmp_path}")
    assert "cuDNN in float16" in done.err and done.result["step"] == 3


def test_the_headline_command_and_the_cost_of_its_steps(
    full_vocabulary, real, tmp_path, monkeypatch
):
    totals = []
    for steps in (51, 99):  # Both report their loss at step 50 and at the end.
        (home := tmp_path / str(steps)).mkdir()
        monkeypatch.chdir(home)
        env = {"CUDA_VISIBLE_DEVICES": "0,1", "NULL_CUDA_COUNTS": str(home / "counts")}
        out, err = execute(*RUN, *HEADLINE, full_vocabulary, f"--max_steps={steps}", env=env)
        assert "Kernel:     cuDNN in float16" in err and "2 (MirroredStrategy)" in err
        assert "E0000" not in err  # TensorFlow itself says nothing.
        totals.append(
            json.loads(out)["loss"] if real else Counter(json.loads((home / "counts").read_text()))
        )
    if real:
        assert totals[1] < totals[0]
        return
    each = {name: (totals[1][name] - totals[0][name]) / (48 * 2) for name in totals[0]}
    assert (each["to_host"], each["waits"], each["modules"]) == (0, 0, 0)
    # The head's sum, and each layer's; and three calls for each layer in each of four microbatches.
    assert (each["all_reduces"], each["rnn_calls"]) == (4, 36)
    assert our_copies(each) == 1 / STEPS_PER_COPY
    assert 0 < each["launches"] <= 4 * 209


@pytest.mark.parametrize("backend", ["horovod", "workers"])
def test_two_processes(backend, tiny, real, tmp_path):
    flags = [tiny, "--mode=train_eval", "--model.softmax=sampled", "--device=gpu"]
    flags += ["--batch_size_per_gpu=3", f"--logdir={tmp_path / 'run'}"]
    if backend == "workers":
        commands, environments = (
            [[*RUN, *flags, f"--gpu_ids={i}"] for i in (0, 1)],
            worker_environments(2),
        )
    elif importlib.util.find_spec("horovod"):
        commands, environments = [[*RUN, *flags, "--use_horovod"]] * 2, slurm_environments(2)
    else:
        pytest.skip("run `make horovod`")
    with started(commands, environments) as processes:
        out, err = finish(processes)[0]
    assert "Devices:    GPU:0" in err and "rank 0 of size 2" in err
    assert (json.loads(out)["step"], json.loads(out)["stopped"]) == (30, None)
    if real:
        changes = {"model.softmax": "sampled", "logdir": tmp_path / "cpu"}
        expected = lm.train(lm.load_config(tiny.partition("=")[2], changes))["loss"]
        assert metrics(tmp_path / "run")[-1]["loss"] == pytest.approx(expected, abs=1e-2)


def test_slurm_ranks_that_each_see_one_gpu_are_told_to_ask_for_the_nodes(null, tiny):
    pytest.importorskip("horovod")
    flags = [tiny, "--device=gpu", "--use_horovod", "--benchmark"]
    environments = [each | {"NULL_CUDA_GPUS": "1"} for each in slurm_environments(2)]
    with started([[*RUN, *flags]] * 2, environments) as processes:
        assert all("--gpus-per-node=2" in err for _, err in finish(processes, code=2))


@pytest.mark.parametrize(
    ("capability", "dtype"),
    [
        (60, "mixed"),
        (70, "mixed_bfloat16"),
        (90, "mixed"),
        (120, "mixed"),
        (100, None),
        (121, None),
    ],
)
def test_a_compute_capability_trains_or_is_refused(capability, dtype, null, tiny):
    """All the other tests have 8.0."""
    flags = [tiny, "--device=gpu", "--num_gpus=1", "--benchmark", f"--dtype={dtype or 'mixed'}"]
    oldest_driver = "12050" if capability >= 90 else "12020"
    env = {"NULL_CUDA_SM": str(capability), "NULL_CUDA_DRIVER": oldest_driver}
    _, err = execute(*RUN, *flags, env=env, code=0 if dtype else 2)
    refusal = f"cannot compile for compute capability {capability / 10}"
    assert ("Kernel:     cuDNN" if dtype else refusal) in err


def test_an_h100_with_driver_550_is_refused_for_its_driver(null, tiny):
    flags = [tiny, "--device=gpu", "--benchmark"]
    _, err = execute(*RUN, *flags, env={"NULL_CUDA_SM": "90", "NULL_CUDA_DRIVER": "12040"}, code=2)
    assert "driver 555 or later" in err and "has CUDA 12.4" in err and "cuDNN" not in err


def test_the_cause_of_an_abort_in_xla_is_shown(null):
    """When this fails, TensorFlow has learnt 10.0, and the refusal can go."""
    code = "from lm.util.framework import tf; tf.function(tf.exp, jit_compile=True)(tf.ones([9]))"
    with started([[sys.executable, "-c", code]], [{"NULL_CUDA_SM": "100"}]) as (process,):
        err = process.communicate()[1]
    assert process.returncode and "does not support target 'sm_100a'" in err
