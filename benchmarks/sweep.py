"""The sweep to which the rules of `auto` were fitted, with `auto` beside its best recipes.

    python -m benchmarks.sweep FOLDER --corpora=CORPORA [--texts=alice,code] [--fixed | --source=RUN]

sweep.csv lists the fixed recipes with their results, and `--fixed` trains them again. With `--source`, a
model of the novels, it sweeps the rate of fine-tuning that.

CORPORA holds `novels.tar.xz`, `other-scripts/` and `wikitext-103-raw/`. A budget is in seconds of steps on
two cores of a Zen 5 EPYC, by the model of a step's cost below, so the results do not depend on this
machine's speed or load. They are kept in FOLDER, which several processes can share.
"""

import argparse
import csv
import itertools
import json
import logging
import sysconfig
import tarfile
import tempfile
from pathlib import Path

from filelock import FileLock, Timeout

import lm
from lm import resolve
from lm.config.overrides import override
from lm.model.spec import model_spec
from lm.parallel.replicas import Replicas
from lm.runs.exported import model_folder
from lm.storage import digest
from lm.tasks import task_for
from lm.training.learner import Learner
from lm.training.schedule import learning_rate

STEPS_SHARE = 105 / 120
"""Of `train_minutes`. The rest goes to compiling and validating."""
FINE_TUNING = [("alice", None), ("code", 10)]
RATES = (0.0005, 0.001, 0.002, 0.004)


def texts(corpora, folder):
    """By name. `wikipedia` is kept out of the fit."""
    scripts = corpora / "other-scripts"
    library = Path(sysconfig.get_path("stdlib"))
    if not (folder / "code.txt").exists():
        with tarfile.open(corpora / "novels.tar.xz") as archive:
            archive.extractall(folder, filter="data")
        joined = {
            "two-novels": [*folder.glob("novels/Hardy*"), *folder.glob("novels/Eliot*")],
            "code": sorted(library.glob("[a-l]*.py")),
        }
        for name, paths in joined.items():
            (folder / f"{name}.txt").write_bytes(b"".join(path.read_bytes() for path in paths))
    return {
        "japanese": scripts / "ja_ud_gsd.txt",
        "alice": scripts / "en_alice_11-0.txt",
        "russian": scripts / "ru_turgenev_fathers_and_sons.txt",
        "code": folder / "code.txt",
        "two-novels": folder / "two-novels.txt",
        "novels": folder / "novels",
        "wikipedia": corpora / "wikitext-103-raw" / "wiki.valid.raw",
    }


def settings_of(row):
    """Of a fixed recipe. Its `floor` is a share of the rate, and its `ema` a share of the run."""
    negatives = int(row["negatives"])
    return {
        "tokenizer": {
            "vocab_size": row["vocabulary"],
            "hard_vocab_limit": False,
            "algorithm": row["algorithm"],
        },
        "batch_size_per_gpu": row["rows"],
        "bptt": row["window"],
        "data": {"random_offset": True, "subword_dropout": row["subword"]},
        "model": {
            "embedding_size": row["embedding"],
            "layers": row["units"],
            "input_scale": row["input_scale"],
            "softmax": "sampled" if negatives else "full",
            "num_sampled": negatives or 1,
            "spelling_vectors": row["spelling"],
            "spelling_features": row["features"],
        },
        "dropout": {name: row[name] for name in ("input", "output", "weight", "word", "locked")},
        "optimizer": {
            "learning_rate": row["rate"],
            "weight_decay": row["decay"],
            "beta1": row["beta1"],
        },
        "schedule": {
            "kind": "polynomial",
            "hold_fraction": 0.4,
            "min_lr": float(row["rate"]) * float(row["floor"]),
        },
    }


def step_seconds(config, corpus):
    """A fixed part, the loop over time, the spelling vectors, the dense update, and the matrix products."""
    spec, layers = model_spec(config.model, len(corpus.counts)), len(config.model.layers)
    tokens = (config.global_batch_size or config.batch_size_per_gpu) * config.bptt
    dense = sum(spec.size(name) for name in spec.params if name not in spec.sparse)
    milliseconds = 1 + 1.5 * layers * tokens / 1024 + 1.5 * bool(config.model.spelling_vectors)
    products = tokens * spec.flops_per_token(corpus.counts) / 430e9
    return 1e-3 * milliseconds + 1.5e-9 * dense + products


def bits_per_byte(config, corpus, steps, validations):
    """The best of so many. It trains as a run does, but saves nothing."""
    replicas, weights = Replicas(["/CPU:0"]), None
    if config.load_model:
        weights = task_for(config, corpus, Replicas(["/CPU:0"])).starting_weights(
            model_folder(config.load_model)
        )
    learner, found = Learner(config, corpus, replicas, weights), []
    ends = {steps * (i + 1) // validations for i in range(validations)}

    def controls(step):
        return learning_rate(config, step, steps, learner.steps_per_epoch), False

    for step, given in enumerate(learner.feed(range(steps), controls), 1):
        learner.step(given)
        if step in ends:
            found.append(learner.task.validate(learner.models())["bits_per_byte"])
    learner.variables[0].free()
    return min(found)


def shared(text):
    return {"data_root": text, "dtype": "mixed_bfloat16", "eval.streams": 8}


def fixed(text, seconds, row):
    config = lm.load_config("lstm-sentencepiece", shared(text) | settings_of(row))
    config, corpus = resolve.corpus_for(config)
    steps = int(seconds / step_seconds(config, corpus))
    config = override(config, {"averaging.decay": 1 - 1 / max(2, float(row["ema"]) * steps)})
    return bits_per_byte(config, corpus, steps, int(row["validations"]))


def auto(text, seconds, changes):
    """Without a budget it is a real run, as only that finds its own end."""
    if not seconds:
        with tempfile.TemporaryDirectory() as logdir:
            config = lm.load_config("auto", shared(text) | changes | {"logdir": logdir})
            return lm.train(config)["best_bits_per_byte"]
    minutes = {"train_minutes": seconds / STEPS_SHARE / 60}
    config, corpus = resolve.corpus_for(lm.load_config("auto", shared(text) | minutes | changes))
    steps = int(seconds / step_seconds(config, corpus))
    if config.num_epochs:
        epoch = corpus.counts.sum() // config.global_batch_size // config.bptt
        steps = min(steps, int(config.num_epochs * epoch))
    return bits_per_byte(config, corpus, steps, max(1, round(steps / config.eval_steps)))


def kept(folder, train, *arguments):
    """Nothing while another process works on it. `auto` is trained again when its rules change."""
    rules = train is auto and Path(lm.__file__).with_name("recipe.py").read_text()
    path = folder / f"{digest([arguments, rules])}.json"
    try:
        with FileLock(path.with_suffix(".lock"), timeout=0):
            if not path.exists():
                path.write_text(json.dumps(train(*arguments)))
    except Timeout:
        return ""
    return f"{json.loads(path.read_text()):.4f}"


def main():
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--corpora", type=Path, required=True)
    parser.add_argument("--texts", help="only these, with commas between")
    parser.add_argument("--fixed", action="store_true", help="train the fixed recipes too")
    parser.add_argument("--source", help="a run or an export to fine-tune")
    args = parser.parse_args()
    logging.getLogger("lm").setLevel("ERROR")
    args.folder.mkdir(parents=True, exist_ok=True)
    paths = texts(args.corpora, args.folder)
    names = args.texts.split(",") if args.texts else paths
    if args.source:
        changes = [{}, *({"optimizer.learning_rate": x} for x in RATES)]
        for (name, seconds), change in itertools.product(FINE_TUNING, changes):
            if name in names:
                found = kept(
                    args.folder, auto, paths[name], seconds, change | {"load_model": args.source}
                )
                print(name, seconds, change or "auto", found, flush=True)
        return
    with Path(__file__).with_suffix(".csv").open() as file:
        table = [row for row in csv.DictReader(file) if row["text"] in names]
    print("| Text | Seconds | Fixed recipes | The best | `auto` |\n|---|---|---|---|---|")
    for (name, seconds), group in itertools.groupby(
        table, lambda x: (x["text"], int(x["seconds"]))
    ):
        found = [
            kept(args.folder, fixed, paths[name], seconds, row)
            if args.fixed
            else row["bits_per_byte"]
            for row in group
        ]
        ours = kept(args.folder, auto, paths[name], seconds, {})
        print(
            f"| {name} | {seconds} | {len(found)} | {min(filter(None, found))} | {ours} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
