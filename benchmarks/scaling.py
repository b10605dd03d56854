"""How the step of lstm-wkt103-mixed (batch 32, float32, CPU) changes with one thing at a time."""

import argparse
import statistics
import tempfile
from pathlib import Path

from benchmarks.turns import module, race, spread
from lm.cli.check import write_text

STEP = module("benchmarks.ours", "train", "lstm-wkt103-mixed", "--batch_size_per_gpu=32")
STEP += ["--global_batch_size=None", "--dtype=float32", "--device=cpu"]


def _against_standard(changes, corpus, rounds):
    changed, plain = race([[[*STEP, corpus, *changes]], [[*STEP, corpus]]], rounds)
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

    def rank(core, *variables):
        return ["env", *variables, "taskset", "-c", str(core), *STEP, corpus, "--use_horovod=True"]

    # Started as by srun, over Gloo: horovodrun would not pass on their stdin.
    job = ["SLURM_STEP_ID=0", "SLURM_NTASKS=2"]
    pair = [rank(i, *job, f"SLURM_PROCID={i}", f"SLURM_LOCALID={i}") for i in (0, 1)]
    speeds = [result["speeds"] for result in race([pair, [rank(0)], [rank(1)]], rounds)]
    ratios = [both / statistics.mean(alone) for both, *alone in zip(*speeds, strict=True)]
    return f"{spread(statistics.quantiles(ratios))} times the speed"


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
