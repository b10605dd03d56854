"""The words that are never suggested."""

from pathlib import Path

from lm.data.corpus import reading
from lm.data.corpus.files import File


def read_block_list(path: str | None, encoding: str) -> tuple[str, ...]:
    """The entries of the file that `complete.block` names, if it names one."""
    if not path:
        return ()
    file = File.on_disk(Path(path).expanduser(), path)
    return tuple("".join(reading.read_as_it_is(file, encoding)).split())
