"""A training job from start to end: check, prepare, start the replicas, resume, loop, report."""

from contextlib import ExitStack
from typing import Any

from lm.config import Config
from lm.console import say, warn
from lm.corpus.store import Corpus
from lm.distribute.replicas import Replicas
from lm.distribute.start import start
from lm.engines.tensorflow import TensorFlowEngine
from lm.errors import UserError
from lm.inference.model import LanguageModel
from lm.runs import logs
from lm.runs.checkpoints import Arrays, as_model, weights_in
from lm.runs.folder import RunFolder
from lm.runs.report import write_report
from lm.training import loop, snapshots, summary, transfer
from lm.training.monitor import Monitor
from lm.training.options import Options
from lm.training.progress import Progress
from lm.training.stopping import Stopper
from lm.training.trainer import Trainer


def _check_same_job(config: Config, corpus: Corpus, replicas: Replicas) -> None:
    """Ranks that differ here would wait for each other for ever, or sum unlike gradients."""
    own = config.model_dump(
        mode="json", include={"bptt", "batch_size_per_gpu", "iter_size", "random_seed", "model"}
    )
    own["corpus"] = corpus.fingerprint
    chief = replicas.from_chief(lambda: own)
    differing = replicas.total([own[name] != chief[name] for name in own])
    if names := [name for name, count in zip(own, differing, strict=True) if count]:
        raise UserError(
            f"The ranks differ in {', '.join(names)}. Give each the same text and settings."
        )


def _set_up(
    config: Config,
    corpus: Corpus,
    replicas: Replicas,
    run: RunFolder,
    options: Options,
    stack: ExitStack,
) -> tuple[Trainer, Progress]:
    """Only the chief reads the run folder and `load_model`; it hands the others what they hold."""
    arrays: Arrays = {}

    def read() -> dict[str, Any] | None:
        if run.path.is_dir():
            stack.enter_context(run.locked())
        if run.resumes(options.continue_learning, options.check_empty):
            if changes := run.check_unchanged(config, corpus):
                say(f"Changed since the run was saved: {'; '.join(changes)}")
            checkpoint = run.checkpoints.read_training_state()
            arrays.update(checkpoint.arrays)
            return checkpoint.progress
        if config.load_model:
            arrays.update(
                as_model(transfer.starting_weights(RunFolder(config.load_model), config, corpus))
            )
        return None

    def write() -> None:
        if not run.path.is_dir():
            stack.enter_context(run.locked())
        if saved:
            run.write_config(config)
        else:
            run.create(config, corpus)
        if options.enable_logs:
            stack.enter_context(logs.kept(run.path, options.config_file))

    saved = replicas.from_chief(read)
    arrays = replicas.broadcast(arrays)
    trainer = Trainer(config, corpus, replicas, weights_in(arrays))
    if saved:
        snapshots.restore(trainer, arrays)
    replicas.from_chief(write)
    summary.announce(trainer)
    if saved:
        say(f"Resuming from step {saved['step']}")
    return trainer, Progress(**saved or {})


def train(config: Config, corpus: Corpus, options: Options, stopper: Stopper) -> dict[str, Any]:
    """Returns where the run ended, and its validation there."""
    run = RunFolder(config.logdir)
    schedule = config.schedule
    waits = config.averaging.kind == "asgd" and config.averaging.start_step is None
    if not options.validates and (waits or schedule.plateau_patience or schedule.stop_patience):
        warn("Plateaus, early stopping and asgd's trigger need validation: use --mode=train_eval.")
    with start(config) as replicas, stopper.listening(), ExitStack() as stack:
        _check_same_job(config, corpus, replicas)
        trainer, progress = _set_up(config, corpus, replicas, run, options, stack)
        monitor = Monitor(trainer, run, progress, options.profile)
        stopped = loop.train(trainer, progress, monitor, stopper, options.validates)
        if stopped:
            say(
                f"Stopped by {stopped} and saved at step {progress.step}. Add --continue_learning to go on."
            )
        if stopped != "signal" and replicas.is_chief:
            weights, device = trainer.variables[0].model(), replicas.devices[0]
            engine = TensorFlowEngine(config, corpus.tokenizer, weights, device)
            say(f"Report: {write_report(run, LanguageModel(config, corpus.tokenizer, engine))}")
        replicas.total(0)  # A launcher ends every rank when the first one exits.
    validation = (
        progress.last_validation if progress.last_validation.get("step") == progress.step else {}
    )
    return {"step": progress.step, "stopped": stopped, **validation, "rank": replicas.rank}
