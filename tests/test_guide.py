import json
import os
import random
import re
import sys
from pathlib import Path

import pytest

from tests.support import ROOT, execute


@pytest.mark.slow
def test_the_guides_commands_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    pytest.importorskip("ai_edge_litert")
    chance = random.Random(0)
    choices = [["the cat", "the dog"], ["sat", "slept", "lay"], ["on", "by"], ["the mat", "a bed"]]
    lines = (" ".join(map(chance.choice, choices)) + "\n" for _ in range(800))
    (tmp_path / "my-text.txt").write_text("".join(lines))
    (tmp_path / "run.py").symlink_to(ROOT / "run.py")
    monkeypatch.chdir(tmp_path)
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text()))
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    out, _ = execute("bash", "-euo", "pipefail", "-c", script, env={"PATH": path})
    assert json.loads((tmp_path / "best.jsonl").read_text())["text"] == "the cat sat on the mat"
    assert re.search(r"starts with: t(he?)?\n$", out)  # Every line starts with "the".
