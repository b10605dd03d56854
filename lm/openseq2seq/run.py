"""An OpenSeq2Seq logdir, converted once into a run folder of ours in the data folder."""

import re
from pathlib import Path
from typing import cast

from filelock import FileLock

from lm.config import Config
from lm.config.overrides import override
from lm.model.cells import CELL, Gated
from lm.openseq2seq import processed, translate, variables
from lm.places import data_folder
from lm.runs.checkpoints import Checkpoint, as_model
from lm.runs.folder import RunFolder
from lm.storage import atomic_folder, digest
from lm.util.console import say
from lm.util.errors import UserError


def _step(index: Path) -> int:
    return int(match[1]) if (match := re.search(r"-(\d+)$", index.stem)) else 0


def _newest(logdir: Path, below: str) -> Path | None:
    """By file name: the `checkpoint` file often holds the paths of another machine. A best
    checkpoint is written only when it beats those before it, so there too the newest wins."""
    found = [*logdir.glob(f"{below}*.index"), *logdir.glob(f"logs/{below}*.index")]
    return max(found, key=_step, default=None)


def is_openseq2seq(logdir: Path) -> bool:
    found = _newest(logdir, "") or _newest(logdir, "best_models/")
    return found is not None and not RunFolder(logdir).exists()


def _processed_folder(logdir: Path, config: Config) -> Path:
    """A checkpoint holds no vocabulary. It is in the config's folder, or in one beside the logdir."""
    if processed.is_openseq2seq(config.processed_data_folder):
        return Path(str(config.processed_data_folder))
    vocabulary = config.tokenizer.vocabulary
    if vocabulary and processed.is_openseq2seq(Path(vocabulary).parent):
        return Path(vocabulary).parent
    beside = [path for path in logdir.resolve().parent.iterdir() if processed.is_openseq2seq(path)]
    if len(beside) != 1:
        raise UserError(
            f"{logdir} is an OpenSeq2Seq run, whose vocabulary is kept elsewhere. Give "
            "--processed_data_folder, the folder with its vocab.txt and train.ids."
        )
    say(f"Taking the vocabulary of {logdir} from {beside[0]}")
    return beside[0]


def converted(logdir: Path, config: Config) -> RunFolder:
    """Shapes come from the checkpoint. The forget bias, residuals and window length are not stored
    there: they come from `config` if it is a translated one, and are OpenSeq2Seq's defaults if not."""
    folder = _processed_folder(logdir, config)
    corpus = processed.converted(folder)
    if config.tokenizer.replacements != processed.REPLACEMENTS:
        config = override(Config(bptt=config.bptt), translate.DEFAULTS)
    best = _newest(logdir, "best_models/")
    indexes = [index for index in (_newest(logdir, "") or best, best) if index]
    stamps = [(index.resolve(), index.stat().st_mtime_ns) for index in indexes]
    settings = [config.model.model_dump(), config.bptt, config.data.max_valid_tokens]
    key = [stamps, corpus.fingerprint, *settings]
    target = data_folder() / "converted" / f"{logdir.resolve().name}-{digest(key)}"
    target.parent.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{target}.lock"):
        if target.exists():
            return RunFolder(target)
        say(f"Converting {logdir} into {target}")
        with atomic_folder(target) as partial:
            run = RunFolder(partial)
            for number, index in enumerate(indexes):
                prefix = str(index.with_suffix(""))
                forget_bias = cast(Gated, CELL.of(config.model)).forget_bias
                weights, shape = variables.converted(prefix, forget_bias)
                if len(weights["output/table"]) != len(corpus.counts):
                    raise UserError(
                        f"{logdir} has a vocabulary of {len(weights['output/table']):,}, and {folder} "
                        f"one of {len(corpus.counts):,}. Give the --processed_data_folder it was trained on."
                    )
                checkpoint = Checkpoint({"step": _step(index)}, as_model(weights))
                if number:
                    run.checkpoints.save_best(checkpoint)
                else:
                    run.checkpoints.save(checkpoint, keep=1)
                run.checkpoints.wait()
            own = {"task": "language_model", "load_model": None}
            run.write(override(config, shape | own), corpus)
    return RunFolder(target)
