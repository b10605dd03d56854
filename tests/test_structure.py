"""Rules of the design that neither import-linter nor the other tests would notice."""

import ast
import re
import sys

import pytest

from tests.support import ROOT, execute

WAYS_TO_ASK = [
    r"^(gpu|on_cpu|device_type)$",
    r"[CG]PU\S*' (not )?in ",
    r"(?i)[=!]= '/?[cg]pu",
    r"(starts|ends)with\(.*[CG]PU",
    r"_devices\('",
]
MISUSE = """
from lm.batches.batch import Batch
from lm.model.network import Network
from lm.model.ops import dense
from lm.model.types import Params, State, Tensor
from lm.training.state import TrainState

def use(net: Network, p: Params, x: Tensor, state: State, batch: Batch[Tensor], whole: TrainState) -> None:
    net.forward(p, x, state)
    net.forward("weights", x, state)  # wrong
    net.forward(batch, x, state)  # wrong
    net.forward(state, x, state)  # wrong
    net.forward(whole, x, state)  # wrong
    net.forward({"inputs": x}, x, state)  # wrong
    dense(x, p["kernel"])
    dense("a string", x)  # wrong
"""


def test_only_kernels_and_distribute_ask_what_the_device_is():
    asking = set()
    for path in (ROOT / "lm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            word = getattr(node, "attr", None) or getattr(node, "arg", None)
            if isinstance(node, ast.Compare | ast.Call):
                word = ast.unparse(node)
            if word and any(re.search(way, word) for way in WAYS_TO_ASK):
                asking.add(path.parent.name if path.name != "build_horovod.py" else "distribute")
    assert asking == {"kernels", "distribute"}


@pytest.mark.slow
def test_mypy_knows_weights_from_other_things(tmp_path, monkeypatch):
    (tmp_path / "misuse.py").write_text(MISUSE)
    monkeypatch.chdir(ROOT)
    out, _ = execute(sys.executable, "-m", "mypy", tmp_path / "misuse.py", code=1)
    wrong = [number for number, line in enumerate(MISUSE.split("\n"), 1) if "# wrong" in line]
    assert list(map(int, re.findall(r"misuse\.py:(\d+): error", out))) == wrong
