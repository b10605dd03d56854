"""WikiText-103 in mixed precision with a sampled softmax: the shape of OpenSeq2Seq's model, on the
standard LSTM cell so that cuDNN runs it. It takes every visible GPU, and trains the same model on any
number of them.

It has not been run to the end here, its rate and dropout are not tuned, and its batch was chosen on
paper.
"""

from lm import Config

config = Config(
    logdir="runs/wkt103-mixed",
    data_root="wikitext-103",
    # 224 rows for each of eight GPUs: with fewer, a step is so short that launching kernels and
    # summing gradients take much of it. A larger batch would leave fewer than these 12,000 steps.
    global_batch_size=1792,
    batch_size_per_gpu=224,  # The most at once. Fewer than eight GPUs accumulate.
    bptt=96,
    num_epochs=20,
    eval_steps=1000,
    save_checkpoint_steps=1000,
    print_loss_steps=50,
    dtype="mixed",
    loss_scaling="Backoff",
    max_grad_norm=0.5,
    model={
        "embedding_size": 320,
        "layers": [1024, 1024, 320],
        "input_scale": 4,
        "softmax": "sampled",
        "num_sampled": 8192,
    },
    dropout={"input": 0.1, "hidden": 0.1, "output": 0.1},
    optimizer={"kind": "adam", "learning_rate": 2e-3, "beta2": 0.99},
    schedule={"kind": "polynomial", "warmup_steps": 200, "hold_fraction": 0.3},
)
