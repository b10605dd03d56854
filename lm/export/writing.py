"""--mode=export: write `step(ids, state) -> (log_probs, state)`, and check it against the checkpoint."""

import functools
import importlib
from collections.abc import Callable
from pathlib import Path
from typing import Any, NamedTuple, cast

import numpy as np
from numpy.typing import NDArray
from safetensors.numpy import save

from lm.config import Config
from lm.data.corpus.store import COUNTS
from lm.data.text.tokenizer import warn_if_unknown
from lm.export import card, litert, privacy, recogniser, saved_model, stock_keras
from lm.export.source import ExportSource, Parity, needs_a_language_model
from lm.export.swap import replacing
from lm.inference.checkpoint_engine import CheckpointEngine
from lm.inference.engines import MIN_ROWS
from lm.inference.rescore import save_tuned, tuned_for_export
from lm.runs import exported
from lm.runs.exported import ExportFolder, ModelFolder
from lm.runs.folder import RunFolder, StoredModel
from lm.storage import sha256, write_text
from lm.util import machine
from lm.util.console import note, say, warn
from lm.util.errors import UserError
from lm.util.framework import cause_of, quiet, tf

CHECK_ROWS = MIN_ROWS
"""So they are one batch of `Engine.unroll`."""
CHECK_STEPS = 128
TOLERANCE = 1e-3
INT8_TOLERANCE = 0.03
MAX_SINGLE_FILE = 2**31 - 2**20
"""FlatBuffers and Protocol Buffers hold at most 2 GiB."""


class Format(NamedTuple):
    """How to write it, and how to check it in its own runtime. An extra is imported only when called."""

    write: Callable[[ExportSource, Path], None]
    check: Callable[[ExportSource, Path], Parity]
    modules: tuple[str, ...] = ()
    extra: str = ""
    is_exact: bool = True
    needs_tokens: bool = False
    is_one_buffer: bool = True
    unsupported_reason: Callable[[CheckpointEngine], str] = lambda _: ""
    """Why it cannot hold this model, in words that follow its name."""


def _write_onnx(source: ExportSource, path: Path, int8: bool = False) -> None:
    from lm.export.int8 import quantised

    path.write_bytes((quantised(source.onnx) if int8 else source.onnx).SerializeToString())


def _check_onnx(source: ExportSource, path: Path) -> Parity:
    with quiet():
        from lm.inference.onnx_engine import session

        run = functools.partial(session(path).run, ["log_probs", "new_state"])
    return source.compare(lambda ids, state: run({"ids": ids, "state": state}))


def _sherpa(kind: str) -> Format:
    def call(verb: str, source: ExportSource, path: Path) -> Any:
        return getattr(importlib.import_module("lm.export.sherpa"), f"{verb}_{kind}")(source, path)

    write, check = functools.partial(call, "write"), functools.partial(call, "check")
    in_onnx = Format(write, check, ONNX_MODULES, "onnx", needs_tokens=True)
    return in_onnx._replace(unsupported_reason=needs_a_language_model)


def _in_int8(exact: Format, write: Callable[..., None]) -> Format:
    return exact._replace(write=functools.partial(write, int8=True), is_exact=False)


ONNX_MODULES = ("tf2onnx", "onnxruntime")
_LITERT = Format(litert.write, litert.check, ("ai_edge_litert",), "litert")
_ONNX = Format(_write_onnx, _check_onnx, ONNX_MODULES, "onnx")
FORMATS = {
    "savedmodel": Format(saved_model.write, saved_model.check, is_one_buffer=False),
    "keras": Format(
        stock_keras.write,
        stock_keras.check,
        unsupported_reason=stock_keras.unsupported_reason,
        is_one_buffer=False,
    ),
    "litert": _LITERT,
    "litert_int8": _in_int8(_LITERT, litert.write),
    "onnx": _ONNX,
    "onnx_int8": _in_int8(_ONNX, _write_onnx),
    "sherpa_offline": _sherpa("offline"),
    "sherpa_online": _sherpa("online"),
}


def _chosen(config: Config, engine: CheckpointEngine) -> list[str]:
    weight_bytes = sum(4 * value.shape.num_elements() for value in engine.params.values())
    chosen = []
    settings = config.export
    usual = [name for name, each in FORMATS.items() if settings.tokens or not each.needs_tokens]
    for name in settings.formats or usual:
        problem = ""
        if reason := FORMATS[name].unsupported_reason(engine):
            problem = f"{name} {reason}"
        elif not machine.installed(*FORMATS[name].modules):
            problem = machine.advice(name, FORMATS[name].extra)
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


def _write_and_check(name: str, source: ExportSource, draft: Path, folder: Path) -> dict[str, Any]:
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


def _target(config: Config, origin: ModelFolder) -> Path:
    """An export gains formats in place, but the cached copy of an archive or a URL stays as it came."""
    if config.export.folder:
        return Path(config.export.folder).expanduser()
    if not isinstance(origin, ExportFolder):
        return origin.path / "export"
    if origin.origin:
        raise UserError(f"Give --export.folder, in which to write {origin.origin} again.")
    return origin.path


def _check_ids(origin: ModelFolder, engine: CheckpointEngine) -> NDArray[np.int32]:
    """`[time, rows]` of validation text. An export has none, so they are drawn: by the model if it
    writes text, and otherwise by frequency."""
    ids = np.full((CHECK_STEPS + 1, CHECK_ROWS), origin.tokenizer.eos, np.int32)
    if isinstance(origin, RunFolder):
        ids[1:] = np.resize(origin.corpus.ids("valid"), ids.T.shape).T[1:]
        what = "the text that checks the export"
        warn_if_unknown(origin.tokenizer, np.bincount(ids.ravel()), what)
        return ids
    random = np.random.default_rng(0)
    state = engine.zero_state(CHECK_ROWS)
    logits = np.log1p(np.tile(cast(NDArray[np.int64], origin.counts), (CHECK_ROWS, 1)))
    for time in range(CHECK_STEPS):
        if engine.is_language_model:
            logits, state = engine.step(ids[time], state)
        ids[time + 1] = (logits + random.gumbel(size=logits.shape)).argmax(1)
    return ids


def export(
    config: Config, origin: ModelFolder, engine: CheckpointEngine, saved: StoredModel
) -> dict[str, Any]:
    """`engine` is on the CPU. The export folder changes only once every format has passed its check."""
    tokenizer = origin.tokenizer
    token_map = None
    names = _chosen(config, engine)
    if any(FORMATS[name].needs_tokens for name in names):
        path = Path(str(config.export.tokens)).expanduser()
        token_map = recogniser.matched(path, tokenizer, cast(NDArray[np.int64], origin.counts))
    elif config.export.tokens:
        note("export.tokens: no effect without a sherpa format.")
    folder = _target(config, origin)
    ids = _check_ids(origin, engine)
    shipped = tokenizer
    if isinstance(origin, RunFolder):
        shipped = privacy.tokenizer_to_ship(origin.corpus, config, engine.words_seen())
    saved = saved._replace(validation=card.figures(saved.validation))
    check = privacy.Check(config, shipped)
    source = ExportSource(engine, ids, token_map)

    def add_tuned_weights(work: Path) -> None:
        earlier = folder / COUNTS
        is_same_text = not earlier.exists() or sha256(earlier) == sha256(work / COUNTS)
        if tuned := tuned_for_export(origin.path, folder, saved, is_same_text):
            save_tuned(work, tuned, is_export=True)

    def finish(work: Path) -> list[str]:
        model = exported.fingerprint(config, tokenizer, source.weights)
        kept = {
            name: checksum
            for name, checksum in exported.formats_of(model, folder).items()
            if not (work / name).exists() and check.passes(folder / name)
        }
        (work / exported.WEIGHTS).write_bytes(save(source.weights))
        theirs = exported.users_files(folder)
        name = exported.SPARE_CARD if theirs else exported.README
        write_text(work / name, card.text(config, engine, shipped, origin.classes, saved))
        if theirs:
            note(f"{folder / exported.README} is yours, and stays. The model card is {name}.")
        more = engine.exported_settings
        exported.describe(
            work, config, origin, shipped, saved, engine.state_size, more, model, kept
        )
        add_tuned_weights(work)
        check.files(work)
        return [*kept, *theirs]

    run = None if origin.is_export else origin.path
    with tf.device("/CPU:0"), replacing(folder, run, not config.export.folder, finish) as work:
        check.model(engine)
        files = exported.MODEL_FILES
        results = {x: _write_and_check(x, source, work / files[x], folder) for x in names}
    for result in results.values():
        say(f"Wrote {result['path']}")
    return results
