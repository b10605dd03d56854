"""What happens between steps: loss reports, validations and checkpoints."""

import dataclasses
import datetime

from lm import console
from lm.errors import UserError
from lm.evaluation.evaluator import Evaluator, split_text
from lm.runs.checkpoints import Checkpoint, as_model
from lm.runs.folder import RunFolder
from lm.runs.metrics import perplexity
from lm.training import snapshots
from lm.training.meter import Meter
from lm.training.progress import Progress
from lm.training.recorder import Recorder
from lm.training.trainer import Reading, Trainer


class Monitor:
    def __init__(
        self, trainer: Trainer, run: RunFolder, progress: Progress, profile: range
    ) -> None:
        self.trainer, self.run, self.progress = trainer, run, progress
        self.config, self.replicas = trainer.config, trainer.replicas
        self.recorder = Recorder(run if self.replicas.is_chief else None, progress.step, profile)
        self.evaluator = Evaluator(
            self.config, trainer.spec, trainer.corpus.tokenizer.eos, self.replicas
        )
        self.meter = Meter(trainer)
        self.status = ""
        self._saved_step = progress.step

    def before_step(self) -> None:
        self.replicas.watchdog.beat()
        self.run.checkpoints.wait(leave=2)
        self.recorder.before_step(self.progress.step + 1)

    def finish(self, validate: bool) -> None:
        self.recorder.before_step(None)
        if validate and self.progress.last_validation.get("step") != self.progress.step:
            self.validate()
        if self._saved_step != self.progress.step:
            self.save()
        self.replicas.from_chief(self.run.checkpoints.wait)

    def checked_reading(self) -> Reading:
        reading = self.trainer.read()
        if reading.skipped_in_a_row >= self.config.loss_scale.max_skips:
            raise UserError(
                f"The last {reading.skipped_in_a_row} steps were skipped because the loss or its "
                "gradients are not finite. Lower --optimizer.learning_rate or a fixed "
                "--loss_scaling, set --max_grad_norm, or try --dtype=mixed_bfloat16 or float32."
            )
        return reading

    def report(self, rate: float, clear: bool) -> None:
        """Unless it is to `clear` them, the next report covers these steps too."""
        trainer, progress = self.trainer, self.progress
        reading, speed = self.checked_reading(), self.meter.read()
        progress.seconds += speed["seconds"]
        record = {
            "step": progress.step,
            "split": "train",
            **reading._asdict(),
            "learning_rate": rate,
        }
        del record["skipped_in_a_row"]
        record["epoch"] = progress.step / trainer.steps_per_epoch
        self.recorder.write(record | speed | {"seconds": progress.seconds})
        if clear:
            trainer.clear_log()
        self.status = f"loss {reading.loss:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        tokens_left = (
            (trainer.total_steps - progress.step) * trainer.global_batch * self.config.bptt
        )
        parts = [
            f"step {progress.step}/{trainer.total_steps}",
            self.status,
            f"{speed['flops_per_second'] / 1e9:,.0f} GFLOP/s",
            f"data wait {speed['data_wait_share']:.0%}",
            f"peak {speed.get('peak_gpu_gib', speed['peak_rss_gib']):.1f} GiB",
        ]
        if self.replicas.count > 1:
            parts.append(f"sent {speed['bytes_per_step'] / 1e6:,.1f} MB a step")
        left = datetime.timedelta(seconds=round(tokens_left / speed["tokens_per_second"]))
        console.say("  ".join([*parts, f"{left} left"]), on_terminal=False)

    def validate(self) -> float:
        progress = self.progress
        self.checked_reading()
        with self.meter.paused():
            text = split_text(self.trainer.corpus, "valid", self.config)
            result = self.evaluator.evaluate(
                [each.model() for each in self.trainer.variables], text
            )
            progress.last_validation = {"step": progress.step, **result}
            self.recorder.write(progress.last_validation)
            loss: float = result["loss"]
            console.say(
                f"step {progress.step}  valid loss {loss:.4f}  perplexity {perplexity(loss):.2f}"
            )
            if progress.best_loss is None or loss < progress.best_loss:
                progress.best_loss = loss
                if self.replicas.is_chief:
                    model = as_model(snapshots.model_on_host(self.trainer))
                    self.run.checkpoints.save_best(Checkpoint(dataclasses.asdict(progress), model))
        return loss

    def save(self) -> None:
        self.checked_reading()
        with self.meter.paused():
            checkpoint = Checkpoint(
                dataclasses.asdict(self.progress), snapshots.snapshot(self.trainer)
            )
            if self.replicas.is_chief:
                self.run.checkpoints.save(checkpoint, self.config.num_checkpoints)
        self._saved_step = self.progress.step
