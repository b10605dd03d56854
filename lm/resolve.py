"""From what a user names (config files, flags, folders, ours or OpenSeq2Seq's) to what the core
takes. The command line and the Python API both come through here, and TensorFlow is imported only
once the cheap checks have passed."""

from pathlib import Path
from typing import Any

from lm.config import Config, files, merge
from lm.config.merge import Changes
from lm.config.overrides import FIELDS, flatten, override
from lm.console import say
from lm.corpus.prepare import prepare
from lm.corpus.store import Corpus
from lm.distribute import launch
from lm.errors import UserError
from lm.inference.model import LanguageModel
from lm.openseq2seq import config as old_config
from lm.openseq2seq import processed as old_processed
from lm.openseq2seq import run as old_run
from lm.runs.folder import RunFolder
from lm.training.options import Options
from lm.training.stopping import Stopper


def _from_file(file: str | Path, changes: Changes, mode: str) -> tuple[Config, set[str]]:
    """The config, and the settings that the file gives."""
    path = files.find(file)
    if old_config.is_old(path):
        return old_config.read(path, changes, mode)
    config = files.read(path)
    return override(config, changes), set(flatten(config.model_dump(exclude_unset=True)))


def _own_folder(path: str, config: Config) -> RunFolder:
    return old_run.converted(Path(path), config) if old_run.is_old(Path(path)) else RunFolder(path)


def training_config(file: str | Path | None, changes: Changes, mode: str) -> Config:
    """Without a file, the settings are those of the run in logdir, else load_model's."""
    if file:
        return _from_file(file, changes, mode)[0]
    given = merge.top_level(changes)
    if given.logdir and RunFolder(given.logdir).exists():
        return override(RunFolder(given.logdir).config, changes)
    if given.load_model:
        return override(merge.inherited(_own_folder(given.load_model, given).config), changes)
    if not (given.data_root or given.processed_data_folder):
        raise UserError(
            "Give --config_file, as in --config_file=quickstart. --help lists all settings."
        )
    return override(Config(), changes)


def corpus_for(config: Config) -> tuple[Config, Corpus]:
    """Prepare the corpus. The config comes back with `load_model` in our own format."""
    tokenizer = None
    if config.load_model:
        run = RunFolder(config.logdir) if config.logdir else None
        if not (
            run and run.exists() and run.checkpoints.steps()
        ):  # A resumed run has no need of it.
            run = _own_folder(config.load_model, config)
            config = override(config, {"load_model": run.path})
        kept = {"tokenizer": run.config.tokenizer}
        if config.keep_tokenizer:
            config, tokenizer = config.model_copy(update=kept), run.corpus.tokenizer
    if not old_processed.is_old(config.processed_data_folder):
        return config, prepare(config, tokenizer)
    corpus = old_processed.converted(Path(str(config.processed_data_folder)))
    if tokenizer and list(tokenizer.tokens) != list(corpus.tokenizer.tokens):
        raise UserError(
            f"{config.processed_data_folder} has another vocabulary than load_model. Choose a new "
            "--processed_data_folder, or give --keep_tokenizer=false."
        )
    return config, corpus


def train(config: Config, options: Options) -> dict[str, Any]:
    stopper = Stopper(config.max_minutes)
    run = RunFolder(config.logdir)
    launch.check(config)
    if old_run.is_old(run.path):
        raise UserError(
            f"{run.path} is an OpenSeq2Seq run, which is never changed. To go on from its weights, "
            f"give --load_model={run.path} and a new --logdir."
        )
    if launch.alone():  # Among several processes the chief decides, once they are connected.
        run.resumes(options.continue_learning, options.check_empty)
    config, corpus = corpus_for(config)
    from lm.training import job

    return job.train(config, corpus, options, stopper)


def trained_run(file: str | Path | None, changes: Changes, mode: str) -> tuple[Config, RunFolder]:
    """The run in logdir, and its own config under the file's and the flags' settings for using it."""
    given, in_file = _from_file(file, changes, mode) if file else (merge.top_level(changes), set())
    run = _own_folder(given.logdir or "", given)
    if "data_root" in changes and given.data_root != run.config.data_root:
        say("data_root has no effect on a trained run, which holds its own splits; see --input.")
    config = merge.for_use(run.config, given, in_file)
    if old_run.is_old(Path(given.logdir or "")) and not config.export.folder:
        config = override(
            config, {"export.folder": f"{Path(str(given.logdir)).resolve().name}-export"}
        )
    return override(config, {k: v for k, v in changes.items() if k in FIELDS or not file}), run


def model(config: Config, run: RunFolder) -> LanguageModel:
    weights = run.checkpoints.read_model(config.restore_best_checkpoint).weights
    from lm.distribute import devices
    from lm.engines.tensorflow import TensorFlowEngine

    tokenizer, device = run.corpus.tokenizer, devices.for_local_rank(config, 0)[0]
    return LanguageModel(config, tokenizer, TensorFlowEngine(config, tokenizer, weights, device))
