"""--mode=export: write `step(ids, state) -> (log_probs, state)`, and check it against the checkpoint."""

import importlib.util
import itertools
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.config import Config
from lm.console import say, warn
from lm.engines.tensorflow import TensorFlowEngine
from lm.errors import UserError
from lm.export.folder import MANIFEST, replacing
from lm.export.formats import FORMATS, Step
from lm.inference.engine import Engine
from lm.model import decoding
from lm.model.types import Params
from lm.rescoring import stored
from lm.runs.folder import RunFolder
from lm.runtime import cause_of, tf
from lm.spec.model import ModelSpec
from lm.spec.params import HostParams
from lm.storage import write_json
from lm.text import coverage
from lm.text.tokenizer import UNK

FORMAT = 1
CHECK_ROWS, CHECK_STEPS = 8, 128
TOLERANCE = 1e-3
INT8_TOLERANCE = 0.03
MAX_SINGLE_FILE = 2**31 - 2**20
"""FlatBuffers and Protocol Buffers hold at most 2 GiB."""


def _chosen(config: Config, weight_bytes: int) -> list[str]:
    chosen = []
    for name in config.export.formats or FORMATS:
        problem = ""
        if not all(map(importlib.util.find_spec, FORMATS[name].modules)):
            problem = f"{name} needs the `{FORMATS[name].extra}` extra: pip install '.[{FORMATS[name].extra}]'"
        elif name != "savedmodel" and weight_bytes > MAX_SINGLE_FILE:
            problem = f"{name} holds at most 2 GiB of weights; use savedmodel"
        if problem and config.export.formats:
            raise UserError(f"{problem}.")
        if problem:
            say(f"Skipped: {problem}.")
        else:
            chosen.append(name)
    return chosen


def _module(spec: ModelSpec, weights: HostParams) -> tf.Module:
    module = tf.Module()
    module.weights = {name: tf.Variable(value, trainable=False) for name, value in weights.items()}

    def step(ids: tf.Tensor, state: tf.Tensor) -> dict[str, tf.Tensor]:
        values = Params({name: variable.read_value() for name, variable in module.weights.items()})
        log_probs, state = decoding.step(spec, values, ids, state)
        return {"log_probs": log_probs, "state": state}

    inputs = [
        tf.TensorSpec([None], tf.int32, "ids"),
        tf.TensorSpec([None, spec.state_size], tf.float32, "state"),
    ]
    module.step = tf.function(step, inputs, autograph=False)
    return module


def _compare(step: Step, engine: Engine, ids: NDArray[np.int32]) -> dict[str, float]:
    """Run both over `ids` `[time, batch]`, each carrying its own state."""
    ours = theirs = np.zeros((ids.shape[1], engine.state_size), np.float32)
    largest, excess = [], []
    for inputs, targets in itertools.pairwise(ids):
        expected, ours = engine.step(inputs, ours)
        found, theirs = step(inputs, theirs)
        difference = expected - np.asarray(found)
        largest.append(np.abs(difference).max())
        excess.append(difference[np.arange(len(targets)), targets].mean())
    return {
        "max_difference": float(np.max(largest)),
        "perplexity_ratio": float(np.exp(np.mean(excess))),
    }


def export(config: Config, run: RunFolder) -> dict[str, Any]:
    """The export folder changes only once every format has passed its check."""
    progress, weights = run.read_model(config.restore_best_checkpoint)
    tokenizer = run.corpus.tokenizer
    names = _chosen(config, sum(value.nbytes for value in weights.values()))
    folder = Path(config.export.folder or run.path / "export").expanduser()
    ids = np.resize(run.corpus.ids("valid"), (CHECK_ROWS, CHECK_STEPS + 1)).T.astype(
        np.int32, order="C"
    )
    coverage.warn_if_unknown(tokenizer, np.bincount(ids.ravel()), "the text that checks the export")
    results: dict[str, Any] = {}
    with tf.device("/CPU:0"), replacing(folder, is_ours=not config.export.folder) as work:
        engine = TensorFlowEngine(config, tokenizer, weights, "/CPU:0")
        module = _module(engine.spec, weights)
        for name in names:
            draft = work / FORMATS[name].file
            try:
                FORMATS[name].write(module, draft)
            except tf.errors.OpError as error:  # A full disk, among others.
                cause = cause_of(error)
                raise UserError(f"Could not write the {name} export in {folder}: {cause}") from None
            check = _compare(FORMATS[name].open(draft), engine, ids)
            if name != "litert_int8" and not check["max_difference"] <= TOLERANCE:
                raise UserError(
                    f"The {name} export differs from the checkpoint by {check['max_difference']:.2g} "
                    "in a log-probability, so nothing was exported. Check the converter's version "
                    "against constraints.txt, or leave it out with --export.formats."
                )
            if not check["perplexity_ratio"] <= 1 + INT8_TOLERANCE:
                warn(f"{name} raises the perplexity by {check['perplexity_ratio'] - 1:.1%}.")
            size = sum(file.stat().st_size for file in [draft, *draft.rglob("*")] if file.is_file())
            results[name] = {"path": str(folder / draft.name), "bytes": size, **check}
        tokenizer.save(work)
        if tuned := stored.load(run.path, progress["step"]):
            stored.save(work, tuned, progress["step"])
        facts = {
            "step": progress["step"],
            "vocab_size": len(tokenizer),
            "state_size": engine.state_size,
        }
        write_json(
            work / MANIFEST,
            FORMAT,
            facts | {"eos_id": tokenizer.eos, "unk_id": tokenizer.index[UNK]},
        )
    for result in results.values():
        say(f"Wrote {result['path']}")
    return results
