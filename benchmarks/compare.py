"""Run lstm-lm and the PyTorch peer in turn on the CPU in float32, and print the median ratios."""

import argparse
import sys

from benchmarks.common import OURS, flags, in_turn, product_rate

LARGE = {"batch_size_per_gpu": 32, "dtype": "float32"}
# name: (config, corpus, steps, settings). Half of the steps are timed.
CASES = {
    "wkt103-sampled": ("lstm-wkt103-mixed", "wikitext103", 6, LARGE),
    "wkt103-adaptive": (
        "lstm-wkt103-mixed",
        "wikitext103",
        6,
        LARGE | {"model.softmax": "adaptive"},
    ),
    "wkt2-cpu": ("lstm-wkt2-cpu", "wikitext2", 200, {}),
    "wkt2-awd": (
        "lstm-wkt2-fp32",
        "wikitext2",
        4,
        {"batch_size_per_gpu": 20, "data.varied_windows": False},
    ),
    "wkt103-eval": ("lstm-wkt103-mixed", "wikitext103", 8, {"batch_size_per_gpu": 16, "bptt": 64}),
}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext103", default="wikitext-103", help="its data_root")
    parser.add_argument("--wikitext2", default="wikitext-2", help="its data_root")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    args = parser.parse_args()
    print("| Case | Tokens/s | PyTorch | Ratio | Peak GiB | PyTorch | Share of the product rate |")
    print("|---" * 7 + "|")
    for case in args.cases:
        config, corpus, steps, settings = CASES[case]
        given = flags(settings | {"data_root": getattr(args, corpus), "device": "cpu"})
        mode = "eval" if case.endswith("eval") else "train"
        peer = [sys.executable, "-m", "benchmarks.peer", mode, config, steps, *given]
        own = [*OURS, f"--config_file={config}", "--benchmark", f"--bench_steps={steps}", *given]
        if mode == "eval":
            own = [sys.executable, "-m", "benchmarks.evaluation", config, 8192, *given]
        rate = product_rate()
        ours, theirs = in_turn([own, peer], args.rounds)
        if mode == "eval":
            last = f"({ours['beyond_model_gib']:.2f} GiB beyond the model)"
        else:
            last = f"{ours['flops_per_second'] / rate:.0%} of {rate / 1e9:.0f} GFLOP/s"
        print(
            f"| {case} | {ours['tokens_per_second']:,.0f} | {theirs['tokens_per_second']:,.0f} | "
            f"{ours['ratio']:.2f} | {ours['peak_rss_gib']:.1f} | {theirs['peak_rss_gib']:.1f} | {last} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
