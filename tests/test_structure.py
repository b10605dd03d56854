"""Rules of the design that neither import-linter nor the other tests would notice."""

import ast
import re

import pytest

from tests.support import ROOT

DEVICE = r"(?i)['\"]/?[cg]pu|\bHOST\b|\bdevices?\b"


def asks_about_the_device(source):
    """By a comparison with a device, a search in its name, or a question to TensorFlow."""
    for node in ast.walk(ast.parse(source)):
        if isinstance(node, ast.Compare) and re.search(DEVICE, ast.unparse(node)):
            return True
        name = getattr(node, "attr", "")
        if name in ("gpu", "device_type"):
            return True
        if isinstance(node, ast.Call) and node.args and ast.unparse(node.func).endswith("_devices"):
            return True
        if name in ("startswith", "endswith") and re.search(DEVICE, ast.unparse(node)):
            return True
    return False


@pytest.mark.parametrize(
    "leak",
    [
        "device == HOST",
        "'GPU' in name",
        "config.device != 'cpu'",
        "replicas.gpu",
        "list_physical_devices(kind)",
        "device.endswith(x)",
    ],
)
def test_the_rule_sees_each_way_to_ask(leak):
    assert asks_about_the_device(leak)


def test_only_kernels_and_parallel_ask_what_the_device_is():
    files = (x for x in (ROOT / "lm").rglob("*.py") if x.name != "build_horovod.py")
    asking = {x.relative_to(ROOT / "lm") for x in files if asks_about_the_device(x.read_text())}
    assert {x.parts[0] for x in asking} == {"kernels", "parallel"}, asking


def test_no_pattern_repeats_a_group_possessively():
    """Debian 12's Python, 3.11.2, lets such a group keep the half of a repeat that failed."""
    found = [x.name for x in ROOT.glob("lm/**/*.py") if re.search(r"[)}][*+?]\+", x.read_text())]
    assert found == []
