"""Whole commands in turns: the runtime's rescoring, and another checkout's, with the same model.

    python -m benchmarks.rescoring EXPORT LISTS RUNTIME_ENV OTHER_CHECKOUT OTHER_EXPORT NGRAM

Each export has `onnx` and `onnx_int8`. RUNTIME_ENV is a virtual environment with ./runtime[ngram].
"""

import statistics
import subprocess
import sys
from functools import partial
from pathlib import Path

from benchmarks.common import seconds
from benchmarks.turns import spread

ROUNDS = 3
KENLM = """
import sys, kenlm
from lm.inference.nbest import read_lists
model = kenlm.Model(sys.argv[2])
for key, group in read_lists(sys.argv[1], "utf-8", True).items():
    print(key, max(group, key=lambda x: x.acoustic_score + 0.5 * model.score(x.text)).text)
"""


def finish(*words, **options):
    if (done := subprocess.run(words, capture_output=True, **options)).returncode:
        sys.exit(done.stderr.decode())


def main(export, lists, env, checkout, other_export, ngram):
    ours, rescore = (
        [env / "bin/lstm-lm", f"--logdir={export}"],
        ["--mode=rescore", f"--input={lists}"],
    )
    theirs = [env / "bin/python", checkout / "run.py", f"--logdir={other_export}"]
    commands = {
        "The other checkout": partial(finish, *theirs, *rescore),
        "The runtime": partial(finish, *ours, *rescore),
        "The runtime, in int8": partial(finish, *ours, *rescore, "--use_int8"),
        "The same, with a beam": partial(finish, *ours, *rescore, "--use_int8", "--score.beam=5"),
        "KenLM alone": partial(finish, env / "bin/python", "-c", KENLM, lists, ngram),
        "The runtime, one line": partial(finish, *ours, "--mode=score", input=b"A LINE\n"),
    }
    rounds = [{name: seconds(each) for name, each in commands.items()} for _ in range(ROUNDS)]
    for name in commands:
        lead = statistics.quantiles(next(iter(x.values())) / x[name] for x in rounds)
        print(f"{name}: {statistics.median(x[name] for x in rounds):.2f} s, {spread(lead)}")
    size = sum(x.stat().st_size for x in env.rglob("*") if not x.is_symlink())
    print(f"The environment: {size / 1e6:.0f} MB")


if __name__ == "__main__":
    main(*(Path(each).resolve() for each in sys.argv[1:]))
