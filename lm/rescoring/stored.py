"""The weights that --tune found, in rescoring.json."""

from pathlib import Path

from lm.console import warn
from lm.errors import Damaged
from lm.rescoring.choice import Weights
from lm.storage import read_json, seal_holds, sealed, write_json

FORMAT = 1
NAME = "rescoring.json"


def save(folder: Path, weights: Weights, step: int) -> None:
    write_json(folder / NAME, FORMAT, sealed({"step": step, "weights": weights._asdict()}))


def load(folder: Path, step: int) -> Weights | None:
    """For the model of `step`."""
    if not (path := folder / NAME).exists():
        return None
    try:
        content = read_json(path, FORMAT)
        if "seal" not in content or not seal_holds(content):
            raise Damaged(f"{path} is damaged.")
    except Damaged as error:
        warn(f"{error} It is passed over; --tune writes it again.")
        return None
    if content["step"] != step:
        warn(
            f"{path} was tuned for the model of step {content['step']}, and this is step {step}'s."
        )
    return Weights(**content["weights"])
