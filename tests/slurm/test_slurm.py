"""`make test-slurm` runs these, under a Slurm of their own."""

import json
import os
import re
import sys

import pytest

import lm
from tests.gpu.null_gpu import null_environment
from tests.slurm.cluster import running
from tests.support import ROOT, RUN, has_saved, metrics, wait_for

pytestmark = pytest.mark.skipif("LSTM_LM_SLURM" not in os.environ, reason="run `make test-slurm`")


@pytest.fixture(scope="module")
def slurm(tmp_path_factory):
    with running(tmp_path_factory.mktemp("slurm")) as cluster:
        yield cluster


def test_the_example_is_signalled_saves_is_requeued_and_finishes(slurm, tiny, tmp_path):
    """On CPUs, as null GPUs give no loss."""
    settings = {"max_steps": 700, "global_batch_size": 6, "optimizer.learning_rate": 0.003}
    settings |= {"model.softmax": "sampled", "save_checkpoint_steps": 10}
    alone = lm.train(
        lm.load_config(tiny.partition("=")[2], settings | {"logdir": tmp_path / "alone"})
    )
    run, log = tmp_path / "run", tmp_path / "log"
    job = slurm(
        *("sbatch", "--parsable", "--ntasks-per-node=2", "--gpus-per-node=2", f"--chdir={ROOT}"),
        *(f"--output={log}", ROOT / "examples/train.sbatch", tiny, f"--logdir={run}"),
        *(f"--{name}={value}" for name, value in settings.items()),
        # The steps must outlast the controller's half minute between looks at the clock. An exact
        # step gets only the CPUs that srun asks for.
        env={"HOROVOD_CYCLE_TIME": "30", "SLURM_EXACT": "1"},
    )[0].strip()
    wait_for(has_saved(run))
    assert "CPUs=16 " in slurm("scontrol", "show", "step", f"{job}.0")[0]
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=5")  # The signal is due at once.
    wait_for(lambda: slurm.job(job)["Restarts"] == "1")
    slurm("scontrol", "update", f"JobId={job}", "TimeLimit=60")
    wait_for(lambda: slurm.job(job)["JobState"] in ("COMPLETED", "FAILED"), seconds=600)
    said = log.read_text()
    assert slurm.job(job)["JobState"] == "COMPLETED", said
    (saved,) = re.findall(r"Stopped by signal and saved at step (\d+)", said)
    assert f"Resuming from step {saved}\n" in said and "rank 0 of size 4" in said
    assert metrics(run)[-1]["step"] == 700
    assert metrics(run)[-1]["loss"] == pytest.approx(alone["loss"], abs=1e-3)


def test_each_task_gets_a_null_gpu(slurm, tiny):
    flags = [tiny, "--device=gpu", "--use_horovod", "--benchmark", "--bench_steps=2"]
    tasks = ["--nodes=1", "--ntasks=2", "--gpus-per-node=2"]
    out, err = slurm("srun", *tasks, *RUN, *flags, env=null_environment())
    assert json.loads(out)["replicas"] == 2 and "Kernel:     cuDNN" in err


def test_one_process_in_the_shell_of_salloc_trains_alone(slurm, tiny, tmp_path):
    flags = [tiny, "--use_horovod", "--benchmark", "--bench_steps=2", "--cluster.timeout=30"]
    (shell := tmp_path / "shell").write_text(
        f"#!/bin/sh\n{sys.executable} {RUN[1]} {' '.join(flags)}\n"
    )
    shell.chmod(0o755)
    out, _ = slurm("salloc", "--nodes=1", "--ntasks=2", env={"SHELL": str(shell)})
    assert json.loads(out.splitlines()[-1])["replicas"] == 1
