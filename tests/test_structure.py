"""Rules of the design that neither import-linter nor the other tests would notice."""

import ast
import re

from tests.support import ROOT

WAYS_TO_ASK = [
    r"^(gpu|on_cpu|device_type)$",
    r"[CG]PU\S*' (not )?in ",
    r"(?i)[=!]= '/?[cg]pu",
    r"(starts|ends)with\(.*[CG]PU",
    r"_devices\('",
]


def test_only_kernels_and_parallel_ask_what_the_device_is():
    asking = set()
    for path in (ROOT / "lm").rglob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            word = getattr(node, "attr", None) or getattr(node, "arg", None)
            if isinstance(node, ast.Compare | ast.Call):
                word = ast.unparse(node)
            if word and any(re.search(way, word) for way in WAYS_TO_ASK):
                asking.add(path.parent.name if path.name != "build_horovod.py" else "parallel")
    assert asking == {"kernels", "parallel"}


def test_no_pattern_repeats_a_group_possessively():
    """Debian 12's Python, 3.11.2, lets such a group keep the half of a repeat that failed."""
    found = [x.name for x in ROOT.glob("lm/**/*.py") if re.search(r"[)}][*+?]\+", x.read_text())]
    assert found == []
