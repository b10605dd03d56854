"""What each mode does. TensorFlow, and what else is slow to import, waits until it is needed."""

import itertools
import sys
from collections.abc import Callable, Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from pathlib import Path
from typing import IO, Any, cast

from lm import resolve
from lm.cli import outputs
from lm.cli.arguments import Flags
from lm.config import Config, effects, files
from lm.config.effects import TRAINING, USING, modes_of
from lm.config.roles import READING, Names
from lm.config.settings import FIELDS
from lm.inference import inputs
from lm.inference.complete import read_block_list
from lm.openseq2seq import run as os2s_run
from lm.storage import to_json
from lm.trained.base import OpenModel
from lm.trained.language_model import LanguageModel
from lm.training.options import Options, Stopper
from lm.util.console import note, say
from lm.util.errors import EXIT_STOPPED, UserError

FOR_CHECKPOINTS = Names(
    "device gpu_ids use_cudnn eval_batch_size_per_gpu restore_best_checkpoint model.*"
)
OUTRANKED_BY = {"split": ["input"], "prompt": ["input"], "generate.prompts": ["input", "prompt"]}


def _notes(flags: Flags, changes: Iterable[str], config: Config, is_export: bool) -> Iterator[str]:
    """On each flag that this command will not act on."""
    mode = flags.action
    if mode == "train" and (config.always_validate or config.derive):
        mode = "train_eval"
    settings = [name for name in changes if name in FIELDS]
    given = [*sorted(flags.model_fields_set), *settings]
    yield from effects.outside_mode(given, mode)
    if mode == "prepare":  # Training says these in its summary.
        yield from effects.unmet(effects.not_default(config), config, mode)
    if mode not in USING:
        return
    yield from effects.unmet(settings, config, mode)
    for name in (x for x in given if mode in effects.modes_of(x)):
        if winners := [x for x in OUTRANKED_BY.get(name, ()) if x in given]:
            yield f"{name}: no effect beside --{winners[0]}."
        if name in READING and mode in ("eval", "infer") and not flags.input:
            yield f"{name}: no effect without --input."
        if name in READING and mode == "export" and not config.export.check:
            yield f"{name}: no effect without export.check."
        if name in FOR_CHECKPOINTS and is_export:
            yield f"{name}: no effect on an export."
    if "data.max_valid_tokens" in given and (flags.input or flags.split == "test"):
        yield "data.max_valid_tokens: it shortens only the validation split."


def note_unused(
    flags: Flags, changes: Iterable[str], config: Config, is_export: bool = False
) -> None:
    for text in _notes(flags, changes, config, is_export):
        note(text)


def _result(result: dict[str, Any]) -> None:
    if not result.pop("rank", 0):
        print(to_json(result), flush=True)


def _benchmark(flags: Flags, config: Config) -> None:
    untimed = flags.bench_steps // 2 if flags.bench_start is None else flags.bench_start
    if untimed >= flags.bench_steps:
        raise UserError("--bench_start must be below --bench_steps, or no step is timed.")
    config, corpus = resolve.corpus_for(config, trust_code=flags.trust_code)
    from lm.training.job import benchmark

    _result(benchmark(config, corpus, flags.bench_steps, untimed))


def _plan(flags: Flags, config: Config) -> None:
    config, corpus = resolve.corpus_for(config, trust_code=flags.trust_code)
    from lm.training.planning import forecast

    _result(forecast(config, corpus, flags.action == "train_eval" or config.always_validate))


def _prepare(flags: Flags, config: Config, changes: dict[str, str]) -> None:
    target = outputs.checked("output", flags, config)
    root = config.data_root
    if target and root and target.resolve().is_relative_to(Path(root).resolve()):
        raise UserError(
            "--output is within the corpus, and would be read as a part of it. Choose another."
        )
    derived, corpus = resolve.corpus_for(config, trust_code=flags.trust_code)
    if config.derive:  # Then the vocabulary depends on how the model is to be trained.
        unused = [x for x in changes if not modes_of(x) & TRAINING]
        note_unused(flags, unused, derived)
    if target:
        outputs.write_training_text(corpus, target)
    say(f"Prepared corpus: {corpus.folder}")
    _result(corpus.summary())


def _train(flags: Flags, config: Config, changes: dict[str, str]) -> int:
    first, last = flags.profile_steps or (1, 0)
    options = Options(
        validates=flags.mode == "train_eval",
        continue_learning=flags.continue_learning,
        check_empty=not flags.no_dir_check,
        enable_logs=flags.enable_logs,
        config_file=files.find(flags.config_file) if flags.config_file else None,
        profile=range(first, last + 1),
        trust_code=flags.trust_code,
        flagged=changes.keys(),
    )
    result = resolve.train(config, options, Stopper(config.max_minutes))
    _result(result)
    return EXIT_STOPPED if result["stopped"] == "signal" else 0


def _infer(flags: Flags, model: OpenModel) -> None:
    target = outputs.checked("infer_output_file", flags, model.config)
    lines = model.infer_lines(flags.prompt, flags.input)
    first = list(itertools.islice(lines, 1))  # Most bad input shows here, before a file is emptied.
    output: AbstractContextManager[IO[str]]
    output = target.open("w", encoding="utf-8") if target else nullcontext(sys.stdout)
    with output as out:
        for line in itertools.chain(first, lines):
            print(line, file=out, flush=True)


def _rescore(flags: Flags, model: LanguageModel) -> None:
    if not flags.input:
        raise UserError("--mode=rescore needs --input: the folder or file of n-best lists.")
    best, weights, rates = model.rescore(flags.input, flags.references, tune=flags.tune)
    if model.config.score.format == "json":
        print(*map(to_json, best), sep="\n")
    elif spaced := [x["id"] for x in best if len(str(x["id"]).split()) != 1]:
        raise UserError(
            f"{flags.input}: the id {spaced[0]!r} is not one word, so `ID words` could not be read "
            "back. Add --score.format=json."
        )
    else:
        print(*(" ".join(f"{x['id']} {x['text']}".split()) for x in best), sep="\n")
    if rates:
        print(to_json(rates | {"weights": weights}))


def _score(flags: Flags, model: LanguageModel) -> None:
    config = model.config
    other = None
    if config.score.against:
        changes = {"logdir": config.score.against, "device": config.device}
        other = cast(LanguageModel, resolve.opened(None, changes, "score", flags.trust_code))
    is_awaited = inputs.is_pipe(flags.input)
    for piece in model.score_lines(flags.input, other):
        sys.stdout.write(piece)
        if is_awaited and piece.endswith("\n"):
            sys.stdout.flush()


def _complete(flags: Flags, model: LanguageModel) -> None:
    config = model.config
    block = read_block_list(config.complete.block, config.encoding)
    has_prompt = flags.prompt is not None and not flags.input
    texts = [str(flags.prompt)] if has_prompt else inputs.items(flags.input, config)
    for text in texts:
        print(to_json([x.word for x in model.complete(text, config.complete.k, block)]), flush=True)


USES: dict[str, Callable[[Flags, Any], object]] = {
    "eval": lambda flags, model: _result(model.evaluate(flags.split, input=flags.input)),
    "infer": _infer,
    "score": _score,
    "complete": _complete,
    "rescore": _rescore,
    "export": lambda _, model: _result(model.export()),
}


def run(flags: Flags, changes: dict[str, str]) -> int:
    if flags.mode in USES and not (flags.plan or flags.benchmark or flags.print_config):
        model = resolve.opened(flags.config_file, changes, flags.mode, flags.trust_code)
        given = list(changes)
        if os2s_run.is_openseq2seq(
            Path(changes.get("logdir", model.folder.path))
        ):  # Its vocabulary is there.
            given = [name for name in given if name != "processed_data_folder"]
        note_unused(flags, given, model.config, model.folder.is_export)
        USES[flags.mode](flags, model)
        sys.stdout.flush()
        return 0
    mode = "print" if flags.print_config else flags.mode
    config = resolve.training_config(flags.config_file, changes, mode, flags.trust_code)
    if flags.print_config:
        print(files.as_source(resolve.plain_config(config, changes, flags.trust_code)))
        return 0
    if not (config.derive and flags.action == "prepare"):
        note_unused(flags, changes, config)
    if flags.plan:
        _plan(flags, config)
    elif flags.benchmark:
        _benchmark(flags, config)
    elif flags.mode == "prepare":
        _prepare(flags, config, changes)
    else:
        return _train(flags, config, changes)
    return 0
