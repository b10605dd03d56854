"""What each method buys at equal training time, as the two tables of docs/perplexity.md.

python -m benchmarks.methods FOLDER [--key=value ...]

It times a step of each variant of lstm-wkt2-cpu, in turns, and then trains each for as many steps as
fit in the base's time. FOLDER keeps the speeds and the runs, so that it can be stopped and go on.
"""

import argparse
import functools
import json
import re
import statistics
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from benchmarks.common import OURS, config_of, flags, result_of, seconds
from lm.cli.arguments import last_of_each

CONFIG, STEPS, SEEDS = "lstm-wkt2-cpu", 1500, 3
SHARED = {"data.max_valid_tokens": 60_000, "eval_steps": 10**9, "save_checkpoint_steps": None}
SGD = {"optimizer.kind": "sgd", "optimizer.learning_rate": 10, "optimizer.weight_decay": 1e-5}
SGD |= {"schedule.min_lr": 10}
ON_THE_WHOLE_TEXT = {
    "Without `model.spelling_vectors`": {"model.spelling_vectors": 0},
    "Without `model.longest_memory`": {"model.longest_memory": None},
    "Without `model.batch_negatives`": {"model.batch_negatives": False},
    "Adaptive softmax and inputs, `beta2` 0.999": {
        "model.softmax": "adaptive",
        "model.cutoffs": "1000,4000,12000",
        "optimizer.beta2": 0.999,
    },
    "Muon": {"optimizer.kind": "muon", "optimizer.muon_scale": 0.4},
    "Two layers": {"model.layers": "256,256"},
    "Two layers, residual": {"model.layers": "256,256", "model.residual": True},
    "GRU": {"model.cell": "gru"},
    "384 units, projected to 128": {"model.layers": 384, "model.recurrent_projection": 128},
    "Layer norm": {"model.cell": "layer_norm"},
    "Mogrifier, 4 rounds of rank 32": {
        "model.cell": "mogrifier",
        "model.mogrifier_rounds": 4,
        "model.mogrifier_rank": 32,
    },
}
ON_A_SMALL_PART = {
    "Dropout of 0.4 on input and output": {"dropout.input": 0.4, "dropout.output": 0.4},
    "Weight drop, 0.5": {"dropout.weight": 0.5},
    "Word dropout, 0.1": {"dropout.word": 0.1},
    "Activation penalties, 2 and 1": {
        "dropout.activation_penalty": 2,
        "dropout.temporal_penalty": 1,
    },
    "Varied windows": {"data.varied_windows": True},
    "Without the moving average": {"averaging.kind": "none"},
    "SGD at a constant rate of 10": SGD | {"averaging.kind": "none"},
    "The same, averaged from step 600": SGD
    | {"averaging.kind": "asgd", "averaging.start_step": 600},
}
TABLES = {
    "whole": ({}, ON_THE_WHOLE_TEXT),
    "part": ({"data.max_train_tokens": 150_000}, ON_A_SMALL_PART),
}
SLOWER = 0.85
"""A variant with less than this share of the base's speed is trained for the base's steps as well."""


def speeds(changes, rounds=30, steps=4):
    """Each variant's, as a share of the base's. Noise only ever slows, so the best quarter counts."""
    from lm.data.corpus.prepare import prepare
    from lm.parallel.replicas import Replicas
    from lm.training.learner import Learner

    def timer(settings):
        config = config_of(CONFIG, [*changes, *flags(settings)])
        learner = Learner(config, prepare(config), Replicas(["/CPU:0"]))
        first = learner.first_step_of_each_shape(100)
        inputs = learner.feed([*first, *range(rounds * steps)], lambda _: (0, False))
        for _ in first:
            learner.step(next(inputs))
        return lambda: seconds(lambda: learner.step(next(inputs)), steps)

    variants = ON_THE_WHOLE_TEXT | ON_A_SMALL_PART
    timers = [timer(each) for each in [{}, *variants.values()]]
    times = zip(*([each() for each in timers] for _ in range(rounds)), strict=True)
    base, *others = (statistics.quantiles(each)[0] for each in times)
    return {name: base / own for name, own in zip(variants, others, strict=True)}


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument(
        "--jobs", type=int, default=1, help="runs at a time; 0 only times the steps"
    )
    args, changes = parser.parse_known_args()
    args.folder.mkdir(parents=True, exist_ok=True)
    if not (path := args.folder / "speeds.json").exists():
        path.write_text(json.dumps(speeds(changes), indent=1))
    if not args.jobs:
        return
    shares = json.loads(path.read_text())

    def perplexity(name, settings, steps):
        run = args.folder / re.sub(r"\W+", "-", f"{name} {steps}")
        given = flags(SHARED | settings | {"max_steps": steps, "logdir": run})
        words = [f"--config_file={CONFIG}", "--mode=train_eval", "--continue_learning=auto"]
        return f"{result_of(*OURS, *last_of_each([*words, *changes, *given]))['perplexity']:.1f}"

    def row(table, name):
        base, variants = TABLES[table]
        run = functools.partial(perplexity, f"{table} {name}")
        if name not in variants:
            seeds = (
                perplexity(f"{table} {i}", base | {"random_seed": i}, STEPS) for i in range(SEEDS)
            )
            return f"| {name} | {STEPS:,} | {', '.join(seeds)} | |"
        settings, steps = base | variants[name], int(round(STEPS * shares[name], -1))
        in_equal_steps = run(settings, STEPS) if shares[name] < SLOWER else ""
        return f"| {name} | {steps:,} | {run(settings, steps)} | {in_equal_steps} |"

    with ThreadPoolExecutor(args.jobs) as pool:
        for table, (_, variants) in TABLES.items():
            print(
                "\n| Change | Steps | Perplexity in equal time | In equal steps |\n|---|---|---|---|"
            )
            for line in pool.map(
                functools.partial(row, table), ["The base, with three seeds", *variants]
            ):
                print(line, flush=True)


if __name__ == "__main__":
    main()
