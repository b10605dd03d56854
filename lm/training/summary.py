"""What is about to run, said once at the start."""

import math

from lm.console import say
from lm.distribute import devices
from lm.kernels import cudnn
from lm.model.network import DTYPES, keeps_cudnn_off
from lm.optim import loss_scale
from lm.training.trainer import Trainer


def _kernel(trainer: Trainer) -> str:
    loop = "compiled loop with a hand-written gradient"
    if setting := keeps_cudnn_off(trainer.config):
        return f"{loop}; {setting} keeps cuDNN off"
    if not trainer.replicas.gpu:
        return f"{loop} (cuDNN on a GPU)"
    dtype = DTYPES[trainer.config.dtype]
    error = cudnn.check(trainer.replicas.devices[0], dtype)
    return f"cuDNN in {cudnn.precision(dtype).name} (within {error:.1e} of the reference loop)"


def announce(trainer: Trainer) -> None:
    config, replicas, model = trainer.config, trainer.replicas, trainer.config.model
    backend = f"{replicas.count} ({replicas.name})"
    if replicas.processes > 1 or config.use_horovod:
        backend += (
            f"; this is rank {replicas.rank} of size {replicas.processes}: each rank is a process "
            f"with {len(replicas.devices)} of the replicas, and rank 0 alone writes"
        )
    precision = {"mixed": "mixed float16", "mixed_bfloat16": "mixed bfloat16"}.get(
        config.dtype, "float32"
    )
    lines = {
        "Devices": ", ".join(map(devices.describe, replicas.devices)),
        "Replicas": backend,
        "Kernel": _kernel(trainer),
        "Precision": precision
        + f", loss scaling {config.loss_scaling}" * loss_scale.in_use(config),
        "Parameters": f"{sum(map(math.prod, trainer.shapes.values())):,}: embedding "
        f"{model.embedding_size}, {model.cell} {'-'.join(map(str, model.layers))}, "
        f"{trainer.layout.softmax} softmax over {trainer.layout.vocab_size:,}",
        "Batch": f"{trainer.rows:,} rows x {config.bptt} tokens",
        "Length": f"{trainer.total_steps:,} steps, {trainer.steps_per_epoch:,} an epoch",
        "Note": trainer.layout.note,
    }
    say("\n".join(f"{name + ':':<12}{text}" for name, text in lines.items() if text))
