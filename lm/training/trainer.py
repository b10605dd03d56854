"""The job on one set of replicas. A new `Trainer` stands where the run left off, and `fit` goes on."""

import copy
import dataclasses
import functools
import math
import operator
import sys
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Any

from lm import console
from lm.config import Config
from lm.console import say, warn
from lm.data.corpus.store import Corpus
from lm.data.pipeline.feed import StepInput
from lm.errors import UserError
from lm.parallel.replicas import Replicas, on_each_device
from lm.parts.weights import HostParams
from lm.runs.checkpoints import Checkpoint, weights_in
from lm.runs.folder import RunFolder
from lm.runs.report import write_report
from lm.tasks import choice
from lm.training import summary, timing
from lm.training.best import Best
from lm.training.learner import Learner, Reading
from lm.training.meter import Meter
from lm.training.progress import Progress
from lm.training.recorder import Recorder
from lm.training.resume import Beginning, say_how_it_goes_on
from lm.training.schedule import learning_rate, validation_steps
from lm.training.stopping import REGROUP, Stopper


class Trainer:
    def __init__(
        self, beginning: Beginning, config: Config, corpus: Corpus, stopper: Stopper
    ) -> None:
        self.run, self.replicas = beginning.run, beginning.replicas
        self.options, self.stopper, self._kept = beginning.options, stopper, beginning.kept
        self._deadline: timing.Deadline | None = None
        self._status, self._untold = "", list[dict[str, Any]]()
        self._resume(beginning, config, corpus)

    def fit(self) -> dict[str, Any]:
        """Returns where the run ended, why if it stopped short, its validation there, and its best."""
        progress = self.progress
        with self._saving_on_failure():
            stopped = self._loop()
            if stopped != REGROUP:
                self._finish(validate=self.options.validates and stopped != "signal")
        best = (
            self.replicas.from_chief(lambda: self._wind_up(stopped)) if stopped != REGROUP else {}
        )
        names = ("step", "loss", *self.learner.task.figures) if best else ()
        of_the_best = {f"best_{name}": best.get(name) for name in names}
        validation = progress.last_validation if progress.is_judged else {}
        return {"step": progress.step, "stopped": stopped, **validation, **of_the_best}

    def _loop(self) -> str | None:
        config, learner, progress = self.config, self.learner, self.progress
        total, validates = learner.total_steps, self.options.validates

        def due(interval: int | None) -> bool:
            return interval is not None and progress.step % interval == 0

        def finished() -> bool:
            return progress.step >= total or progress.is_stale(config)

        if (
            validates
            and learner.task.starts_trained
            and progress.step == 0
            and not progress.history
        ):
            progress.react(self._validate(), config)  # The model to beat.
        self._commit()
        stopped = self._call_back()
        scheduled = validation_steps(
            config, learner.steps_per_epoch, sys.maxsize if validates else 0
        )
        validations = (step for step in scheduled if step > progress.step)
        next_validation = next(validations, None)
        inputs = self._inputs()
        with console.progress("Training", total, start=progress.step, plain_lines=False) as show:
            while not (finished() or stopped):
                self.replicas.watchdog.beat()
                self.run.checkpoints.wait(leave=2)
                self.recorder.before_step(progress.step + 1)

                given = next(inputs)
                self.meter.count(given)
                learner.step(given)
                progress.step += 1
                stopped = self.stopper.agreed(self.replicas)

                if due(config.print_loss_steps) or progress.step == total:
                    self._report(clear=due(config.print_loss_steps))
                elif due(config.loss_scale.max_skips):
                    self._checked_reading()
                self._correct_length_if_due()
                total = learner.total_steps
                if progress.step == next_validation:
                    next_validation = next(validations, None)
                    progress.react(self._validate(), config)
                if due(config.save_checkpoint_steps):
                    self._save()
                asked = self._call_back()
                stopped = stopped if stopped == "signal" else asked or stopped
                if due(config.cluster.commit_steps) or stopped == REGROUP:
                    self._commit()
                show(progress.step, self._status, total)
        if finished():
            return "early_stopping" if progress.step < total else None
        return stopped

    def _correct_length_if_due(self) -> None:
        """Once, at a report: the last one within a fifth of the run, and before any checkpoint."""
        config, step = self.config, self.progress.step
        if not (self._deadline and config.print_loss_steps and step % config.print_loss_steps == 0):
            return
        last = min(self.learner.total_steps / 5, config.save_checkpoint_steps or math.inf)
        if step + config.print_loss_steps > last:
            timing.correct_length(self.learner, self.progress, self._deadline)
            self._deadline = None

    def _controls(self, progress: Progress, step: int) -> tuple[float, bool]:
        learner = self.learner
        rate = learning_rate(self.config, step, learner.total_steps, learner.steps_per_epoch)
        return rate * progress.rate_factor, progress.averages(self.config, step)

    def _inputs(self) -> Iterator[StepInput]:
        """The controls are sent ahead with the batches, so whatever changes them begins a new feed."""
        progress = self.progress
        deciding = operator.attrgetter("rate_factor", "averaging", "total_steps")
        while True:
            sent = copy.copy(progress)
            steps = range(progress.step, self.learner.total_steps)
            for given in self.learner.feed(steps, functools.partial(self._controls, sent)):
                yield given
                if deciding(progress) != deciding(sent):
                    break

    def _report(self, clear: bool) -> None:
        """Unless it is to `clear` them, the next report covers these steps too."""
        learner, progress = self.learner, self.progress
        reading, speed = self._checked_reading(), self.meter.read()
        progress.seconds += speed["seconds"]
        record = {
            "step": progress.step,
            "split": "train",
            **reading._asdict(),
            "learning_rate": self._controls(progress, progress.step - 1)[0],
        }
        del record["skipped_in_a_row"]
        record["epoch"] = progress.step / learner.steps_per_epoch
        self._record(record | speed | {"seconds": progress.seconds})
        if clear:
            learner.clear_log()
        self._status = f"loss {reading.loss:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        say(summary.progress_line(learner, progress.step, self._status, speed), on_terminal=False)

    def _checked_reading(self) -> Reading:
        reading = self.learner.read()
        if reading.skipped_in_a_row >= self.config.loss_scale.max_skips:
            raise UserError(
                f"The last {reading.skipped_in_a_row} steps were skipped because the loss or its "
                "gradients are not finite. Lower --optimizer.learning_rate or a fixed "
                "--loss_scaling, set --max_grad_norm, or try --dtype=mixed_bfloat16 or float32."
            )
        return reading

    def _validate(self) -> float:
        progress = self.progress
        self._checked_reading()
        with self.meter.paused():
            result = self.learner.task.validate(self.learner.models())
            loss: float = result["loss"]
            progress.last_validation = {"step": progress.step, **result}
            self.best.offer(progress)
            self._record(progress.last_validation)
            names = ("loss", *self.learner.task.figures)
            self.recorder.write_best(progress.step, {x: self.best.validation.get(x) for x in names})
        say(f"step {progress.step}  valid loss {loss:.4f}  {self.learner.task.headline(result)}")
        return loss

    def _record(self, record: dict[str, Any]) -> None:
        self.recorder.write(record)
        self._untold.append(record)
        if self.replicas.is_elastic:
            self._kept.records.append(record)

    def _call_back(self) -> str | None:
        """Once a step's own work is done, so that a callback that raises loses none of it."""
        records, self._untold = self._untold, []
        if not records:
            return None
        with self.meter.paused():
            answers = [bool(f(copy.deepcopy(x))) for x in records for f in self.options.callbacks]
        return "callback" if self.replicas.total(any(answers))[0] else None

    def _save(self) -> None:
        self._deadline = None  # Every checkpoint of a run has the same length.
        self._checked_reading()
        with self.meter.paused():
            checkpoint = Checkpoint(dataclasses.asdict(self.progress), self.learner.snapshot())
            if self.replicas.is_chief:
                self.run.checkpoints.save(checkpoint, self.config.num_checkpoints)
        self._saved_step: int | None = self.progress.step

    def _commit(self) -> None:
        """An elastic job's ranks keep the state in memory."""
        if self.replicas.is_elastic:
            with self.meter.paused():
                arrays = self.learner.training_state(everywhere=True)
                self._kept.checkpoint = Checkpoint(dataclasses.asdict(self.progress), arrays)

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
        if validate and not self.progress.is_judged:
            self._validate()
            self._saved_step = None  # The checkpoint is to hold its validation.
        if self._saved_step != self.progress.step:
            self._save()
        self.replicas.from_chief(self.run.checkpoints.wait)
        self._call_back()

    def _wind_up(self, stopped: str | None) -> dict[str, Any]:
        """Only the chief calls this, once all is saved. Returns the best checkpoint's validation."""
        progress, best = self.progress, self.best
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
        progress, setting = self.progress, self.config.restore_best_checkpoint
        if not (setting and self.run.checkpoints.best.exists()):
            return progress.step, None, progress.last_validation if progress.is_judged else {}
        run = RunFolder(self.run.path)  # With the settings that this job has stored.
        saved = choice.chosen(run, self.config, setting, self.replicas)
        validation = self.best.validation if saved.step == self.best.step else {}
        return saved.step, saved.weights, validation or saved.validation

    def _write_report(
        self, step: int, weights: HostParams | None, validation: dict[str, Any]
    ) -> None:
        if weights:
            params = on_each_device(weights, Replicas(self.replicas.devices[:1]))[0]
        else:
            params = self.learner.variables[0].model()
        page = self.learner.task.for_the_report(params)
        say(f"Report: {write_report(self.run, self.config, page, {'step': step, **validation})}")

    def _resume(self, beginning: Beginning, config: Config, corpus: Corpus) -> None:
        run, replicas, options = self.run, self.replicas, self.options
        found, arrays = beginning.read(config, corpus)
        self.config = config = config.model_copy(
            update={"global_batch_size": found.global_batch_size}
        )
        self.learner = learner = Learner(config, corpus, replicas, weights_in(arrays))
        for variables in learner.variables:
            beginning.stack.callback(variables.free)
        self.progress = progress = Progress(**copy.deepcopy(found.progress) or {})
        if found.progress:
            learner.restore(arrays)
        progress.mirror_id = beginning.write(config, corpus, found)
        self.recorder = Recorder(run if replicas.is_chief else None, progress.step, options.profile)
        self.meter, self.best = Meter(learner), Best(learner, run.checkpoints, self._kept)
        # A state that came from memory may not be in any checkpoint yet.
        on_disk = replicas.from_chief(lambda: progress.step in (0, *run.checkpoints.steps()))
        self._saved_step = progress.step if on_disk else None
        if replicas.is_elastic:
            self._kept.take_from(run, replicas)
        with self.meter.paused():
            self._deadline = timing.set_length(learner, progress, options.validates)
        summary.announce(learner, options.mode)
        if progress.rate_factor != 1 and "optimizer.learning_rate" in found.changed:
            say("The new learning rate undoes the earlier cuts on plateaus.")
            progress.rate_factor = 1.0
            self._save()  # The next resume will find the rate unchanged.
        elif found.progress and found.progress.get("mirror_id") != progress.mirror_id:
            self._save()  # And the mirror will know the run.
        if found.progress:
            say_how_it_goes_on(learner, progress, found.changed)
        if options.validates:
            with self.meter.paused():
                self.best.take_over()
