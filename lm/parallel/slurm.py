"""Horovod under `srun` without MPI: do what `horovodrun` does, and number the ranks and let them meet."""

import http.client
import importlib
import os
import socket
import threading
import time
from contextlib import closing

import psutil

from lm.parallel import launch
from lm.util.errors import UserError
from lm.util.machine import slurm_tasks_by_node

SECOND_NODE = "/lstm-lm/second-node"


def is_a_task() -> bool:
    """A batch script's own process has a rank too, but no step."""
    return "SLURM_STEP_ID" in os.environ and "SLURM_PROCID" in os.environ


def _own_address_toward(host: str) -> str:
    with socket.socket(socket.AF_INET, socket.SOCK_DGRAM) as probe:
        probe.connect((host, 9))  # Chooses a route; sends nothing.
        return str(probe.getsockname()[0])


def interface_toward(host: str) -> str:
    address = _own_address_toward(host)
    interfaces = psutil.net_if_addrs().items()
    return next(name for name, found in interfaces if any(a.address == address for a in found))


def _ask(host: str, port: int, method: str, body: str | None = None) -> str:
    with closing(http.client.HTTPConnection(host, port)) as connection:
        connection.request(method, SECOND_NODE, body)
        return connection.getresponse().read().decode()


def _another_node(host: str, port: int, node: int) -> str:
    """An address to choose the network interface by. On the first node its own name may stand for the
    loopback address, as on Debian, so the second node leaves its address at the rendezvous."""
    if node == 1:
        _ask(host, port, "PUT", _own_address_toward(host))
    while not (address := host if node else _ask(host, port, "GET")):
        time.sleep(0.1)
    return address


def layout(tasks: list[int], node: int, local_rank: int) -> dict[str, int]:
    """Horovod's numbers for a task, where the nodes have so many. Its *cross* ranks are those with
    its own local rank, which a node with fewer tasks may lack."""
    has_one = [count > local_rank for count in tasks]
    return {
        "LOCAL_RANK": local_rank,
        "LOCAL_SIZE": tasks[node],
        "CROSS_RANK": sum(has_one[:node]),
        "CROSS_SIZE": sum(has_one),
    }


def set_up_gloo() -> None:
    env = os.environ
    # SLURM_NTASKS is the allocation's, also in the shell that `salloc` starts.
    rank = int(env["SLURM_PROCID"])
    size = int(env.get("SLURM_STEP_NUM_TASKS") or env["SLURM_NTASKS"])
    nodes = int(env.get("SLURM_STEP_NUM_NODES") or env.get("SLURM_NNODES", "1"))
    tasks = slurm_tasks_by_node() or [size // nodes] * nodes
    if sum(tasks) != size or (nodes > 1 and "MASTER_ADDR" not in env):
        raise UserError(
            "Under srun without MPI, set MASTER_ADDR to the first node's name, as examples/train.sbatch "
            "does, and leave SLURM_STEP_TASKS_PER_NODE as srun sets it."
        )
    host, node = (env["MASTER_ADDR"], int(env["SLURM_NODEID"])) if nodes > 1 else ("127.0.0.1", 0)
    port = int(env.get("MASTER_PORT", 20000 + int(env.get("SLURM_JOB_ID", 0)) % 10000))
    if rank == 0:
        web = importlib.import_module("horovod.runner.http.http_server")
        place = ("" if nodes > 1 else host, port)
        server = web.RendezvousHTTPServer(place, web.RendezvousHandler, False)
        threading.Thread(target=server.serve_forever, daemon=True).start()
    launch.connect(host, port).close()  # Gloo gives up on a server that is not there yet.
    peer = _another_node(host, port, node) if nodes > 1 else host
    settings = {
        "RANK": rank,
        "SIZE": size,
        **layout(tasks, node, int(env["SLURM_LOCALID"])),
        "HOSTNAME": f"node{node}",
        "CONTROLLER": "gloo",
        "CPU_OPERATIONS": "gloo",
        "GLOO_RENDEZVOUS_ADDR": host,
        "GLOO_RENDEZVOUS_PORT": port,
        "GLOO_IFACE": env.get("HOROVOD_GLOO_IFACE") or interface_toward(peer),
    }
    env.update({f"HOROVOD_{name}": str(value) for name, value in settings.items()})
