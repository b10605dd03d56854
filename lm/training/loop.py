"""The training loop: step, and at their intervals log, validate and save."""

import dataclasses
import datetime
from typing import Any

from lm import console
from lm.errors import UserError
from lm.evaluation.evaluator import Evaluator, split_text
from lm.optim.schedule import learning_rate
from lm.runs.checkpoints import Checkpoint
from lm.runs.folder import RunFolder
from lm.runs.metrics import perplexity
from lm.training.feed import feed
from lm.training.meter import Meter
from lm.training.progress import Progress
from lm.training.recorder import Recorder
from lm.training.stopping import Stopper
from lm.training.trainer import Trainer


class Loop:
    def __init__(
        self, trainer: Trainer, run: RunFolder, progress: Progress, validates: bool, profile: range
    ) -> None:
        self.trainer, self.run, self.progress, self.validates = trainer, run, progress, validates
        self.config, self.replicas = trainer.config, trainer.replicas
        self.recorder = Recorder(run if self.replicas.is_chief else None, progress.step, profile)
        self.evaluator = Evaluator(
            self.config, trainer.layout, trainer.corpus.tokenizer.eos, self.replicas
        )
        self.meter = Meter(trainer)
        self.status = ""
        self.saved_step = progress.step

    def _due(self, interval: int | None) -> bool:
        return interval is not None and self.progress.step % interval == 0

    def _finished(self) -> bool:
        return self.progress.step >= self.trainer.total_steps or self.progress.is_stale(self.config)

    def train(self, stopper: Stopper) -> str | None:
        """Run to the end. Returns why it stopped short, if it did."""
        config, trainer, progress = self.config, self.trainer, self.progress
        total, stopped = trainer.total_steps, None
        batches = feed(trainer.batches, self.replicas, range(progress.step, total))
        with console.progress("Training", total, start=progress.step, plain_lines=False) as show:
            while not (self._finished() or stopped):
                self.recorder.before_step(progress.step + 1)
                rate = learning_rate(config, progress.step, total, trainer.steps_per_epoch)
                rate *= progress.rate_factor
                trainer.step(self.meter.take(batches), rate, progress.averages(config))
                progress.step += 1
                self.replicas.watchdog.beat()
                stopped = stopper.agreed(self.replicas)

                if self._due(config.print_loss_steps) or progress.step == total:
                    self._log(rate)
                elif self._due(config.loss_scale.max_skips):
                    self._checked_counters()
                if self.validates and self._due(config.eval_steps or trainer.steps_per_epoch):
                    progress.react(self._validate(), config)
                if self._due(config.save_checkpoint_steps):
                    self._save()
                self.run.checkpoints.wait(leave=2)
                show(progress.step, self.status)
        self.recorder.before_step(None)
        stopped = None if self._finished() else stopped
        if (
            self.validates
            and stopped != "signal"
            and progress.last_validation.get("step") != progress.step
        ):
            self._validate()
        if self.saved_step != progress.step:
            self._save()
        self.replicas.from_chief(self.run.checkpoints.wait)
        return stopped

    def _checked_counters(self) -> dict[str, Any]:
        counters = self.trainer.counters()
        if counters["skipped_in_a_row"] >= self.config.loss_scale.max_skips:
            raise UserError(
                f"The last {counters['skipped_in_a_row']} steps were skipped because the loss or its "
                "gradients are not finite. Lower --optimizer.learning_rate or a fixed "
                "--loss_scaling, set --max_grad_norm, or try --dtype=mixed_bfloat16 or float32."
            )
        return counters

    def _log(self, rate: float) -> None:
        trainer, progress = self.trainer, self.progress
        counters, speed = self._checked_counters(), self.meter.read()
        progress.seconds += speed["seconds"]
        record = {"step": progress.step, "split": "train", "loss": counters["loss"]}
        record |= {"epoch": progress.step / trainer.steps_per_epoch, "learning_rate": rate}
        record |= {
            name: counters[name] for name in ("grad_norm", "loss_scale", "updates", "skipped")
        }
        self.recorder.write(record | speed | {"seconds": progress.seconds})
        if self._due(self.config.print_loss_steps):
            trainer.clear_log()
        self.status = f"loss {counters['loss']:.3f}  {speed['tokens_per_second']:,.0f} tokens/s"
        tokens_left = (trainer.total_steps - progress.step) * trainer.rows * self.config.bptt
        line = (
            f"step {progress.step}/{trainer.total_steps}  {self.status}  "
            f"{speed['flops_per_second'] / 1e9:,.0f} GFLOP/s  data wait {speed['data_wait_share']:.0%}  "
            f"peak {speed.get('peak_gpu_gib', speed['peak_rss_gib']):.1f} GiB  "
            + f"sent {speed['bytes_per_step'] / 1e6:,.1f} MB a step  " * (self.replicas.count > 1)
            + f"{datetime.timedelta(seconds=round(tokens_left / speed['tokens_per_second']))} left"
        )
        console.say(line, on_terminal=False)

    def _validate(self) -> float:
        progress = self.progress
        self._checked_counters()
        with self.meter.paused():
            text = split_text(self.trainer.corpus, "valid", self.config)
            result = self.evaluator.evaluate([state.model() for state in self.trainer.states], text)
            progress.last_validation = {"step": progress.step, **result}
            self.recorder.write(progress.last_validation)
            loss: float = result["loss"]
            console.say(
                f"step {progress.step}  valid loss {loss:.4f}  perplexity {perplexity(loss):.2f}"
            )
            if progress.best_loss is None or loss < progress.best_loss:
                progress.best_loss = loss
                if self.replicas.is_chief:
                    best = Checkpoint(dataclasses.asdict(progress), self.trainer.model_on_host())
                    self.run.checkpoints.save_best(best)
        return loss

    def _save(self) -> None:
        self._checked_counters()
        with self.meter.paused():
            checkpoint = Checkpoint(dataclasses.asdict(self.progress), self.trainer.snapshot())
            if self.replicas.is_chief:
                self.run.checkpoints.save(checkpoint, self.config.num_checkpoints)
        self.saved_step = self.progress.step
