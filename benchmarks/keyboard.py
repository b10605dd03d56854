"""A keyboard's suggestions: the time that a keystroke takes, and what a word trigram would save.

    python -m benchmarks.keyboard RUN [--trigram]

RUN has an export with `onnx` and `onnx_int8`. Both measures are on its test split.
"""

import bisect
import re
import sys
import time
from pathlib import Path
from types import SimpleNamespace

import numpy as np

import lm
from lm.data.corpus.prepare import prepare
from lm.inference import complete
from lm.inference.complete import keystroke_savings
from lm.runs.folder import RunFolder

K, TIMED_CHARACTERS, DISCOUNT = 3, 20_000, 0.75
TOKEN = re.compile(rf"{complete.WORD.pattern}|\S|\n")


class Trigram:
    """Interpolated Kneser-Ney, over words and marks. Only the words are suggested."""

    engine = SimpleNamespace(forward=list)

    def __init__(self, text):
        tokens = TOKEN.findall(f"\n\n{text}")
        self.tokens = sorted(set(tokens))
        self.index = {token: i for i, token in enumerate(self.tokens)}
        self.is_word = np.array([bool(complete.WORD.match(x)) for x in self.tokens])
        ids, size = np.array([self.index[x] for x in tokens]), len(self.tokens) + 1
        triples = np.unique((ids[:-2] * size + ids[1:-1]) * size + ids[2:], return_counts=True)
        pairs = np.unique(triples[0] % size**2, return_counts=True)
        self.size, self.orders = size, (pairs, triples)
        self.unigram = np.bincount(pairs[0] % size, minlength=size - 1) / len(pairs[0])

    def search(self, _context, line, end, k, _blocked):
        start = complete.unfinished(text := line[max(0, end - 200) : end])
        u, v = (
            self.index.get(x, self.size - 1)
            for x in TOKEN.findall(f"\n\n{text.removesuffix(start)}")[-2:]
        )
        low, high = (bisect.bisect_left(self.tokens, start + x) for x in ("", "\U0010ffff"))
        probs = self.unigram[low:high].copy()
        for (keys, counts), history in zip(self.orders, (v, u * self.size + v), strict=True):
            first, a, b, last = np.searchsorted(
                keys, history * self.size + np.array([0, low, high, self.size])
            )
            if total := counts[first:last].sum():
                probs *= DISCOUNT * (last - first) / total
                probs[keys[a:b] % self.size - low] += (counts[a:b] - DISCOUNT) / total
        probs *= self.is_word[low:high]
        best = np.argpartition(probs, -k)[-k:] if len(probs) > k else range(len(probs))
        yield from ()
        return [lm.Completion(self.tokens[low + x], probs[x]) for x in best]


def milliseconds(model, lines):
    """Of each call that the typist of `keystrokes` causes."""
    times = []
    for line in lines:
        for match in complete.WORD.finditer(line):
            for end in range(*match.span()):
                start = time.perf_counter()
                found = model.complete(line[:end], K)
                times.append(1000 * (time.perf_counter() - start))
                if match[0] in (each.word for each in found):
                    break
    return times


def main(run, trigram=None):
    folder = RunFolder(run)
    corpus = folder.corpus
    test = corpus.tokenizer.decode(corpus.ids("test").tolist())
    if trigram:
        whole = prepare(folder.config)  # A run keeps only the start of the training text.
        model = Trigram(whole.tokenizer.decode(whole.ids("train").tolist()))
        print("A word trigram:", keystroke_savings(model, test.split("\n"), K, 1))
        return
    for int8 in (False, True):
        model = lm.load(Path(run, "export"), int8=int8)
        times = milliseconds(model, test[:TIMED_CHARACTERS].split("\n"))
        print(
            f"int8={int8}: {len(times)} keystrokes; ms at 50%, 95%, 99%:",
            np.percentile(times, [50, 95, 99]).round(2),
        )


if __name__ == "__main__":
    main(*sys.argv[1:])
