"""The SavedModel: written with its signatures, and each of them checked as a server would call it."""

from pathlib import Path
from typing import Any

import numpy as np

from lm.export import serving
from lm.export.source import Agreement, Source, by_name
from lm.framework import tf


def write(source: Source, path: Path) -> None:
    module = tf.Module()
    module.weights, module.step = source.module.weights, source.module.step
    signatures = {tf.saved_model.DEFAULT_SERVING_SIGNATURE_DEF_KEY: module.step}
    if source.engine.writes_text:
        signatures |= serving.add_signatures(module, source.engine)
    options = tf.saved_model.SaveOptions(experimental_custom_gradients=False)
    tf.saved_model.save(module, str(path), signatures=signatures, options=options)


def _largest_difference(source: Source, signatures: Any) -> float:
    """Of the signatures for whole lines, from the checkpoint's step."""
    engine, inputs, rows = source.engine, source.ids[:-1], np.arange(source.ids.shape[1])
    state, expected = np.zeros((len(rows), engine.state_size), np.float32), []
    for ids, targets in zip(inputs, source.ids[1:], strict=True):
        resets = (ids == engine.tokenizer.eos) & engine.reads_lines_alone
        log_probs, state = engine.step(ids, state * ~resets[:, None])
        expected.append(log_probs[rows, targets])
    padded, lengths = tf.constant(source.ids[1:].T), tf.fill([len(rows)], len(inputs))
    scores = signatures["score"](ids=padded, lengths=lengths)["token_log_probs"][:, :-1]
    best = signatures["top_k"](ids=padded, lengths=lengths - 1, k=tf.ones_like(lengths))
    return float(
        np.max(
            [
                abs(scores.numpy().T - expected).max(),
                abs(best["log_probs"].numpy()[:, 0] - log_probs.max(1)).max(),
            ]
        )
    )


def check(source: Source, path: Path) -> Agreement:
    loaded = tf.saved_model.load(str(path))
    found = source.compare(by_name(loaded.step))
    if not source.engine.writes_text:
        return found
    return found._replace(
        max_difference=float(
            np.max([found.max_difference, _largest_difference(source, loaded.signatures)])
        )
    )
