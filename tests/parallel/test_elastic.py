"""Ranks that are killed, and ranks that arrive."""

import importlib.util
import os
import re
import signal
import sys
from pathlib import Path

import pytest

import lm
from lm.runs.folder import RunFolder
from tests import kill_ranks
from tests.support import RUN, finish, metrics, slurm_environments, started, wait_for

pytestmark = [
    pytest.mark.slow,
    pytest.mark.skipif(not importlib.util.find_spec("horovod"), reason="run `make horovod`"),
]
# horovodrun knows a host by its name, and never uses one again that has failed. All of these are
# this machine.
HOSTS = ["localhost", "127.0.0.1", "127.0.1", "127.1", "127.000.000.001"]
SETTINGS = {"global_batch_size": 7, "model.softmax": "sampled", "optimizer.learning_rate": 0.003}
SETTINGS |= {"cluster.commit_steps": 10, "print_loss_steps": 5, "save_checkpoint_steps": None}
SETTINGS |= {
    "data.max_train_tokens": 140,
    "data.max_valid_tokens": 200,
}  # So it is at its best early.


def test_from_three_ranks_to_two_to_one_and_back_to_three(tiny, tmp_path):
    def list_hosts(*hosts):
        (tmp_path / "next").write_text("".join(f"{host}:1\n" for host in hosts))
        (tmp_path / "next").replace(tmp_path / "hosts")

    def started_with(host, name):
        return int((tmp_path / f"{host}.{name}").read_text())

    def trains_on(ranks):
        """Until a state is in memory that is not the one that they began with."""
        start = f"rank 0 of size {ranks}"
        wait_for(lambda: said.read_text().partition(start)[2].count("tokens/s") > 2, [job])

    (said := tmp_path / "log").touch()
    (script := tmp_path / "discover").write_text(f"#!/bin/sh\ncat {tmp_path}/hosts\n")
    script.chmod(0o755)
    list_hosts(*HOSTS[:3])
    launcher = [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", 3, "--min-np", 1]
    launcher += ["--max-np", 3, "--host-discovery-script", script, "--network-interface", "lo"]
    flags = [tiny, "--use_horovod", "--mode=train_eval", "--eval_steps=10"]
    flags += [f"--{name}={value}" for name, value in SETTINGS.items()]
    # No two hosts share a run folder. Each worker says who it is, as the launcher's other
    # children come and go while one lists them.
    (worker := tmp_path / "worker").write_text(
        f"#!/bin/sh\nown={tmp_path}/$HOROVOD_HOSTNAME\n"
        "echo $$ >$own.pid\necho $HOROVOD_RANK >$own.rank\n"
        'exec "$@" --logdir=$own\n'
    )
    worker.chmod(0o755)
    words = [
        "sh",
        "-c",
        'exec "$@" >"$0" 2>&1',
        said,
        *launcher,
        worker,
        *RUN,
        *flags,
        "--max_steps=400",
    ]
    # Each all-reduce waits for a cycle, which keeps the job from ending before the last change.
    with started([words], [{"HOROVOD_CYCLE_TIME": "20"}]) as (job,):
        trains_on(3)
        (first,) = (x for x in HOSTS[:3] if started_with(x, "rank") == 0)
        os.kill(started_with(first, "pid"), signal.SIGKILL)
        trains_on(2)
        second, last = (x for x in HOSTS[:3] if x != first)
        os.kill(started_with(second, "pid"), signal.SIGKILL)
        trains_on(1)
        list_hosts(last, *HOSTS[3:])
        job.wait(400)
    log = said.read_text()
    assert job.returncode == 0, log
    assert re.findall(r"rank 0 of size (\d)", log) == ["3", "2", "1", "3"]
    resumes = re.findall(r"(?s)step (\d+)/400(?:(?!/400).)*Resuming from step (\d+)", log)
    assert [int(seen) - int(back) <= 10 < int(back) + 1 for seen, back in resumes] == [True] * 3
    changes = SETTINGS | {"logdir": tmp_path / "alone", "max_steps": 400, "eval_steps": 10}
    lm.train(lm.load_config(tiny.partition("=")[2], changes))
    ours, alone = ([(x["step"], x["loss"]) for x in metrics(tmp_path / y)] for y in (last, "alone"))
    assert ours == [(step, pytest.approx(loss, abs=1e-3)) for step, loss in alone]
    best = [
        RunFolder(tmp_path / x).checkpoints.read_best().progress["step"] for x in (last, "alone")
    ]
    assert best[0] == best[1] < 50  # From before the first rank 0 was lost.


def test_two_kills_of_a_job_of_fixed_size():
    kill_ranks.main(2)


def test_ranks_that_disagree_are_refused(tiny, tmp_path):
    job = [*RUN, tiny, "--use_horovod", f"--logdir={tmp_path}"]
    other = [
        "--optimizer.beta2=0.9",
        "--schedule.kind=cosine",
        "--dtype=mixed",
        "--num_checkpoints=1",
    ]
    with started([job, job + other], slurm_environments(2)) as processes:
        for _, err in finish(processes, 2):
            named = re.findall(r"(\S+) \(rank 0 has (\S+)\)", err)
            assert dict(named) == {
                "dtype": "float32",
                "optimizer.beta2": "0.999",
                "schedule.kind": "constant",
            }
