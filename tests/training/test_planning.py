import re

import pytest

import lm
from lm.parallel.replicas import Replicas
from lm.tasks import task_for
from lm.training import planning
from tests.support import last_checkpoint, metrics, write_corpus

GIB = 2**30


def test_a_plan_foretells_a_run_and_writes_nothing(tiny, command, tmp_path, monkeypatch):
    monkeypatch.setattr(planning, "TIMED_SECONDS", 0.1)
    run = tmp_path / "run"
    flags = [tiny, f"--logdir={run}", "--mode=train_eval", "--num_epochs=0.25", "--iter_size=2"]
    flags += ["--model.layers=200", "--averaging.kind=moving", "--save_checkpoint_steps=6"]
    plan = command(*flags, "--plan").result
    assert not run.exists() and plan["hours"] > 0
    assert (plan["steps"], plan["global_batch_size"]) == (command(*flags).result["step"], 12)
    weights = [x for name, x in last_checkpoint(run).items() if name.startswith("weights/")]
    assert plan["parameters"] == sum(x.size for x in weights)
    products = sum(x.size for x in weights if x.ndim == 2)
    assert plan["flops"] == 6 * products * plan["steps"] * 12 * 10
    assert metrics(run, "train")[-1]["step"] == plan["steps"] > 12
    stored = sum(x.stat().st_size for x in run.rglob("*") if x.is_file())
    assert plan["disk_gib"] * GIB == pytest.approx(stored, rel=0.03)


def test_a_plan_for_gpus_needs_none(tiny, labelled, command):
    for flags in ([tiny], labelled):
        done = command(*flags, "--plan", "--device=gpu", "--num_gpus=200", "--batch_size_per_gpu=1")
        assert done.result["global_batch_size"] == 200 and done.result["gpu_memory_gib"] > 0
        assert "hours" not in done.result and "cannot be timed here" in done.err


@pytest.mark.parametrize(
    ("name", "rows", "epochs"),
    [("lstm-wkt103-mixed", 1792, 20), ("lstm-wkt103-adaptive", 1024, 14)],
)
def test_a_wikitext103_recipe_is_one_experiment_on_any_number_of_gpus(
    name, rows, epochs, command, tmp_path
):
    text = write_corpus(tmp_path, lines=(20_000, 10, 10))
    flags = [f"--config_file={name}", f"--data_root={text}", "--plan", "--device=gpu", "--bptt=20"]
    plans = {count: command(*flags, f"--num_gpus={count}") for count in (1, 2, 8, 32)}
    found = {(x.result["steps"], x.result["global_batch_size"]) for x in plans.values()}
    tokens = len((text / "train.txt").read_text().split()) + 20_000
    assert found == {(epochs * (tokens // rows // 20), rows)}
    assert [count for count, x in plans.items() if "is well used from" in x.err] == [32]


def test_a_start_says_when_the_warm_up_outlasts_the_run(tiny, command, untrained, tmp_path):
    for steps in (30, 31):
        err = command(
            tiny, f"--logdir={tmp_path / str(steps)}", f"--schedule.warmup_steps={steps}"
        ).err
        assert ("warm-up of 31 steps outlasts the run of 30" in err) == (steps == 31)
        assert "is well used from" not in err  # It is a CPU.


def test_advice_gives_a_batch_that_fits_and_nothing_that_is_followed_already(zipfian):
    def footprint(**changes):
        config = lm.load_config("lstm-wkt103-mixed", {"global_batch_size": None} | changes)
        return planning.footprint_of(config, task_for(config, zipfian, Replicas(["/CPU:0"])))

    large = footprint(batch_size_per_gpu=2000)
    advice = large.advice(4 * GIB, True)
    rows = int(re.search(r"--batch_size_per_gpu=(\d+) --global_batch_size=2000:", advice)[1])
    assert 2.8 * GIB < large.state + large.step(rows) < 4 * GIB
    assert "dtype" not in advice and "softmax" not in advice
    assert "--batch_size_per_gpu=1000 " in large.advice(80 * GIB, True)
    assert "not even one row fits" in large.advice(GIB, True)
    plain = footprint(dtype="float32", global_batch_size=224, **{"model.softmax": "full"})
    advice = plain.advice(4 * GIB, True)
    assert "--dtype=mixed or --model.softmax=sampled" in advice and "global_batch" not in advice
