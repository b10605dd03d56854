"""--enable_logs: keep the command, config file, git state and messages of each start."""

import shlex
import shutil
import subprocess
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from lm import console


@contextmanager
def kept(run: Path, config_file: Path | None) -> Iterator[None]:
    folder = run / "logs" / time.strftime("%Y-%m-%d_%H-%M-%S")
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "command.txt").write_text(shlex.join(sys.argv) + "\n", errors="replace")
    if config_file:
        shutil.copyfile(config_file, folder / "config.py")
    if shutil.which("git"):
        with (folder / "git.txt").open("wb") as out:
            for command in (["rev-parse", "HEAD"], ["diff", "HEAD", "--"]):
                subprocess.run(["git", *command], stdout=out, stderr=subprocess.DEVNULL)
    with console.copied_to(folder / "output.log"):
        yield
