"""--mode=export: write `step(ids, state) -> (log_probs, state)`, and check it against the checkpoint."""

from pathlib import Path
from typing import Any

import numpy as np

from lm import packages
from lm.config import Config
from lm.console import note, say, warn
from lm.data.corpus.store import COUNTS
from lm.data.text import coverage
from lm.errors import UserError
from lm.export import privacy, recogniser
from lm.export.formats import FORMATS
from lm.export.source import Source
from lm.export.swap import replacing
from lm.framework import cause_of, tf
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.inference.rescoring import stored
from lm.runs import exported
from lm.runs.folder import RunFolder, Stored
from lm.storage import sha256

CHECK_ROWS, CHECK_STEPS = 8, 128
TOLERANCE = 1e-3
INT8_TOLERANCE = 0.03
MAX_SINGLE_FILE = 2**31 - 2**20
"""FlatBuffers and Protocol Buffers hold at most 2 GiB."""


def _chosen(config: Config, engine: CheckpointEngine) -> list[str]:
    weight_bytes = sum(4 * value.shape.num_elements() for value in engine.params.values())
    chosen, settings = [], config.export
    usual = [name for name, each in FORMATS.items() if settings.tokens or not each.needs_tokens]
    for name in settings.formats or usual:
        problem = ""
        if reason := FORMATS[name].obstacle(engine):
            problem = f"{name} {reason}"
        elif not packages.installed(*FORMATS[name].modules):
            problem = packages.advice(name, FORMATS[name].extra)
        elif FORMATS[name].needs_tokens and not settings.tokens:
            problem = f"{name} needs --export.tokens, the recogniser's tokens.txt"
        elif FORMATS[name].is_one_buffer and weight_bytes > MAX_SINGLE_FILE:
            problem = f"{name} holds at most 2 GiB of weights; use savedmodel"
        if problem and settings.formats:
            raise UserError(f"{problem}.")
        if problem:
            say(f"Skipped: {problem}.")
        else:
            chosen.append(name)
    return chosen


def _write_and_check(name: str, source: Source, draft: Path, folder: Path) -> dict[str, Any]:
    try:
        FORMATS[name].write(source, draft)
    except tf.errors.OpError as error:  # A full disk, among others.
        raise UserError(
            f"Could not write the {name} export in {draft.parent}: {cause_of(error)}"
        ) from None
    check = FORMATS[name].check(source, draft)
    if FORMATS[name].is_exact and not check.max_difference <= TOLERANCE:
        raise UserError(
            f"The {name} export differs from the checkpoint by {check.max_difference:.2g} "
            "in a log-probability, so nothing was exported. Check the converter's version "
            "against constraints.txt, or leave it out with --export.formats."
        )
    if not check.perplexity_ratio <= 1 + INT8_TOLERANCE:
        warn(f"{name} raises the perplexity by {check.perplexity_ratio - 1:.1%}.")
    size = sum(file.stat().st_size for file in exported.files_in(draft))
    return {"path": str(folder / draft.name), "bytes": size, **check._asdict()}


def export(
    config: Config, run: RunFolder, engine: CheckpointEngine, saved: Stored
) -> dict[str, Any]:
    """`engine` is on the CPU. The export folder changes only once every format has passed its check."""
    tokenizer, token_map = run.tokenizer, None
    names = _chosen(config, engine)
    if any(FORMATS[name].needs_tokens for name in names):
        path = Path(str(config.export.tokens)).expanduser()
        token_map = recogniser.matched(path, tokenizer, run.corpus.counts)
    elif config.export.tokens:
        note("export.tokens: no effect without a sherpa format.")
    folder = Path(config.export.folder or run.path / "export").expanduser()
    ids = np.resize(run.corpus.ids("valid"), (CHECK_ROWS, CHECK_STEPS + 1)).T.astype(
        np.int32, order="C"
    )
    ids[0] = tokenizer.eos
    coverage.warn_if_unknown(tokenizer, np.bincount(ids.ravel()), "the text that checks the export")
    shipped = privacy.tokenizer_to_ship(run.corpus, config, engine.words_seen())
    check = privacy.Check(config, shipped)
    source = Source(engine, ids, token_map)

    def add_tuned_weights(work: Path) -> None:
        earlier = folder / COUNTS
        is_same_text = not earlier.exists() or sha256(earlier) == sha256(work / COUNTS)
        if tuned := stored.for_an_export(run.path, folder, saved, is_same_text):
            stored.save(work, tuned, is_export=True)

    def finish(work: Path) -> list[str]:
        model = exported.fingerprint(config, tokenizer, source.weights)
        kept = {
            name: checksum
            for name, checksum in exported.formats_of(model, folder).items()
            if not (work / name).exists() and check.passes(folder / name)
        }
        more = engine.exported_settings
        exported.describe(
            work, config, run.corpus, shipped, saved, engine.state_size, more, model, kept
        )
        add_tuned_weights(work)
        check.files(work)
        return list(kept)

    with (
        tf.device("/CPU:0"),
        replacing(folder, run.path, not config.export.folder, finish) as work,
    ):
        check.model(engine)
        results = {
            x: _write_and_check(x, source, work / exported.MODEL_FILES[x], folder) for x in names
        }
    for result in results.values():
        say(f"Wrote {result['path']}")
    return results
