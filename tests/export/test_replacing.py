"""A new export takes the last one's place, whatever happens on the way."""

import errno
import itertools
import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

import lm
from lm.export.source import Parity
from lm.export.swap import replacing
from lm.export.writing import FORMATS
from lm.runs.exported import WEIGHTS, ExportFolder

KILLED_AT_EACH_CHANGE = """
import itertools, os, shutil, signal, sys
from pathlib import Path
from lm.export.swap import replacing

def export(home, number):
    changes = itertools.count()
    def hook(event, _):
        if event in ("os.rename", "os.mkdir", "os.rmdir", "os.remove") and next(changes) == number:
            os.kill(os.getpid(), signal.SIGKILL)
    sys.addaudithook(hook)
    with replacing(home / "out", home / "run", False, lambda _: ["model.keras"]) as draft:
        (draft / "model.onnx").write_text("unchecked")
        (draft / "savedmodel").mkdir()
        for name in ("model.onnx", "savedmodel/graph", "export.json"):
            (draft / name).write_text("new")

for number in itertools.count():
    home = shutil.copytree(sys.argv[1], Path(sys.argv[2], str(number)))
    for _ in range(2):  # The second is killed too, for some numbers while it undoes the first.
        if not os.fork():
            export(home, number)
            os._exit(0)
        status = os.wait()[1]
        assert status in (0, signal.SIGKILL)
        if not status:
            sys.exit()
        number //= 2
"""


def held(folder):
    return {str(x.relative_to(folder)): x.read_text() for x in folder.rglob("*") if x.is_file()}


def fill(folder, text, names=("model.onnx", "export.json")):
    for name in names:
        (folder / name).write_text(text)


@pytest.mark.slow
def test_a_kill_at_any_moment_leaves_no_draft_and_loses_no_export(tmp_path):
    start = tmp_path / "start"
    (start / "run").mkdir(parents=True)
    (start / "out").mkdir()
    fill(
        start / "out", "old", ["model.onnx", "model.keras", "model.tflite", "export.json", "notes"]
    )
    old = held(start / "out")
    new = dict.fromkeys(["model.onnx", "savedmodel/graph", "export.json"], "new")
    new |= {"model.keras": "old", "notes": "old"}
    subprocess.run(
        [sys.executable, "-c", KILLED_AT_EACH_CHANGE, start, tmp_path / "all"], check=True
    )
    outcomes = []
    for home in (tmp_path / "all").iterdir():
        assert "unchecked" not in held(home / "out").values()
        if not (home / "out/export.json").exists():
            with pytest.raises(lm.UserError, match="was killed"):
                lm.load(home / "out")
        with replacing(home / "out", home / "run", False, lambda _: []) as draft:
            outcomes.append(held(home / "out"))
            fill(draft, "next")
        assert sorted(os.listdir(home / "out")) == ["export.json", "model.onnx", "notes"]
        assert not os.listdir(home / "run")
    assert (
        outcomes.count(old) > 8 and outcomes.count(new) == len(outcomes) - outcomes.count(old) > 0
    )


@pytest.mark.parametrize("is_one_disk", [True, False])
def test_exports_that_overlap_or_fail_at_the_last_leave_a_whole_one(
    tmp_path, monkeypatch, is_one_disk
):
    def export():
        return replacing(folder, tmp_path, True, lambda _: [])

    def between_disks(source, target, plain=os.rename):
        if not is_one_disk and folder not in Path(source).parents:
            raise OSError(errno.EXDEV, "Invalid cross-device link")
        plain(source, target)

    monkeypatch.setattr(os, "rename", between_disks)
    folder = tmp_path / "export"
    (earlier_release := folder / ".export-a1.partial").mkdir(parents=True)
    fill(earlier_release, "draft")
    with export() as first:
        fill(first, "first")
        assert not os.listdir(folder)
        with export() as second:
            fill(second, "second")
    assert held(folder) == {"model.onnx": "first", "export.json": "first"}

    def rename(path, target, plain=Path.rename):
        if path.parent.name == "new" and path.name == "export.json":
            raise OSError(errno.ENOSPC, "No space left on device")
        plain(path, target)

    monkeypatch.setattr(Path, "rename", rename)
    with pytest.raises(OSError, match="No space"), export() as third:
        fill(third, "third")
    assert held(folder) == {"model.onnx": "first", "export.json": "first"}


def test_only_the_same_models_sound_formats_are_kept(trained, tmp_path, monkeypatch):
    def write(_, path):
        path.write_text(f"{path.name} {next(serial)}")

    def formats_after(model, *formats, **settings):
        model.export(out, formats=formats, **settings)
        return {x.name: x.read_text()[-1] for x in out.glob("model*") if x.name != WEIGHTS}

    serial, out = itertools.count(), tmp_path / "out"
    for name in ("onnx", "keras", "litert"):
        quick = FORMATS[name]._replace(write=write, check=lambda *_: Parity(0, 1), modules=())
        monkeypatch.setitem(FORMATS, name, quick)
    model = lm.load(trained)
    formats_after(model, "onnx", "keras")
    moved = lm.load(shutil.copytree(trained, tmp_path / "copy"))
    assert formats_after(moved, "litert") == {
        "model.onnx": "0",
        "model.keras": "1",
        "model.tflite": "2",
    }
    assert ExportFolder(out).onnx(int8=False).model == out / "model.onnx"

    (out / "model.tflite").write_text("damaged")
    assert formats_after(model, "onnx") == {"model.onnx": "3", "model.keras": "1"}
    (tmp_path / "private").write_text("model.keras 1\n")
    assert formats_after(model, "litert", check=tmp_path / "private") == {
        "model.onnx": "3",
        "model.tflite": "4",
    }

    other = {name: x * 1.00001 for name, x in model._weights.items()}
    monkeypatch.setattr(type(model), "_weights", other)
    assert formats_after(model, "keras") == {"model.keras": "5"}
