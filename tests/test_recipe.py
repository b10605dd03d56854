"""`auto`: what it derives, and that a run of it is a plain run."""

import shutil
from http.server import SimpleHTTPRequestHandler
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from tensorboard.backend.event_processing.plugin_event_accumulator import EventAccumulator
from tensorboard.plugins.hparams import metadata

import lm
from lm import resolve
from lm.config import effects
from lm.config.overrides import override
from lm.data.corpus.store import Size
from lm.data.pipeline import Windows
from lm.recipe import Recipe
from lm.training import planning
from tests.support import assert_identical, metrics, serve

SMALL = ["--device=cpu", "--model.layers=24", "--model.embedding_size=16", "--dtype=float32"]


def derived(tokens, settings=None, **budget):
    """For a text of so many tokens, which need not exist."""
    config = lm.load_config(
        "auto", {"data_root": "text", "device": "cpu"} | budget | (settings or {})
    )
    recipe = Recipe(config)
    config = override(config, recipe.for_preparing(has_tokenizer=False))
    counts = np.zeros(recipe.vocabulary(4 * tokens).get("tokenizer.vocab_size", 1000), int)
    counts[0] = tokens
    valid = Size(max(1, min(tokens // 18, 100_000)))
    return recipe.completed(config, SimpleNamespace(counts=counts, sizes={"valid": valid}))


@pytest.fixture
def home(tmp_path, text_folder, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy(text_folder / "train.txt", "my text.txt")
    return tmp_path


@given(
    tokens=st.integers(6, 32).flatmap(lambda x: st.integers(2**x, 2 ** (x + 1))),
    budget=st.just({})
    | st.fixed_dictionaries({"train_minutes": st.floats(0.001, 1e5)})
    | st.fixed_dictionaries({"num_epochs": st.floats(0.001, 1e3)})
    | st.fixed_dictionaries({"max_steps": st.integers(1, 10**7)}),
    hardware=st.sampled_from(
        [{}, {"num_gpus": 3}, {"device": "gpu"}, {"device": "gpu", "num_gpus": 64}]
    ),
)
def test_any_text_and_budget_get_a_plain_config_whose_batch_fits(tokens, budget, hardware):
    config = derived(tokens, hardware, **budget)
    assert config.global_batch_size * config.bptt <= tokens and not config.derive
    assert all(getattr(config, name) == value for name, value in budget.items())
    assert list(effects.unmet(effects.not_default(config), config, "train_eval")) == []
    assert config.schedule.warmup_steps <= (config.max_steps or np.inf)


def test_the_budget_sizes_the_model_the_epochs_the_dropout_and_the_text_the_vocabulary():
    short, long = (derived(10**8, train_minutes=x) for x in (1, 600))
    assert short.model.layers[0] < long.model.layers[0] and short.bptt < long.bptt
    assert short.global_batch_size * short.bptt < long.global_batch_size * long.bptt
    assert short.optimizer.learning_rate > long.optimizer.learning_rate
    once, often = (derived(400_000, num_epochs=x) for x in (1, 60))
    assert (
        once.dropout.output
        == 0
        < often.dropout.output
        < derived(40_000, num_epochs=60).dropout.output
    )
    assert once.tokenizer.vocab_size < short.tokenizer.vocab_size
    assert derived(40_000, train_minutes=600).num_epochs and not short.num_epochs


def test_gpus_get_mixed_precision_and_enough_rows_each():
    config = derived(120_000_000, {"device": "gpu", "num_gpus": 8}, train_minutes=60)
    assert config.dtype == "mixed" and config.global_batch_size >= 8 * 64
    assert len(config.model.layers) > 1 and config.model.softmax == "sampled"


def test_only_pieces_that_were_learnt_from_a_small_text_get_subword_dropout():
    assert derived(400_000).data.subword_dropout > 0 == derived(10**8).data.subword_dropout
    given_pieces = {"tokenizer.kind": "sentencepiece", "tokenizer.model": "file"}
    for other in ({"load_model": "run"}, given_pieces, {"tokenizer.kind": "char"}):
        assert derived(400_000, other).data.subword_dropout == 0


def test_a_flag_wins_and_the_rest_is_derived_around_it():
    plain = derived(400_000, train_minutes=2)

    def around(settings):
        return derived(400_000, settings, train_minutes=2)

    wide = around({"model.layers": [1024]})
    assert wide.model.layers == (1024,) and wide.model.embedding_size > plain.model.embedding_size
    assert wide.averaging.decay < plain.averaging.decay  # It takes fewer steps.
    assert around({"bptt": 4 * plain.bptt}).global_batch_size <= plain.global_batch_size / 2
    assert around({"batch_size_per_gpu": 7}).global_batch_size is None
    assert around({"dropout.output": 0}).dropout.input == 0 < plain.dropout.input
    assert around({"optimizer.learning_rate": 1e-4}).schedule.min_lr == 4e-5
    assert around({"optimizer.kind": "sgd"}).optimizer.learning_rate > 1
    assert around({"max_grad_norm": None}).max_grad_norm is None
    assert around({"tokenizer.min_count": 2}).tokenizer.kind == "word"


def test_fine_tuning_is_gentler_and_drops_more_the_more_often_it_reads():
    once, often = (
        derived(40_000, {"load_model": "run", "model.layers": [320]}, num_epochs=x) for x in (1, 30)
    )
    anew = derived(40_000, {"model.layers": [320]}, num_epochs=30)
    assert often.optimizer.learning_rate < min(x.optimizer.learning_rate for x in (once, anew))
    assert once.dropout.output < often.dropout.output


def test_one_command_trains_keeps_its_best_resumes_and_can_be_repeated(home, command, monkeypatch):
    monkeypatch.setattr(planning, "step_seconds", lambda *_: 1.0)
    monkeypatch.setattr(planning, "validation_seconds", lambda *_: 0.0)
    flags = ["--data_root=my text.txt", "--train_minutes=1", "--save_checkpoint_steps=20", *SMALL]
    done, run = command(*flags), Path("runs/my-text")
    assert "The recipe" in done.err and "no effect" not in done.err
    assert done.result["logdir"] == str(run) and (run / "checkpoints/best.npz").exists()
    assert (
        done.result["best_bits_per_byte"] < 2
        and lm.load(run).config.tokenizer.kind == "sentencepiece"
    )

    monkeypatch.setattr(planning, "step_seconds", lambda *_: 1 / 0)  # No speed is measured again.
    monkeypatch.setattr("lm.parallel.devices.own_cores", lambda: 64)
    cut = shutil.copytree(run, "runs/my-text-2")
    for path in sorted(Path(cut).glob("checkpoints/step-*"))[1:]:
        path.unlink()
    assert (
        "Resuming from step 20" in command(*flags, "--config_file=auto", "--continue_learning").err
    )
    assert_identical(run, Path(cut))

    Path("plain.py").write_text(printed := command(f"--logdir={run}", "--print_config").out)
    assert "derive" not in printed and f"max_steps={done.result['step']}," in printed
    command("--config_file=plain.py", "--logdir=again", "--device=cpu")
    assert_identical(run, Path("again"))

    events = EventAccumulator(str(run / "tensorboard")).Reload()
    (content,) = events.PluginTagToContent("hparams").values()
    settings = metadata.parse_session_start_info_plugin_data(content).hparams
    assert settings["model.embedding_size"].number_value == 16
    best = events.Tensors("best/bits_per_byte")[-1].tensor_proto.float_val
    assert best == pytest.approx([done.result["best_bits_per_byte"]])


def test_a_new_run_takes_a_new_folder_and_a_mirror_gives_its_settings(home, command, untrained):
    flags = ["--data_root=my text.txt", "--max_steps=1", *SMALL]
    assert command(*flags, "--mirror=copy").result["logdir"] == "runs/my-text"
    assert command(*flags).result["logdir"] == "runs/my-text-2"
    longer = ["--data_root=my text.txt", "--max_steps=2", "--mirror=copy", "--continue_learning"]
    assert "embedding 16, lstm 24" in command(*longer, "--logdir=elsewhere", "--device=cpu").err


def test_without_a_budget_it_stops_when_validation_does(home):
    lines = Path("my text.txt").read_text().splitlines()
    small = {"model.layers": [24], "model.embedding_size": 16, "dtype": "float32", "device": "cpu"}
    result = lm.train(lm.load_config("auto", small), train=lines[:120], validate=False)
    assert result["stopped"] == "early_stopping" and result["logdir"] == "runs/text"
    losses = [x["loss"] for x in metrics(Path("runs/text"), "valid")]
    assert result["best_loss"] == min(losses) < losses[0]


@pytest.mark.parametrize(
    "text", ["ab " * 700, "".join(map(chr, range(0x4E00, 0x5100)))], ids=["few", "many"]
)
def test_a_short_text_gets_as_many_pieces_as_it_can_have_and_must(text, home):
    Path("short.txt").write_text(text)
    config, corpus = resolve.corpus_for(lm.load_config("auto", {"data_root": "short.txt"}))
    assert corpus.tokenizer.decode(corpus.tokenizer.encode(text)) == text
    assert Windows(len(corpus.ids("train")), config.global_batch_size, config).steps_per_epoch > 1


def test_too_little_text_is_refused_with_its_cause(home, command):
    Path("short.txt").write_text("".join(f"{word}\n" for word in "abcdefghijklmnopqrstuvwxyz"))
    assert "Give more text" in command("--data_root=short.txt", code=2).err
    assert "--data_root" in command("--train_minutes=1", code=2).err


def test_a_text_is_downloaded_once_to_be_measured_and_prepared(home, command, monkeypatch):
    from lm.data.corpus import web

    downloads, download = [], web.download
    monkeypatch.setattr(web, "download", lambda *x: downloads.append(x) or download(*x))
    with serve(SimpleHTTPRequestHandler) as site:
        flags = [f"--data_root={site}/my%20text.txt", "--train_minutes=1"]
        prepared = command(*flags, "--mode=prepare").result
        Path("plain.py").write_text(command(*flags, "--print_config").out)
        assert command("--config_file=plain.py", "--mode=prepare").result == prepared
    assert len(downloads) == 1


def test_other_configs_keep_their_defaults_and_a_classifier_has_its_own(labelled, command):
    assert not lm.Config().derive and not lm.load_config("lstm-sentencepiece").always_validate
    printed = command(labelled[-1], "--task=classifier", "--bptt=5", "--print_config").out
    assert "bptt=5," in printed and "'layer_decay': 0.5" in printed and "logdir" not in printed
    assert "derive" not in printed
