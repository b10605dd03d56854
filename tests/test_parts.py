"""The parts of examples/my_cell.py and docs/extending.md, from a folder of their own."""

import shutil
import sys
from contextlib import contextmanager

import pytest

import lm
from lm.config.files import as_source
from lm.config.overrides import override, with_users_parts
from lm.runs.folder import RunFolder
from tests.support import ROOT, assert_identical, execute, metrics, python_blocks

PARTS = [
    "--model.cell=my_cell:CoupledLSTM",
    "--model.softmax=my_parts:Mixture",
    "--model.experts=3",
    "--optimizer.kind=my_parts:Adamax",
    "--optimizer.learning_rate=0.06",  # Adamax's steps are shorter than Adam's, and the sawtooth halves them.
    "--schedule.kind=my_parts:Sawtooth",
    "--schedule.period=25",
]
TRAINING = [
    "--mode=train_eval",
    "--dtype=mixed",
    "--loss_scale.initial=1024",
    "--save_checkpoint_steps=280",
    "--max_steps=300",
]


@contextmanager
def working_in(folder):
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        patch.setattr(sys, "path", list(sys.path))
        try:
            yield
        finally:
            for name in ("my_cell", "my_parts", "broken"):
                sys.modules.pop(name, None)


@pytest.fixture
def home(tmp_path):
    with working_in(write_parts(tmp_path)):
        yield tmp_path


def write_parts(folder):
    shutil.copy(ROOT / "examples/my_cell.py", folder)
    (folder / "my_parts.py").write_text(python_blocks("extending.md")[0])
    return folder


@pytest.mark.slow
def test_they_train_in_float16_resume_and_export_and_a_run_imports_nothing(home, tiny, command):
    done = command(tiny, *PARTS, *TRAINING, "--logdir=run")
    run, lines = home / "run", metrics(home / "run", "train")
    assert lines[-1]["loss"] < lines[0]["loss"] - 0.3 and lines[-1]["skipped"] == 0
    assert [x["learning_rate"] for x in lines[:3]] == pytest.approx(
        [0.06 * (1 - n / 25) for n in (9, 19, 4)]
    )
    stored = RunFolder(run).config
    assert (stored.model.experts, stored.model.forget_bias, stored.optimizer.beta2) == (
        3,
        1.0,
        0.99,
    )

    cut = shutil.copytree(run, home / "cut")
    (cut / "checkpoints/step-00000300.npz").unlink()
    del sys.modules["my_cell"], sys.modules["my_parts"]
    resume = [f"--logdir={cut}", "--mode=train_eval", "--continue_learning"]
    text = f"--data_root={stored.data_root}"
    for flags in (
        resume,
        ["--logdir=run", "--mode=eval"],
        ["--logdir=run", "--mode=export"],
        ["--load_model=run", text, "--logdir=new"],
        ["--load_model=run", tiny, "--task=classifier", "--logdir=new"],
        ["--mirror=run", "--logdir=new", "--continue_learning"],
    ):
        assert "--trust_code" in command(*flags, code=2).err
    with pytest.raises(lm.UserError, match=r"my_cell:CoupledLSTM.*trust_code=True"):
        lm.load(run)
    assert "my_cell" not in sys.modules and "my_parts" not in sys.modules
    assert "experts was 3, is 2" in command(tiny, *PARTS, *resume, "--model.experts=2", code=2).err
    command(*resume, "--trust_code")
    assert_identical(run, cut)

    model = lm.load(run, trust_code=True)
    assert model.evaluate()["loss"] == done.result["loss"]
    assert set(model.export(formats=["savedmodel", "litert", "onnx"])) == {
        "savedmodel",
        "litert",
        "onnx",
    }
    del sys.modules["my_cell"], sys.modules["my_parts"]
    expected = model.score("w0 w3 w24").log_prob
    assert lm.load(run / "export").score("w0 w3 w24").log_prob == pytest.approx(expected, abs=1e-4)
    assert "my_cell" not in sys.modules


def test_a_part_that_computes_something_else_now_is_refused(home, tiny, command, untrained):
    def edit(module, old, new):
        write_parts(home)
        source = (home / f"{module}.py").read_text()
        assert old in source
        (home / f"{module}.py").write_text(source.replace(old, new))
        shutil.rmtree(home / "__pycache__", ignore_errors=True)
        for name in ("my_cell", "my_parts"):
            sys.modules.pop(name, None)

    command(tiny, *PARTS, "--logdir=run", "--max_steps=1")
    resume = ["--logdir=run", "--continue_learning", "--trust_code"]
    edit("my_cell", "import tensorflow as tf", "import tensorflow as tf  # A remark.")
    command(*resume, "--optimizer.beta2=0.5")
    edit("my_cell", "tf.tanh", "tf.nn.softsign")
    for flags in (
        resume,
        ["--logdir=run", "--mode=eval", "--trust_code"],
        [tiny, *PARTS, "--load_model=run", "--logdir=new"],
    ):
        assert "my_cell:CoupledLSTM does not compute what it did" in command(*flags, code=2).err
    edit("my_parts", "tf.tanh", "tf.sigmoid")
    with pytest.raises(lm.UserError, match="my_parts:Mixture does not compute"):
        lm.load("run", trust_code=True)
    edit("my_parts", "0.1 * u.gradient", "u.gradient")
    lm.load("run", trust_code=True)
    assert "my_parts:Adamax does not compute" in command(*resume, code=2).err

    folder = RunFolder("run")
    folder.write(folder.config, folder.corpus)  # Without fingerprints, as earlier releases did.
    edit("my_cell", "tf.tanh", "tf.nn.softsign")
    lm.load("run", trust_code=True)


def test_a_parts_own_default_holds_unless_the_setting_is_given(home):
    def beta2(config):
        return with_users_parts(config, ["optimizer"]).optimizer.beta2

    stored = lm.Config.model_validate(lm.Config().model_dump())
    theirs = {"optimizer.kind": "my_parts:Adamax"}
    assert beta2(override(stored, theirs)) == 0.99
    assert beta2(given := override(stored, theirs | {"optimizer.beta2": "0.999"})) == 0.999
    assert "'beta2': 0.999" in as_source(given)
    by_class = lm.Config(schedule={"kind": sys.modules["my_parts"].Sawtooth, "period": 3})
    assert by_class.schedule.kind == "my_parts:Sawtooth"
    assert not override(by_class, {"schedule.kind": "cosine"}).schedule.model_extra


BROKEN = """
from lm.parts import LSTM, Head, Rule, Schedule, logits
class Typo(LSTM):
    def step(self, p, x, state):
        return p["kernal"]
class Half(LSTM):
    def step(self, p, x, state):
        return state[:1]
class Lazy(Rule):
    pass
class Backwards(Schedule):
    def rate(self, now):
        return -1
class Raw(Head):
    def log_probs(self, p, hidden):
        return logits(p, hidden)
"""


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (
            "model.cell=coupled",
            "give one of lstm, gru, layer_norm, mogrifier, or your own as module:Class",
        ),
        ("model.cell=nowhere:Cell", "there is no module nowhere"),
        ("model.cell=my_parts:Adamax", "no class Adamax that derives from lm.parts.Cell"),
        ("model.cell=my_cell:CoupledLSTM model.expert=2", "Unknown setting 'model.expert'"),
        ("model.experts=2", "Unknown setting 'model.experts'"),
        (
            "model.softmax=my_parts:Mixture model.experts=many",
            "model.experts: Input should be a valid integer",
        ),
        ("model.cell=broken:Typo", "broken.py, line 5: KeyError: 'kernal'"),
        ("model.cell=broken:Half", "state_sizes does not give"),
        ("optimizer.kind=broken:Lazy", "must define direction"),
        ("schedule.kind=broken:Backwards", "a learning rate of -1.0 at step 0"),
        ("model.softmax=broken:Raw", "Raw.log_probs gives probabilities that sum to"),
    ],
)
def test_mistakes_are_named(flags, cause, home, tiny, command):
    (home / "broken.py").write_text(BROKEN)
    assert cause in command(tiny, "--logdir=run", *(f"--{x}" for x in flags.split()), code=2).err


def test_a_new_cell_of_ours_is_a_class_and_a_line(tmp_path):
    shutil.copytree(ROOT / "lm", tmp_path / "lm")
    example = (ROOT / "examples/my_cell.py").read_text()
    cell = example[example.index("class ") :].replace("1.0\n", "1.0\n    leak: float = 0.5\n", 1)
    cells = tmp_path / "lm/model/cells.py"
    source = cells.read_text().replace("CELL = ", f"{cell}\nCELL = ")
    cells.write_text(source.replace('"gru":', '"coupled": CoupledLSTM, "gru":'))
    model = "lm.Config(model={'cell': 'coupled', 'leak': '0.25'}).model"
    code = f"import lm; print({model}.leak, {model}.forget_bias)"
    with working_in(tmp_path):
        assert execute(sys.executable, "-c", code)[0] == "0.25 1.0\n"
