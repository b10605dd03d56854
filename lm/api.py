"""The public functions. Each imports its machinery when called, so that `import lm` is quick."""

from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, cast

from lm.config import Config
from lm.config.settings import flatten
from lm.trained.arguments import checked
from lm.trained.classifier import Classifier
from lm.trained.language_model import LanguageModel


@checked
def load_config(file: str | Path, overrides: Mapping[str, Any] | None = None) -> Config:
    """Read a config file or a shipped config. `overrides` go by dotted name, as flags do."""
    from lm import resolve

    return resolve.training_config(file, flatten(overrides or {}), "train_eval")


@checked
def train(
    config: Config | str | Path,
    *,
    validate: bool = True,
    continue_learning: bool | Literal["auto"] = False,
    train: Iterable[Any] | None = None,
    valid: Iterable[Any] | None = None,
    test: Iterable[Any] | None = None,
    callbacks: Sequence[Callable[[dict[str, Any]], object]] = (),
    trust_code: bool = False,
) -> dict[str, Any]:
    """Train into `config.logdir`, as `--mode=train_eval` does (`train` if not `validate`).

    `train`, `valid` and `test` replace `config.data_root`. Each is a `tf.data.Dataset` or another
    iterable: of strings, or for a classifier of (text, label) pairs. They are read once.

    Each of `callbacks` is called, on every rank, with each line of the metrics. A true result on any
    rank saves the run and stops it. `trust_code` lets `load_model` import the parts that it names.

    Returns the last `step`, why the run `stopped` short (or None), the last validation, and the best. On
    Ctrl-C or another signal to stop, it saves, and then lets the signal act.
    """
    from lm import resolve
    from lm.training.options import Options, Stopper

    config = config if isinstance(config, Config) else load_config(config)
    stopper = Stopper(config.max_minutes)
    splits = {"train": train, "valid": valid, "test": test}
    texts = {split: each for split, each in splits.items() if each is not None}
    options = Options(
        validate, continue_learning, callbacks=tuple(callbacks), trust_code=trust_code
    )
    result = resolve.train(config, options, stopper, texts)
    stopper.pass_on()
    return result


@checked
def load(
    run: str | Path,
    *,
    best: bool | None = None,
    device: Literal["auto", "gpu", "cpu"] = "auto",
    int8: bool = False,
    trust_code: bool = False,
) -> LanguageModel | Classifier:
    """Open a run folder's model: its `best` checkpoint, or else its latest. By default it is the better
    of the best and a later one that training never validated.

    An export folder's is run by ONNX Runtime on the CPU, with `int8` from model-int8.onnx.
    A run that was trained with a user's own parts opens only with `trust_code`, as it imports them.
    """
    from lm import resolve

    changes = {"logdir": run, "device": device, "use_int8": int8}
    if best is not None:
        changes["restore_best_checkpoint"] = str(best)
    model = resolve.opened(None, changes, "infer", trust_code)
    return cast(LanguageModel | Classifier, model.loaded())
