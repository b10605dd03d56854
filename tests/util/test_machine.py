"""Machines that are unlike this one."""

import os
import sys
import tarfile
import zipfile

import numpy as np
import pytest

import lm
from lm import places
from lm.data.corpus import sources
from lm.data.corpus.prepare import prepare
from lm.kernels import native
from lm.parallel import slurm
from lm.util import machine
from tests.files import tarred
from tests.support import ROOT, execute


def test_an_archive_is_unpacked_without_tarfiles_filter_and_stays_in_its_folder(
    tmp_path, monkeypatch
):
    monkeypatch.delattr(tarfile.TarFile, "extractall")
    monkeypatch.setattr(sources, "MAX_PACKED_FILES", 1)
    files = {"./train.txt": "a b\n", f"{tmp_path}/valid.txt": "a\n", "../../../test.txt": "b\n"}
    (tmp_path / "a.tar.gz").write_bytes(tarred(files))
    corpus = prepare(
        lm.Config(data_root=tmp_path / "a.tar.gz", processed_data_folder=tmp_path / "ids")
    )
    assert corpus.sizes["train"].tokens == 3 and not list(tmp_path.rglob("*.txt"))


@pytest.mark.skipif(sys.platform != "linux", reason="Linux alone has cgroups")
def test_cores_are_shared_by_a_quota_and_by_the_hosts_ranks(tmp_path, monkeypatch):
    masks = {0: set(range(16))}
    monkeypatch.setattr(os, "sched_getaffinity", lambda pid: masks.get(pid, set(range(16))))
    monkeypatch.setattr(machine, "CGROUPS", tmp_path)
    monkeypatch.setattr(machine, "OWN_CGROUPS", tmp_path / "own")
    assert machine.own_cores() == 16
    monkeypatch.setenv("HOROVOD_LOCAL_SIZE", "4")
    assert machine.own_cores() == 4
    masks[0] = {0, 1, 2, 3}  # The launcher has bound each rank to its own.
    assert machine.own_cores() == 4
    (tmp_path / "pod/job").mkdir(parents=True)
    for name, text in {
        "own": "0::/pod/job",
        "pod/cpu.max": "800000 100000",
        "pod/job/cpu.max": "max 100000",
    }.items():
        (tmp_path / name).write_text(text)
    assert machine.own_cores() == 2
    (tmp_path / "cpu,cpuacct").mkdir()
    (tmp_path / "own").write_text("3:cpuset:/\n2:cpu,cpuacct:/elsewhere\n")
    for name, text in {"quota": "150000", "period": "100000"}.items():
        (tmp_path / f"cpu,cpuacct/cpu.cfs_{name}_us").write_text(text)
    assert machine.own_cores() == 1


def test_an_export_gives_the_same_on_any_number_of_cores(spoken_run, monkeypatch):
    results = []
    for cores in (1, 3):
        monkeypatch.setattr("lm.inference.onnx_engine.own_cores", lambda cores=cores: cores)
        model = lm.load(spoken_run / "export")
        ids = np.arange(601) % len(model.vocabulary)
        results.append(np.hstack(model.step(ids, model.initial_state(601))))
    np.testing.assert_allclose(*results, atol=1e-5)


def test_slurm_may_lay_tasks_out_unevenly(monkeypatch):
    monkeypatch.setenv("SLURM_STEP_TASKS_PER_NODE", "1,3(x2),1")
    assert (tasks := machine.slurm_tasks_by_node()) == [1, 3, 3, 1]
    assert list(slurm.layout(tasks, 2, 1).values()) == [1, 3, 1, 2]
    assert list(slurm.layout(tasks, 3, 0).values()) == [0, 1, 3, 4]


def test_kernels_of_another_system_or_that_do_not_load_are_not_used(tmp_path, monkeypatch):
    monkeypatch.setattr(places, "cache_folder", lambda: tmp_path)
    (path := native.path_of(native.runnable()[0])).parent.mkdir()
    path.write_text("no library")
    assert native.built() is None
    monkeypatch.setattr("platform.libc_ver", lambda: ("glibc", "2.17"))
    assert native.path_of(native.runnable()[0]) != path


def test_both_packages_in_one_environment_are_refused(tmp_path, monkeypatch, command):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "lstm_lm_runtime-0.3.0.dist-info").mkdir()
    machine.check_only_one()
    (tmp_path / "lstm_lm-0.3.0.dist-info").mkdir()
    assert "pip uninstall lstm-lm lstm-lm-runtime" in command("--version", code=2).err
    with pytest.raises(lm.UserError, match="overwrite each other"):
        lm.load("anywhere")


@pytest.mark.slow
def test_the_runtime_builds_from_its_sdist_and_is_not_installed_over_the_full_package(
    tmp_path, monkeypatch
):
    def build(kind, folder):
        monkeypatch.chdir(folder)
        execute(sys.executable, "-m", "hatchling", "build", "-t", kind, "-d", tmp_path / kind)
        return next((tmp_path / kind).iterdir())

    execute("tar", "-xzf", build("sdist", ROOT / "runtime"), "-C", tmp_path)
    names = zipfile.ZipFile(build("wheel", next(tmp_path.glob("lstm_lm_runtime-*")))).namelist()
    assert {"lm/api.py", "lm/configs/quickstart.py", "lm/LICENSE"} <= set(names)
    assert not [name for name in names if "__pycache__" in name]
    install = ["pip", "install", "--dry-run", "--no-deps", "--no-build-isolation", ROOT / "runtime"]
    assert "an environment of its own" in execute(sys.executable, "-m", *install, code=1)[1]
