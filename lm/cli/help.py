"""--help and --version, and the manual's page of settings: `python -m lm.cli.help > docs/settings.md`."""

import importlib.metadata
import itertools
import textwrap
from collections.abc import Iterable, Iterator, Sequence
from typing import Literal, get_args, get_origin

from lm.cli.arguments import FLAGS, pairs_of, parse
from lm.config import effects
from lm.config.roles import FIXED, Names
from lm.config.settings import FIELDS, SLOTS
from lm.places import SHIPPED_CONFIGS
from lm.util import machine

PAGE_START = """# Settings

Any of these goes into a config file, or on the command line as `--key=value`. `lstm-lm --help
--mode=MODE` lists those that one mode reads. A *fixed* setting cannot change when a run is resumed.
A setting for a mode or a part that is not in use gets a note, which names what it needs.

This page is generated: `python -m lm.cli.help > docs/settings.md`.
"""

COMMON = Names(
    "config_file mode continue_learning split input references tune prompt plan logdir data_root device "
    "num_gpus use_horovod batch_size_per_gpu bptt max_steps num_epochs train_minutes eval_steps dtype "
    "load_model tokenizer.kind tokenizer.vocab_size model.embedding_size model.layers model.cell "
    "model.softmax optimizer.kind dropout.output optimizer.learning_rate schedule.kind "
    "eval.cache_size generate.max_tokens generate.temperature complete.k export.formats"
)
"""--help shows these first."""
ALL = FLAGS | FIELDS


def version() -> str:
    full = machine.installed("tensorflow")
    names = ("lstm-lm", "tensorflow") if full else ("lstm-lm-runtime", "onnxruntime")
    return ", ".join(f"{name} {importlib.metadata.version(name)}" for name in names)


def _default(name: str) -> object:
    default = ALL[name].default
    return list(default) if isinstance(default, tuple) else default


def _meaning(name: str) -> str:
    field = ALL[name]
    choices = get_args(field.annotation) if get_origin(field.annotation) is Literal else ()
    if name in SLOTS:
        choices = (*SLOTS[name].ours, "or your own as module:Class")
    text = " ".join(str(field.description).split())
    return f"{text}. Choices: {', '.join(choices)}" if choices else text


def _entry(name: str) -> str:
    start = f"  --{name}={_default(name)}"
    text = _meaning(name) + "".join(f" ({x.text})" for x in effects.of_its_part(name))
    return textwrap.fill(text, 120, initial_indent=f"{start:<40} ", subsequent_indent=" " * 41)


def _by_group(names: Iterable[str]) -> Iterator[tuple[str, list[str]]]:
    groups = itertools.groupby(names, lambda name: name.partition(".")[0] if "." in name else "")
    return ((group, list(names)) for group, names in groups)


def help_text(argv: Sequence[str]) -> str:
    """With --mode or --benchmark, only what that reads."""
    pairs = pairs_of([word for word in argv if word not in ("-h", "--help")])
    chosen = [f"--{key}={value}" for key, value in pairs if key in ("mode", "benchmark")]
    mode = parse(chosen)[0].action if chosen else None
    shown = [name for name in ALL if not mode or mode in effects.modes_of(name)]
    shipped = ", ".join(path.stem for path in sorted(SHIPPED_CONFIGS.glob("*.py")))
    lines = [
        "usage: lstm-lm --config_file=FILE --mode=MODE [--key=value ...]",
        "       lstm-lm --version",
        "       lstm-lm --help [--mode=MODE]    for all flags and settings, or for those of one mode",
        "",
        textwrap.fill(f"Shipped configs: {shipped}", 120, break_on_hyphens=False),
        "",
        "The common ones, with their defaults. A flag wins over the config file; None unsets.",
        *(_entry(name) for name in shown if name in COMMON),
        "",
        "The others:",
    ]
    for group, names in _by_group(name for name in shown if name not in COMMON):
        lines += ([""] if group else []) + [_entry(name) for name in names]
    return "\n".join(lines)


def page() -> str:
    def row(name: str) -> str:
        notes = "; ".join(
            (["fixed"] if name in FIXED else []) + [x.text for x in effects.conditions(name)]
        )
        meaning = _meaning(name).replace("|", "\\|").replace("<", "\\<")
        return f"| `{name}` | `{_default(name)!r}` | {meaning} | {notes} |"

    lines = [PAGE_START]
    sections = [("Flags, for the command line alone", list(FLAGS))]
    sections += [(f"`{x}`" if x else "Top level", names) for x, names in _by_group(FIELDS)]
    for title, names in sections:
        lines += [f"## {title}\n", "| Name | Default | Meaning | Needs |", "|---|---|---|---|"]
        lines += [*map(row, names), ""]
    return "\n".join(lines)


if __name__ == "__main__":
    print(page(), end="")
