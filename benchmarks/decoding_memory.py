"""`decode_ctc`'s peak memory and time, for one utterance of 3,000 frames and one of 30,000.

    python -m benchmarks.decoding_memory EXPORT TEXT

The frames spell TEXT, a letter and a blank in turns, with noise. The memory is what Python and NumPy
allocate during the call. It fails if ten times the frames take more than 12 times the memory.
"""

import re
import sys
import tracemalloc
from functools import partial
from pathlib import Path

import numpy as np

import lm
from benchmarks.common import seconds

LABELS = ["", *" abcdefghijklmnopqrstuvwxyz'"]
SHORT, LONG, MOST_RATIO = 3_000, 30_000, 12


def logits_of(text, frames):
    letters = " ".join(re.findall("[a-z']+", text.lower()))
    path = np.resize([x for letter in letters[:frames] for x in (LABELS.index(letter), 0)], frames)
    logits = np.random.default_rng(0).normal(0, 1.5, (frames, len(LABELS)))
    logits[np.arange(frames), path] += 8
    return logits


def main(export, text_file):
    model, text = lm.load(export), Path(text_file).read_text(encoding="utf-8")
    model.decode_ctc(logits_of(text, 100), LABELS)  # What is loaded once is not counted.
    peaks = {}
    for frames in (SHORT, LONG):
        decode = partial(model.decode_ctc, logits_of(text, frames), LABELS)
        time = seconds(decode)
        tracemalloc.start()
        decode()
        peaks[frames] = tracemalloc.get_traced_memory()[1]
        tracemalloc.stop()
        print(f"| {frames:,} frames | {peaks[frames] / 2**20:.1f} MiB | {time:.1f} s |")
    ratio = peaks[LONG] / peaks[SHORT]
    print(f"{ratio:.1f} times the memory")
    if ratio > MOST_RATIO:
        sys.exit(f"That is more than {MOST_RATIO} times.")


if __name__ == "__main__":
    main(*sys.argv[1:])
