"""Run the pieces that `stablehlo_export` wrote with JAX, check them against PyTorch in float32, and
time them beside PyTorch's own (for the recurrence, on a GPU, that is cuDNN). Needs no TensorFlow.

    python -m benchmarks.stablehlo_run FOLDER
"""

import json
import os
import sys
from pathlib import Path

import jax
import jax.extend
import numpy as np
import torch
from torch.nn import functional

from benchmarks.common import seconds

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
TOLERANCES = {"float32": 1e-3, "float16": 0.01, "bfloat16": 0.05}
CHUNK = 2048


def _head(x, losses_of):
    hidden, table = (x[name].detach().requires_grad_() for name in ("hidden", "table"))
    losses = []
    for part in (slice(start, start + CHUNK) for start in range(0, len(hidden), CHUNK)):
        losses.append(losses_of(hidden[part], table, x["targets"][part].long()))
        losses[-1].sum().backward()
    return [torch.cat(losses), hidden.grad, table.grad]


def sampled(x, dtype):
    def losses(hidden, table, targets):
        count = len(x["log_chances"])
        own = (hidden * table[targets]).sum(1) + x["bias"][targets]
        logits = (hidden.to(dtype) @ table[:count].to(dtype).T).float() + (
            x["bias"][:count] - x["log_chances"]
        )
        logits = logits.masked_fill(
            targets[:, None] == torch.arange(count, device=DEVICE), -torch.inf
        )
        return torch.logaddexp(logits.logsumexp(1), own) - own

    return _head(x, losses)


def full(x, dtype):
    def losses(hidden, table, targets):
        hidden = (
            hidden.to(dtype) @ x["projection"].to(dtype) if "projection" in x else hidden.to(dtype)
        )
        logits = functional.linear(hidden, table.to(dtype), x["bias"].to(dtype))
        return functional.cross_entropy(logits.float(), targets, reduction="none")

    return _head(x, losses)


def recurrence(x, dtype):
    if dtype not in x:
        x[dtype] = layer = torch.nn.LSTM(
            len(x["kernel"]), len(x["recurrent"]), device=DEVICE, dtype=dtype
        )
        values = [x["kernel"].T, x["recurrent"].T, x["bias"], 0 * x["bias"]]
        layer.load_state_dict(dict(zip(layer.state_dict(), values, strict=True)))
    layer = x[dtype]
    y, _ = layer(x["x"].to(dtype))
    gradients = torch.autograd.grad(y, [layer.weight_ih_l0, layer.weight_hh_l0], x["dy"].to(dtype))
    return [y, *(gradient.T for gradient in gradients)]


def adam(x, _dtype):
    if "optimizer" not in x:
        x["optimizer"] = torch.optim.Adam([x["weight"]], 0.01, (0.9, 0.99), fused=True)
        slots = {
            "exp_avg": x["mean"],
            "exp_avg_sq": x["root"] ** 2,
            "step": torch.zeros((), device=DEVICE),
        }
        x["optimizer"].state[x["weight"]] = slots
        x["weight"].grad = x["gradient"]
    torch.nn.utils.clip_grad_norm_([x["weight"]], 0.5)
    x["optimizer"].step()
    state = x["optimizer"].state[x["weight"]]
    return [x["weight"], state["exp_avg"], state["exp_avg_sq"]]


PEERS = {"sampled": sampled, "full": full, "cluster": full, "recurrence": recurrence, "adam": adam}


def measure(content):
    random, peer = np.random.default_rng(0), PEERS[content["piece"]]
    arrays = {
        name: random.integers(*limit, size=shape, dtype=np.int32)
        if limit
        else (random.random(shape, np.float32) - 0.5) * (1 if name in ("hidden", "x") else 0.1)
        for name, (shape, *limit) in content["inputs"].items()
    }
    program = jax.extend.backend.get_backend().compile_and_load(
        content["stablehlo"], jax.devices()[:1]
    )
    inputs = [jax.device_put(value) for value in arrays.values()]
    tensors = {name: torch.tensor(value, device=DEVICE) for name, value in arrays.items()}

    def ours():
        return jax.block_until_ready(program.execute(inputs))

    def theirs(dtype=content["dtype"]):
        outputs = peer(tensors, getattr(torch, dtype))
        if DEVICE == "cuda":
            torch.cuda.synchronize()
        return outputs

    pairs = [
        (np.asarray(a), b.detach().cpu().numpy())
        for a, b in zip(ours(), theirs("float32"), strict=True)
    ]
    error = np.max([np.abs(a - b).max() / np.abs(b).max() for a, b in pairs])
    repeats = 11 if DEVICE == "cuda" else 1
    return error, seconds(ours, repeats), seconds(theirs, repeats)


def main(folder):
    print(f"JAX on {jax.devices()[0].device_kind}, PyTorch on {DEVICE}\n")
    print("| Piece | dtype | Error | Ours, ms | PyTorch, ms |\n|---|---|---|---|---|")
    failed = False
    for path in sorted(Path(folder).glob("*.json")) or sys.exit(f"{folder} holds no pieces."):
        content = json.loads(path.read_text())
        error, ours, theirs = measure(content)
        wrong = not error <= TOLERANCES[content["dtype"]]
        failed |= wrong
        cells = [
            content["piece"],
            content["dtype"],
            f"{error:.1e}{' WRONG' * wrong}",
            f"{ours * 1e3:.2f}",
            f"{theirs * 1e3:.2f}",
        ]
        print(f"| {' | '.join(cells)} |", flush=True)
    sys.exit(failed)


if __name__ == "__main__":
    main(sys.argv[1])
