"""Scoring speed with a WikiText run, on its validation sentences.

python -m benchmarks.using RUN
"""

import sys

import numpy as np

import lm
from benchmarks.common import seconds
from lm.evaluation.segments import segments_of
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
