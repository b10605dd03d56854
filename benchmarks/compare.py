"""Race lstm-lm and the PyTorch peer on the CPU, and print the median ratios."""

import argparse
import subprocess
import sys

from benchmarks.common import flags
from benchmarks.turns import module, race, spread

LARGE = {"global_batch_size": 32, "batch_size_per_gpu": 32, "dtype": "float32"}
# The peer has none of these, so we go without them too.
PLAIN = {"averaging.kind": "none", "optimizer.weight_decay": 0, "data.varied_windows": False}
PLAIN |= {"model.spelling_vectors": 0}
PLAIN |= {f"dropout.{name}": 0 for name in ("word", "activation_penalty", "temporal_penalty")}
# The peer reads 16 x 64 tokens at a time. We read the same streams, as `--mode=eval` would.
EVAL = {"global_batch_size": 16, "bptt": 64, "data.max_valid_tokens": 4096}
BFLOAT16 = {"dtype": "mixed_bfloat16"}
CASES = {
    "wkt103-sampled": ("train", "lstm-wkt103-mixed", LARGE),
    "wkt103-bfloat16": ("train", "lstm-wkt103-mixed", LARGE | BFLOAT16),
    "wkt103-adaptive": ("train", "lstm-wkt103-mixed", LARGE | {"model.softmax": "adaptive"}),
    "wkt2-cpu": ("train", "lstm-wkt2-cpu", PLAIN),
    "wkt2-cpu-bfloat16": ("train", "lstm-wkt2-cpu", PLAIN | BFLOAT16),
    "wkt2-awd": ("train", "lstm-wkt2-fp32", PLAIN | {"batch_size_per_gpu": 20}),
    "wkt103-eval": ("eval", "lstm-wkt103-mixed", EVAL),
}
HEADER = "| Case | Tokens/s | Against PyTorch | Peak GiB beyond the framework, of each | |"


def imported_gib(framework):
    """What a process holds that has done nothing but import it."""
    code = f"import {framework}; from benchmarks.common import peak_gib; print(peak_gib())"
    return float(subprocess.check_output([sys.executable, "-c", code], stderr=subprocess.DEVNULL))


def against_pytorch(given, rounds, frameworks):
    """Our other contestant differs in one thing: float32 for bfloat16, or else no C++ kernels."""
    ours = module("benchmarks.ours", *given)
    contestants = [[ours], [module("benchmarks.peer", *given)]]
    if given[0] == "eval":
        first, peer = race(contestants, rounds)
        last = f"{first['beyond_model_gib']:.2f} GiB beyond the model"
    else:
        change = "--dtype=float32" if flags(BFLOAT16)[0] in given else "--use_cpp_kernels=false"
        first, peer, other = race([*contestants, [[*ours, change]]], rounds)
        last = f"{spread(other['lead'])} against {change}"
    peaks = (
        f"{x['peak_rss_gib'] - own:.2f}" for x, own in zip((first, peer), frameworks, strict=True)
    )
    return (
        f"{first['tokens_per_second']:,.0f} | {spread(peer['lead'])} | {', '.join(peaks)} | {last}"
    )


def against_checkout(folder, given, rounds):
    command = module("benchmarks.ours", *given)
    ours, theirs = race([[command], [["env", "-C", folder, *command]]], rounds)
    peaks = f"{ours['peak_rss_gib']:.2f} GiB against {theirs['peak_rss_gib']:.2f}"
    return (
        f"{ours['tokens_per_second']:,.0f} tokens/s, {spread(theirs['lead'])} of its speed, {peaks}"
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--wikitext103", default="wikitext-103", help="its data_root")
    parser.add_argument("--wikitext2", default="wikitext-2", help="its data_root")
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--against", help="race another checkout of lstm-lm in place of PyTorch")
    args, changes = parser.parse_known_args()  # Other flags are settings, for every contestant.
    if not args.against:
        frameworks = imported_gib("tensorflow"), imported_gib("torch")
        print(
            "TensorFlow takes {:.2f} GiB once imported, and PyTorch {:.2f}.\n".format(*frameworks)
        )
        print(f"{HEADER}\n{'|---' * 5}|")
    for case in args.cases:
        mode, config, settings = CASES[case]
        data_root = args.wikitext103 if "103" in case else args.wikitext2
        given = [
            mode,
            config,
            *flags(settings | {"data_root": data_root, "device": "cpu"}),
            *changes,
        ]
        if args.against:
            print(f"{case}: {against_checkout(args.against, given, args.rounds)}", flush=True)
        else:
            print(f"| {case} | {against_pytorch(given, args.rounds, frameworks)} |", flush=True)


if __name__ == "__main__":
    main()
