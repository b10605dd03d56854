"""The same models in PyTorch, written to be fast: nn.LSTM, a sparse table with SparseAdam, fused
Adam, our own batches and negatives, and nn.AdaptiveLogSoftmaxWithLoss with tied adaptive inputs.

    python -m benchmarks.peer train|eval CONFIG [--key=value ...]

It is a contestant (see `turns`). A mixed dtype runs under autocast. It makes glibc keep
freed memory, as TensorFlow's allocator does; otherwise PyTorch faults in each large tensor anew.
"""

import ctypes
import itertools
import sys

import numpy as np
import torch
from torch import nn
from torch.nn import functional

from benchmarks.common import config_of
from benchmarks.numpy_batches import BatchBuilder
from benchmarks.turns import serve
from lm.model.spec import model_spec

M_TRIM_THRESHOLD, M_MMAP_MAX = -1, -4
AUTOCAST = {"mixed": torch.float16, "mixed_bfloat16": torch.bfloat16}
FLOAT16_LOSS_SCALE = 1024
READY_BATCHES = 100


class Peer(nn.Module):
    def __init__(self, config, layout):
        super().__init__()
        self.config, self.layout = config, layout
        model, width = config.model, config.model.embedding_size
        self.layers = nn.ModuleList(
            nn.LSTM(*pair) for pair in itertools.pairwise([width, *model.layers])
        )
        self.projection = (
            nn.Linear(model.layers[-1], width, False)
            if model.layers[-1] != width
            else nn.Identity()
        )
        self.state = [None] * len(self.layers)
        if layout.tail:
            cutoffs = [cluster.start for cluster in layout.tail]
            self.adaptive = nn.AdaptiveLogSoftmaxWithLoss(
                width, layout.vocab_size, cutoffs, model.cluster_shrink, True
            )
        else:
            self.table = nn.Parameter(torch.empty(layout.vocab_size, width).uniform_(-0.1, 0.1))
            self.bias = nn.Parameter(torch.zeros(layout.vocab_size, 1))

    def adaptive_inputs(self, ids):
        x = torch.zeros(*ids.shape, self.config.model.embedding_size, device=ids.device)
        for cluster, tail in zip(self.layout.clusters, [None, *self.adaptive.tail], strict=True):
            inside = (ids >= cluster.start) & (ids < cluster.stop)
            rows = functional.embedding(
                ids[inside] - cluster.start, tail[1].weight if tail else self.adaptive.head.weight
            )
            x[inside] = (rows @ tail[0].weight).float() if tail else rows
        return x

    def drop(self, x, rate):
        if not (rate and self.training):
            return x
        if self.config.dropout.locked:
            return x * functional.dropout(x.new_ones(1, *x.shape[1:]), rate)
        return functional.dropout(x, rate)

    def hidden(self, x):
        dropout = self.config.dropout
        x = self.drop(x * self.config.model.input_scale, dropout.input)
        for i, layer in enumerate(self.layers):
            weights = {}
            if dropout.weight and self.training:
                weights["weight_hh_l0"] = functional.dropout(layer.weight_hh_l0, dropout.weight)
            x, state = torch.func.functional_call(layer, weights, (x, self.state[i]))
            self.state[i] = tuple(part.detach() for part in state)
            x = self.drop(x, dropout.hidden if i < len(self.layers) - 1 else dropout.output)
        return self.projection(x).flatten(0, 1)

    def sampled_loss(self, batch):
        block = batch["touched"] % self.layout.vocab_size
        rows = functional.embedding(block, self.table, sparse=True)
        bias = functional.embedding(block, self.bias, sparse=True)[:, 0]
        hidden = self.hidden(functional.embedding(batch["touched_inputs"][0], rows))
        targets, negatives = batch["targets"].flatten(), batch["negatives"]
        own = (hidden * functional.embedding(targets, rows)).sum(1) + bias[targets]
        logits = functional.linear(
            hidden, functional.embedding(negatives, rows), bias[negatives] - batch["log_q"]
        )
        logits.data[batch["hit_tokens"], batch["hit_places"]] = -torch.inf
        return (torch.logaddexp(logits.logsumexp(1).float(), own) - own).mean()

    def forward(self, batch):
        if self.layout.num_sampled and self.training:
            return self.sampled_loss(batch)
        inputs, targets = batch["inputs"][0], batch["targets"].flatten()
        if self.layout.tail:
            return self.adaptive(self.hidden(self.adaptive_inputs(inputs)), targets).loss
        hidden = self.hidden(functional.embedding(inputs, self.table))
        return functional.cross_entropy(
            functional.linear(hidden, self.table, self.bias[:, 0]), targets
        )


def training_step(model, config, device):
    sparse = [model.table, model.bias] if model.layout.num_sampled else []
    dense = [p for p in model.parameters() if all(p is not q for q in sparse)]
    kind = torch.optim.SGD if config.optimizer.kind == "sgd" else torch.optim.Adam
    optimizers = [kind(dense, 1e-3, fused=True)] + [
        torch.optim.SparseAdam(sparse) for _ in sparse[:1]
    ]
    dtype, scale = AUTOCAST.get(config.dtype), FLOAT16_LOSS_SCALE if config.dtype == "mixed" else 1

    def step(batch):
        model.zero_grad()
        with torch.autocast(device, dtype, enabled=bool(dtype)):
            loss = model(batch)
        (scale * loss).backward()
        gradients = [p.grad for p in dense] + [p.grad._values() for p in sparse]
        norm = torch.nn.utils.get_total_norm(gradients)
        torch._foreach_mul_(gradients, (config.max_grad_norm / norm).clamp(max=1 / scale))
        for optimizer in optimizers:
            optimizer.step()

    return step


def tensors(batch, device):
    arrays = batch.microbatches._asdict() | (batch.sample._asdict() if batch.sample else {})
    if batch.sample:  # Where a target is among the negatives.
        targets, negatives = batch.microbatches.targets.ravel(), batch.sample.negatives
        places = np.searchsorted(negatives, targets).clip(max=len(negatives) - 1)
        arrays["hit_tokens"] = np.flatnonzero(negatives[places] == targets)
        arrays["hit_places"] = places[arrays["hit_tokens"]]
    return {k: torch.tensor(x, device=device) for k, x in arrays.items() if hasattr(x, "shape")}


def stepper(mode, config, batches, device, ready=READY_BATCHES):
    """A function that takes one step, and returns its tokens."""
    model = Peer(config, batches.layout).train(mode == "train").to(device)
    run = training_step(model, config, device) if model.training else torch.inference_mode()(model)
    # Made beforehand, so the peer pays nothing for its input.
    made = itertools.cycle([tensors(batches.at(i, [0])[0], device) for i in range(ready)])

    def step():
        batch = next(made)
        run(batch)
        return batch["targets"].numel()

    return step


def compete(mode, config, batches, device):
    ctypes.CDLL(None).mallopt(M_MMAP_MAX, 0)
    ctypes.CDLL(None).mallopt(M_TRIM_THRESHOLD, -1)
    step = stepper(mode, config, batches, device)
    on_gpu = device == "cuda"
    facts = {"device": torch.cuda.get_device_name() if on_gpu else "cpu"}
    serve(step, lambda: facts, wait=torch.cuda.synchronize if on_gpu else lambda: None)


def main(mode, name, *flags):
    from lm.data.corpus.prepare import (
        prepare,  # A machine that runs the StableHLO race may lack its needs.
    )

    config = config_of(name, flags)
    corpus = prepare(config)
    words = model_spec(config.model, len(corpus.counts)).layout
    compete(mode, config, BatchBuilder.like(config, corpus, words), "cpu")


if __name__ == "__main__":
    main(*sys.argv[1:])
