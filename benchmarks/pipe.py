"""A warm export's time to answer a line on an open pipe, and its speed on a file and on a fast pipe.

python -m benchmarks.pipe EXPORT [--against=CHECKOUT]

The text is the sentences of Python's reference manual, unless --text names a file. The other checkout must be
able to open the export.
"""

import argparse
import itertools
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from pydoc_data.topics import topics

from benchmarks.common import OURS
from benchmarks.turns import spread

WARM_LINES = 10


def sentences():
    found = " ".join(" ".join(topics.values()).split()).split(". ")
    return [f"{x}." for x in found if 5 <= len(x.split()) <= 25]


def milliseconds_to_answer(command, lines):
    times = []
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "encoding": "utf-8"}
    with subprocess.Popen(command, **pipes) as process:
        for line in lines:
            start = time.perf_counter()
            print(line, file=process.stdin, flush=True)
            if not process.stdout.readline():
                sys.exit(f"{command} failed.")
            times.append(1000 * (time.perf_counter() - start))
    return times[WARM_LINES:]


def seconds_to_score(command, count, **options):
    """Of the whole command, its start included."""
    start = time.perf_counter()
    done = subprocess.run(command, capture_output=True, **options)
    if done.returncode or done.stdout.count(b"\n") != count:
        sys.exit(f"{command} did not score each line. {done.stderr.decode()}")
    return time.perf_counter() - start


def race(command, lines, rounds, against):
    """The seconds of each way to score the lines, by round."""
    with tempfile.NamedTemporaryFile(suffix=".txt") as file:
        file.write(text := "".join(f"{x}\n" for x in lines).encode())
        file.flush()
        from_file = [*command, f"--input={file.name}"]
        ways = {"a file": (from_file, {}), "a fast pipe": (command, {"input": text})}
        if against:
            ways[f"a file in {against}"] = from_file, {"cwd": against}
        times = {name: [] for name in ways}
        for number in range(rounds):
            for name in list(ways)[:: -1 if number % 2 else 1]:
                words, options = ways[name]
                times[name].append(seconds_to_score(words, len(lines), **options))
    return times


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("export", type=Path)
    parser.add_argument("--against", help="another checkout")
    parser.add_argument("--text", type=Path)
    parser.add_argument("--answers", type=int, default=200)
    parser.add_argument("--lines", type=int, default=20_000, help="in the file")
    parser.add_argument("--rounds", type=int, default=5)
    given = parser.parse_args()
    text = given.text.read_text("utf-8").splitlines() if given.text else sentences()
    model = [*OURS, f"--logdir={given.export.resolve()}"]

    asked = list(itertools.islice(itertools.cycle(text), WARM_LINES + given.answers))
    for mode in ("score", "complete"):
        times = milliseconds_to_answer([*model, f"--mode={mode}"], asked)
        print(
            f"{mode} on an open pipe: median {statistics.median(times):.1f} ms, 95th percentile "
            f"{statistics.quantiles(times, n=20, method='inclusive')[-1]:.1f}, most {max(times):.1f}"
        )

    # An export pays once for a prefix that lines share, so each round of the text begins otherwise.
    rotated = (
        " ".join(words[turn % len(words) :] + words[: turn % len(words)])
        for turn in itertools.count()
        for words in filter(None, map(str.split, text))
    )
    lines = list(itertools.islice(rotated, given.lines))
    times = race([*model, "--mode=score"], lines, given.rounds, given.against)
    ours = times.pop("a file")
    print(f"A file: {len(lines) / statistics.median(ours):,.0f} lines/s")
    for name, theirs in times.items():
        ratios = [other / own for own, other in zip(ours, theirs, strict=True)]
        quartiles = statistics.quantiles(ratios, method="inclusive")
        print(f"Its speed over that of {name}: {spread(quartiles)}")


if __name__ == "__main__":
    main()
