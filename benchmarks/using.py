"""Scoring speed and n-best rescoring with a WikiText run, on its validation sentences.

    python -m benchmarks.using RUN

The n-best lists are synthetic: a true sentence and nine copies, each with one word replaced,
dropped, inserted or swapped with its neighbour. All have the same acoustic score.
"""

import sys

import numpy as np

import lm
from benchmarks.common import seconds
from lm.batches.segments import segments_of
from lm.config.groups import Score
from lm.inference import rescoring
from lm.runs.folder import RunFolder

model, corpus = lm.load(sys.argv[1]), RunFolder(sys.argv[1]).corpus
text = model.decode(corpus.ids("valid").tolist())
sentences = [
    f"{part} ." for line in text.splitlines() for part in line.removesuffix(" .").split(" . ")
]
sentences = [
    sentence for sentence in sentences if 5 <= len(sentence.split()) <= 25 and "=" not in sentence
]

ids = np.array(model.encode("\n".join(sentences[:2000]) + "\n"))
streams = segments_of(ids, model.config, model.eos_id)
both = [
    lambda: model.score(sentences[:2000]),
    lambda: model._engine.score(ids, streams, False),
]
scoring, evaluation = [seconds(run) for _ in range(2) for run in both][2:]
print(f"Scoring {len(ids) / scoring:,.0f} tokens/s: {evaluation / scoring:.0%} of evaluation's")

random = np.random.default_rng(0)
words = text.split()


def corrupted(sentence):
    old = sentence.split()
    while True:
        i, other = random.integers(len(old) - 1), words[random.integers(len(words))]
        edits = [
            [other, old[i + 1]],
            [old[i + 1]],
            [other, old[i], old[i + 1]],
            [old[i + 1], old[i]],
        ]
        if (new := old[:i] + edits[random.integers(4)] + old[i + 2 :]) != old:
            return " ".join(new)


truths = sentences[:500]
lists = [
    [*(corrupted(truth) for _ in range(9)), truth] for truth in truths
]  # A tie goes to the first.
hypotheses = [
    {"id": i, "text": text, "acoustic_score": 0} for i, each in enumerate(lists) for text in each
]
for bonus in (0, 4):
    chosen = rescoring.best(model, hypotheses, Score(length_bonus=bonus))
    share = np.mean([choice["text"] == truth for choice, truth in zip(chosen, truths, strict=True)])
    print(
        f"length_bonus={bonus}: the true sentence in {share:.1%} of {len(truths)} lists; chance is 10%"
    )
