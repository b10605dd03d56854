"""lstm-lm-check: do 1 to N GPUs compute the same model here, and how well do they scale?

Other flags go to each run, as in `lstm-lm-check --device=cpu --num_gpus=2 --batch_size_per_gpu=4`.
The text is random, with WikiText-103's vocabulary size, so nothing is downloaded.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from lm.cli.arguments import last_of_each
from lm.util.errors import EXIT_USER_ERROR, UserError

ROWS_PER_REPLICA, STEPS = 4, 10
TOLERANCES = {"float32": 1e-3, "mixed": 1e-2, "mixed_bfloat16": 1e-2}
NORM_SLACK = 5
COMMAND = [sys.executable, "-c", "import sys, lm.cli; sys.exit(lm.cli.main())", "--benchmark"]


def write_text(folder: Path, words: int, repeats: int = 15) -> None:
    """Every word once, and more drawn by Zipf's law."""
    random = np.random.default_rng(0)
    probs = 1 / np.arange(10, words + 10)
    ids = np.append(np.arange(words), random.choice(words, repeats * words, p=probs / probs.sum()))
    rows = np.array_split(random.permutation(ids), words // 4)
    lines = [" ".join(map(str, row)) for row in rows]
    valid = [" ".join(reversed(line.split())) for line in lines[:10]]
    for split, part in [("train", lines), ("valid", valid)]:
        (folder / f"{split}.txt").write_text("\n".join(part))


def _run(*flags: str) -> dict[str, Any]:
    done = subprocess.run([*COMMAND, *last_of_each(flags)], capture_output=True, text=True)
    if done.returncode:
        raise UserError(done.stderr.rpartition("Error: ")[2].strip())
    return json.loads(done.stdout.splitlines()[-1])


def _numerics(flags: list[str], most: int) -> bool:
    """Against float32 on one CPU, which does not use cuDNN, at one global batch. The loss
    alone would hardly notice a wrong sum of gradients in so few steps, but their norm does."""
    rows = ROWS_PER_REPLICA * most

    def outcome(replicas: int, dtype: str, *more: str) -> NDArray[np.float64]:
        batch = [f"--num_gpus={replicas}", f"--batch_size_per_gpu={rows // replicas}", "--bptt=16"]
        batch.append(f"--global_batch_size={rows}")
        steps = [f"--bench_steps={STEPS}", "--schedule.warmup_steps=0", "--loss_scale.initial=1024"]
        result = _run(*flags, *batch, *steps, f"--dtype={dtype}", *more)
        return np.array([result["loss"], result["grad_norm"]], np.float64)

    reference = outcome(1, "float32", "--device=cpu")
    passed = True
    print(f"Relative differences from one CPU in float32, after {STEPS} steps\n")
    print("| Replicas | dtype | Mean loss | Gradient norm | |\n|---|---|---|---|---|")
    for replicas, dtype in dict.fromkeys([(1, "float32"), *((most, d) for d in TOLERANCES)]):
        loss, norm = abs(outcome(replicas, dtype) / reference - 1)
        close = bool(loss <= TOLERANCES[dtype] and norm <= NORM_SLACK * TOLERANCES[dtype])
        passed &= close
        verdict = "ok" if close else "FAILED"
        print(f"| {replicas} | {dtype} | {loss:.1e} | {norm:.1e} | {verdict} |", flush=True)
    return passed


def _scaling(flags: list[str], most: int) -> None:
    print(
        "\n| Replicas | Tokens/s | Speed-up | TFLOP/s | Data wait | Peak GiB |\n|---|---|---|---|---|---|"
    )
    single = 0.0
    for replicas in range(1, most + 1):
        result = _run("--bench_steps=60", *flags, f"--num_gpus={replicas}")
        speed = result["tokens_per_second"]
        single = single or speed
        print(
            f"| {replicas} | {speed:,.0f} | {speed / single:.2f} | {result['flops_per_second'] / 1e12:.2f} | "
            f"{result['data_wait_share']:.0%} | {result.get('peak_gpu_gib', result['peak_rss_gib']):.1f} |",
            flush=True,
        )


def main(argv: list[str] | None = None) -> int:
    parser = argparse.ArgumentParser(prog="lstm-lm-check", description=__doc__, allow_abbrev=False)
    parser.add_argument("--num_gpus", type=int, help="the most replicas; by default, every GPU")
    parser.add_argument("--words", type=int, default=267_733, help="size of the random vocabulary")
    args, given = parser.parse_known_args(argv)
    with tempfile.TemporaryDirectory() as text, tempfile.TemporaryDirectory() as prepared:
        write_text(Path(text), args.words)
        flags = ["--config_file=lstm-wkt103-mixed", f"--data_root={text}", "--device=gpu"]
        # Each replica keeps its rows, so the batch grows with their number.
        flags += [f"--processed_data_folder={prepared}", "--global_batch_size=None", *given]
        try:
            most = (
                args.num_gpus
                or _run(*flags, "--bench_steps=1", "--batch_size_per_gpu=1")["replicas"]
            )
            passed = _numerics(flags, most)
            _scaling(flags, most)
        except UserError as error:
            print(f"Error: {error}", file=sys.stderr)
            return EXIT_USER_ERROR
    return 0 if passed else 1
