"""The training loop, and all that hangs on it: reports, validation, saving and stopping."""

import copy
import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from typing import Any

from lm.data.batches import StepInput
from lm.model.weights import HostParams
from lm.parallel.replicas import Replicas, replicate
from lm.runs.checkpoints import Checkpoint
from lm.runs.folder import RunFolder
from lm.runs.report import write_report
from lm.tasks import choice
from lm.training.learner import Learner, StepMetrics
from lm.training.options import REGROUP, Options, Stopper
from lm.training.planning import Deadline, correct_length, set_length
from lm.training.reporting import Meter, Recorder, print_summary, progress_line
from lm.training.resume import Best, ElasticState, ResumeState, report_resume
from lm.training.schedule import Progress, learning_rate, validation_steps
from lm.util import console
from lm.util.console import say, warn
from lm.util.errors import UserError


class Trainer:
    def __init__(
        self,
        run: RunFolder,
        learner: Learner,
        progress: Progress,
        options: Options,
        stopper: Stopper,
        elastic: ElasticState,
    ) -> None:
        self.run = run
        self.learner = learner
        self.config = learner.config
        self.replicas = replicas = learner.replicas
        self.progress = progress
        self.options = options
        self.stopper = stopper
        self.stopped: str | None = None
        """Why the run is to stop short of its end."""
        self.recorder = Recorder(run if replicas.is_chief else None, progress.step, options.profile)
        self.meter = Meter(learner)
        self.best = Best(learner, run.checkpoints, elastic)
        self._elastic = elastic
        self._deadline: Deadline | None = None
        self._status = ""
        self._pending_records: list[dict[str, Any]] = []
        self._validations: Iterator[int] = iter(())
        self._next_validation: int | None = None
        # A state that came from memory may not be in any checkpoint yet.
        on_disk = replicas.from_chief(lambda: progress.step in (0, *run.checkpoints.steps()))
        self._saved_step = progress.step if on_disk else None

    def _loop(self, after_step: Sequence[Callable[[], None]]) -> None:
        inputs = self._inputs()
        while not (self.stopped or self._is_finished()):
            self._before_step()
            step_input = next(inputs)
            self.meter.count(step_input)
            self.learner.step(step_input)
            self.progress.step += 1
            for hook in after_step:
                hook()

    def fit(self, state: ResumeState) -> dict[str, Any]:
        """Returns where the run ended, why if it stopped short, its validation there, and its best."""
        self._start_from(state)
        progress = self.progress
        total = self.learner.total_steps
        with self._saving_on_failure():
            self._before_training()
            with console.progress("Training", total, start=progress.step, plain_lines=False) as bar:
                self._loop(
                    after_step=[
                        self._vote_on_stopping,
                        self._report_if_due,
                        self._correct_length_if_due,
                        self._validate_if_due,
                        self._save_if_due,
                        self._call_back,
                        self._commit_if_due,
                        lambda: bar(progress.step, self._status, self.learner.total_steps),
                    ]
                )
            stopped = self.stopped
            if self._is_finished():
                stopped = "early_stopping" if progress.step < self.learner.total_steps else None
            if stopped != REGROUP:
                self._finish(validate=self.options.validates and stopped != "signal")
        best = self.replicas.from_chief(lambda: self._close(stopped)) if stopped != REGROUP else {}
        names = ("step", "loss", *self.learner.task.figures) if best else ()
        of_the_best = {f"best_{name}": best.get(name) for name in names}
        validation = progress.last_validation if progress.is_validated else {}
        return {"step": progress.step, "stopped": stopped, **validation, **of_the_best}

    def _is_finished(self) -> bool:
        progress = self.progress
        return progress.step >= self.learner.total_steps or progress.stops_early(self.config)

    def _is_due(self, interval: int | None) -> bool:
        return interval is not None and self.progress.step % interval == 0

    # The hooks

    def _before_training(self) -> None:
        learner = self.learner
        progress = self.progress
        if self.options.validates:
            steps = validation_steps(self.config, learner.steps_per_epoch, sys.maxsize)
            self._validations = (step for step in steps if step > progress.step)
            self._next_validation = next(self._validations, None)
            if learner.task.starts_trained and progress.step == 0 and not progress.history:
                progress.on_validation(self._validate(), self.config)  # The model to beat.
        self._commit()
        self._call_back()

    def _before_step(self) -> None:
        self.replicas.watchdog.heartbeat()
        self.run.checkpoints.wait(leave=2)
        self.recorder.before_step(self.progress.step + 1)

    def _vote_on_stopping(self) -> None:
        self.stopped = self.stopper.vote(self.replicas)

    def _report_if_due(self) -> None:
        is_due = self._is_due(self.config.print_loss_steps)
        if is_due or self.progress.step == self.learner.total_steps:
            self._report(clear=is_due)
        elif self._is_due(self.config.loss_scale.max_skips):
            self._checked_metrics()

    def _correct_length_if_due(self) -> None:
        """Once, at a report: the last one within a fifth of the run, and before any checkpoint."""
        config = self.config
        step = self.progress.step
        if not (self._deadline and config.print_loss_steps and step % config.print_loss_steps == 0):
            return
        last = min(self.learner.total_steps / 5, config.save_checkpoint_steps or math.inf)
        if step + config.print_loss_steps > last:
            correct_length(self.learner, self.progress, self._deadline)
            self._deadline = None

    def _validate_if_due(self) -> None:
        if self.progress.step == self._next_validation:
            self._next_validation = next(self._validations, None)
            self.progress.on_validation(self._validate(), self.config)

    def _save_if_due(self) -> None:
        if self._is_due(self.config.save_checkpoint_steps):
            self._save()

    def _commit_if_due(self) -> None:
        if self._is_due(self.config.cluster.commit_steps) or self.stopped == REGROUP:
            self._commit()

    # What the hooks do

    def _inputs(self) -> Iterator[StepInput]:
        """The controls are sent ahead with the batches, so whatever changes them begins a new feed."""
        progress = self.progress
        controlled_by = operator.attrgetter("rate_factor", "averaging", "total_steps")
        while True:
            sent = copy.copy(progress)
            steps = range(progress.step, self.learner.total_steps)
            controls_at = functools.partial(self.learner.controls, sent)
            for step_input in self.learner.feed(steps, controls_at):
                yield step_input
                if controlled_by(progress) != controlled_by(sent):
                    break

    def _report(self, clear: bool) -> None:
        """Unless it is to `clear` them, the next report covers these steps too."""
        learner = self.learner
        progress = self.progress
        metrics = self._checked_metrics()
        speed = self.meter.read()
        progress.seconds += speed["seconds"]
        lengths = learner.total_steps, learner.steps_per_epoch
        rate = learning_rate(self.config, progress.step - 1, *lengths, progress.rate_factor)
        record = {"step": progress.step, "split": "train", **metrics._asdict()}
        record["learning_rate"] = rate
        del record["skipped_in_a_row"]
        record["epoch"] = progress.step / learner.steps_per_epoch
        self._record(record | speed | {"seconds": progress.seconds})
        if clear:
            learner.clear_log()
        self._status = f"loss {metrics.loss:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        say(progress_line(learner, progress.step, self._status, speed), on_terminal=False)

    def _checked_metrics(self) -> StepMetrics:
        metrics = self.learner.read()
        if metrics.skipped_in_a_row >= self.config.loss_scale.max_skips:
            raise UserError(
                f"The last {metrics.skipped_in_a_row} steps were skipped because the loss or its "
                "gradients are not finite. Lower --optimizer.learning_rate or a fixed "
                "--loss_scaling, set --max_grad_norm, or try --dtype=mixed_bfloat16 or float32."
            )
        return metrics

    def _validate(self) -> float:
        progress = self.progress
        self._checked_metrics()
        with self.meter.paused():
            result = self.learner.task.validate(self.learner.models())
            loss: float = result["loss"]
            progress.last_validation = {"step": progress.step, **result}
            self.best.update(progress)
            self._record(progress.last_validation)
            names = ("loss", *self.learner.task.figures)
            self.recorder.write_best(progress.step, {x: self.best.validation.get(x) for x in names})
        say(f"step {progress.step}  valid loss {loss:.4f}  {self.learner.task.headline(result)}")
        return loss

    def _record(self, record: dict[str, Any]) -> None:
        self.recorder.write(record)
        self._pending_records.append(record)
        if self.replicas.is_elastic:
            self._elastic.records.append(record)

    def _call_back(self) -> None:
        """Once a step's own work is done, so that a callback that raises loses none of it."""
        records = self._pending_records
        self._pending_records = []
        if not records:
            return
        with self.meter.paused():
            answers = [bool(f(copy.deepcopy(x))) for x in records for f in self.options.callbacks]
        if self.replicas.host_sum(any(answers))[0] and self.stopped != "signal":
            self.stopped = "callback"

    def _save(self) -> None:
        self._deadline = None  # Every checkpoint of a run has the same length.
        self._checked_metrics()
        with self.meter.paused():
            checkpoint = Checkpoint(dataclasses.asdict(self.progress), self.learner.snapshot())
            if self.replicas.is_chief:
                self.run.checkpoints.save(checkpoint, self.config.num_checkpoints)
        self._saved_step = self.progress.step

    def _commit(self) -> None:
        """An elastic job's ranks keep the state in memory."""
        if self.replicas.is_elastic:
            with self.meter.paused():
                arrays = self.learner.training_state(everywhere=True)
                self._elastic.checkpoint = Checkpoint(dataclasses.asdict(self.progress), arrays)

    @contextmanager
    def _saving_on_failure(self) -> Iterator[None]:
        """What fails between two steps, such as a validation, need not cost the steps taken. Several
        processes could not agree to save, and a step that fails may leave half an update."""
        try:
            yield
        except (Exception, SystemExit):
            unsaved = self._saved_step != self.progress.step and not self.learner.in_step
            if unsaved and self.replicas.processes == 1:
                with suppress(Exception):  # The first failure is the one to tell.
                    self._save()
                    self.run.checkpoints.wait()
                    say(f"Saved at step {self.progress.step}. Add --continue_learning to go on.")
            raise

    def _finish(self, validate: bool) -> None:
        self.recorder.before_step(None)
        if validate and not self.progress.is_validated:
            self._validate()
            self._saved_step = None  # The checkpoint is to hold its validation.
        if self._saved_step != self.progress.step:
            self._save()
        self.replicas.from_chief(self.run.checkpoints.wait)
        self._call_back()

    def _close(self, stopped: str | None) -> dict[str, Any]:
        """Only the chief calls this, once all is saved. Returns the best checkpoint's validation."""
        progress = self.progress
        best = self.best
        if stopped in ("signal", "max_minutes", "callback"):
            say(
                f"Stopped by {stopped} and saved at step {progress.step}. Add --continue_learning to go on."
            )
        if stopped == "early_stopping":
            say(f"best.npz holds the model of step {best.step}, with a loss of {best.loss:.4f}.")
        step, weights, validation = self._in_use()
        is_worse = best.step == 0 and progress.last_validation.get("loss", 0) > best.loss
        if stopped != "signal":
            if self.config.load_model and is_worse:
                warn(
                    "Fine-tuning made the model worse than load_model's own, which stays the best "
                    "checkpoint. Try a lower --optimizer.learning_rate."
                )
            self._write_report(step, weights, validation)
        return validation if self.config.restore_best_checkpoint else best.validation

    def _in_use(self) -> tuple[int, HostParams | None, dict[str, Any]]:
        """Of the checkpoint that a use would take: its step, its weights unless they are the
        learner's, and its validation if it has one."""
        progress = self.progress
        setting = self.config.restore_best_checkpoint
        if not (setting and self.run.checkpoints.best.exists()):
            return progress.step, None, progress.last_validation if progress.is_validated else {}
        run = RunFolder(self.run.path)  # With the settings that this job has stored.
        saved = choice.chosen(run, self.config, setting, self.replicas)
        validation = self.best.validation if saved.step == self.best.step else {}
        return saved.step, saved.weights, validation or saved.validation

    def _write_report(
        self, step: int, weights: HostParams | None, validation: dict[str, Any]
    ) -> None:
        if weights:
            params = replicate(weights, Replicas(self.replicas.devices[:1]))[0]
        else:
            params = self.learner.variables[0].model()
        page = self.learner.task.report_page(params)
        say(f"Report: {write_report(self.run, self.config, page, {'step': step, **validation})}")

    def _start_from(self, found: ResumeState) -> None:
        """Fix the run's length, say how it goes on, and find the best model that it has to beat."""
        learner = self.learner
        progress = self.progress
        options = self.options
        if self.replicas.is_elastic:
            self._elastic.take_from(self.run, self.replicas)
        with self.meter.paused():
            self._deadline = set_length(learner, progress, options.validates)
        print_summary(learner, options.mode)
        if progress.rate_factor != 1 and "optimizer.learning_rate" in found.changed:
            say("The new learning rate undoes the earlier cuts on plateaus.")
            progress.rate_factor = 1.0
            self._save()  # The next resume will find the rate unchanged.
        elif found.progress and found.progress.get("mirror_id") != progress.mirror_id:
            self._save()  # And the mirror will know the run.
        if found.progress:
            report_resume(learner, progress, found.changed)
        if options.validates:
            with self.meter.paused():
                self.best.load_existing()
