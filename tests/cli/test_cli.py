import json
import pickle
import shutil
import sys

import pytest

import lm
from lm.cli.help import page
from lm.config import files
from lm.config.settings import FIELDS
from lm.data.corpus.prepare import prepare
from lm.places import SHIPPED_CONFIGS
from tests.support import ROOT, execute, finish, metrics, started, write_labelled

WITHOUT_TENSORFLOW = """
import sys, lm.cli
assert lm.cli.main(sys.argv[1:]) == 0
assert "tensorflow" not in sys.modules
"""


def test_help_lists_every_setting_and_prepare_needs_no_tensorflow(tiny):
    out, _ = execute(sys.executable, "-c", WITHOUT_TENSORFLOW, "--help")
    assert all(f"--{name}=" in out and field.description for name, field in FIELDS.items())
    assert (
        "vocab_size" in execute(sys.executable, "-c", WITHOUT_TENSORFLOW, tiny, "--mode=prepare")[0]
    )


@pytest.mark.parametrize(
    ("flag", "message"),
    [
        ("--batch_size_per_gpus=3", "Did you mean batch_size_per_gpu"),
        ("--learning_rate=3", "Did you mean optimizer.learning_rate"),
        ("--model.sofmax=full", "Did you mean model.softmax"),
        ("--continue_lerning", "Did you mean continue_learning"),
        ("--bptt=0", "greater than 0"),
        ("--bptt", "needs a value"),
        ("--dropout.input=nan", "dropout.input"),
        ("--dtype=half", "'mixed_bfloat16'"),
        ("--mode=run", "'train_eval'"),
        ("--model.layers=8,x", "model.layers"),
        ("--model.recurrent_projection=24", "below each layer's units, and one has 24"),
        ("--encoding=base64", "unknown encoding"),
        ("--tokenizer.vocab_size=6000000", "5000000"),
        ("--config_file=nothing", "quickstart"),
        ("--data_root=nowhere", "does not exist"),
        ("stray", "is not a flag"),
    ],
)
def test_mistakes_exit_with_2_and_name_the_fix(flag, message, tiny, command, tmp_path):
    assert message in command(tiny, f"--logdir={tmp_path}", "--enable_logs=false", flag, code=2).err


@pytest.mark.parametrize(
    ("source", "message"),
    [
        ("import lm\nconfig = lm.Config(model={'layer': [8]})", "Did you mean model.layers"),
        ("import lm\nconfig = 1 / 0", "line 2: ZeroDivisionError"),
        ("config = (", "SyntaxError"),
        ("config = {}", "must define"),
    ],
)
def test_mistakes_in_a_file(source, message, command, tmp_path):
    (tmp_path / "config.py").write_text(source)
    assert message in command(f"--config_file={tmp_path / 'config.py'}", code=2).err


def test_flags_win_and_the_printed_config_reads_back(tiny, command, tmp_path):
    flags = [
        "--num_epochs",
        "2",
        "--model.layers=[8, 4]",
        "--gpu_ids=1",
        "--max_grad_norm=None",
        "--model.tied=False",
        "--logdir=12",
    ]
    (tmp_path / "printed.py").write_text(command(tiny, *flags, "--print_config").out)
    config = files.read(tmp_path / "printed.py")
    assert (config.max_steps, config.num_epochs, config.max_grad_norm, config.logdir) == (
        None,
        2,
        None,
        "12",
    )
    assert (config.model.layers, config.model.tied, config.gpu_ids, config.bptt) == (
        (8, 4),
        False,
        (1,),
        10,
    )


def test_configs_and_corpora_pickle(text_folder):
    config = lm.Config(data_root=text_folder)
    corpus = prepare(config)
    pickled = pickle.dumps((config, corpus))
    assert len(pickled) < corpus.ids("train").nbytes / 2
    config_again, corpus_again = pickle.loads(pickled)
    assert config_again == config and (corpus_again.ids("train") == corpus.ids("train")).all()


@pytest.mark.slow
@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED_CONFIGS.glob("*.py")))
def test_every_shipped_config_trains(name, command, tmp_path):
    config = lm.load_config(name)
    assert config.eval.cache_size == 0
    (tmp_path / "text").write_text(
        " ".join(f"w{i % 150}" for i in range(20_000)).replace(" w0 ", "\n")
    )
    # One window, again and again, by a narrow model: only the config's own ways of learning are left.
    flags = [
        f"--data_root={tmp_path / 'text'}",
        "--data.max_train_tokens=40",
        "--data.random_offset=false",
    ]
    flags += ["--global_batch_size=4", "--bptt=10", "--device=cpu", "--model.embedding_size=32"]
    flags += [
        f"--model.layers={[min(n, 32) for n in config.model.layers[:2]]}",
        "--data.varied_windows=false",
        "--schedule.warmup_steps=0",
    ]
    flags += ["--model.num_sampled=50", "--model.cutoffs=20,60,120", "--loss_scale.initial=1024"]
    flags += ["--max_steps=150", "--print_loss_steps=15", f"--logdir={tmp_path / 'run'}"]
    flags += ["--tokenizer.vocab_size=None"] * (name == "lstm-pretrain")  # The text has too few.
    flags += ["--data.max_train_tokens=80"] * config.derive  # It refuses a text of 40 tokens.
    if config.task == "classifier":
        flags += [f"--data_root={write_labelled(tmp_path / 'labelled', (12, 3))}", "--bptt=2"]
    command(f"--config_file={name}", *flags)
    first, *_, last = (record["loss"] for record in metrics(tmp_path / "run", "train"))
    assert last < 0.8 * first


@pytest.mark.slow
def test_an_installed_package_trains_a_users_cell_on_1_and_3_replicas(tmp_path, monkeypatch):
    source = tmp_path / "source"
    shutil.copytree(ROOT / "lm", source / "lm", ignore=shutil.ignore_patterns("__pycache__"))
    shutil.copytree(ROOT / "configs", source / "configs")
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, source)
    pip = [sys.executable, "-m", "pip", "--quiet"]
    execute(*pip, "wheel", "--no-deps", "--no-build-isolation", "-w", tmp_path, source)
    execute(
        *pip, "install", "--no-deps", "--target", tmp_path / "site", next(tmp_path.glob("*.whl"))
    )
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("LSTM_LM_DATA")
    env = {"PYTHONPATH": str(tmp_path / "site"), "XDG_CACHE_HOME": str(tmp_path / "cache")}
    shutil.copy(ROOT / "examples/my_cell.py", tmp_path)
    words = [
        tmp_path / "site/bin/lstm-lm",
        "--config_file=quickstart",
        "--mode=train_eval",
        "--device=cpu",
    ]
    words += ["--model.cell=my_cell:CoupledLSTM", "--max_steps=10", "--global_batch_size=9"]
    with started([words, [*words, "--num_gpus=3", "--logdir=three"]], [env] * 2) as both:
        one, three = (json.loads(out)["loss"] for out, _ in finish(both))
    assert one == pytest.approx(three, abs=1e-4) and one < 6
    assert (tmp_path / "cache/lstm-lm/prepared").is_dir() and (
        tmp_path / "runs/quickstart/report.html"
    ).exists()


@pytest.mark.slow
@pytest.mark.parametrize(("end", "code"), [("pass", 0), ("1 / 0", 1), ("os.abort()", -6)])
def test_native_messages_are_dropped_only_if_all_goes_well(end, code):
    source = (
        f"import os, lm.util.framework as f\nwith f.quiet(): os.write(2, b'the' b' cause'); {end}"
    )
    assert ("the cause" in execute(sys.executable, "-c", source, code=code)[1]) == bool(code)


def test_the_help_begins_with_the_common_settings_and_the_manuals_page_is_current(command):
    out = command("--help").out
    assert out.index("--data_root=") < out.index("--optimizer.kind=") < out.index("--no_dir_check=")
    assert (ROOT / "docs/settings.md").read_text() == page(), (
        "python -m lm.cli.help > docs/settings.md"
    )
