import gc
import json
import os
import shutil
import tempfile
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from hypothesis import settings

# The models here are tiny, so compiling them takes longer than running them.
os.environ.setdefault(
    "XLA_FLAGS",
    "--xla_backend_optimization_level=0 --xla_cpu_parallel_codegen_split_count=1 "
    "--xla_cpu_opt_preset=CPU_OPT_PRESET_FAST_COMPILE",
)

from lm import cli
from lm.kernels import native
from lm.kernels.native import Library
from lm.runs.report import Page
from lm.tasks.language_model import LanguageModelTask
from lm.training.learner import Learner
from lm.util.framework import tf
from tests.support import CLASSIFIER, TINY, last_wins, write_corpus, write_labelled

settings.register_profile("seeded", derandomize=True, deadline=None, max_examples=60, database=None)
settings.load_profile("seeded")

# Fixed before anything runs, so that tests in this process can have up to three replicas.
if "LSTM_LM_GPUS" not in os.environ:  # `make test-gpu` sets it.
    tf.config.set_visible_devices([], "GPU")
tf.config.set_logical_device_configuration(
    tf.config.list_physical_devices("CPU")[0], [tf.config.LogicalDeviceConfiguration()] * 3
)
tf.config.list_logical_devices()


@pytest.fixture(autouse=True)
def _reports_show_no_text(request, monkeypatch):
    """Scoring it is another model to compile, for each run."""
    if not request.node.get_closest_marker("with_report"):
        page = Page("tasks/language_model.html", {"lines": [], "spaced": True})
        monkeypatch.setattr(LanguageModelTask, "report_page", lambda *_: page)


@pytest.fixture(autouse=True)
def _old_objects_are_not_searched_again():
    """TensorFlow keeps millions, and each full collection would go through them all."""
    yield
    if "LSTM_LM_GPUS" not in os.environ:  # Those tests measure memory.
        gc.collect()
        gc.freeze()


@pytest.fixture
def untrained(monkeypatch):
    """For tests that need a run and no learning: its steps do nothing, and are not compiled."""
    monkeypatch.setattr(Learner, "step", lambda *_: None)


@pytest.fixture(scope="session", autouse=True)
def data_folder():
    with tempfile.TemporaryDirectory() as folder:
        os.environ["LSTM_LM_DATA"] = folder
        yield Path(folder)


@pytest.fixture(scope="session")
def library():
    if not (variant := native.built()):
        pytest.skip("`make kernels` builds the C++ kernels")
    return Library(variant, native.path_of(variant), 2)


@pytest.fixture(scope="session")
def corpora():
    if not os.environ.get("LSTM_LM_CORPORA"):
        pytest.skip("set LSTM_LM_CORPORA to a folder of real corpora")
    return Path(os.environ["LSTM_LM_CORPORA"])


@pytest.fixture(scope="session")
def zipfian():
    """Stands in for a prepared corpus with WikiText-103's vocabulary."""
    counts = (1e7 / np.arange(1, 267_736)).astype(np.int64)
    ids = np.random.default_rng(0).choice(len(counts), 3_000_000, p=counts / counts.sum())
    return SimpleNamespace(
        counts=counts, classes=[], ids=lambda split: ids, tokenizer=SimpleNamespace(eos=0)
    )


@pytest.fixture(scope="session")
def text_folder(tmp_path_factory):
    return write_corpus(tmp_path_factory.mktemp("text"))


@pytest.fixture(scope="session")
def tiny(tmp_path_factory, text_folder):
    """The flag for a config that trains in a moment, with every kind of dropout on."""
    path = tmp_path_factory.mktemp("config") / "tiny.py"
    path.write_text(f"import lm\nconfig = lm.Config(data_root={str(text_folder)!r}, **{TINY!r})\n")
    return f"--config_file={path}"


@pytest.fixture
def command(capsys):
    """Run the command line in this process, and check its exit code."""

    def run(*flags, code=0):
        capsys.readouterr()
        found = cli.main(last_wins(flags))
        out, err = capsys.readouterr()
        assert found == code, err
        last = out.splitlines()[-1] if out else ""
        return SimpleNamespace(
            out=out, err=err, result=json.loads(last) if last[:2] == '{"' else None
        )

    return run


@pytest.fixture(scope="session")
def _trained(tmp_path_factory, tiny):
    folder = tmp_path_factory.mktemp("trained") / "run"
    flags = ["--mode=train_eval", "--max_steps=200", "--eval_steps=100", "--enable_logs"]
    assert cli.main([tiny, f"--logdir={folder}", *flags]) == 0
    return folder


@pytest.fixture
def trained(_trained, tmp_path):
    """A finished run, moved to another place than it was trained in."""
    return shutil.copytree(_trained, tmp_path / "moved")


@pytest.fixture(scope="session")
def spoken_run(tmp_path_factory, tiny):
    """A SentencePiece model of lines, and its ONNX exports. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("spoken") / "run"
    flags = [
        "--tokenizer.kind=sentencepiece",
        "--tokenizer.case=lower",
        "--tokenizer.drop_punctuation",
    ]
    flags += [
        "--data.sentences",
        "--model.embedding_size=48",
        "--model.layers=64",
        "--max_steps=100",
    ]
    assert cli.main([tiny, f"--logdir={folder}", *flags]) == 0
    assert cli.main([f"--logdir={folder}", "--mode=export", "--export.formats=onnx,onnx_int8"]) == 0
    return folder


@pytest.fixture(scope="session")
def labelled(tmp_path_factory, tiny):
    """The flags that train a classifier in a moment. Its longer texts span several windows."""
    return [tiny, *CLASSIFIER, f"--data_root={write_labelled(tmp_path_factory.mktemp('labelled'))}"]


@pytest.fixture(scope="session")
def classifier_run(tmp_path_factory, labelled, _trained):
    """It started from `trained`. Tests must leave it as it is."""
    folder = tmp_path_factory.mktemp("classifier") / "run"
    flags = [f"--load_model={_trained}", "--mode=train_eval", "--max_steps=300", "--model.layers=5"]
    assert cli.main(last_wins([*labelled, f"--logdir={folder}", *flags])) == 0
    return folder
