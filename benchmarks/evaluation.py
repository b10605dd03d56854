"""Time our exact evaluation of an untrained model, and measure its memory beyond the model's.

python -m benchmarks.evaluation CONFIG TOKENS [--key=value ...]
"""

import json
import sys

import psutil

import lm
from benchmarks.common import peak_gib, seconds
from lm.corpus.layout import layout
from lm.corpus.prepare import prepare
from lm.distribute.start import start
from lm.inference.evaluation import Evaluator, segments_of, split_text
from lm.model.weights import initial
from lm.runtime import tf


def main(name, tokens, *flags):
    changes = dict(flag[2:].split("=", 1) for flag in flags)
    config = lm.load_config(name, changes | {"data.max_valid_tokens": tokens})
    corpus = prepare(config)
    plan = layout(config.model, len(corpus.counts))
    with start(config) as replicas:
        weights = {
            k: tf.constant(v) for k, v in initial(config.model, plan, corpus.counts, 0).items()
        }
        evaluator, text = (
            Evaluator(config, plan, corpus.tokenizer.eos, replicas),
            split_text(corpus, "valid", config),
        )
        loaded = psutil.Process().memory_info().rss / 2**30
        warm_up = text._replace(ids=text.ids[:1024])
        evaluator.evaluate([weights], warm_up)
        next(
            evaluator.scorer.windows(
                weights, text.ids, segments_of(text.ids, config, corpus.tokenizer.eos)
            )
        )
        speed = len(text.ids) / seconds(lambda: evaluator.evaluate([weights], text))
    print(
        json.dumps(
            {
                "tokens_per_second": speed,
                "peak_rss_gib": peak_gib(),
                "beyond_model_gib": peak_gib() - loaded,
            }
        )
    )


if __name__ == "__main__":
    main(*sys.argv[1:])
