"""The weights that --tune found, in rescoring.json."""

import time
from pathlib import Path
from typing import NamedTuple

from lm.console import say, warn
from lm.errors import Damaged
from lm.inference.rescoring.choice import Weights
from lm.runs.folder import TUNED_WEIGHTS, Stored
from lm.storage import read_json, seal_holds, sealed, write_json

FORMAT = 4
"""Format 2 adds the n-gram model and frequency_discount, 3 bigram_discount, and 4 the checksum."""


class Tuned(NamedTuple):
    weights: Weights
    ngram: str | None
    """The n-gram model that they were tuned with. An export has its name alone."""
    step: int | None
    """Of the model that they were tuned for; None if that was another run's."""
    time: float
    checksum: str | None
    """Of that model's weights. Earlier formats have only its step."""

    def fits(self, model: Stored) -> bool:
        if self.checksum and model.checksum:
            return self.checksum == model.checksum
        return self.step == model.step


def tuned_now(weights: Weights, ngram: Path | None, model: Stored) -> Tuned:
    return Tuned(weights, str(ngram) if ngram else None, model.step, time.time(), model.checksum)


def save(folder: Path, tuned: Tuned, is_export: bool) -> None:
    content = tuned._asdict() | {"weights": tuned.weights._asdict()}
    if is_export and tuned.ngram:
        content["ngram"] = Path(tuned.ngram).name
    write_json(folder / TUNED_WEIGHTS, FORMAT, sealed(content))


def read(folder: Path) -> Tuned | None:
    if not (path := folder / TUNED_WEIGHTS).exists():
        return None
    try:
        content = read_json(path, FORMAT)
        if "seal" not in content or not seal_holds(content):
            raise Damaged(f"{path} is damaged.")
    except Damaged as error:
        warn(f"{error} It is passed over; --tune writes it again.")
        return None
    when = content.get("time") or path.stat().st_mtime
    weights = Weights(**content["weights"])
    return Tuned(weights, content.get("ngram"), content["step"], when, content.get("checksum"))


def for_model(folder: Path, model: Stored) -> Tuned | None:
    """None if the folder's were tuned for another."""
    if (tuned := read(folder)) and not tuned.fits(model):
        warn(
            f"The rescoring weights in {folder} were tuned for another model, and are not used. "
            "Tune them again."
        )
        return None
    return tuned


def for_an_export(run: Path, earlier: Path, model: Stored, is_same_text: bool) -> Tuned | None:
    """The later of the run's and of those in the `earlier` export, which may have been tuned there."""
    ours = for_model(run, model)
    theirs = for_model(earlier, model) if is_same_text else None
    if not theirs or (ours and ours.time >= theirs.time):
        return ours
    say(f"Keeping the rescoring weights in {earlier}, which were tuned last.")
    return theirs
