"""Which settings are stored, passed on, or held fixed. A new setting usually needs no entry here."""

from fnmatch import fnmatchcase
from typing import Any

from lm.config.settings import Config, flatten
from lm.util.setting import Is


class Names:
    """Some settings: dotted names or globs, with spaces between them."""

    def __init__(self, patterns: str, but: str = "") -> None:
        self.patterns = patterns.split()
        self.exceptions = but.split()

    def __contains__(self, name: str) -> bool:
        return name not in self.exceptions and any(fnmatchcase(name, x) for x in self.patterns)

    def of(self, config: Config, mode: str = "python") -> dict[str, Any]:
        """Their values, with those of users' parts."""
        return {k: v for k, v in flatten(config.model_dump(mode=mode)).items() if k in self}


_HARDWARE = "device num_gpus gpu_ids use_horovod use_cudnn use_cpp_kernels use_int8"
_FILES = "data_root data.train data.valid data.test data.mix"
LENGTHS = {"max_steps", "num_epochs", "train_minutes"}
EXCLUSIVE = [LENGTHS, {"num_gpus", "gpu_ids"}]
"""Giving one of a set clears the others."""
FILES = Names(_FILES)
READING = Names("encoding data.text_field data.label_field data.label_pattern")
ADDRESSES = Names(f"{_FILES} logdir mirror load_model")
"""Each may be a URL, with a password or a signature in it."""
UNSTORED = Names(f"{_HARDWARE} derive logdir")
"""A run folder never passes these on."""
FIXED = Names("task model.* classifier.pooling optimizer.kind optimizer.freeze averaging.kind")
"""A run cannot be resumed with other values."""
PER_RANK = Names(
    f"{_HARDWARE} {_FILES} logdir mirror load_model processed_data_folder encoding tokenizer.* "
    "eval_batch_size_per_gpu max_minutes num_checkpoints cluster.timeout"
)
"""The ranks of a job may differ in these. How the text is read shows in the corpus's fingerprint."""
FOR_USE = Names(
    f"{_HARDWARE} encoding eval_batch_size_per_gpu restore_best_checkpoint cluster.* eval.* "
    "generate.* score.* complete.* export.*"
)
"""A config file may give these for a run that is already trained."""
TRAINED = Names("tokenizer.* model.* data.sentences classifier.pooling")
"""They describe the trained model, so the run's own values win over a config file's."""
EXPORTED = Names(
    "task bptt data.label_field data.sentences tokenizer.* model.* classifier.* eval.carry_state "
    "eval.bptt eval.streams generate.* score.*",
    but="tokenizer.vocabulary tokenizer.model tokenizer.replacements score.pair score.against score.ngram",
)
"""An export is handed on, so it keeps only what its use needs, and no path."""


def is_fixed(name: str, config: Config) -> bool:
    """A user's part may mark its own settings either way."""
    group, _, key = name.partition(".")
    for slot, part in config.users_parts.items():
        kind = slot.if_imported(part)
        if slot.group == group and kind and key in kind.model_fields:
            marks = kind.model_fields[key].metadata
            return Is.FIXED in marks or (name in FIXED and Is.FREE not in marks)
    return name in FIXED
