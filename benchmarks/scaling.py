"""How the step of lstm-wkt103-mixed (batch 32, float32, CPU) changes with one thing at a time."""

import argparse
import sys
import tempfile
from pathlib import Path

from benchmarks.common import OURS, in_turn
from lm.training.check import write_text

STEP = [
    *OURS,
    "--config_file=lstm-wkt103-mixed",
    "--benchmark",
    "--bench_steps=5",
    "--bench_start=2",
]
STEP += ["--batch_size_per_gpu=32", "--dtype=float32", "--device=cpu"]


def vocabulary(data_root, work):
    """Ten times the vocabulary, against the corpus given."""
    write_text(work, 2_677_348, repeats=3)
    return [
        [*STEP, f"--data_root={work}", f"--processed_data_folder={work}/ids"],
        [*STEP, f"--data_root={data_root}"],
    ]


def layer_norm(data_root, _work):
    """OpenSeq2Seq's cell and dropout, against the standard LSTM."""
    standard = [*STEP, f"--data_root={data_root}"]
    old = [
        "--model.cell=layer_norm",
        "--dropout.candidate=0.3",
        "--dropout.table=0.2",
        "--dropout.locked=false",
    ]
    return [standard + old, standard]


def horovod(data_root, _work):
    """Two ranks with a core each, against one rank on one core."""
    pinned = ["sh", "-c", 'exec taskset -c "$HOROVOD_LOCAL_RANK" "$@"', "sh"]
    words = [*pinned, *STEP, f"--data_root={data_root}", "--use_horovod", "--bench_steps=4"]
    return [
        [Path(sys.executable).with_name("horovodrun"), "--gloo", "-np", size, *words]
        for size in (2, 1)
    ]


def main():
    cases = {case.__name__: case for case in (vocabulary, layer_norm, horovod)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext103", default="wikitext-103", help="its data_root")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=cases, default=cases)
    args = parser.parse_args()
    for name in args.cases:
        with tempfile.TemporaryDirectory() as work:
            changed, plain = in_turn(cases[name](args.wikitext103, Path(work)), args.rounds)
        print(
            f"{cases[name].__doc__} {changed['tokens_per_second']:,.0f} and {plain['tokens_per_second']:,.0f} "
            f"tokens/s, ratio {changed['ratio']:.2f}; peak {changed['peak_rss_gib']:.1f} GiB",
            flush=True,
        )


if __name__ == "__main__":
    main()
