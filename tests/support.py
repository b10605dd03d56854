"""Small corpora, configs and processes for the tests."""

import contextlib
import hashlib
import json
import os
import re
import signal
import socket
import subprocess
import sys
import threading
import time
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import numpy as np

from lm import Config
from lm.config.overrides import override
from lm.config.settings import flatten

ROOT = Path(__file__).resolve().parent.parent
RUN = [sys.executable, str(ROOT / "run.py")]
ENDLESS = 1_000_000
"""The `max_steps` of a job that a test kills, so that it cannot finish first."""
TINY = {
    "device": "cpu",
    "batch_size_per_gpu": 6,
    "bptt": 10,
    "max_steps": 30,
    "eval_steps": 1000,
    "print_loss_steps": 10,
    "max_grad_norm": 0.5,
    "model": {"embedding_size": 16, "layers": [24], "num_sampled": 20, "cutoffs": [10, 40]},
    "dropout": {"input": 0.1, "hidden": 0.1, "output": 0.1, "word": 0.1, "weight": 0.1},
    "optimizer": {"learning_rate": 0.02},
    "eval": {"streams": 4},
}


def config(changes=None, **settings):
    return override(Config(**TINY), flatten(settings) | (changes or {}))


def take_steps(learner, steps, rate, averaging=False):
    for given in learner.feed(steps, lambda _: (rate, averaging)):
        learner.step(given)
    return learner


def traced_step(learner):
    """The first step's graph."""
    return learner.graph(next(learner.feed([0], lambda _: (0, False))).shape).graph


def last_wins(words):
    """Tests add their own flags to shared ones, and the command takes each only once."""
    words = list(map(str, words))
    keys = [re.match(r"--[\w./]+(?==|$)|", word)[0] for word in words]
    return [word for i, word in enumerate(words) if not keys[i] or keys[i] not in keys[i + 1 :]]


def write_corpus(folder, words=100, seed=0, lines=(900, 120, 60)):
    """Zipfian words, each of which usually has the same successor, so there is something to learn."""
    random = np.random.default_rng(seed)
    probs = 1 / np.arange(2, words + 2)
    folder.mkdir(parents=True, exist_ok=True)
    for split, count in zip(("train", "valid", "test"), lines, strict=True):
        text = []
        for _ in range(count):
            line = random.choice(words, random.integers(1, 16), p=probs / probs.sum())
            for i in range(1, len(line)):
                line[i] = (7 * line[i - 1] + 3) % words if random.random() < 0.6 else line[i]
            text.append(" ".join(f"w{word}" for word in line) + "\n")
        (folder / f"{split}.txt").write_text("".join(text))
    return folder


def metrics(run, split=None):
    records = map(json.loads, (run / "metrics.jsonl").read_text().splitlines())
    return [record for record in records if split in (None, record["split"])]


def last_checkpoint(run):
    with np.load(max((run / "checkpoints").glob("step-*.npz"))) as file:
        return {name: file[name] for name in file.files if name != "progress"}


def assert_identical(run, other):
    ours, theirs = last_checkpoint(run), last_checkpoint(other)
    assert ours.keys() == theirs.keys()
    assert [name for name in ours if ours[name].tobytes() != theirs[name].tobytes()] == []
    losses = [[(r["step"], r["split"], r["loss"]) for r in metrics(each)] for each in (run, other)]
    assert losses[0] == losses[1]


def contents(folder):
    files = (path for path in folder.rglob("*") if path.is_file() and path.name != ".lock")
    return {path: hashlib.sha256(path.read_bytes()).hexdigest() for path in files}


def free_port():
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        return probe.getsockname()[1]


def wait_for(condition, processes=(), seconds=240):
    deadline = time.monotonic() + seconds
    while not condition():
        for process in processes:
            assert process.poll() is None, process.communicate()
        assert time.monotonic() < deadline
        time.sleep(0.005)


def has_saved(run, step=1):
    return lambda: any(int(path.stem[5:]) >= step for path in run.glob("checkpoints/step-*.npz"))


@contextlib.contextmanager
def started(commands, environments=None):
    """Processes that do not outlive the block."""
    processes = [
        subprocess.Popen(
            last_wins(words),
            env={**os.environ, **env},
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
            start_new_session=True,
        )
        for words, env in zip(commands, environments or [{}] * len(commands), strict=True)
    ]
    try:
        yield processes
    finally:
        for process in processes:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.communicate()


def finish(processes, code=0):
    """Each process's (stdout, stderr), once all have exited with `code`."""
    outputs = [process.communicate(timeout=400) for process in processes]
    assert [process.returncode for process in processes] == [code] * len(processes), "\n".join(
        err for _, err in outputs
    )
    return outputs


def execute(*words, env=None, code=0):
    with started([words], [env or {}]) as processes:
        return finish(processes, code)[0]


def worker_environments(size):
    cluster = {"worker": [f"127.0.0.1:{free_port()}" for _ in range(size)]}
    return [
        {"TF_CONFIG": json.dumps({"cluster": cluster, "task": {"type": "worker", "index": i}})}
        for i in range(size)
    ]


def slurm_environments(size, address="127.0.0.1", nodes=1):
    """What `srun` sets for each task."""
    shared = {"MASTER_ADDR": address, "MASTER_PORT": free_port(), "SLURM_STEP_ID": 0}
    shared |= {"SLURM_NTASKS": size, "SLURM_STEP_NUM_TASKS": size, "SLURM_STEP_NUM_NODES": nodes}
    places = [divmod(rank, size // nodes) for rank in range(size)]
    return [
        {
            k: str(v)
            for k, v in (
                shared | {"SLURM_PROCID": rank, "SLURM_NODEID": node, "SLURM_LOCALID": local}
            ).items()
        }
        for rank, (node, local) in enumerate(places)
    ]


@contextlib.contextmanager
def serve(answering):
    class Handler(answering):
        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def web_server(folder, cut_off=False):
    class Handler(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=folder)

        def do_GET(self):
            if "urllib" in self.headers["User-Agent"]:
                self.send_error(403)
            else:
                super().do_GET()

        def copyfile(self, source, target):
            content = source.read()
            target.write(content[: len(content) // 2] if cut_off else content)

    return serve(Handler)


CLASSES = ["low", "mid", "<high>"]
CLASSIFIER = ["--task=classifier", "--bptt=8", "--classifier.layer_decay=0.7"]


def labelled_rows(count, seed=0):
    """Texts of 1 to 30 words, of which one gives the class away. Most are short."""
    random = np.random.default_rng(seed)
    for _ in range(count):
        words = random.integers(9, 60, random.choice([1, 2, 5, 30], p=[0.2, 0.3, 0.3, 0.2]))
        words = words[: random.integers(1, len(words) + 1)]
        words[random.integers(len(words))] = cue = random.integers(9)
        yield " ".join(f"w{word}" for word in words), CLASSES[cue % 3]


def write_labelled(folder, counts=(600, 61, 40)):
    folder.mkdir(parents=True, exist_ok=True)
    for seed, (split, count) in enumerate(zip(("train", "valid", "test"), counts, strict=False)):
        rows = (f"{text},{label}\n" for text, label in labelled_rows(count, seed))
        (folder / f"{split}.csv").write_text("text,label\n" + "".join(rows))
    return folder


def python_blocks(page):
    return re.findall(r"(?s)```python\n(.*?)```", (ROOT / "docs" / page).read_text())
