"""Store what a release does, for `test_release.py` to hold every later one to.

    python -m tests.release.record CHECKOUT_OF_THE_RELEASE tests/release/NAME

Only the release's own code runs. A stored folder is never recorded again.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import numpy as np

from tests.support import last_checkpoint, write_corpus, write_labelled

COMMON = {
    "data_root": "text",
    "device": "cpu",
    "batch_size_per_gpu": 4,
    "bptt": 8,
    "max_steps": 20,
    "eval_steps": 10,
    "print_loss_steps": 10,
    "max_grad_norm": 0.5,
    "model.embedding_size": 8,
    "model.layers": 12,
    "optimizer.learning_rate": 0.02,
    "eval.streams": 2,
    **{f"dropout.{place}": 0.1 for place in ("input", "hidden", "output", "word", "weight")},
}
RUNS = {
    "full-lstm-word": {"model.layers": "12,8", "model.tied": False, "data.sentences": True},
    "sampled-layer_norm-char": {
        "model.softmax": "sampled",
        "model.num_sampled": 5,
        "model.cell": "layer_norm",
        "tokenizer.kind": "char",
        "dropout.candidate": 0.1,
        "optimizer.kind": "adamw",
        "averaging.kind": "moving",
        "iter_size": 2,
    },
    "adaptive-mogrifier-sentencepiece": {
        "model.softmax": "adaptive",
        "model.cutoffs": "10,40",
        "model.cell": "mogrifier",
        "model.mogrifier_rounds": 2,
        "model.mogrifier_rank": 3,
        "tokenizer.kind": "sentencepiece",
        "optimizer.kind": "muon",
    },
    "sampled-gru-spoken": {
        "model.softmax": "sampled",
        "model.num_sampled": 20,
        "model.cell": "gru",
        "model.spelling_vectors": 8,
        "tokenizer.kind": "sentencepiece",
        "tokenizer.case": "upper",
        "data.varied_windows": True,
        "global_batch_size": 7,
    },
    "held-out-by-us": {"data_root": "text/train.txt"},
}
CLASSIFIER = {"task": "classifier", "data_root": "labelled", "load_model": "sampled-gru-spoken"}
EXPORTED = ("sampled-gru-spoken", "classifier")
LINES = ["w0 w3 w24", "", "w1 unseen w10"]
INTERFACE = """
import inspect, json, lm, lm.places
from lm.cli.arguments import Flags
from lm.config.overrides import FIELDS

def parameters(function):
    found = inspect.signature(function).parameters.values()
    return [[each.name, each.kind.name, repr(each.default)] for each in found]

callables = {name: getattr(lm, name) for name in ("load", "load_config", "train", "LineScore", "TokenScore")}
members = {k: v for k, v in vars(lm.LanguageModel).items() if not k.startswith("_")}
callables |= {f"LanguageModel.{k}": v for k, v in members.items() if callable(v)}
print(json.dumps({
    "names": [*lm.__all__, *(f"LanguageModel.{name}" for name in members)],
    "signatures": {name: parameters(each) for name, each in callables.items()},
    "flags": {name: field.default for name, field in Flags.model_fields.items()},
    "settings": {name: field.default for name, field in FIELDS.items()},
    "choices": {
        name: field.annotation.__args__
        for name, field in (Flags.model_fields | FIELDS).items()
        if str(field.annotation).startswith("typing.Literal")
    },
    "configs": sorted(path.stem for path in lm.places.SHIPPED_CONFIGS.glob("*.py")),
}))
"""


def main(checkout, target):
    checkout, target = Path(checkout).resolve(), Path(target).resolve()
    target.mkdir()
    write_corpus(target / "text", words=60, lines=(200, 70, 20))
    write_labelled(target / "labelled", counts=(60, 20, 10))

    with tempfile.TemporaryDirectory() as scratch:

        def python(*words, stdin=None):
            env = os.environ | {"PYTHONPATH": str(checkout), "LSTM_LM_DATA": scratch}
            out = subprocess.check_output(
                [sys.executable, *words], cwd=target, env=env, input=stdin, text=True
            )
            return [json.loads(line) for line in out.splitlines()]

        def command(settings, stdin=None):
            flags = [f"--{key}={value}" for key, value in settings.items()]
            return python(checkout / "run.py", *flags, stdin=stdin)

        expected = {"interface": python("-c", INTERFACE)[0], "runs": {}}
        prepared = {"data_root": "text", "processed_data_folder": "prepared", "mode": "prepare"}
        expected["prepared"] = command(prepared)[0]
        for name, settings in (RUNS | {"classifier": CLASSIFIER}).items():
            run, lines = {"logdir": name}, "\n".join(LINES)
            command(COMMON | settings | run | {"mode": "train_eval"})
            copy = {"logdir": shutil.copytree(target / name, Path(scratch, name))}
            resume = {"mode": "train_eval", "continue_learning": True, "max_steps": 30}
            use = {"mode": "infer" if settings is CLASSIFIER else "score"}
            found = expected["runs"][name] = {
                "eval": command(run | {"mode": "eval"})[0],
                "scores": command(run | use, lines),
                "resumed": command(copy | resume)[0],
            }
            weights = {k: v for k, v in last_checkpoint(copy["logdir"]).items() if "weights/" in k}
            np.savez_compressed(target / f"{name}-resumed.npz", **weights)
            if settings is not CLASSIFIER:
                found["cache"] = command(run | {"mode": "eval", "eval.cache_size": 30})[0]
            if name in EXPORTED:
                command(run | {"mode": "export", "export.formats": "onnx"})
                found["exported"] = command({"logdir": f"{name}/export"} | use, lines)
            shutil.rmtree(target / name / "tensorboard")  # Its file names hold the host's name.
            (target / name / "report.html").unlink()
    for lock in target.rglob("*.lock"):
        lock.unlink()
    (target / "expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n")


if __name__ == "__main__":
    main(*sys.argv[1:])
