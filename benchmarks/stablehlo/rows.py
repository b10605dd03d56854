"""How many rows a GPU needs: the speed of an exported run's model under cuDNN, by the rows of a step.
The PyTorch peer takes the steps, as it runs where TensorFlow does not.

    python -m benchmarks.stablehlo.rows FOLDER [--rows 32 64 128]
"""

import argparse

import torch

from benchmarks import peer
from benchmarks.common import seconds
from benchmarks.numpy_batches import BatchBuilder
from benchmarks.stablehlo.bundle import Bundle

STEPS, ROUNDS = 10, 5


def tokens_per_second(bundle, rows):
    config = bundle.config.model_copy(
        update={"batch_size_per_gpu": rows, "global_batch_size": None}
    )
    own = bundle.builder
    batches = BatchBuilder(config, own.layout, own.ids, bundle.corpus.counts, own.eos, 1)
    step = peer.stepper("train", config, batches, "cuda", STEPS)

    def steps():
        tokens = sum(step() for _ in range(STEPS))
        torch.cuda.synchronize()
        return tokens

    return steps() / seconds(steps, ROUNDS)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder")
    parser.add_argument("--rows", type=int, nargs="+", default=[16, 32, 64, 128, 224, 448])
    args = parser.parse_args()
    bundle = Bundle(args.folder)
    print(f"| Rows | Tokens/s on {torch.cuda.get_device_name()} |\n|---|---|")
    for rows in args.rows:
        print(f"| {rows} | {tokens_per_second(bundle, rows):,.0f} |", flush=True)


if __name__ == "__main__":
    main()
