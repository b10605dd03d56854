"""An export folder as a model, here and in an install without TensorFlow."""

import json
import os
import shutil
import sys
import tomllib
from unittest import mock

import numpy as np
import pytest

import lm
from lm.inference import engines
from lm.runs.folder import RunFolder
from tests.support import ROOT, execute

onnxruntime = pytest.importorskip("onnxruntime")
LINES = ["w0 w3 w24", "w0 w3 w9", "w0 w3", "", "w0 w3 w24", "w1 zebra 7!", "w5 " * 300]


@pytest.fixture(scope="module")
def models(spoken_run):
    return (
        lm.load(spoken_run),
        lm.load(spoken_run / "export"),
        lm.load(spoken_run / "export", int8=True),
    )


@pytest.fixture
def export(spoken_run, tmp_path):
    return shutil.copytree(spoken_run / "export", tmp_path / "moved")


def flat(scores, name="log_prob"):
    return [getattr(token, name) for line in scores for token in line.tokens]


@pytest.mark.parametrize("small", [False, True])
def test_an_export_scores_and_generates_as_its_checkpoint(models, small, monkeypatch):
    if small:
        monkeypatch.setattr(engines, "MAX_TREE_SEGMENTS", 4)
        for model in models:
            monkeypatch.setattr(model._engine, "tree_rows", 2)
    expected, found, rough = (each.score(LINES, entropy=True) for each in models)
    for name in ("log_prob", "entropy", "token"):
        assert flat(found, name) == pytest.approx(flat(expected, name), abs=1e-4)
    assert [each.unseen_words for each in found] == [each.unseen_words for each in expected]
    assert 1e-4 < np.abs(np.subtract(flat(rough), flat(expected))).mean() < 0.03
    assert flat(rough[:1]) == pytest.approx(flat(models[2].score(LINES[:1])), abs=1e-6)
    assert models[1].generate("w0 w3", seed=3) == models[0].generate("w0 w3", seed=3)


@pytest.mark.parametrize("index", [0, 1])
def test_a_shared_prefix_is_read_once(index, models, monkeypatch):
    model = models[index]
    alone = flat(map(model.score, LINES[:5]))
    step = mock.Mock(wraps=model._engine.step_and_pick)
    monkeypatch.setattr(model._engine, "step_and_pick", step)
    assert flat(model.score(LINES[:5])) == pytest.approx(alone, abs=1e-4)
    prefixes = {tuple(ids[:n]) for ids in map(model.encode, LINES[:5]) for n in range(len(ids) + 1)}
    assert sum(len(call.args[0]) for call in step.call_args_list) == len(prefixes)


def test_exporting_does_not_hide_the_errors_of_later_processes(export):
    """tf2onnx sets this to 3 as it is imported."""
    assert "tf2onnx" in sys.modules and os.environ["TF_CPP_MIN_LOG_LEVEL"] != "3"


def test_int8_products_are_integer_ones_that_cannot_overflow_on_avx2(export, tmp_path):
    onnx, options = pytest.importorskip("onnx"), onnxruntime.SessionOptions()
    options.optimized_model_filepath, options.log_severity_level = str(tmp_path / "as run.onnx"), 3
    onnxruntime.InferenceSession(export / "model-int8.onnx", options)
    graph = onnx.load(options.optimized_model_filepath).graph
    stored = {x.name: onnx.numpy_helper.to_array(x) for x in graph.initializer}
    products = [node for node in graph.node if "MatMul" in node.op_type]
    assert {node.op_type for node in products} == {"MatMulIntegerToFloat"}
    for weights in (stored[node.input[1]] for node in products):
        assert weights.dtype == np.int8 and 2 * 255 * int(abs(weights).max()) < 2**15


def test_a_tied_table_is_stored_once(spoken_run, export):
    weights = sum(x.nbytes for x in RunFolder(spoken_run).read_model(False).weights.values())
    assert (export / "model.onnx").stat().st_size < 1.1 * weights
    assert (export / "model-int8.onnx").stat().st_size < 0.4 * weights
    assert str(spoken_run.parent) not in (export / "export.json").read_text()


def test_what_an_export_cannot_do_is_refused(spoken_run, export, command):
    infer = ["--mode=infer", f"--logdir={export}"]
    assert "needs a run folder" in command("--mode=eval", infer[1], code=2).err
    assert "no effect on an export" in command(*infer, "--model.layers=3").err
    assert (
        "would replace"
        in command(*infer, f"--infer_output_file={export / 'words.filter'}", code=2).err
    )
    assert (
        "for an export folder"
        in command(infer[0], f"--logdir={spoken_run}", "--use_int8", code=2).err
    )
    for name in ("model.onnx", "words.filter", "sentencepiece.model", "export.json"):
        whole = (export / name).read_bytes()
        (export / name).write_bytes(whole[:-9])
        assert f"{name} is" in command(*infer, code=2).err
        (export / name).write_bytes(whole)
    expected = command(*infer, "--use_int8").out
    (export / "model.onnx").unlink()
    assert command(*infer).out == expected
    (export / "model-int8.onnx").unlink()
    assert command(*infer).out == command(infer[0], f"--logdir={spoken_run}").out
    (export / "model.safetensors").unlink()
    assert "onnx in --export.formats" in command(*infer, code=2).err


def test_an_export_with_only_the_first_releases_files_opens(export, models):
    manifest = json.loads((export / "export.json").read_bytes())
    names = ("format", "step", "vocab_size", "state_size", "eos_id", "unk_id")
    (export / "export.json").write_text(json.dumps({name: manifest[name] for name in names}))
    for name in ("words.filter", "counts.bin", "model-int8.onnx"):
        (export / name).unlink()
    assert flat(lm.load(export).score(LINES)) == flat(models[1].score(LINES))


@pytest.mark.slow
def test_the_runtime_package_in_a_fresh_environment(spoken_run, export, command, tmp_path):
    home = tmp_path / "env"
    execute(sys.executable, "-m", "venv", home)
    execute(home / "bin/pip", "install", "-c", ROOT / "constraints.txt", ROOT / "runtime")
    assert sum(x.stat().st_size for x in home.rglob("*") if not x.is_symlink()) < 250e6
    execute(home / "bin/python", "-c", "import tensorflow", code=1)
    runtime = home / "bin/lstm-lm"
    assert execute(runtime, "--version")[0].startswith("lstm-lm-runtime")

    records = ({"id": i // 3, "text": x, "acoustic_score": -i} for i, x in enumerate(LINES))
    (tmp_path / "lists").write_text("".join(json.dumps(each) + "\n" for each in records))
    (tmp_path / "references").write_text("".join(f"{i} {x}\n" for i, x in enumerate(LINES[1::3])))
    rescore = [
        "--mode=rescore",
        f"--input={tmp_path / 'lists'}",
        f"--references={tmp_path / 'references'}",
    ]
    for flags in (
        ["--mode=infer", "--prompt=w0"],
        [*rescore, "--tune"],
        ["--mode=score", rescore[1]],
    ):
        assert (
            execute(runtime, f"--logdir={export}", *flags)[0]
            == command(f"--logdir={export}", *flags).out
        )
    for flags in ([f"--logdir={spoken_run}", "--mode=infer"], ["--config_file=quickstart"]):
        assert "full lstm-lm package" in execute(runtime, *flags, code=2)[1]


def test_both_packages_have_one_version_and_the_same_bounds():
    full, runtime = (
        tomllib.loads((folder / "pyproject.toml").read_text())["project"]
        for folder in (ROOT, ROOT / "runtime")
    )
    known = {
        x.replace("[http]", "")
        for x in full["dependencies"] + full["optional-dependencies"]["onnx"]
    }
    assert runtime["version"] == full["version"] and set(runtime["dependencies"]) < known
