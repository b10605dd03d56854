"""When a setting acts. One that does not gets a note, so that none is ignored in silence."""

import operator
from collections.abc import Callable, Iterable, Iterator, Set
from typing import Any, NamedTuple

from lm.config import Config
from lm.config.roles import Names
from lm.config.settings import FIELDS, SLOTS, flatten
from lm.util.setting import Slot

TRAINING = {"train", "train_eval"}
STEPS = TRAINING | {"benchmark"}
PREPARING = STEPS | {"prepare"}
INFERENCE = {"eval", "infer", "score", "rescore", "complete"}
USING = INFERENCE | {"export"}
MODES = PREPARING | USING
READ_IN: dict[str, Set[str]] = {
    # The command's flags.
    "config_file mode plan benchmark print_config trust_code": MODES,
    "continue_learning no_dir_check enable_logs profile_steps": TRAINING,
    "bench_*": {"benchmark"},
    "input": INFERENCE,
    "output": {"prepare"},
    "split": {"eval"},
    "prompt": {"infer", "complete"},
    "infer_output_file": {"infer"},
    "references tune": {"rescore"},
    "use_xla_jit debug_port": set(),
    # The text.
    "task encoding": MODES,
    "derive data_root processed_data_folder load_model keep_tokenizer tokenizer.*": PREPARING,
    "data.train data.valid data.test data.mix data.valid_share data.hold_out": PREPARING,
    "data.max_held_out_bytes data.max_overlap": PREPARING,
    "data.text_field": MODES - {"rescore"},
    "data.label_field": PREPARING | {"eval", "infer"},
    "data.label_pattern": PREPARING | {"eval"},
    "data.sentences": MODES - {"prepare", "rescore"},
    # The model and its training.
    "model.spelling_* model.init_scale model.longest_memory model.forget_bias": STEPS,
    "model.num_sampled model.sampling_power model.batch_negatives": STEPS,
    "model.* restore_best_checkpoint": STEPS | USING,
    "classifier.pooling": STEPS | {"eval", "infer", "export"},
    "logdir": TRAINING | USING,
    "mirror *_minutes always_validate print_loss_steps save_checkpoint_steps": TRAINING,
    "num_checkpoints loss_scale.max_skips cluster.commit_steps": TRAINING,
    "eval_steps eval_growth *patience schedule.plateau_factor schedule.min_gain": {"train_eval"},
    "device gpu_ids": STEPS | INFERENCE,
    "num_gpus use_horovod bptt cluster.timeout cluster.reduction": STEPS | {"eval"},
    "use_cudnn": STEPS | {"eval", "score", "rescore"},
    "random_seed": STEPS | {"infer"},
    # Its use.
    "use_int8": INFERENCE,
    "eval_batch_size_per_gpu": {"train_eval", "eval", "score", "rescore"},
    "data.max_valid_tokens eval.carry_state eval.bptt eval.streams": {"train_eval", "eval"},
    "eval.*": {"eval"},
    "generate.*": {"infer"},
    "score.format": {"score", "rescore"},
    "score.tokens score.carry_state score.pair score.against": {"score"},
    "score.*": {"rescore"},
    "complete.*": {"complete"},
    "export.*": {"export"},
}
"""The modes that read a setting: the first entry that names it, or else `STEPS`."""
OF_TASK = {
    "language_model": Names(
        "eval.* generate.* score.* complete.* model.projection model.tied model.softmax model.output_bias "
        "model.spelling_* model.num_sampled model.sampling_power model.batch_negatives model.cutoffs "
        "model.cluster_shrink dropout.*_penalty tokenizer.split_sentences data.sentences data.carry_state "
        "data.shuffle data.random_offset data.varied_windows data.max_*_tokens data.max_held_out_bytes "
        "data.subword_dropout"
    ),
    "classifier": Names("classifier.* data.label_* data.valid_share"),
}


class Condition(NamedTuple):
    text: str
    holds: Callable[[Config], object]


def _when(name: str, *values: object) -> Condition:
    """Another setting must have one of `values`, or without any, a true one."""
    value_in = operator.attrgetter(name)
    if not values:
        return Condition(name, value_in)
    shown = " or ".join(str(x).lower() if isinstance(x, bool) else str(x) for x in values)
    return Condition(f"{name}={shown}", lambda config: value_in(config) in values)


NEEDS = {
    "tokenizer.* data.train data.valid data.test": Condition("data_root", lambda c: c.names_text),
    "tokenizer.min_count": _when("tokenizer.kind", "word", "char"),
    "tokenizer.algorithm tokenizer.hard_vocab_limit": _when("tokenizer.kind", "sentencepiece"),
    "data.subword_dropout": Condition(  # A corpus that is prepared already has its own tokenizer.
        "tokenizer.kind=sentencepiece",
        lambda c: c.tokenizer.kind == "sentencepiece" or not c.names_text,
    ),
    "keep_tokenizer": _when("load_model"),
    "iter_size": _when("global_batch_size", None),
    "use_cudnn cluster.reduction": _when("device", "auto", "gpu"),
    "num_gpus cluster.reduction": _when("use_horovod", False),
    "cluster.commit_steps": _when("use_horovod"),
    "model.spelling_vectors": Condition(
        "model.softmax=full or sampled", lambda c: c.model.softmax != "adaptive"
    ),
    "model.spelling_features": _when("model.spelling_vectors"),
    "model.init_scale model.longest_memory model.forget_bias": Condition(
        "new weights, not load_model's", lambda c: not (c.load_model and c.keep_tokenizer)
    ),
    "dropout.*hidden": Condition("two layers or more", lambda c: len(c.model.layers) > 1),
    "dropout.locked": Condition(
        "dropout.input, hidden or output",
        lambda c: (
            c.dropout.input
            or c.dropout.output
            or (c.model.layers[1:] and (c.dropout.hidden or c.dropout.last_hidden))
        ),
    ),
    "optimizer.nesterov": _when("optimizer.momentum"),
    "optimizer.l2_variables": _when("optimizer.l2"),
    "optimizer.larc.*": _when("optimizer.larc.eta"),
    "schedule.plateau_factor": _when("schedule.plateau_patience"),
    "averaging.decay": _when("averaging.kind", "moving"),
    "averaging.patience averaging.start_step": _when("averaging.kind", "asgd"),
    "loss_scaling loss_scale.initial loss_scale.factor loss_scale.window loss_scale.minimum "
    "loss_scale.maximum": Condition("dtype=mixed", lambda c: c.scales_loss),
    "loss_scale.log_max loss_scale.beta* loss_scale.deviations": Condition(
        "dtype=mixed and loss_scaling=LogMax",
        lambda c: c.scales_loss and c.loss_scaling == "LogMax",
    ),
    "eval.carry_state eval.bptt eval.streams": _when("data.sentences", False),
    "eval.bptt": _when("eval.carry_state", False),
    "eval.cache_theta eval.cache_lambda": _when("eval.cache_size"),
    "eval.dynamic_*": _when("eval.dynamic"),
    "generate.top_k generate.top_p": _when("generate.temperature"),
}
"""Besides its task, and its cell, head, optimizer or schedule."""


def modes_of(name: str) -> Set[str]:
    return next((modes for names, modes in READ_IN.items() if name in Names(names)), STEPS)


def is_of_task(name: str, task: str) -> bool:
    return not any(name in names for other, names in OF_TASK.items() if other != task)


def of_its_part(name: str) -> list[Condition]:
    """For a setting of one of our parts: that the config chooses a part which has it."""
    group, _, key = name.partition(".")

    def condition(slot: Slot[Any]) -> Condition:
        def holds(config: Config) -> bool:
            kind = slot.if_imported(operator.attrgetter(slot.name)(config))
            return not kind or key in kind.model_fields

        return Condition(f"{slot.name}={' or '.join(slot.owners(key))}", holds)

    return [condition(x) for x in SLOTS.values() if x.group == group and x.owners(key)]


def conditions(name: str) -> list[Condition]:
    return of_its_part(name) + [x for names, x in NEEDS.items() if name in Names(names)]


def lacks(name: str, config: Config) -> str | None:
    """What else the setting needs in order to act."""
    tasks = [_when("task", task) for task, names in OF_TASK.items() if name in names]
    return next((x.text for x in tasks + conditions(name) if not x.holds(config)), None)


def not_default(config: Config) -> list[str]:
    values = flatten(config.model_dump())
    return [name for name, field in FIELDS.items() if values[name] != field.default]


def outside_mode(names: Iterable[str], mode: str) -> Iterator[str]:
    """Notes on those that `mode` does not read. A training run keeps its settings, so those for using a
    model still act later."""
    where = "with --benchmark" if mode == "benchmark" else f"in --mode={mode}"
    unread = [name for name in names if mode not in modes_of(name)]
    kept = [x for x in unread if mode in TRAINING and x in FIELDS and modes_of(x) & USING]
    if kept:
        yield f"{', '.join(kept)}: no effect {where}, but kept with the run for later modes."
    if lost := [name for name in unread if name not in kept]:
        yield f"{', '.join(lost)}: no effect {where}."


def unmet(names: Iterable[str], config: Config, mode: str) -> Iterator[str]:
    """Notes on those that `mode` reads, but that other settings leave without effect."""
    by_cause: dict[str, list[str]] = {}
    for name in names:
        if mode in modes_of(name) and (cause := lacks(name, config)):
            by_cause.setdefault(cause, []).append(name)
    return (f"{', '.join(each)}: no effect without {cause}." for cause, each in by_cause.items())
