"""Where a job begins, and the best checkpoint that it has to beat."""

import copy
import dataclasses
import math
from contextlib import ExitStack
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from lm.config import Config
from lm.data.batches import Sharding
from lm.data.corpus.store import Corpus
from lm.kernels.check import part_fingerprints
from lm.parallel.replicas import Replicas, replicate
from lm.runs import metrics
from lm.runs.checkpoints import Arrays, Checkpoint, Checkpoints, as_model, weights_in
from lm.runs.exported import model_folder
from lm.runs.folder import RunFolder
from lm.runs.mirror import Mirror
from lm.tasks import choice, task_for
from lm.tasks.choice import VALIDATED_WITH
from lm.training.learner import Learner, global_batch_of
from lm.training.options import Options
from lm.training.reporting import keeping_logs
from lm.training.schedule import Progress
from lm.util.console import note, say, warn
from lm.util.errors import UserError


@dataclass
class ElasticState:
    """What each process of an elastic job remembers when the ranks change.

    Any of them may be the next chief, on a host that has never seen the run folder."""

    checkpoint: Checkpoint | None = None
    best: Checkpoint | None = None
    records: list[metrics.Record] = field(default_factory=list)

    def write_to(self, run: RunFolder) -> None:
        """Only the chief calls this."""
        if self.records:
            metrics.write(run.metrics, self.records)
        if self.best:
            run.checkpoints.save_best(self.best)
            run.checkpoints.wait()

    def take_from(self, run: RunFolder, replicas: Replicas) -> None:
        """From the chief's folder."""
        self.records = replicas.from_chief(lambda: metrics.read(run.metrics))
        best = run.checkpoints.read_best() if replicas.is_chief else None
        progress = replicas.from_chief(lambda: best and best.progress)
        arrays = replicas.broadcast(as_model(best.weights) if best else {})
        self.best = Checkpoint(progress, arrays) if progress else None


class Best:
    """best.npz is only ever replaced by a better model, whatever became of the run in between."""

    def __init__(self, learner: Learner, checkpoints: Checkpoints, elastic: ElasticState) -> None:
        self.learner = learner
        self.checkpoints = checkpoints
        self._elastic = elastic
        self.validation: dict[str, Any] = {}
        """Its step and its result, under this job's settings."""
        self._settings = learner.task.validation_settings(learner.config)

    @property
    def loss(self) -> float:
        return float(self.validation.get("loss", math.inf))

    @property
    def step(self) -> int:
        return int(self.validation.get("step", 0))

    def load_existing(self) -> None:
        """Set the bar from the file itself. It may be newer than the checkpoint that the run goes on
        from, or have been measured in another way."""
        replicas = self.learner.replicas
        weights = Arrays()

        def read() -> tuple[int, dict[str, Any]] | None:
            if not (found := self.checkpoints.read_best()):
                return None
            weights.update(found.weights)
            is_comparable = found.progress.get(VALIDATED_WITH) == self._settings
            return found.step, found.validation if is_comparable else {}

        if not (found := replicas.from_chief(read)):
            return
        step, validation = found
        if not validation:
            say("The best checkpoint was measured in another way, so it is validated again.")
            params = replicate(replicas.broadcast(weights), replicas)
            validation = {"step": step, **self.learner.task.validate(params)}
        self.validation = validation if math.isfinite(validation["loss"]) else {}

    def update(self, progress: Progress) -> None:
        """The learner's present model, which has just been validated."""
        if (loss := progress.last_validation["loss"]) < self.loss:
            self.validation = progress.last_validation
            replicas = self.learner.replicas
            if replicas.is_chief or replicas.is_elastic:
                facts = {"best_loss": loss, VALIDATED_WITH: self._settings}
                model = as_model(self.learner.model_on_host())
                best = Checkpoint(dataclasses.asdict(progress) | facts, model)
                self._elastic.best = best if replicas.is_elastic else None
                if replicas.is_chief:
                    self.checkpoints.save_best(best)
        progress.best_loss = self.loss if math.isfinite(self.loss) else None


# Where a job begins: from a checkpoint, from another run's weights, or from nothing.
#
# The chief reads the run folder and `load_model`, and hands the others what they hold.


class ResumeState(NamedTuple):
    """What the chief finds, besides the arrays."""

    progress: dict[str, Any] | None
    """None if the job starts from step 0."""
    changed: list[str]
    """Settings that differ from the stored ones."""
    global_batch_size: int | None


def _global_batch_size(
    config: Config, stored: Config, rows: int, replicas: int, options: Options
) -> int | None:
    """The setting under which a run that was saved with so many `rows` goes on. It keeps them on other
    replicas, and under a config that states another batch, as a recipe may after an upgrade."""
    now = Sharding.of(config, replicas).global_batch
    if now == rows:
        return config.global_batch_size or stored.global_batch_size
    if config.global_batch_size:
        is_asked_for = "global_batch_size" in options.flagged
    else:
        as_many_replicas = rows == Sharding.of(stored, replicas).global_batch
        is_asked_for = as_many_replicas and not stored.global_batch_size
    if is_asked_for:
        raise UserError(
            f"The run was saved at a global batch of {rows} rows, and this one is {now}. Give "
            f"--global_batch_size={rows}, or start a new run from its weights with --load_model."
        )
    cause = f"now on {replicas} replicas"
    if config.global_batch_size:
        cause = f"and not the config's {now:,}"
    say(f"Keeping the run's global batch of {rows:,} rows, {cause}.")
    return rows


def _read(
    config: Config,
    corpus: Corpus,
    replicas: Replicas,
    run: RunFolder,
    options: Options,
    elastic: ElasticState,
) -> tuple[ResumeState, Arrays]:
    newest = elastic.checkpoint
    size = config.global_batch_size
    continues = run.continues(options.continue_learning, options.check_empty)
    changes = run.check_unchanged(config, corpus) if continues else {}
    if continues:
        choice.check_parts(run, config, ("model", "optimizer"))
    changes.pop("global_batch_size", None)  # A checkpoint's batch stays.
    if changes and not newest:
        say(f"Changed since the run was saved: {'; '.join(changes.values())}")
    if max(run.checkpoints.steps(), default=-1) > (newest.progress["step"] if newest else -1):
        newest = run.checkpoints.read_training_state()
    if newest:
        rows = global_batch_of(newest.arrays)
        in_memory = config.model_copy(update={"global_batch_size": rows})
        stored = in_memory if elastic.checkpoint else run.config
        size = _global_batch_size(config, stored, rows, replicas.count, options)
        return ResumeState(newest.progress, list(changes), size), newest.arrays
    if continues:
        warn(
            f"{run.checkpoints.folder} has no step checkpoint to go on from, so training starts from "
            "step 0. best.npz is kept until a validation beats it."
        )
    arrays = Arrays()
    if config.load_model:
        source = model_folder(config.load_model)
        arrays = as_model(task_for(config, corpus, replicas).starting_weights(source))
    return ResumeState(None, list(changes), size), arrays


def report_resume(learner: Learner, progress: Progress, changed: list[str]) -> None:
    config = learner.config
    say(f"Resuming from step {progress.step}")
    for name in {"loss_scale.initial", "load_model"} & set(changed):
        note(f"{name} has no effect on a resume: the checkpoint holds what it would set.")
    if progress.rate_factor != 1:
        say(
            f"After its cuts on plateaus, the rate is {progress.rate_factor:g} of the schedule's. "
            "A new --optimizer.learning_rate undoes the cuts."
        )
    if progress.step >= learner.total_steps:
        length = "train_minutes" if config.train_minutes else "max_steps"
        say(f"The run is at its end of {learner.total_steps:,} steps. Raise --{length} to go on.")
    elif progress.stops_early(config):
        say(
            f"The run stopped early, with no new best in {config.schedule.stop_patience} validations. "
            "To go on, raise --schedule.stop_patience or set it to None."
        )


def resume(
    run: RunFolder,
    config: Config,
    corpus: Corpus,
    replicas: Replicas,
    options: Options,
    elastic: ElasticState,
    mirror: Mirror | None,
    stack: ExitStack,
) -> tuple[Learner, Progress, ResumeState]:
    """Put the model where the run left off, and make the run folder this job's. The folder is locked
    until `stack` closes, and is not touched if anything is refused."""
    locks_first = run.path.is_dir() or mirror
    arrays = Arrays()

    def read() -> ResumeState:
        if locks_first:
            if not run.path.is_dir():
                run.continues("auto")  # It may be a file.
            stack.enter_context(run.locked())
        if mirror:
            remembered = elastic.checkpoint and elastic.checkpoint.progress
            mirror.catch_up(options.continue_learning, options.check_empty, remembered)
        found, found_arrays = _read(config, corpus, replicas, run, options, elastic)
        arrays.update(found_arrays)
        return found

    def write() -> str | None:
        """Returns the id by which the mirror knows the run."""
        if not locks_first:
            stack.enter_context(run.locked())
            run.continues(False, options.check_empty)  # Another job may have been quicker.
        run.write(config, corpus, part_fingerprints(config, learner.spec))
        elastic.write_to(run)
        if not state.progress:
            run.tuning.unlink(missing_ok=True)  # Its format 1 goes by the number of the step.
        if options.enable_logs:
            stack.enter_context(keeping_logs(run.path, options.config_file))
        if mirror:
            stack.enter_context(mirror.copying(config.num_checkpoints, config.cluster.timeout / 2))
        stack.callback(run.checkpoints.wait_quietly)
        return mirror.id if mirror else progress.mirror_id

    state = ResumeState(*replicas.from_chief(read))
    arrays = replicas.broadcast(arrays)
    config = config.model_copy(update={"global_batch_size": state.global_batch_size})
    learner = Learner(config, corpus, replicas, weights_in(arrays))
    for variables in learner.variables:
        stack.callback(variables.free)
    progress = Progress(**copy.deepcopy(state.progress) or {})
    if state.progress:
        learner.restore(arrays)
    progress.mirror_id = replicas.from_chief(write)
    return learner, progress, state
