import functools

from lm.cli import check
from lm.distribute.replicas import Replicas

SMALL = ["--model.layers=8", "--model.embedding_size=8", "--model.num_sampled=20", "--bptt=8"]


def test_it_passes_sound_replicas_and_fails_a_wrong_sum(command, monkeypatch, capsys):
    results, printed = {}, []

    def run(*flags):
        """In this process, and once for each layout."""
        printed.append(capsys.readouterr().out)
        layout = tuple(flag for flag in flags if flag.startswith(("--num_gpus", "--dtype")))
        if layout not in results:
            results[layout] = command("--benchmark", *flags).result
        return results[layout]

    monkeypatch.setattr(check, "_run", run)
    monkeypatch.setattr(check, "TOLERANCES", {"float32": check.TOLERANCES["float32"]})
    flags = ["--device=cpu", "--num_gpus=2", "--words=100", "--batch_size_per_gpu=2", *SMALL]
    main = functools.partial(check.main, [*flags, "--dtype=float32"])
    assert main() == 0
    assert "FAILED" not in "".join(printed) and "| 2 |" in capsys.readouterr().out

    def without_gradients(self, tensors, sound=Replicas.sum):
        return sound(self, tensors[:2]) + tensors[2:]

    monkeypatch.setattr(Replicas, "sum", without_gradients)
    results = {layout: result for layout, result in results.items() if "--num_gpus=1" in layout}
    assert main() == 1
    assert "FAILED" in "".join(printed)
