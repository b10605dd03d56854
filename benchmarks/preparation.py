"""Prepare a corpus, against one bare pass that counts its words; then the same text several times
over; and time a training run's start on it."""

import argparse
import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import OURS, result_of, seconds


def count(path):
    counter = Counter()
    with path.open(encoding="utf-8") as lines:
        for line in lines:
            counter.update(line.split())


def prepare(folder, copies, work):
    """Returns the seconds taken, and the flags that name the prepared corpus."""
    source = work / "text"
    source.mkdir()
    (source / "valid.txt").symlink_to(folder / "wiki.valid.tokens")
    for copy in range(copies):
        (source / f"train-{copy}.txt").symlink_to(folder / "wiki.train.tokens")
    corpus, sizes = [f"--data_root={source}", f"--processed_data_folder={work}/ids"], {}
    taken = seconds(lambda: sizes.update(result_of(*OURS, "--mode=prepare", *corpus)))
    peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
    print(f"{sizes}: {taken:.1f} s, peak so far {peak:.2f} GiB", flush=True)
    return taken, corpus


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "folder", type=Path, help="it holds wiki.train.tokens and wiki.valid.tokens"
    )
    parser.add_argument("--copies", type=int, default=10)
    args = parser.parse_args()
    folder = args.folder.resolve()
    with tempfile.TemporaryDirectory() as small, tempfile.TemporaryDirectory() as large:
        once, _ = prepare(folder, 1, Path(small))
        bare = seconds(lambda: count(folder / "wiki.train.tokens"))
        print(f"Counter pass: {bare:.1f} s; ratio {once / bare:.2f}", flush=True)
        many, corpus = prepare(folder, args.copies, Path(large))
        print(f"{args.copies} times the text takes {many / once:.1f} times as long", flush=True)
        importing = seconds(
            lambda: result_of(
                sys.executable, "-c", "import lm.util.framework as f; f.load(); print({})"
            )
        )
        one_step = ["--config_file=lstm-wkt103-mixed", "--benchmark", "--bench_steps=1"]
        one_step += ["--dtype=float32", "--global_batch_size=1"]
        started = seconds(lambda: result_of(*OURS, *one_step, *corpus))
        print(f"Importing TensorFlow: {importing:.1f} s; a whole run of one step: {started:.1f} s")


if __name__ == "__main__":
    main()
