"""lstm-wkt2-cpu made wider and run for longer. docs/perplexity.md has its results."""

import lm

config = lm.load_config(
    "lstm-wkt2-cpu",
    {
        "logdir": "runs/wkt2-cpu-long",
        "max_steps": 16_000,
        "eval_steps": 8000,
        "model": {"embedding_size": 160, "layers": [384], "num_sampled": 2048},
        "dropout": {"input": 0.25, "output": 0.25},
        "optimizer": {"learning_rate": 6e-3},
        "schedule": {"min_lr": 2e-3},
        "averaging": {"decay": 0.9995},
    },
)
