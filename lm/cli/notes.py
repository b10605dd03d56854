"""Tell the user of each flag that this command will not act on."""

from collections.abc import Iterable, Iterator

from lm.cli.arguments import FLAGS, Flags
from lm.config import Config, effects
from lm.config.settings import SETTINGS, named
from lm.util.console import note
from lm.util.setting import In, Is, Unless


def _notes(flags: Flags, settings: list[str], config: Config) -> Iterator[str]:
    mode = flags.action
    given = flags.model_fields_set
    if mode == "train" and (config.always_validate or config.derive):
        mode = "train_eval"
    yield from (
        f"{x}: no effect {effects.where(mode)}."
        for x in sorted(given)
        if not FLAGS[x].modes.has(mode)
    )
    yield from effects.outside_mode(settings, mode)
    # Training says these in its summary, for a config file's settings too.
    if not In.STEPS.has(mode):
        yield from effects.unmet(
            effects.not_default(config) if mode == "prepare" else settings, config, mode
        )
    if In.USING.has(mode):
        for name in (*sorted(given), *settings):
            rivals = (flag for x in (FLAGS | SETTINGS)[name].facts(Unless) for flag in x.flags)
            if winners := given.intersection(rivals):
                yield f"{name}: no effect beside --{min(winners)}."
        if mode in ("eval", "infer") and not flags.input:
            yield from (
                f"{x}: no effect without --input." for x in named(Is.READING) if x in settings
            )
        if "data.max_valid_tokens" in settings and (flags.input or flags.split == "test"):
            yield "data.max_valid_tokens: it shortens only the validation split."


def say_what_is_idle(
    flags: Flags, changes: Iterable[str], config: Config, is_export: bool = False
) -> None:
    settings = [name for name in changes if name in SETTINGS]
    for text in _notes(flags, settings, config):
        note(text)
    if is_export and (names := [x for x in settings if Is.FOR_CHECKPOINTS in SETTINGS[x].traits]):
        note(f"{', '.join(names)}: no effect on an export.")
