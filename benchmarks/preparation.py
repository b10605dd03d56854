"""Preparing a corpus, against one bare pass that counts its words.

python -m benchmarks.preparation FOLDER
"""

import resource
import sys
import tempfile
from collections import Counter
from pathlib import Path

from benchmarks.common import OURS, result_of, seconds

folder = Path(sys.argv[1])


def count():
    counter = Counter()
    for path in folder.glob("*train*"):
        with path.open(encoding="utf-8") as lines:
            for line in lines:
                counter.update(line.split())


with tempfile.TemporaryDirectory() as work:
    words = [*OURS, "--mode=prepare", f"--data_root={folder}", f"--processed_data_folder={work}"]
    ours = seconds(lambda: print(result_of(*words)))
peak = resource.getrusage(resource.RUSAGE_CHILDREN).ru_maxrss / 2**20
print(f"Preparation: {ours:.1f} s, peak {peak:.2f} GiB", flush=True)
bare = seconds(count)
print(f"Counter pass: {bare:.1f} s; ratio {ours / bare:.2f}")
