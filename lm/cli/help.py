"""--help and --version, and the manual's page of settings: `python -m lm.cli.help > docs/settings.md`."""

import importlib.metadata
import itertools
import textwrap
from collections.abc import Iterator, Mapping, Sequence
from typing import Literal, get_args, get_origin

from lm.cli.arguments import FLAGS, pairs_of, parse
from lm.config.settings import SETTINGS, SLOTS
from lm.places import SHIPPED_CONFIGS
from lm.util import machine
from lm.util.setting import In, Is, Setting
from lm.util.slots import Slot

PAGE_START = """# Settings

Any of these goes into a config file, or on the command line as `--key=value`. `lstm-lm --help
--mode=MODE` lists those that one mode reads. A *fixed* setting cannot change when a run is resumed.
A setting that cannot act gets a note, which names what it needs.

This page is generated: `python -m lm.cli.help > docs/settings.md`.
"""


def version() -> str:
    full = machine.installed("tensorflow")
    names = ("lstm-lm", "tensorflow") if full else ("lstm-lm-runtime", "onnxruntime")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def _default(setting: Setting) -> object:
    default = setting.field.default
    return list(default) if isinstance(default, tuple) else default


def _meaning(setting: Setting) -> str:
    field = setting.field
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    for slot in setting.facts(Slot):
        choices = (*slot.ours, "or your own as module:Class")
    return " ".join(
        f"{field.description}{'. Choices: ' + ', '.join(choices) if choices else ''}".split()
    )


def _entry(name: str, setting: Setting) -> str:
    start = f"  --{name}={_default(setting)}"
    owner = [f" ({x.what})" for x in setting.needs if x.what.partition("=")[0] in SLOTS]
    text = _meaning(setting) + "".join(owner[:1])
    return textwrap.fill(text, 120, initial_indent=f"{start:<40} ", subsequent_indent=" " * 41)


def _by_group(settings: Mapping[str, Setting]) -> Iterator[tuple[str, list[str]]]:
    groups = itertools.groupby(settings, lambda name: name.partition(".")[0] * ("." in name))
    return ((group, list(names)) for group, names in groups)


def help_text(argv: Sequence[str]) -> str:
    """With --mode or --benchmark, only what that reads."""
    pairs = pairs_of([word for word in argv if word not in ("-h", "--help")])
    chosen = [f"--{key}={value}" for key, value in pairs if key in ("mode", "benchmark")]
    mode = parse(chosen)[0].action if chosen else None
    shown = {name: x for name, x in (FLAGS | SETTINGS).items() if not mode or x.modes.has(mode)}
    common = {name: x for name, x in shown.items() if Is.COMMON in x.traits}
    shipped = ", ".join(path.stem for path in sorted(SHIPPED_CONFIGS.glob("*.py")))
    lines = [
        "usage: lstm-lm --config_file=FILE --mode=MODE [--key=value ...]",
        "       lstm-lm --version",
        "       lstm-lm --help [--mode=MODE]    for all flags and settings, or for those of one mode",
        "",
        textwrap.fill(f"Shipped configs: {shipped}", 120, break_on_hyphens=False),
        "",
        "The common ones, with their defaults. A flag wins over the config file; None unsets.",
        *itertools.starmap(_entry, common.items()),
        "",
        "The others:",
    ]
    for group, names in _by_group({name: x for name, x in shown.items() if name not in common}):
        lines += [""] * bool(group) + [_entry(name, shown[name]) for name in names]
    return "\n".join(lines)


def page() -> str:
    def row(name: str, setting: Setting) -> str:
        needs = [
            x.what for x in setting.needs if x.modes is In.ALL and not x.what.startswith("task=")
        ]
        notes = "; ".join(["fixed"] * (Is.FIXED in setting.traits) + needs)
        meaning = _meaning(setting).replace("|", "\\|").replace("<", "\\<")
        return f"| `{name}` | `{_default(setting)!r}` | {meaning} | {notes} |"

    lines = [PAGE_START]
    sections = [("Flags, for the command line alone", list(FLAGS))]
    sections += [(f"`{x}`" if x else "Top level", names) for x, names in _by_group(SETTINGS)]
    for title, names in sections:
        lines += [f"## {title}\n", "| Name | Default | Meaning | Needs |", "|---|---|---|---|"]
        lines += [*(row(name, (FLAGS | SETTINGS)[name]) for name in names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
