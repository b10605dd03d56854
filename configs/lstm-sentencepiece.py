"""A starting point for your own text, in any language: give --data_root.

It is sized for one to ten megabytes. For more, widen the layers and lower the dropout.
"""

from lm import Config

config = Config(
    logdir="runs/sentencepiece",
    tokenizer={"kind": "sentencepiece"},
    batch_size_per_gpu=32,
    bptt=48,
    num_epochs=10,
    restore_best_checkpoint=True,
    max_grad_norm=0.5,
    model={"embedding_size": 192, "layers": [512], "input_scale": 4},
    dropout={"input": 0.2, "output": 0.2, "weight": 0.1},
    optimizer={"kind": "adamw", "learning_rate": 5e-3, "beta2": 0.99, "weight_decay": 0.05},
    schedule={"kind": "polynomial", "warmup_steps": 30, "hold_fraction": 0.4},
    averaging={"kind": "moving"},
)
