"""A file that a command is told to write must not be one that something else needs."""

import glob
import os
import re
from pathlib import Path

import numpy as np

from lm.cli.arguments import Flags
from lm.config import Config
from lm.data.corpus import store
from lm.data.corpus.store import Corpus
from lm.runs import exported, folder
from lm.storage import atomic_file
from lm.util.errors import UserError

IDS_PER_CHUNK = 1 << 20


def _is_a_models(path: Path) -> bool:
    """Of any run, export or prepared corpus, and not only of the one in use."""
    for own in (path, *path.parents):
        for manifest, names in ((x.MANIFEST, x.NAMES) for x in (folder, exported)):
            if own.name in names and own.with_name(manifest).is_file():
                return True
    of_openseq2seq = re.fullmatch(r"checkpoint|.*\.(index|meta|data-\d+-of-\d+)", path.name)
    return path.is_file() and (bool(of_openseq2seq) or path.with_name(store.MANIFEST).is_file())


def checked(flag: str, flags: Flags, config: Config) -> Path | None:
    if not getattr(flags, flag):
        return None
    target = Path(getattr(flags, flag)).expanduser()
    if _is_a_models(target.resolve()):
        raise UserError(f"--{flag} would replace a run's own {target}. Choose another.")
    others = [config.data.train, config.data.valid, config.data.test]
    others += [config.tokenizer.vocabulary, config.tokenizer.model]
    sources = [
        ("the file of prompts", flags.input),
        ("the config file", flags.config_file),
        *(
            ("a part of the corpus", x)
            for x in (config.data_root, *(config.data.mix or ()), *others)
        ),
    ]
    for what, name in sources if target.is_file() else ():
        paths = glob.glob(os.path.expanduser(name), recursive=True) if name else []
        roots = (Path(x).expanduser().resolve() for x in [name, *paths] if x)
        if any(map(target.resolve().is_relative_to, roots)):
            raise UserError(f"--{flag} is {what}. Choose another.")
    return target


def write_training_text(corpus: Corpus, path: Path) -> None:
    """Each batch of ids ends with a line, unless one line is longer than all of it."""
    ids = corpus.ids("train")
    tokenizer = corpus.tokenizer
    start = 0
    with atomic_file(path) as out:
        while start < len(ids):
            some = ids[start : start + IDS_PER_CHUNK]
            ends = np.flatnonzero(some == tokenizer.eos)
            some = some[: ends[-1] + 1] if len(ends) else some
            is_cut = not len(ends) and tokenizer.kind != "char"
            out.write((tokenizer.decode(some.tolist()) + (" " if is_cut else "")).encode())
            start += len(some)
