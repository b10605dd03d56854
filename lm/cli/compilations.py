"""XLA's compilations for a CPU, kept in the user's cache so that a job's second start is shorter.

TensorFlow fails if it cannot read or write an entry. So it works in a folder of this process's own,
which is filled from a zip file, whose checksums show damage, and is packed again afterwards.
"""

import importlib.util
import os
import shlex
import shutil
import sys
import tempfile
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from lm import places
from lm.config import Config
from lm.config.settings import named
from lm.storage import atomic_file, digest
from lm.util.machine import cpu_instructions
from lm.util.setting import Is

MOST_BYTES = 128 << 20
"""Past this, the archives that were used least lately are removed."""
LEAST_FREE_BYTES = 256 << 20
"""With less in the temporary folder nothing is kept, as an entry that did not fit would end the job."""
FLAGS = "TF_XLA_FLAGS"


def _archive(config: Config, tensorflow: Path) -> Path:
    """TensorFlow knows an entry by its computation alone, and not by what it was compiled for."""
    machine = [sorted(cpu_instructions()), len(os.sched_getaffinity(0))]
    settings = {k: v for k, v in os.environ.items() if k.startswith(("XLA_", "TF_XLA_", "TF_NUM_"))}
    job = config.model_dump(exclude=set(named(Is.UNCOMPILED)))
    name = digest([machine, settings, tensorflow, tensorflow.stat().st_mtime_ns, job])
    return places.cache_folder() / "compilations" / f"{name}.zip"


def _unpack(archive: Path, folder: Path) -> set[Path]:
    try:
        with zipfile.ZipFile(archive) as packed:
            packed.extractall(folder)
        archive.touch()
    except (OSError, EOFError, RuntimeError, zipfile.BadZipFile, zlib.error):
        for entry in folder.iterdir():
            entry.unlink()
    return set(folder.iterdir())


def _pack(folder: Path, archive: Path) -> None:
    archive.parent.mkdir(parents=True, exist_ok=True)
    with atomic_file(archive) as file, zipfile.ZipFile(file, "w", zipfile.ZIP_DEFLATED) as packed:
        for entry in folder.glob("*.pb"):
            packed.write(entry, entry.name)
    room = MOST_BYTES
    for each in sorted(archive.parent.iterdir(), key=lambda x: x.stat().st_mtime, reverse=True):
        if (room := room - each.stat().st_size) < 0:
            each.unlink()


@contextmanager
def kept(config: Config) -> Iterator[None]:
    """Around all of a process's work with TensorFlow, which reads its flags once. Only on Linux is
    the CPU known."""
    found, flags = importlib.util.find_spec("tensorflow"), os.environ.get(FLAGS, "")
    is_ours_to_set = "tensorflow" not in sys.modules and "persistent_cache" not in flags
    has_room = shutil.disk_usage(tempfile.gettempdir()).free >= LEAST_FREE_BYTES
    if not (found and found.origin and is_ours_to_set and has_room and sys.platform == "linux"):
        yield
        return
    archive = _archive(config, Path(found.origin))
    with tempfile.TemporaryDirectory(prefix="lstm-lm-") as name:
        folder = Path(name)
        before = _unpack(archive, folder)
        os.environ[FLAGS] = (
            f"{flags} --tf_xla_persistent_cache_device_types=CPU "
            f"--tf_xla_persistent_cache_directory={shlex.quote(name)}"
        )
        yield
        if set(folder.iterdir()) != before:
            with suppress(OSError):  # The job is done, whatever becomes of the cache.
                _pack(folder, archive)
