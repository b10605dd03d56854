"""Word-level WikiText-2 in ten minutes on two cores. docs/perplexity.md has its results."""

from lm import Config

config = Config(
    logdir="runs/wkt2-cpu",
    data_root="wikitext-2",
    batch_size_per_gpu=32,
    bptt=32,
    max_steps=7000,
    eval_steps=3500,
    print_loss_steps=200,
    max_grad_norm=0.5,
    model={
        "embedding_size": 128,
        "layers": [256],
        "input_scale": 3,
        "softmax": "sampled",
        "num_sampled": 1024,
    },
    dropout={"input": 0.15, "output": 0.15},
    # The rate stays high, and the moving average takes out the noise that this leaves.
    optimizer={"kind": "adamw", "learning_rate": 8e-3, "beta2": 0.99, "weight_decay": 0.08},
    schedule={"kind": "polynomial", "warmup_steps": 30, "hold_fraction": 0.6, "min_lr": 3e-3},
    averaging={"kind": "moving", "decay": 0.999},
    eval={"streams": 8},
)
