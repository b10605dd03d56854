"""Which of a run's checkpoints a use takes, and whether the code at hand may run it."""

from collections.abc import Collection
from contextlib import suppress
from typing import Any, Literal

from lm.config import Config
from lm.config.overrides import override
from lm.kernels.check import PROBES, changed_parts
from lm.parallel import devices
from lm.parallel.replicas import Replicas, replicate
from lm.runs.checkpoints import SavedModel
from lm.runs.exported import ExportFolder, ModelFolder
from lm.runs.folder import RunFolder
from lm.storage import checksum_matches, digest, read_json, with_checksum, write_json
from lm.tasks import task_for, task_type
from lm.util.console import say
from lm.util.errors import Damaged, UserError
from lm.util.framework import exact_float32
from lm.util.tensors import Params

FORMAT = 1
CARD_TOKENS = 20_000
VALIDATED_WITH = "validated_with"
"""The key in best.npz of the settings that measured it. The first three releases stored none."""
Setting = bool | Literal["always"]
"""`restore_best_checkpoint`"""


def check_parts(run: ModelFolder, config: Config, groups: Collection[str] = ("model",)) -> None:
    """Refuse parts that compute something else than in training. They are probed under the run's
    settings, but only the classes that `config` names are imported."""
    if not (stored := {k: v for k, v in run.fingerprints.items() if k.split(".")[0] in groups}):
        return
    then = run.config
    for slot in PROBES:
        name = getattr(getattr(config, slot.group), slot.key)
        group = getattr(then, slot.group).model_copy(update={slot.key: name})
        then = then.model_copy(update={slot.group: group})
    spec = task_type(then).spec_for(then, len(run.tokenizer), len(run.classes))
    for slot in changed_parts(stored, then, spec):
        raise UserError(
            f"{slot.name}={getattr(getattr(config, slot.group), slot.key)} does not compute what it "
            f"did when {run.path} was trained. Restore that code. To try the new code, give its class "
            "another name, and start a new run, with --load_model if it is to have these weights."
        )


def for_use(
    run: ModelFolder, config: Config, setting: Setting, replicas: Replicas | None
) -> SavedModel:
    """As `chosen`, and it says which that is."""
    check_parts(run, config)
    if isinstance(run, ExportFolder):
        return run.read_model()
    found = chosen(run, config, setting, replicas)
    why = "the best by validation" if found.is_best else "the latest"
    say(f"Using the checkpoint of step {found.step} in {run.path}: {why}.")
    return found


def chosen(
    run: RunFolder, config: Config, setting: Setting, replicas: Replicas | None
) -> SavedModel:
    """By default, the better of best.npz and a later checkpoint that training never validated.
    This process finds that out by itself, on its first of the `replicas`, or else on `config`'s device."""
    found = run.read_model(bool(setting))
    if setting is not True or not found.is_best:
        return found
    if not (later := run.checkpoints.read_unvalidated(after=found.step)):
        return found
    settings = found.progress.get(VALIDATED_WITH, task_type(config).validation_settings(run.config))
    key = digest([found.checksum, later.checksum, settings, config.model.model_dump()])
    if not (result := _kept(run, key)):
        result = _better(run, override(config, settings), found, later, replicas)
        with suppress(OSError):  # A run folder may be read-only.
            write_json(run.choice, FORMAT, with_checksum({"key": key, "validation": result}))
    winner = later if result["step"] == later.step else found
    return winner._replace(progress=winner.progress | {"last_validation": result}, is_best=True)


def short_validation(run: RunFolder, config: Config, params: Params) -> dict[str, Any]:
    """On the CPU, for the model card of a checkpoint that training never validated."""
    tokens = min(config.data.max_valid_tokens or CARD_TOKENS, CARD_TOKENS)
    config = override(config, {"data.max_valid_tokens": tokens})
    with exact_float32():
        return task_for(config, run.corpus, Replicas(["/CPU:0"])).validate([params])


def _kept(run: RunFolder, key: str) -> dict[str, Any] | None:
    with suppress(Damaged, OSError):
        content = read_json(run.choice, FORMAT)
        if content.get("key") == key and checksum_matches(content):
            return content.get("validation")
    return None


def _better(
    run: RunFolder, config: Config, best: SavedModel, later: SavedModel, replicas: Replicas | None
) -> dict[str, Any]:
    """The validation of the one with the lower loss."""
    replicas = replicas or Replicas(devices.for_local_rank(config, 0, 1))
    alone = Replicas(replicas.devices[:1])
    alone.watchdog = replicas.watchdog
    task = task_for(config, run.corpus, alone)

    def validated(saved: SavedModel) -> dict[str, Any]:
        task.spec.check_fits(saved.weights)
        say(f"Validating the checkpoint of step {saved.step}, to find the best")
        result = task.validate(replicate(saved.weights, alone))
        return {"step": saved.step, **result}

    is_as_trained = config.model.model_dump() == run.config.model.model_dump()
    is_comparable = VALIDATED_WITH in best.progress and is_as_trained
    bar = best.validation if is_comparable else validated(best)
    result = validated(later)
    return result if result["loss"] < bar["loss"] else bar
