"""What the benchmarks share."""

import json
import resource
import statistics
import subprocess
import sys
import time

import numpy as np

OURS = [sys.executable, "run.py"]


def result_of(*words):
    """The JSON on a command's last line of output."""
    done = subprocess.run([str(word) for word in words], capture_output=True, text=True)
    if done.returncode:
        sys.exit(done.stderr)
    line = [line for line in done.stdout.splitlines() if line.endswith("}")][-1]
    return json.loads(line[line.index("{") :])


def flags(settings):
    return [f"--{key}={value}" for key, value in settings.items()]


def seconds(function, repeats=1):
    """The median of `repeats` calls."""
    times = []
    for _ in range(repeats):
        start = time.perf_counter()
        function()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def product_rate():
    """FLOP/s of a large float32 matrix product in NumPy: the machine's practical limit."""
    a, b = np.ones((3072, 1024), np.float32), np.ones((1024, 4096), np.float32)
    return 2 * 3072 * 1024 * 4096 / seconds(lambda: a @ b, 7)


def peak_gib():
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss / 2**20


def in_turn(commands, rounds):
    """Run each command once a round, since a shared machine's speed drifts. Returns each one's
    median result, with `ratio`: the median of its speed over the last command's in the same round."""
    results = [[result_of(*words) for words in commands] for _ in range(rounds)]
    for row in results:
        for result in row:
            result["ratio"] = result["tokens_per_second"] / row[-1]["tokens_per_second"]
    return [
        {key: statistics.median(result[key] for result in column) for key in column[0]}
        for column in zip(*results, strict=True)
    ]
