import os
import random
import re
import sys
import tarfile
from pathlib import Path

import pytest

from tests.support import ROOT, execute


@pytest.mark.slow
def test_the_guides_commands_run(tmp_path, monkeypatch):
    pytest.importorskip("onnxruntime")
    monkeypatch.chdir(tmp_path)
    rng = random.Random(0)
    choices = [["Mr. Fox", "The dog"], ["sat", "slept", "lay"], ["on", "by"], ["2 mats.", "a bed!"]]
    Path("book.txt").write_text(" ".join(rng.choice(x) for _ in range(2000) for x in choices))
    with tarfile.open("novels.tar.xz", "w:xz") as archive:
        archive.add("book.txt")
    lists = {
        "dev_clean": ["THE DOG LAY BUY A BAD", "THE DOG LAY BY A BED"],
        "dev_other": ["MISTER FOX SAD ON TOO MATS", "MISTER FOX SAT ON TWO MATS"],
    }
    for name, texts in lists.items():
        for rank, text in enumerate(texts, 1):
            (folder := Path(name, "logdir/output.1", f"{rank}best_recog")).mkdir(parents=True)
            (folder / "text").write_text(f"u {text}\n")
            (folder / "score").write_text(f"u tensor(-{rank}.0)\n")
        Path(name, "references.txt").write_text(f"u {texts[1]}\n")
    script = "".join(re.findall(r"(?s)```sh\n(.*?)```", (ROOT / "docs/guide.md").read_text()))
    script = script.replace("--mode=train_eval", "--mode=train_eval --train_minutes=0.15")
    path = f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}"
    out, _ = execute("bash", "-euo", "pipefail", "-c", script, env={"PATH": path})
    assert '"wer_after": 0.0' in out
    expected = f"u {lists['dev_other'][1]}\n"
    assert Path("best.txt").read_text() == Path("again.txt").read_text() == expected
