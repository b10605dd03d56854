"""Several real processes on this machine, under Horovod and MultiWorkerMirroredStrategy."""

import importlib.util
import json
import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import pytest

import lm
from lm.cli import build_horovod
from lm.runs.folder import RunFolder
from tests.support import (
    ENDLESS,
    RUN,
    assert_identical,
    execute,
    finish,
    has_saved,
    metrics,
    slurm_environments,
    started,
    wait_for,
    worker_environments,
)

pytestmark = pytest.mark.slow
needs_horovod = pytest.mark.skipif(
    not importlib.util.find_spec("horovod"), reason="run `make horovod`"
)
MODEL = ["--mode=train_eval", "--model.softmax=sampled", "--save_checkpoint_steps=10"]
MIXED = ["--dtype=mixed", "--loss_scale.initial=1024"]


def horovodrun(size):
    return [
        Path(sys.executable).with_name("horovodrun"),
        "--gloo",
        "-np",
        size,
        "-H",
        f"localhost:{size}",
    ]


def last_loss(run):
    assert (metrics(run)[-1]["step"], metrics(run)[-1]["split"]) == (30, "valid")
    return metrics(run)[-1]["loss"]


@pytest.fixture(scope="module")
def expected(tiny, tmp_path_factory):
    changes = {"model.softmax": "sampled", "logdir": tmp_path_factory.mktemp("single")}
    return lm.train(lm.load_config(tiny.partition("=")[2], changes))["loss"]


@needs_horovod
def test_a_run_goes_from_mirrored_to_three_ranks_and_back(expected, tiny, tmp_path, command):
    flags = [tiny, *MODEL, f"--logdir={tmp_path}", "--continue_learning=auto"]
    mirrored = ["--num_gpus=2", "--batch_size_per_gpu=3"]
    command(*flags, *mirrored, "--max_steps=5")
    out, err = execute(
        *horovodrun(3),
        *RUN,
        *flags,
        "--use_horovod=True",
        "--batch_size_per_gpu=2",
        "--max_steps=25",
    )
    assert (out + err).count("Resuming from step 5") == 1 and "rank 0 of size 3" in out + err
    saved = command("--mode=eval", f"--logdir={tmp_path}").result["loss"]
    assert metrics(tmp_path)[-1]["loss"] == pytest.approx(saved, abs=1e-6)
    command(*flags, *mirrored)
    assert last_loss(tmp_path) == pytest.approx(expected, abs=1e-3)


WITH_A_CALLBACK = """
import os, sys, lm
stops = lambda record: os.environ["SLURM_PROCID"] == "1" and record["step"] == 20
changes = {"logdir": sys.argv[2], "use_horovod": True, "model.cell": "examples.my_cell:CoupledLSTM"}
result = lm.train(lm.load_config(sys.argv[1], changes), validate=False, callbacks=[stops])
print(result["step"], result["stopped"])
"""


@needs_horovod
def test_a_callback_on_one_rank_stops_all_ranks_of_a_users_cell(tiny, tmp_path):
    words = [sys.executable, "-c", WITH_A_CALLBACK, tiny.partition("=")[2], tmp_path]
    with started([words] * 2, slurm_environments(2)) as ranks:
        assert [out for out, _ in finish(ranks)] == ["20 callback\n"] * 2
    assert list(RunFolder(tmp_path).checkpoints.steps()) == [20]


@needs_horovod
@pytest.mark.skipif(not shutil.which("mpiexec"), reason="install Open MPI")
def test_mpiexec_in_mixed_precision(expected, tiny, tmp_path):
    env = {
        "OMPI_ALLOW_RUN_AS_ROOT": "1",
        "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
        "OMPI_MCA_btl": "self,vader",
    }
    flags = [
        tiny,
        *MODEL,
        *MIXED,
        f"--logdir={tmp_path}",
        "--use_horovod=True",
        "--batch_size_per_gpu=3",
    ]
    launcher = ["mpiexec", "--oversubscribe", "--bind-to", "none", "-np", 2]
    assert (
        "Horovod over MPI"
        in execute(*launcher, *RUN, *flags, "--cluster.wire_dtype=float16", env=env)[1]
    )
    assert last_loss(tmp_path) == pytest.approx(expected, rel=0.01)
    assert metrics(tmp_path, "train")[0]["bytes_per_step"] > 0


@needs_horovod
def test_a_classifier_under_horovod_is_killed_and_resumes(labelled, command, tmp_path):
    flags = [
        *labelled,
        "--mode=train_eval",
        "--bptt=2",
        "--max_steps=60",
        "--save_checkpoint_steps=10",
    ]
    alone = command(*flags, f"--logdir={tmp_path / 'alone'}").result
    flags += ["--use_horovod", "--batch_size_per_gpu=3", f"--logdir={tmp_path / 'run'}"]
    job = [[*RUN, *flags, "--continue_learning=auto"]] * 2
    with started(job, slurm_environments(2)) as processes:
        wait_for(has_saved(tmp_path / "run"), processes)
    with started(job, slurm_environments(2)) as processes:
        out, err = finish(processes)[0]
    assert "Resuming from step" in err and json.loads(out) == pytest.approx(alone, abs=1e-4)


@pytest.mark.parametrize(("size", "precision"), [(3, []), (2, MIXED)], ids=["3 float32", "2 mixed"])
def test_multi_worker_mirrored(size, precision, expected, tiny, tmp_path):
    flags = [tiny, *MODEL, *precision, f"--logdir={tmp_path}", f"--batch_size_per_gpu={6 // size}"]
    with started([RUN + flags] * size, worker_environments(size)) as processes:
        outputs = finish(processes)
    assert [bool(out) for out, _ in outputs] == [True] + [False] * (size - 1)
    assert last_loss(tmp_path) == pytest.approx(
        expected, abs=0.01 * expected if precision else 1e-3
    )


COLLECTIVES = """
import sys
import numpy as np
import lm
from lm.parallel import replicas as interface
from lm.parallel.start import start

interface.PIECE_WORDS = 5
random = np.random.default_rng(0)
arrays = {"long": random.random((7, 9), "f4"), "odd": np.arange(3, dtype="u1"), "one": np.array(-0.0)}
with start(lm.Config(device="cpu", use_horovod=sys.argv[1] == "horovod")) as replicas:
    found = replicas.broadcast(arrays if replicas.is_chief else {})
    ours, theirs = ([(k, v.shape, v.tobytes()) for k, v in x.items()] for x in (found, arrays))
    assert ours == theirs
    rows = np.arange(12, dtype="f4").reshape(6, 2)
    np.testing.assert_equal(replicas.gather(rows[2 * replicas.rank :][:2]), rows)
    assert replicas.host_sum(replicas.rank) == [3]
"""


@pytest.mark.parametrize("backend", [pytest.param("horovod", marks=needs_horovod), "multi_worker"])
def test_a_broadcast_in_many_pieces_and_a_gather_in_order_of_rank(backend):
    environments = (slurm_environments if backend == "horovod" else worker_environments)(3)
    with started([[sys.executable, "-c", COLLECTIVES, backend]] * 3, environments) as processes:
        finish(processes)


def endless(tiny, run, *more):
    return [
        *RUN,
        tiny,
        *MODEL,
        f"--logdir={run}",
        f"--max_steps={ENDLESS}",
        "--batch_size_per_gpu=3",
        *more,
    ]


@needs_horovod
def test_a_signal_to_one_rank_stops_all_at_one_step(tiny, tmp_path):
    with started(
        [endless(tiny, tmp_path, "--use_horovod")] * 2, slurm_environments(2)
    ) as processes:
        wait_for(has_saved(tmp_path), processes)
        processes[1].send_signal(signal.SIGUSR1)
        result = json.loads(finish(processes, 75)[0][0])
    assert result["step"] == max(RunFolder(tmp_path).checkpoints.steps())


@pytest.mark.parametrize("backend", [pytest.param("horovod", marks=needs_horovod), "multi_worker"])
def test_a_stalled_or_dead_rank_ends_the_other(backend, tiny, tmp_path):
    horovod = backend == "horovod"
    words = endless(tiny, tmp_path, f"--use_horovod={horovod}", "--cluster.timeout=25")
    with started(
        [words] * 2, (slurm_environments if horovod else worker_environments)(2)
    ) as processes:
        wait_for(has_saved(tmp_path), processes)
        processes[1].send_signal(signal.SIGSTOP if horovod else signal.SIGKILL)
        assert "--continue_learning" in finish(processes[:1], 70)[0][1]


@pytest.mark.parametrize("rank", [0, 1])
def test_a_rank_that_never_starts_times_the_first_all_reduce_out(rank, tiny, tmp_path):
    _, err = execute(
        *endless(tiny, tmp_path, "--cluster.timeout=3"), env=worker_environments(2)[rank], code=70
    )
    assert "first all-reduce did not finish in 3 s" in err


@pytest.fixture
def two_hosts():
    """Two network namespaces joined by a cable, and nothing else."""
    names = [f"lm{os.getpid()}{side}" for side in "ab"]
    if (
        not shutil.which("ip")
        or subprocess.run(["ip", "netns", "add", names[0]], capture_output=True).returncode
    ):
        pytest.skip("needs iproute2 and the right to make network namespaces")
    try:
        execute("ip", "netns", "add", names[1])
        execute(
            "ip",
            "-n",
            names[0],
            "link",
            "add",
            "cable",
            "type",
            "veth",
            "peer",
            "cable",
            "netns",
            names[1],
        )
        for number, name in enumerate(names, 1):
            execute("ip", "-n", name, "address", "add", f"10.77.0.{number}/24", "dev", "cable")
            for link in ("cable", "lo"):
                execute("ip", "-n", name, "link", "set", link, "up")
        yield [["ip", "netns", "exec", name] for name in names]
    finally:
        for name in names:
            subprocess.run(["ip", "netns", "delete", name], capture_output=True)


@needs_horovod
def test_two_hosts_with_their_own_folders_are_killed_and_resume(
    two_hosts, tiny, text_folder, tmp_path
):
    homes = [tmp_path / side for side in "ab"]
    for home in homes:
        shutil.copytree(text_folder, home / "text")

    def job(run, steps):
        flags = [
            tiny,
            *MODEL,
            "--use_horovod",
            "--batch_size_per_gpu=3",
            f"--max_steps={steps}",
            "--continue_learning=auto",
        ]
        commands = [
            [
                *host,
                *RUN,
                *flags,
                f"--data_root={home}/text",
                f"--processed_data_folder={home}/ids",
                f"--logdir={home}/{run}",
            ]
            for host, home in zip(two_hosts, homes, strict=True)
        ]
        environments = slurm_environments(2, "10.77.0.1", nodes=2)
        environments[0]["MASTER_ADDR"] = "127.0.1.1"  # What its own name gives a Debian host.
        return started(commands, environments)

    with job("run", ENDLESS) as processes:
        wait_for(has_saved(homes[0] / "run", 20), processes)
        processes[1].kill()
        assert "lost contact" in finish(processes[:1], 70)[0][1]
    steps = max(RunFolder(homes[0] / "run").checkpoints.steps()) + 50
    with job("run", steps) as processes:
        assert "Resuming from step" in finish(processes)[0][1]
    with job("plain", steps) as processes:
        finish(processes)
    assert_identical(homes[0] / "run", homes[0] / "plain")
    assert sorted(path.name for path in homes[1].iterdir()) == ["ids", "text"]


def test_wrong_launches_are_refused(tiny, tmp_path, command, monkeypatch):
    flags = [tiny, f"--logdir={tmp_path}"]
    with monkeypatch.context() as patch:
        patch.setitem(sys.modules, "horovod", None)
        assert "make horovod" in command(*flags, "--use_horovod=True", code=2).err
    monkeypatch.setenv("OMPI_COMM_WORLD_SIZE", "4")
    assert "4 processes were launched" in command(*flags, code=2).err
    monkeypatch.setenv("TF_CONFIG", "{")
    assert "TF_CONFIG is not usable" in command(*flags, code=2).err


@pytest.mark.parametrize(("present", "named"), [([], "C++ compiler"), (["c++"], "CMake")])
def test_a_missing_build_tool_is_named(present, named, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(shutil, "which", lambda tool: tool if tool in present else None)
    monkeypatch.delenv("CXX", raising=False)
    assert build_horovod.main([f"--cache={tmp_path}"]) == 2
    assert named in capsys.readouterr().err


def test_the_horovod_build_follows_the_cuda_toolkit(tmp_path, monkeypatch, capsys):
    def attempt(release, gpu):
        """Where it would have built, and what it said."""
        nvcc = tmp_path / "cuda/bin/nvcc"
        nvcc.parent.mkdir(parents=True, exist_ok=True)
        nvcc.write_text(f"#!/bin/sh\necho 'Cuda compilation tools, release 1, V{release}'\n")
        nvcc.chmod(0o755)
        assert build_horovod.main([f"--cache={tmp_path}", f"--gpu={gpu}"]) == 2
        return capsys.readouterr().err

    def no_pip(*_, **__):
        raise lm.UserError("far enough")

    monkeypatch.setenv("HOROVOD_CUDA_HOME", str(tmp_path / "cuda"))
    monkeypatch.setattr(build_horovod, "find_nccl", lambda: (tmp_path, tmp_path))
    monkeypatch.setattr(build_horovod, "check_tools", lambda: None)
    monkeypatch.setattr(build_horovod, "pip", no_pip)
    assert "is CUDA 13.0.88, and TensorFlow uses CUDA 12" in attempt("13.0.88", "yes")
    assert "Building without NCCL" in attempt("13.0.88", "auto")
    assert all("NCCL. This takes" in attempt(release, "yes") for release in ("12.4.1", "12.9.86"))
    assert len(list((tmp_path / "horovod").iterdir())) == 3
