"""The WikiText-103 recipe for best perplexity: deep, residual, with tied adaptive inputs.

It aims at 36.4, the test perplexity of Rae et al.'s LSTM (2018), and has not been run to the end here.
Its batch was chosen on paper. The window, cutoffs and light dropout follow the WikiText-103 recipe of
salesforce/awd-lstm-lm; the input scale, long memories, residuals, weight decay, averaging and Adam's
slow second moment (which adaptive tables need) come from the WikiText-2 runs in docs/perplexity.md.
"""

from lm import Config

config = Config(
    logdir="runs/wkt103-adaptive",
    data_root="wikitext-103",
    # 128 rows for each of eight GPUs: each time step reads a layer's 33 MB of recurrent weights, however
    # few rows it serves. A larger batch would leave fewer than these 10,080 steps.
    global_batch_size=1024,
    batch_size_per_gpu=128,  # The most at once. Fewer than eight GPUs accumulate.
    bptt=140,
    num_epochs=14,
    eval_steps=1000,
    save_checkpoint_steps=1000,
    dtype="mixed",
    max_grad_norm=0.25,
    model={
        "embedding_size": 512,
        "layers": [2048, 2048, 2048, 2048],
        "residual": True,
        "input_scale": 4,
        "longest_memory": 140,
        "softmax": "adaptive",
        "cutoffs": [2800, 20000, 76000],
        "cluster_shrink": 1.6,
    },
    dropout={"input": 0.1, "hidden": 0.1, "output": 0.1, "locked": False},
    optimizer={"kind": "adamw", "learning_rate": 1e-3, "weight_decay": 0.02},
    schedule={"kind": "polynomial", "warmup_steps": 500, "hold_fraction": 0.6, "min_lr": 1e-4},
    averaging={"kind": "moving", "decay": 0.999},
)
