"""Train an exported run with JAX. It goes on from the folder's checkpoint, as TensorFlow can too.

python -m benchmarks.stablehlo.train FOLDER [--minutes=N]
"""

import argparse
import dataclasses
import math
import time

import jax

from benchmarks.stablehlo.bundle import Bundle
from benchmarks.stablehlo.on_jax import OnJax
from lm.runs import metrics
from lm.runs.checkpoints import Checkpoint
from lm.storage import to_json
from lm.training.schedule import Progress, learning_rate


def train(bundle, minutes):
    config, run, model = bundle.config, bundle.run, OnJax(bundle, bundle.config.dtype)
    epoch, progress = bundle.builder.windows.steps_per_epoch, Progress()
    total = config.max_steps or math.ceil((config.num_epochs or 1) * epoch)
    if run.checkpoints.steps():
        checkpoint = run.checkpoints.read_training_state()
        progress = Progress(**checkpoint.progress)
        model.load(checkpoint.arrays)
    metrics.drop_from(run.metrics, progress.step + 1)

    def record(split, loss, **more):
        metrics.append(
            run.metrics, line := {"step": progress.step, "split": split, "loss": loss, **more}
        )
        print(to_json(line), flush=True)

    def validate():
        loss = float(model.validation_loss())
        record("valid", loss, perplexity=metrics.perplexity(loss))
        if loss < (progress.best_loss or math.inf):
            progress.best_loss = loss
            run.checkpoints.save_best(
                Checkpoint(dataclasses.asdict(progress), model.model_on_host())
            )
        return loss

    def due(interval):
        return interval and progress.step % interval == 0

    end = time.monotonic() + 60 * minutes
    last = progress.step >= total or progress.stops_early(config)
    while not last:
        rate = learning_rate(config, progress.step, total, epoch, progress.rate_factor)
        (batch,) = bundle.builder.at(progress.step, [0])
        model.step(batch, rate, progress.averages(config, progress.step))
        progress.step += 1
        last = progress.step == total or time.monotonic() > end
        if due(config.print_loss_steps) or last:
            record("train", model.mean_loss(), learning_rate=rate)
        if due(config.eval_steps or epoch):
            progress.on_validation(validate(), config)
            last |= progress.stops_early(config)
        elif last:
            validate()
        if due(config.save_checkpoint_steps) or last:
            run.checkpoints.wait()
            checkpoint = Checkpoint(dataclasses.asdict(progress), model.snapshot())
            run.checkpoints.save(checkpoint, config.num_checkpoints)
    run.checkpoints.wait()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--minutes", type=float, default=math.inf, help="then validate and save")
    args = parser.parse_args()
    bundle = Bundle(args.folder)
    print(f"JAX {jax.__version__} on {jax.devices()[0].device_kind}", flush=True)
    with bundle.run.locked():
        train(bundle, args.minutes)


if __name__ == "__main__":
    main()
