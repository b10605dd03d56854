"""Flags, which say what to do, and settings, which go to the config."""

from collections.abc import Iterator, Sequence
from typing import Annotated, Literal

from pydantic import BeforeValidator, NonNegativeInt, PositiveInt, ValidationError

from lm.config.effects import TRAINING
from lm.config.overrides import may_belong_to_a_part, unknown_key
from lm.config.settings import FIELDS
from lm.openseq2seq.keys import TOP_LEVEL
from lm.util.errors import UserError
from lm.util.setting import Group

Mode = Literal[
    "prepare", "train", "train_eval", "eval", "infer", "score", "rescore", "complete", "export"
]


class Flags(Group):
    config_file: str | None = None
    """A config file, ours or OpenSeq2Seq's, or a shipped config's name"""
    mode: Mode = "train"
    """What to do; the last six work from --logdir alone"""
    continue_learning: bool | Literal["auto"] = False
    """Resume the run in logdir; auto also starts it if there is none"""
    no_dir_check: bool = False
    """Train in a logdir that holds other files"""
    enable_logs: bool = False
    """Keep the command, config file, git state and messages in logdir/logs"""
    split: Literal["valid", "test"] = "valid"
    """What eval reads"""
    input: str | None = None
    """A file for eval, score or complete, or of prompts or texts to classify for infer; - is stdin, which
    score, complete and a classifier read by default.
    For rescore, the n-best lists: ESPnet's or Kaldi's folder, or JSON Lines"""
    references: str | None = None
    """For rescore: a file with a line `ID words` for each utterance, to measure error rates"""
    tune: bool = False
    """For rescore: find the weights with the fewest errors, and keep them in the run folder"""
    prompt: str | None = None
    """A text to continue, classify or complete"""
    infer_output_file: str | None = None
    """Where infer writes, in place of stdout"""
    output: str | None = None
    """Where prepare writes the training text as the model reads it, as for building an n-gram model"""
    plan: bool = False
    """Say what training would need: steps, memory, disk and time. Nothing is trained"""
    benchmark: bool = False
    """Time training steps, and write nothing"""
    bench_steps: PositiveInt = 20
    """Steps that the benchmark runs"""
    bench_start: NonNegativeInt | None = None
    """The benchmark times the steps after this one; unset, the second half"""
    profile_steps: Annotated[
        tuple[PositiveInt, PositiveInt] | None,
        BeforeValidator(lambda text: (text.split("-") * 2)[:2]),
    ] = None
    """Record a profiler trace of these steps, as in 20-25, in logdir/tensorboard"""
    print_config: bool = False
    """Print the resolved settings as a config file, and stop"""
    trust_code: bool = False
    """Import the cell, head, optimizer or schedule of a user's own that the run names"""
    use_xla_jit: bool = False
    """OpenSeq2Seq's flag; no effect, as XLA is always on"""
    debug_port: int | None = None
    """OpenSeq2Seq's flag; no effect"""

    @property
    def action(self) -> str:
        if self.plan:
            return self.mode if self.mode in TRAINING else "train_eval"
        return "benchmark" if self.benchmark else self.mode


FLAGS = Flags.model_fields


def pairs_of(argv: Sequence[str]) -> Iterator[tuple[str, str]]:
    """`--key=value`, `--key value`, or a bare `--key` for true."""
    words = list(argv)
    while words:
        word = words.pop(0)
        if not word.startswith("--"):
            raise UserError(
                f"'{word}' is not a flag. Write --key=value, as in --config_file={word}."
            )
        key, equals, value = word[2:].partition("=")
        if not equals:
            field = (FIELDS | FLAGS).get(key)
            if words and not words[0].startswith("--"):
                value = words.pop(0)
            elif field and not isinstance(field.default, bool):
                raise UserError(f"--{key} needs a value. ({field.description}.)")
            else:
                value = "true"
        yield key, value


def last_of_each(argv: Sequence[str]) -> list[str]:
    """For a program whose own flags give way to later ones."""
    return [f"--{key}={value}" for key, value in dict(pairs_of(argv)).items()]


def parse(argv: Sequence[str]) -> tuple[Flags, dict[str, str]]:
    pairs: dict[str, str] = {}
    for key, value in pairs_of(argv):
        if key in pairs:
            several = (
                " For several corpora, use --data.mix."
                if key in ("data_root", "data.train")
                else ""
            )
            raise UserError(f"--{key} is given twice. Give it once.{several}")
        pairs[key] = value
    changes = {key: value for key, value in pairs.items() if key not in FLAGS}
    for key in changes:
        is_ours = key in FIELDS or may_belong_to_a_part(key)
        if not is_ours and key.partition("/")[0] not in TOP_LEVEL:
            raise UserError(unknown_key(key, also=FLAGS))
    try:
        return Flags.model_validate({k: v for k, v in pairs.items() if k not in changes}), changes
    except ValidationError as error:
        problem = error.errors()[0]
        name = str(problem["loc"][0])
        meaning = FLAGS[name].description
        raise UserError(
            f"Bad value '{pairs[name]}' for --{name}: {problem['msg']}. ({meaning}.)"
        ) from None
