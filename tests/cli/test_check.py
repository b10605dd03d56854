import functools
import re

import pytest

from lm.cli import check
from lm.training.step import Exchange

SMALL = ["--model.layers=8", "--model.embedding_size=8", "--model.num_sampled=20", "--bptt=8"]


@pytest.mark.slow
def test_it_passes_sound_replicas_and_fails_a_wrong_sum(command, monkeypatch, capsys):
    results, printed = {}, []

    def run(*flags):
        """In this process, and once for each command."""
        printed.append(capsys.readouterr().out)
        key = tuple(flag for flag in flags if not flag.startswith(("--data_root", "--processed")))
        if key not in results:
            results[key] = command("--benchmark", *flags).result
        return results[key]

    monkeypatch.setattr(check, "_run", run)
    flags = ["--device=cpu", "--num_gpus=2", "--words=100", "--batch_size_per_gpu=2", *SMALL]
    main = functools.partial(check.main, [*flags, "--dtype=float32"])
    assert main() == 0
    rows = re.findall(r"\| (\d) \| (\w+) \| \S+e\S+ \| (\S+) \| ok", "".join(printed))
    assert [row[:2] for row in rows] == [("1", "float32"), *(("2", x) for x in check.TOLERANCES)]
    assert all(float(norm) > 0 for _, _, norm in rows[2:]) and "| 2 |" in capsys.readouterr().out
    # The reference is a run of its own, and on the CPU whatever was asked for.
    assert len(results) == 1 + len(rows) + 2 and next(iter(results))[-1] == "--device=cpu"

    def without_gradients(self, loss, gradients, sound=Exchange.finish):
        return sound(self, loss, gradients)[0], gradients

    monkeypatch.setattr(Exchange, "finish", without_gradients)
    del results[list(results)[2]]  # Two replicas in float32.
    assert main() == 1
    assert re.findall(r"\| (\d) \| (\w+) .*FAILED", "".join(printed)) == [("2", "float32")]
