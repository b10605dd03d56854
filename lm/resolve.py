"""From what a user names (config files, flags, folders, ours or OpenSeq2Seq's) to what the core
takes. The command line and the Python API both come through here, and TensorFlow is imported only
once the cheap checks have passed."""

import dataclasses
import sys
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np

from lm import packages, urls
from lm.config import Config, files, merge
from lm.config.merge import Changes
from lm.config.overrides import FIELDS, flatten, override, with_users_parts, without_secrets
from lm.config.settings import SETTINGS, SLOTS
from lm.console import note, say
from lm.data.corpus.reuse import RULES
from lm.data.corpus.store import GIVEN, Corpus
from lm.data.text import coverage
from lm.data.text.tokenizer import Tokenizer
from lm.errors import Damaged, UserError
from lm.openseq2seq import config as old_config
from lm.openseq2seq import processed as old_processed
from lm.openseq2seq import run as old_run
from lm.parallel import launch
from lm.runs.exported import ExportFolder
from lm.runs.folder import RunFolder
from lm.setting import In
from lm.tasks import task_of
from lm.tasks.opened import OpenModel
from lm.training.options import Options
from lm.training.stopping import Stopper

Texts = Mapping[str, Iterable[Any]]
"""What a program hands over in place of files, by split."""


def _from_file(file: str | Path, changes: Changes, mode: str) -> tuple[Config, set[str]]:
    """The config, and the settings that the file gives."""
    path = files.find(file)
    if old_config.is_old(path):
        return old_config.read(path, changes, mode)
    config = files.read(path)
    if override(config, changes).users_parts:
        sys.path.append(str(path.resolve().parent))
    return override(config, changes), set(flatten(config.model_dump(exclude_unset=True)))


def _own_folder(path: str, config: Config) -> RunFolder:
    return old_run.converted(Path(path), config) if old_run.is_old(Path(path)) else RunFolder(path)


def _check_trust(
    stored: Mapping[Any, str], own: Collection[Any], place: object, trust_code: bool
) -> None:
    """A folder may come from anyone, so only the user's `own` word imports code."""
    if not trust_code and (foreign := [name for name in stored.values() if name not in own]):
        raise UserError(
            f"{place} was trained with {', '.join(foreign)}, and opening it imports that code. If you "
            "trust it, add --trust_code (in Python, trust_code=True). Its export needs no code."
        )


def training_config(
    file: str | Path | None, changes: Changes, mode: str, trust_code: bool = False
) -> Config:
    """Without a file, the settings are those of the run in logdir, else load_model's."""
    packages.check_only_one()
    if file:
        return _from_file(file, changes, mode)[0]
    config = _without_a_file(changes)
    _check_trust(config.users_parts, list(changes.values()), "The run", trust_code)
    return config


def _without_a_file(changes: Changes) -> Config:
    given = merge.top_level(changes)
    run = RunFolder(given.logdir) if given.logdir else None
    # What a start left that failed before it saved anything must not decide the next one.
    has_text = given.data_root or given.processed_data_folder or "data.mix" in changes
    has_source = given.load_model or has_text
    if run and (run.checkpoints.any() or (run.exists() and not has_source)):
        return override(run.config, changes)
    if given.mirror and not has_source:
        from lm.runs.mirror import stored_config

        return override(stored_config(given.mirror), changes)
    if given.load_model:
        config = merge.for_fine_tuning(_own_folder(given.load_model, given).config, changes)
        rate = config.optimizer.learning_rate
        say(f"Fine-tuning with load_model's settings, at optimizer.learning_rate={rate:g}")
        return config
    if not has_text:
        raise UserError(
            "Give --config_file, as in --config_file=quickstart. --help lists all settings."
        )
    return override(Config(), changes)


def _reads_alike(one: Config, other: Config) -> bool:
    names = [x for x, each in SETTINGS.items() if In.PREPARE in each.modes and x != "load_model"]
    ours, theirs = (flatten(without_secrets(x, urls.identity).model_dump()) for x in (one, other))
    return all(ours[name] == theirs[name] for name in names)


def _outdated_tokenizer(config: Config, run: RunFolder | None) -> Tokenizer | None:
    """A resumed run's own, if its settings would now give another or be refused."""
    with suppress(Damaged):
        if run and config.tokenizer == run.config.tokenizer and run.corpus.tokenizer.is_outdated:
            return run.corpus.tokenizer
    return None


def _prepared(config: Config, tokenizer: Tokenizer | None, run: RunFolder | None) -> Corpus:
    reader = task_of(config).reader()
    if old_processed.is_old(config.processed_data_folder) and reader.fields == old_processed.FIELDS:
        return old_processed.converted(Path(str(config.processed_data_folder)))
    from lm.data.corpus.prepare import prepare, stored_as

    with suppress(Damaged):
        # A run goes on with the ids that it began with, even if its files are now read differently.
        is_older = run and (
            not run.corpus.origin.startswith(RULES) or run.corpus.tokenizer.is_outdated
        )
        if (
            run
            and is_older
            and _reads_alike(run.config, config)
            and (same := stored_as(run.corpus, config))
        ):
            return same
    corpus = prepare(config, tokenizer, reader)
    if run and not tokenizer and config.names_text and config.tokenizer == run.config.tokenizer:
        # Another version of a library may learn other pieces from the same text, or write its
        # numbers in another way.
        with suppress(Damaged):
            is_ours = corpus.tokenizer.piece_model or corpus.tokenizer.spoken
            if is_ours and corpus.tokenizer != run.corpus.tokenizer:
                return prepare(config, run.corpus.tokenizer, reader)
    return corpus


def _of_given_texts(
    config: Config, tokenizer: Tokenizer | None, run: RunFolder | None, texts: Texts
) -> tuple[Config, Corpus]:
    """The config comes back with the prepared ids in place of any files, which is all that a resume needs."""
    from lm.data.corpus import prepare

    if texts:
        corpus = prepare.from_given(texts, config, tokenizer, task_of(config).reader())
    else:
        assert run and run.config.processed_data_folder
        if config.names_text:
            note("The run goes on with the text that lm.train was given, and reads no files.")
        # The folder may have been moved, and be named anew.
        homes = [
            Path(x) for x in (run.config.processed_data_folder, config.processed_data_folder) if x
        ]
        found = (Corpus.if_whole(x) for home in homes for x in (home, home / homes[0].name))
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
    source: RunFolder, config: Config, replacements: Sequence[tuple[str, str]]
) -> tuple[Config, Tokenizer]:
    """But with these `replacements` before its own. They need no other vocabulary, and what they are to
    hide must not be trained on."""
    kept = source.config.tokenizer
    replacements = (*replacements, *(x for x in kept.replacements if x not in replacements))
    settings = kept.model_copy(update={"replacements": replacements})
    wanted = config.tokenizer.model_dump(exclude_defaults=True, exclude={"replacements"})
    if idle := [f"tokenizer.{k}" for k, v in wanted.items() if v != getattr(kept, k)]:
        note(f"{', '.join(idle)}: no effect without keep_tokenizer=false.")
    tokenizer = source.corpus.tokenizer
    if replacements != kept.replacements:
        tokenizer = dataclasses.replace(tokenizer, replacements=replacements)
    return config.model_copy(update={"tokenizer": settings}), tokenizer


def corpus_for(
    config: Config, texts: Texts | None = None, trust_code: bool = False
) -> tuple[Config, Corpus]:
    """Prepare the corpus. The config comes back with `load_model` in our own format."""
    packages.require_tensorflow("Preparing and training")
    config = with_users_parts(config, {slot.group for slot in SLOTS.values()})
    tokenizer, run = None, RunFolder(config.logdir) if config.logdir else None
    run = run if run and run.exists() and run.checkpoints.steps() else None
    if run:
        config = merge.with_splits_of(run.config, config)
    if config.load_model:
        source = run or _own_folder(config.load_model, config)  # A resumed run has no need of it.
        if not run:
            config = override(config, {"load_model": source.path})
        _check_trust(
            source.config.model.users_parts, config.users_parts.values(), source.path, trust_code
        )
        replacements = config.tokenizer.replacements
        config = task_of(config).starting_config(source)
        if config.keep_tokenizer:
            config, tokenizer = _with_the_tokenizer_of(source, config, replacements)
    kept = tokenizer or _outdated_tokenizer(config, run)
    if texts or _was_given_texts(run):
        config, corpus = _of_given_texts(config, kept, run, texts or {})
    else:
        corpus = _prepared(config, kept, run)
    if tokenizer and list(tokenizer.tokens) != list(corpus.tokenizer.tokens):
        raise UserError(
            f"{config.processed_data_folder} has another vocabulary than load_model. Give --data_root "
            "and a new --processed_data_folder, or --keep_tokenizer=false."
        )
    if tokenizer:
        corpus.inherit(source.corpus)
    counts = {split: np.bincount(corpus.ids(split)) for split in corpus.sizes if split != "train"}
    for split, seen in ({"train": corpus.counts} | counts).items():
        if coverage.warn_if_unknown(corpus.tokenizer, seen, f"the {split} split"):
            break
    return config, corpus


def train(
    config: Config, options: Options, stopper: Stopper, texts: Texts | None = None
) -> dict[str, Any]:
    run = RunFolder(config.logdir)
    launch.check(config)
    if urls.is_masked(config.mirror or ""):
        raise UserError(
            f"The password of the mirror {config.mirror} is not stored. Give --mirror again, or --mirror=None."
        )
    if old_run.is_old(run.path):
        raise UserError(
            f"{run.path} is an OpenSeq2Seq run, which is never changed. To go on from its weights, "
            f"give --load_model={run.path} and a new --logdir."
        )
    # Among several processes the chief decides, once they are connected and it has asked the mirror.
    if launch.alone() and not config.mirror:
        run.continues(options.continue_learning, options.check_empty)
    config, corpus = corpus_for(config, texts, options.trust_code)
    from lm.training import job

    return job.train(config, corpus, options, stopper)


def opened(
    file: str | Path | None, changes: Changes, mode: str, trust_code: bool = False
) -> OpenModel[Any]:
    """The model in logdir, with its own config under the file's and the flags' settings for using it."""
    packages.check_only_one()
    given, in_file = _from_file(file, changes, mode) if file else (merge.top_level(changes), set())
    run = ExportFolder.at(given.logdir) or _own_folder(given.logdir or "", given)
    config = merge.for_use(run.config, given, in_file)
    if "restore_best_checkpoint" in changes and given.restore_best_checkpoint:
        changes = {**changes, "restore_best_checkpoint": "always"}
    task, asks_for_a_task = task_of(config), in_file or "task" in changes
    if not task.uses.has(mode) or (asks_for_a_task and given.task != config.task):
        raise UserError(f"{run.path} holds {task.noun}. {task.other_uses}")
    if overruled := merge.overruled(run.config, given, in_file - changes.keys()):
        note(f"{', '.join(overruled)}: no effect from a config file, as the run's own are used.")
    if old_run.is_old(Path(given.logdir or "")) and not config.export.folder:
        config = override(
            config, {"export.folder": f"{Path(str(given.logdir)).resolve().name}-export"}
        )
    config = override(config, {k: v for k, v in changes.items() if k in FIELDS or not file})
    if not run.is_export:
        packages.require_tensorflow(f"{run.path} is a run folder. Its checkpoints")
        _check_trust(
            config.users_parts,
            [*given.users_parts.values(), *changes.values()],
            run.path,
            trust_code,
        )
        config = with_users_parts(config, {"model"})
    return task_of(config).open(run)
