"""No setting is ignored in silence, and one that is said to have no effect has none."""

import re
from typing import Literal, get_args, get_origin

import pytest

import lm
import lm.cli.modes
from lm.cli.arguments import FLAGS
from lm.cli.help import COMMON
from lm.config import effects, roles
from lm.config.roles import Names
from lm.config.settings import FIELDS

SPECIAL = {
    **dict.fromkeys(
        ["logdir", "data_root", "processed_data_folder", "load_model", "mirror"], "elsewhere"
    ),
    **dict.fromkeys(["data.train", "data.valid", "data.test", "data.text_field"], "other"),
    **dict.fromkeys(
        [
            "tokenizer.vocabulary",
            "tokenizer.model",
            "export.folder",
            "export.tokens",
            "export.check",
            "score.ngram",
            "score.against",
            "complete.block",
        ],
        "elsewhere",
    ),
    **dict.fromkeys(["optimizer.freeze", "optimizer.l2_variables", "generate.prompts"], "layer"),
    **dict.fromkeys(["eval.cache_lambda", "eval.dynamic_decay", "dropout.last_hidden"], 0.3),
    "data.label_field": "other",
    "data.label_pattern": "other",
    "classifier.pooling": "max",
    "encoding": "cp1252",
    "data.mix": '{"elsewhere": 1}',
    "tokenizer.language": "de",
    "device": "cpu",
    "gpu_ids": 0,
    "loss_scaling": "LogMax",
    "tokenizer.replacements": "[('w', 'v')]",
    "export.formats": "onnx",
    "score.format": "json",
    "score.pair": "a,b",
    "score.carry_state": True,
    "model.cell": "gru",
    "model.softmax": "sampled",
    "optimizer.kind": "sgd",
    "schedule.kind": "cosine",
    "model.cluster_shrink": 3,
    "loss_scale.factor": 3,
    "schedule.min_lr": 0.001,
}
# These are valid only beside another setting, or not beside one.
COMPANIONS = {
    "tokenizer.model": ["--tokenizer.kind=sentencepiece"],
    "data.shuffle": ["--data.carry_state=false"],
    "schedule.factors": ["--schedule.boundaries=3"],
    "schedule.boundaries": ["--schedule.factors=3"],
}
APART = {
    "data.mix",
    "tokenizer.model",
    "tokenizer.vocabulary",
    "data.shuffle",
    "num_epochs",
    "train_minutes",
    "gpu_ids",
    "model.recurrent_projection",
}


def flag(name):
    """With a value that is not the default."""
    default, kind = FIELDS[name].default, FIELDS[name].annotation
    if name in SPECIAL:
        value = SPECIAL[name]
    elif get_origin(kind) is Literal:
        value = next(each for each in get_args(kind) if each != default)
    elif isinstance(default, bool):
        value = not default
    else:
        value = (default / 2 or 0.3) if isinstance(default, float) else 3
    return f"--{name}={value}"


def noted(err):
    lists = re.findall(r"(?m)^Note: ([\w., ]+): no effect", err)
    return {name for each in lists for name in each.split(", ")}


def test_each_setting_gets_a_note_where_it_cannot_apply(text_folder, trained, command, monkeypatch):
    # The notes come first.
    monkeypatch.setitem(lm.cli.modes.USES, "export", lambda *_: None)
    for name in FIELDS.keys() - {"task"}:  # Every mode reads that one.
        # Preparation reads only what concerns the text, and an export none of that.
        starts = ("data", "tokenizer", "encoding", "processed", "load_", "keep_", "derive")
        if name.startswith(starts) and name != "data.sentences":
            flags = ["--mode=export", f"--logdir={trained}"]
        else:
            flags = ["--mode=prepare", f"--data_root={text_folder}", "--derive=false"]
        assert name in noted(command(*flags, flag(name), *COMPANIONS.get(name, [])).err)


@pytest.mark.parametrize("mode", ["prepare", "benchmark", "eval", "infer", "score", "complete"])
def test_what_a_mode_does_not_read_changes_nothing(mode, tiny, trained, command, tmp_path):
    (tmp_path / "lines").write_text("w0 w3\nw1\n")
    flags = {
        "prepare": [tiny, "--mode=prepare"],
        "benchmark": [tiny, "--benchmark"],
    }.get(mode, [f"--logdir={trained}", f"--mode={mode}", f"--input={tmp_path / 'lines'}"])
    idle = {name for name in FIELDS.keys() - APART if mode not in effects.modes_of(name)}
    plain, changed = command(*flags), command(*flags, *map(flag, idle))
    assert noted(changed.err) - noted(plain.err) == idle
    assert (
        changed.result["loss"] == plain.result["loss"]
        if mode == "benchmark"
        else changed.out == plain.out
    )


def test_what_other_settings_leave_idle_changes_nothing(text_folder, command):
    flags = [
        f"--data_root={text_folder}",
        "--benchmark",
        "--optimizer.kind=sgd",
        "--optimizer.learning_rate=1",
    ]
    flags += [
        "--model.layers=8",
        "--model.embedding_size=8",
        "--bptt=8",
        "--device=cpu",
        "--derive=false",
    ]
    idle = """keep_tokenizer use_cudnn cluster.reduction tokenizer.algorithm
        model.num_sampled model.sampling_power model.batch_negatives
        model.cutoffs model.cluster_shrink model.norm_epsilon model.mogrifier_rounds model.mogrifier_rank
        dropout.hidden dropout.last_hidden dropout.locked optimizer.beta1 optimizer.beta2 optimizer.epsilon
        optimizer.nesterov optimizer.initial_accumulator optimizer.muon_scale optimizer.l2_variables
        optimizer.larc.mode schedule.hold_steps schedule.min_lr schedule.decay_steps schedule.power
        schedule.staircase schedule.boundaries schedule.factors averaging.decay averaging.start_step
        loss_scaling loss_scale.initial loss_scale.log_max"""
    plain, changed = command(*flags), command(*flags, *map(flag, idle.split()))
    assert (noted(plain.err), noted(changed.err)) == (set(), set(idle.split()))
    assert changed.result["loss"] == plain.result["loss"]
    more = [
        "--optimizer.l2=1",
        "--optimizer.l2_variables=x",
        "--model.residual",
        "--model.layers=9",
    ]
    assert re.search("residual has no effect.*l2 has no effect", command(*flags, *more).err)


def test_flags_and_sources_that_leave_something_idle(trained, text_folder, command, tmp_path):
    prepare = ["--mode=prepare", f"--processed_data_folder={tmp_path}"]
    err = command(
        *prepare, f"--data_root={text_folder}", "--split=test", "--prompt=a", "--continue_learning"
    ).err
    assert noted(err) == {"split", "prompt", "continue_learning"}
    assert noted(command(*prepare, "--tokenizer.kind=char", "--data.valid=x").err) == {
        "tokenizer.kind",
        "data.valid",
    }
    err = command(
        "--mode=prepare",
        f"--data_root={text_folder}",
        f"--load_model={trained}",
        "--tokenizer.kind=char",
    ).err
    assert "tokenizer.kind" in noted(err)
    text = f"--input={text_folder / 'test.txt'}"
    err = command(
        "--mode=eval", f"--logdir={trained}", text, "--split=test", "--eval.cache_theta=1"
    ).err
    assert noted(err) == {"split", "eval.cache_theta"}
    assert "model.layers" in noted(
        command("--mode=infer", f"--logdir={trained}", "--config_file=lstm-phone").err
    )


@pytest.mark.parametrize(
    "name",
    [
        "quickstart",
        "lstm-phone",
        "lstm-rescore",
        "lstm-wkt2-cpu",
        "lstm-wkt2-cpu-long",
        "lstm-wkt2-fp32",
        "lstm-wkt2-mogrifier",
        "lstm-wkt103-mixed",
        "lstm-wkt103-adaptive",
        "lstm-sentencepiece",
        "lstm-pretrain",
        "lstm-classifier",
    ],
)
def test_no_shipped_config_has_an_idle_setting(name):
    config = lm.load_config(name, {"data_root": "text"})
    assert list(effects.unmet(effects.not_default(config), config, "train_eval")) == []


def test_help_for_one_mode_and_the_version(command):
    out = command("--mode=score", "--help").out
    assert "--score.format=" in out and "--input=" in out
    assert "--optimizer." not in out and "--prompt=" not in out
    assert re.fullmatch(r"lstm-lm \d\S+, tensorflow 2\.\S+\n", command("--version").out)


def test_each_name_in_a_list_of_settings_is_one():
    lists = [x for x in vars(roles).values() if isinstance(x, Names)]
    lists += [*effects.OF_TASK.values(), *map(Names, [*effects.READ_IN, *effects.NEEDS])]
    lists += [COMMON, lm.cli.modes.FOR_CHECKPOINTS]
    for pattern in (x for names in lists for x in names.patterns + names.exceptions):
        assert any(name in Names(pattern) for name in FLAGS | FIELDS), pattern
