"""The step as StableHLO, on JAX, in an environment that has no TensorFlow."""

import json
import sys

import numpy as np
import pytest

import lm
from benchmarks import numpy_batches
from benchmarks.stablehlo.export import export
from lm.runs import metrics
from tests.support import ROOT, config, execute

pytestmark = pytest.mark.slow
CASES = {
    "sampled": {
        "model.softmax": "sampled",
        "model.spelling_vectors": 8,
        "model.batch_negatives": True,
        "optimizer.kind": "adamw",
        "averaging.kind": "moving",
        "data.sentences": True,
    },
    "adaptive": {"model.softmax": "adaptive", "model.layers": [24, 12], "dtype": "mixed"},
}


@pytest.fixture(scope="module")
def python(tmp_path_factory):
    home = tmp_path_factory.mktemp("jax")
    execute(sys.executable, "-m", "venv", home)
    needs = ["jax", "filelock", "platformdirs", "pydantic", "sentencepiece"]
    execute(home / "bin/pip", "install", "--no-compile", "-c", ROOT / "constraints.txt", *needs)
    return home / "bin/python"


def losses(run):
    return [each["loss"] for each in metrics.read(run / "metrics.jsonl")]


def test_jax_takes_tensorflows_steps(python, text_folder, command, tmp_path, monkeypatch):
    monkeypatch.chdir(ROOT)
    for name, changes in CASES.items():
        ours, theirs = tmp_path / f"{name} on TensorFlow", tmp_path / name
        settings = config(changes, data_root=text_folder, max_steps=50, print_loss_steps=1)
        lm.train(settings.model_copy(update={"logdir": str(ours)}))
        with monkeypatch.context() as patch:
            if name == "adaptive":  # No batch will have these shapes, so each takes the widest.
                patch.setattr(numpy_batches, "size_for", lambda _: 200)
            export(str(theirs), settings)
        train = [python, "-m", "benchmarks.stablehlo.train", theirs]
        last = json.loads(execute(*train)[0].splitlines()[-1])
        assert len(losses(theirs)) == 51
        np.testing.assert_allclose(losses(theirs), losses(ours), atol=1e-3, rtol=0)
        evaluated = command("--mode=eval", f"--logdir={theirs}").result
        assert evaluated["loss"] == pytest.approx(last["loss"], abs=1e-5)

    for run in (ours, theirs):
        command(f"--logdir={run}", "--continue_learning", "--max_steps=55")
    assert losses(theirs)[-1] == pytest.approx(losses(ours)[-1], abs=1e-3)
