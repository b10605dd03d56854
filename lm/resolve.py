"""From what a user names (config files, flags, folders, ours or OpenSeq2Seq's) to what the core
takes. The command line and the Python API both come through here, and TensorFlow is imported only
once the cheap checks have passed."""

from __future__ import annotations

import dataclasses
import re
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePosixPath
from typing import TYPE_CHECKING, Any
from urllib.parse import urlsplit

import numpy as np

from lm.config import Config, files, merge
from lm.config.effects import modes_of
from lm.config.merge import Changes
from lm.config.overrides import override, with_users_parts, without_secrets
from lm.config.roles import LENGTHS
from lm.config.settings import FIELDS, SLOTS, flatten
from lm.data.corpus.reuse import RULES
from lm.data.corpus.store import GIVEN, Corpus
from lm.data.text.tokenizer import Tokenizer, warn_if_unknown
from lm.openseq2seq import config as os2s_config
from lm.openseq2seq import processed as os2s_processed
from lm.openseq2seq import run as os2s_run
from lm.parallel import launch
from lm.runs.exported import ExportFolder, ModelFolder, model_folder
from lm.runs.folder import RunFolder
from lm.tasks import reader_for, task_type
from lm.trained.base import OpenModel
from lm.trained.classifier import Classifier
from lm.trained.language_model import LanguageModel
from lm.training.options import Options, Stopper
from lm.util import machine, urls
from lm.util.console import note, say
from lm.util.errors import Damaged, UserError

if TYPE_CHECKING:
    from lm.data.corpus.prepare import Sizing

MODELS: dict[str, type[OpenModel]] = {
    "language_model": LanguageModel,
    "classifier": Classifier,
}
Texts = Mapping[str, Iterable[Any]]
"""What a program hands over in place of files, by split."""


def _from_file(file: str | Path, changes: Changes, mode: str) -> tuple[Config, set[str]]:
    """The config, and the settings that the file gives."""
    path = files.find(file)
    if os2s_config.is_openseq2seq(path):
        return os2s_config.read(path, changes, mode)
    config = files.read(path)
    if override(config, changes).users_parts:
        sys.path.append(str(path.resolve().parent))
    return override(config, changes), set(merge.given_in(config))


def _model_folder(address: str, config: Config) -> ModelFolder:
    if os2s_run.is_openseq2seq(Path(address)):
        return os2s_run.converted(Path(address), config)
    return model_folder(address)


def _untrusted(
    stored: Mapping[Any, str], own: Collection[Any], place: object, trust_code: bool
) -> UserError | None:
    """A folder may come from anyone, so only the user's `own` word imports code."""
    if trust_code or not (foreign := [name for name in stored.values() if name not in own]):
        return None
    return UserError(
        f"{place} was trained with {', '.join(foreign)}, and opening it imports that code. If you "
        "trust it, add --trust_code (in Python, trust_code=True). Its ONNX export needs no code."
    )


def training_config(
    file: str | Path | None, changes: Changes, mode: str, trust_code: bool = False
) -> Config:
    """Without a file, the settings are those of the run in logdir, or else are to be derived."""
    machine.check_only_one()
    if file:
        return _from_file(file, changes, mode)[0]
    return _without_a_file(changes, trust_code)


def _stored_config(given: Config, has_source: bool) -> Config | None:
    """Of the run that is to go on. What a start left that failed before it saved anything must not
    decide the next one."""
    run = RunFolder(given.logdir) if given.logdir else None
    if run and (run.checkpoints.any() or (run.exists() and not has_source)):
        return run.config
    if not given.mirror:
        return None
    from lm.runs.mirror import stored_config

    stored = stored_config(given.mirror)
    if not (stored or has_source):
        raise UserError(f"The mirror {given.mirror} holds no run. Give --data_root to start one.")
    return stored


def _without_a_file(changes: Changes, trust_code: bool, has_texts: bool = False) -> Config:
    """`changes` on top of the run that they resume, or else of what load_model passes on."""
    given = merge.top_level(changes)
    has_text = given.data_root or given.processed_data_folder or "data.mix" in changes or has_texts
    if stored := _stored_config(given, bool(given.load_model or has_text)):
        config = merge.for_resuming(stored, changes)
    elif given.load_model:
        source = _model_folder(given.load_model, given)
        inherited = {}
        if "task" not in changes or given.task == source.config.task:
            inherited = merge.inherited(source.config)
            inherited["tokenizer.replacements"] = source.tokenizer.replacements
        config = override(override(Config(derive=True), inherited), changes)
    elif has_text:
        config = override(Config(derive=True), changes)
    else:
        raise UserError(
            "Give --data_root, the text to train on, or --config_file, as in "
            "--config_file=quickstart. --help lists all settings."
        )
    if refusal := _untrusted(config.users_parts, list(changes.values()), "The run", trust_code):
        raise refusal
    return config


def _default_logdir(config: Config, continues: bool) -> Path:
    """It is named after the text. A new run takes the first free number, and a resume the last one's."""
    text = config.data_root or next(iter(config.data.mix or ()), "")
    last_part = PurePosixPath(urlsplit(text).path if "://" in text else Path(text).resolve()).name
    name = re.sub(r"[^\w-]+", "-", last_part.partition(".")[0]).strip("-") if text else ""
    first = Path("runs", name or "text")
    # A rank that starts late must not take the chief's folder for another run's.
    if not launch.alone():
        return first
    folders = [first]
    while folders[-1].exists():
        folders.append(first.with_name(f"{first.name}-{len(folders) + 1}"))
    return folders[-2] if continues and len(folders) > 1 else folders[-1]


def _reads_alike(one: Config, other: Config) -> bool:
    names = [x for x in FIELDS if "prepare" in modes_of(x) and x != "load_model"]
    ours, theirs = (flatten(without_secrets(x, urls.identity).model_dump()) for x in (one, other))
    return all(ours[name] == theirs[name] for name in names)


def _outdated_tokenizer(config: Config, run: RunFolder | None) -> Tokenizer | None:
    """A resumed run's own, if its settings would now give another or be refused."""
    with suppress(Damaged):
        if run and config.tokenizer == run.config.tokenizer and run.corpus.tokenizer.is_outdated:
            return run.corpus.tokenizer
    return None


def _prepared(
    config: Config, tokenizer: Tokenizer | None, run: RunFolder | None, sizing: Sizing | None
) -> Corpus:
    reader = reader_for(config)
    is_theirs = os2s_processed.is_openseq2seq(config.processed_data_folder)
    if is_theirs and reader.fields == os2s_processed.FIELDS:
        return os2s_processed.converted(Path(str(config.processed_data_folder)))
    from lm.data.corpus.prepare import prepare, stored_as

    with suppress(Damaged):
        # A run goes on with the ids that it began with, even if its files are now read differently.
        if run and _reads_alike(run.config, config):
            is_older = not run.corpus.origin.startswith(RULES) or run.corpus.tokenizer.is_outdated
            if is_older and (same := stored_as(run.corpus, config)):
                return same
    corpus = prepare(config, tokenizer, reader, sizing)
    if run and not tokenizer and config.names_text and config.tokenizer == run.config.tokenizer:
        # Another version of a library may learn other pieces from the same text, or write its
        # numbers in another way.
        with suppress(Damaged):
            is_ours = corpus.tokenizer.piece_model or corpus.tokenizer.spoken
            if is_ours and corpus.tokenizer != run.corpus.tokenizer:
                return prepare(config, run.corpus.tokenizer, reader)
    return corpus


def _of_given_texts(
    config: Config,
    tokenizer: Tokenizer | None,
    run: RunFolder | None,
    texts: Texts,
    sizing: Sizing | None,
) -> tuple[Config, Corpus]:
    """The config comes back with the prepared ids in place of any files, which is all that a resume needs."""
    from lm.data.corpus import prepare

    if texts:
        corpus = prepare.from_given(texts, config, tokenizer, reader_for(config), sizing)
    else:
        assert run and run.config.processed_data_folder
        if config.names_text:
            note("The run goes on with the text that lm.train was given, and reads no files.")
        # The folder may have been moved, and be named anew.
        homes = [Path(x) for each in (run.config, config) if (x := each.processed_data_folder)]
        found = (Corpus.if_intact(x) for home in homes for x in (home, home / homes[0].name))
        if not (whole := next(filter(None, found), None)):
            raise UserError(
                f"The run was trained on text that lm.train was given, whose ids in {homes[0]} are "
                "missing or damaged. Give lm.train the same text again."
            )
        corpus = whole
    changes = {"processed_data_folder": corpus.folder.absolute()}
    return override(prepare.without_files(config), changes), corpus


def _was_given_texts(run: RunFolder | None) -> bool:
    return bool(run and Path(run.config.processed_data_folder or "").name.startswith(GIVEN))


def _with_the_tokenizer_of(
    source: ModelFolder, config: Config, replacements: Sequence[tuple[str, str]]
) -> tuple[Config, Tokenizer]:
    """But with these `replacements` before its own. They need no other vocabulary, and what they are to
    hide must not be trained on."""
    own = tuple((pattern, new) for pattern, new in source.tokenizer.replacements)
    kept = source.config.tokenizer.model_copy(update={"replacements": own})
    replacements = (*replacements, *(x for x in kept.replacements if x not in replacements))
    settings = kept.model_copy(update={"replacements": replacements})
    wanted = config.tokenizer.model_dump(exclude_defaults=True, exclude={"replacements"})
    if unused := [f"tokenizer.{k}" for k, v in wanted.items() if v != getattr(kept, k)]:
        note(f"{', '.join(unused)}: no effect without keep_tokenizer=false.")
    tokenizer = dataclasses.replace(source.tokenizer, word_filter=None, inherited_filters=())
    if replacements != kept.replacements:
        tokenizer = dataclasses.replace(tokenizer, replacements=replacements)
    return config.model_copy(update={"tokenizer": settings}), tokenizer


def corpus_for(
    config: Config, texts: Texts | None = None, trust_code: bool = False
) -> tuple[Config, Corpus]:
    """Prepare the corpus. The config comes back with nothing left to derive, and with `load_model` as a
    local folder in our own format."""
    machine.require_tensorflow("Preparing and training")
    from lm.recipe import Recipe

    if config.derive:
        config = _without_a_file(merge.given_in(config), trust_code, bool(texts))
    if config.derive and (fixed := task_type(config).fixed_recipe):
        given = merge.given_in(config) | {"derive": False, "always_validate": True}
        config = override(files.read(files.find(fixed)), {"logdir": None} | given)
    config = with_users_parts(config, {slot.group for slot in SLOTS.values()})
    tokenizer = None
    run = RunFolder(config.logdir) if config.logdir else None
    run = run if run and run.exists() and run.checkpoints.steps() else None
    if run:
        config = merge.with_splits_of(run.config, config)
    if config.load_model:
        source = run or _model_folder(config.load_model, config)  # A resumed run has no need of it.
        if not run:
            config = override(config, {"load_model": source.path})
        if isinstance(source, ExportFolder):
            source.check_has_weights()
        own = config.users_parts.values()
        if refusal := _untrusted(source.config.model.users_parts, own, source.path, trust_code):
            raise refusal
        replacements = config.tokenizer.replacements
        config = task_type(config).starting_config(config, source)
        if config.keep_tokenizer:
            config, tokenizer = _with_the_tokenizer_of(source, config, replacements)
    kept = tokenizer or _outdated_tokenizer(config, run)
    recipe = Recipe(config) if config.derive else None
    if recipe and (texts or config.names_text):
        config = override(config, recipe.for_preparing(has_tokenizer=bool(kept)))
    is_unsized = recipe and not kept and recipe.needs_a_vocabulary(config)
    sizing = recipe.vocabulary if recipe and is_unsized else None
    if texts or _was_given_texts(run):
        config, corpus = _of_given_texts(config, kept, run, texts or {}, sizing)
    else:
        corpus = _prepared(config, kept, run, sizing)
    if recipe:
        config = recipe.completed(config, corpus)
    if tokenizer and list(tokenizer.tokens) != list(corpus.tokenizer.tokens):
        raise UserError(
            f"{config.processed_data_folder} has another vocabulary than load_model. Give --data_root "
            "and a new --processed_data_folder, or --keep_tokenizer=false."
        )
    if tokenizer:
        corpus.inherit(source.tokenizer, source.seen_once)
    counts = {split: np.bincount(corpus.ids(split)) for split in corpus.sizes if split != "train"}
    for split, seen in ({"train": corpus.counts} | counts).items():
        if warn_if_unknown(corpus.tokenizer, seen, f"the {split} split"):
            break
    return config, corpus


def train(
    config: Config, options: Options, stopper: Stopper, texts: Texts | None = None
) -> dict[str, Any]:
    chosen: dict[str, Any] = {}
    if config.derive and not config.logdir:
        chosen["logdir"] = str(_default_logdir(config, bool(options.continue_learning)))
        config = override(config, chosen)
        say(f"Run folder: {config.logdir}")
    run = RunFolder(config.logdir)
    launch.check(config)
    if urls.is_masked(config.mirror or ""):
        raise UserError(
            f"The password of the mirror {config.mirror} is not stored. Give --mirror again, or --mirror=None."
        )
    if os2s_run.is_openseq2seq(run.path):
        raise UserError(
            f"{run.path} is an OpenSeq2Seq run, which is never changed. To go on from its weights, "
            f"give --load_model={run.path} and a new --logdir."
        )
    # Among several processes the chief decides, once they are connected and it has asked the mirror.
    if launch.alone() and not config.mirror:
        run.continues(options.continue_learning, options.check_empty)
    config, corpus = corpus_for(config, texts, options.trust_code)
    from lm.training import job

    if config.always_validate:
        options = dataclasses.replace(options, validates=True)
    return job.train(config, corpus, options, stopper) | chosen


def plain_config(config: Config, changes: Changes, trust_code: bool) -> Config:
    """One that repeats a run: with what is derived, and with the steps that its minutes came to."""
    if config.derive and (config.names_text or config.processed_data_folder):
        derived = corpus_for(config, trust_code=trust_code)[0]
        return override(derived, {"load_model": config.load_model})
    run = RunFolder(config.logdir) if config.logdir else None
    if config.train_minutes and run and run.exists() and not LENGTHS & changes.keys():
        steps = (run.checkpoints.read_progress() or {}).get("total_steps")
        if steps and config.train_minutes == run.config.train_minutes:
            return override(config, {"max_steps": steps})
    return config


def opened(
    file: str | Path | None, changes: Changes, mode: str, trust_code: bool = False
) -> OpenModel:
    """The model in logdir, with its own config under the file's and the flags' settings for using it."""
    machine.check_only_one()
    given, in_file = _from_file(file, changes, mode) if file else (merge.top_level(changes), set())
    run = _model_folder(given.logdir or "", given)
    config = merge.for_use(run.config, given, in_file)
    if "restore_best_checkpoint" in changes and given.restore_best_checkpoint:
        changes = {**changes, "restore_best_checkpoint": "always"}
    kind = MODELS[config.task]
    asks_for_a_task = in_file or "task" in changes
    if mode not in kind.modes or (asks_for_a_task and given.task != config.task):
        raise UserError(f"{run.path} holds {kind.noun}. {kind.other_uses}")
    if overruled := merge.overruled(run.config, given, in_file - changes.keys()):
        note(f"{', '.join(overruled)}: no effect from a config file, as the run's own are used.")
    if os2s_run.is_openseq2seq(Path(given.logdir or "")) and not config.export.folder:
        name = Path(str(given.logdir)).resolve().name
        config = override(config, {"export.folder": f"{name}-export"})
    config = override(config, {k: v for k, v in changes.items() if k in FIELDS or not file})
    named = [*given.users_parts.values(), *changes.values()]
    refusal = _untrusted(config.users_parts, named, given.logdir, trust_code)
    if run.is_export:
        return kind(config, run, refusal)
    machine.require_tensorflow(f"{run.path} is a run folder. Its checkpoints")
    if refusal:
        raise refusal
    return kind(with_users_parts(config, {"model"}), run)
