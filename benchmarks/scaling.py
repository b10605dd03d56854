"""How the step of lstm-wkt103-mixed (batch 32, float32, CPU) changes with one thing at a time."""

import argparse
import statistics
import sys
import tempfile
from pathlib import Path

from benchmarks.common import OURS, result_of
from benchmarks.turns import race, spread
from lm.training.check import write_text

CONFIG = "lstm-wkt103-mixed"
SETTINGS = ["--batch_size_per_gpu=32", "--dtype=float32", "--device=cpu"]


def _against_standard(changes, corpus, rounds):
    standard = ["benchmarks.ours", "train", CONFIG, *SETTINGS, corpus]
    changed, plain = race([standard + changes, standard], rounds)
    return f"{spread(plain['lead'])} of the speed, in {changed['peak_rss_gib']:.1f} GiB"


def vocabulary(corpus, rounds):
    """Ten times the vocabulary"""
    with tempfile.TemporaryDirectory() as text, tempfile.TemporaryDirectory() as ids:
        write_text(Path(text), 2_677_348, repeats=3)
        changes = [f"--data_root={text}", f"--processed_data_folder={ids}"]
        return _against_standard(changes, corpus, rounds)


def layer_norm(corpus, rounds):
    """OpenSeq2Seq's layer-norm cell and dropout"""
    dropout = ["--dropout.candidate=0.3", "--dropout.table=0.2", "--dropout.locked=false"]
    return _against_standard(["--model.cell=layer_norm", *dropout], corpus, rounds)


def horovod(corpus, rounds):
    """Two Horovod ranks with a core each, against one rank on one core"""
    launcher = [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np"]
    pinned = ["sh", "-c", 'exec taskset -c "$HOROVOD_LOCAL_RANK" "$@"', "sh"]
    job = [*OURS, f"--config_file={CONFIG}", *SETTINGS, corpus, "--use_horovod"]
    job += ["--benchmark", "--bench_steps=5", "--bench_start=2"]

    def speed(ranks):
        return result_of(*launcher, ranks, *pinned, *job)["tokens_per_second"]

    # Whole runs take turns here, since a waiting rank does not sleep.
    ratios = [speed(2) / speed(1) for _ in range(max(1, rounds // 3))]
    return f"{statistics.median(ratios):.2f} times the speed ({min(ratios):.2f}-{max(ratios):.2f})"


def main():
    cases = {case.__name__: case for case in (vocabulary, layer_norm, horovod)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext103", default="wikitext-103", help="its data_root")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    for case in map(cases.get, args.cases):
        print(f"{case.__doc__}: {case(f'--data_root={args.wikitext103}', args.rounds)}", flush=True)


if __name__ == "__main__":
    main()
