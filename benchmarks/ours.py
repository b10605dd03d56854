"""lstm-lm as a contestant (see `turns`): training steps, or exact evaluation of an untrained model.

python -m benchmarks.ours train|eval CONFIG [--key=value ...]
"""

import sys

import psutil

from benchmarks.common import config_of, peak_gib
from benchmarks.turns import TURN_SECONDS, serve
from lm.data.corpus.prepare import prepare
from lm.evaluation.perplexity import Evaluator, split_text
from lm.model.spec import initial_params, model_spec
from lm.parallel.start import start
from lm.training.learner import Learner
from lm.util.framework import tf


def train(config, corpus, replicas):
    learner = Learner(config, corpus, replicas)
    inputs = learner.feed(range(10**9), lambda _: (1e-3, False))

    def step():
        learner.step(given := next(inputs))
        return given.shape * learner.global_batch

    seconds = 0 if replicas.processes > 1 else TURN_SECONDS  # Ranks must take equally many steps.
    serve(step, seconds=seconds)


def evaluate(config, corpus, replicas):
    spec = model_spec(config.model, len(corpus.counts))
    weights = {k: tf.constant(v) for k, v in initial_params(spec, corpus.counts, 0).items()}
    evaluator = Evaluator(config, spec, corpus.tokenizer.eos, replicas)
    text = split_text(corpus, "valid", config)
    loaded = psutil.Process().memory_info().rss / 2**30
    serve(
        lambda: evaluator.evaluate([weights], text)["tokens"],
        lambda: {"beyond_model_gib": peak_gib() - loaded},
    )


def main(mode, name, *flags):
    config = config_of(name, flags)
    with start(config) as replicas:
        {"train": train, "eval": evaluate}[mode](config, prepare(config), replicas)


if __name__ == "__main__":
    main(*sys.argv[1:])
