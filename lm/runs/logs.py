"""--enable_logs: keep the command, config file, git state and messages of each start."""

import os
import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lm.util import console
from lm.util.urls import hidden


@contextmanager
def kept(run: Path, config_file: Path | None) -> Iterator[None]:
    folder = run / "logs" / time.strftime("%Y-%m-%d_%H-%M-%S")
    folder.mkdir(parents=True, exist_ok=True)
    kept = {"command.txt": os.fsencode(shlex.join(map(hidden, sys.argv)) + "\n")}
    if config_file:
        kept["config.py"] = config_file.read_bytes()
    if shutil.which("git"):
        commands = (["git", "rev-parse", "HEAD"], ["git", "diff", "HEAD", "--"])
        kept["git.txt"] = b"".join(subprocess.run(x, capture_output=True).stdout for x in commands)
    for name, content in kept.items():
        (folder / name).write_bytes(os.fsencode(hidden(os.fsdecode(content))))
    with console.copied_to(folder / "output.log"):
        yield
