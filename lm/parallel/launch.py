"""How this process was launched, read from its environment without importing TensorFlow."""

import importlib.util
import json
import os
import socket
import time

from lm.config import Config
from lm.util.errors import UserError

SIZE_VARIABLES = ("HOROVOD_SIZE", "OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "SLURM_STEP_NUM_TASKS")


def worker_place() -> tuple[int, int] | None:
    """(rank, processes) from TF_CONFIG, if it names more than one process."""
    try:
        settings = json.loads(os.environ.get("TF_CONFIG") or "{}")
        jobs = settings.get("cluster", {})
        tasks = [(job, i) for job in ("chief", "worker") for i in range(len(jobs.get(job, [])))]
        if set(jobs) - {"chief", "worker"}:
            raise ValueError("only chief and worker tasks are used")
        if len(tasks) < 2:
            return None
        return tasks.index((settings["task"]["type"], int(settings["task"]["index"]))), len(tasks)
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise UserError(
            f"TF_CONFIG is not usable ({error}). It should look like "
            '{"cluster": {"worker": ["a:2222", "b:2222"]}, "task": {"type": "worker", "index": 0}}.'
        ) from None


def connect(host: str, port: int) -> socket.socket:
    """Keep trying until another process of the job listens. The caller's watchdog bounds the wait."""
    while True:
        try:
            return socket.create_connection((host, port))
        except OSError:
            time.sleep(0.2)


def _launched() -> int:
    return max(int(os.environ.get(name, 1)) for name in SIZE_VARIABLES)


def processes() -> int:
    return max(_launched(), (worker_place() or (0, 1))[1])


def is_elastic(config: Config) -> bool:
    return config.use_horovod and os.environ.get("HOROVOD_ELASTIC") == "1"


def alone() -> bool:
    return _launched() == 1 and not worker_place() and "HOROVOD_ELASTIC" not in os.environ


def check(config: Config) -> None:
    launched = _launched()
    if config.use_horovod and not importlib.util.find_spec("horovod"):
        raise UserError(
            "use_horovod is set, but Horovod is not installed. Build it with `make horovod` "
            "(from an installed package: `lstm-lm-horovod`), or give --use_horovod=False."
        )
    if not config.use_horovod and launched > 1 and not worker_place():
        raise UserError(
            f"{launched} processes were launched, and each would train alone in the same folder. "
            "Add --use_horovod=True, or set TF_CONFIG."
        )
