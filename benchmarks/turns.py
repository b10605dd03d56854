"""Compare processes by letting them take short turns, since a shared machine's speed drifts.

Each warms up, and then runs one turn for each line on its stdin while the others sleep.
"""

import json
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack

from benchmarks.common import peak_gib, product_rate

TURN_SECONDS = 1.5
WARM_TURNS = 2


def serve(step, facts=dict):
    """In a contestant. `step()` returns the number of tokens that it dealt with."""

    def turn():
        start, tokens = time.perf_counter(), 0
        while (taken := time.perf_counter() - start) < TURN_SECONDS:
            tokens += step()
        return {"tokens_per_second": tokens / taken, "peak_rss_gib": peak_gib(), **facts()}

    for _ in range(WARM_TURNS):
        turn()
    print("{}", flush=True)
    for _ in sys.stdin:
        print(json.dumps(turn()), flush=True)


def _answer(process):
    return json.loads(process.stdout.readline() or sys.exit(f"{process.args} failed."))


def _turn(process):
    time.sleep(0.2)  # The last contestant's threads spin for a moment before they sleep.
    print(file=process.stdin, flush=True)
    return _answer(process)


def race(contestants, rounds):
    """`contestants` are the arguments of `python -m`. For each: its last turn's facts, its median
    `tokens_per_second`, its median `share` of the product `rate` in tokens for each FLOP, and
    `lead`, the quartiles of the first contestant's speed over its own in the same round."""
    with ExitStack() as stack:
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "text": True}
        processes = [
            stack.enter_context(subprocess.Popen([sys.executable, "-m", *words], **pipes))
            for words in contestants
        ]
        for process in processes:
            _answer(process)
        table = [(product_rate(3), list(map(_turn, processes))) for _ in range(rounds)]
    rates = [rate for rate, _ in table]
    speeds = [[row[i]["tokens_per_second"] for _, row in table] for i in range(len(contestants))]
    return [
        last
        | {
            "tokens_per_second": statistics.median(own),
            "rate": statistics.median(rates),
            "share": statistics.median(a / b for a, b in zip(own, rates, strict=True)),
            "lead": statistics.quantiles(a / b for a, b in zip(speeds[0], own, strict=True)),
        }
        for last, own in zip(table[-1][1], speeds, strict=True)
    ]


def spread(quartiles):
    low, median, high = quartiles
    return f"{median:.2f} ({low:.2f}-{high:.2f})"
