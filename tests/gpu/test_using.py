"""A run that a CPU trained, used on GPUs."""

import json

import numpy as np
import pytest

import lm
from lm.util.framework import tf
from tests.support import write_corpus


@pytest.fixture
def evaluate(trained, command, real, counts):
    def evaluate(*flags):
        flags, before = ["--mode=eval", f"--logdir={trained}", *flags], counts()
        done = command(*flags, "--device=gpu")
        done.counts = counts() - before
        if real:
            expected = command(*flags, "--device=cpu").result["loss"]
            assert done.result["loss"] == pytest.approx(expected, abs=1e-4)
        else:
            assert done.counts["rnn_calls"] > 0 and done.counts["tf32_calls"] == 0
        return done

    return evaluate


def test_evaluation_copies_little_to_the_host(evaluate, real, tmp_path):
    text = write_corpus(tmp_path / "long", lines=(8000, 1, 1)) / "train.txt"
    done = evaluate(f"--input={text}")
    assert real or 0 < done.counts["to_host_bytes"] <= 16 * done.result["tokens"]
    assert done.counts["to_host"] < 40
    # Less cuDNN's own. The weights and the check at the start take 50, and the text has 280 windows.
    assert done.counts["to_device"] - done.counts["rnn_calls"] < 80


def test_tf32_is_counted_where_it_is_on(null, counts):
    """The control for `evaluate`."""
    before = counts()
    with tf.device("/GPU:0"):
        tf.ones([64, 64]) @ tf.ones([64, 64])
    assert (counts() - before)["tf32_calls"] > 0


CACHE = ["--eval.cache_size=500", "--eval.cache_theta=1", "--eval.cache_lambda=0.1"]
DYNAMIC = [
    "--eval.dynamic",
    "--eval.dynamic_rate=0.1",
    "--eval.dynamic_decay=0",
    "--eval.dynamic_limit=0.1",
]


@pytest.mark.parametrize(
    "flags", [CACHE, DYNAMIC, CACHE + DYNAMIC], ids=["cache", "dynamic", "both"]
)
def test_the_caches_states_and_the_adapted_weights_stay_on_the_gpu(flags, evaluate, real, tmp_path):
    """So each further token costs the host only its own few numbers."""
    texts = (write_corpus(tmp_path / str(n), lines=(n, 1, 1)) / "train.txt" for n in (1000, 2000))
    short, long = (evaluate(*flags, f"--input={text}") for text in texts)
    tokens = long.result["tokens"] - short.result["tokens"]
    copied = long.counts["to_host_bytes"] - short.counts["to_host_bytes"]
    assert real or 0 < copied <= 16 * tokens


def test_the_cache_and_dynamic_evaluation_are_tuned_on_a_gpu(evaluate, trained):
    evaluate("--eval.dynamic", "--eval.cache_size=50", "--data.max_valid_tokens=300")
    tuned = json.loads((trained / "tuning.json").read_text())
    names = {name for values in tuned.values() if isinstance(values, dict) for name in values}
    assert names == {
        "cache_theta",
        "cache_lambda",
        "dynamic_rate",
        "dynamic_decay",
        "dynamic_limit",
    }


def test_scoring_generation_and_export(trained, command, real, counts, tmp_path):
    (tmp_path / "lines").write_text("w0 w3 w24\n\nw1 unseen\n")
    (tmp_path / "nbest").write_text('{"id": 1, "text": "w0 w3", "acoustic_score": 0}\n')
    run, lines, before = (
        [f"--logdir={trained}", "--device=gpu"],
        f"--input={tmp_path / 'lines'}",
        counts(),
    )
    scores = list(map(json.loads, command(*run, "--mode=score", lines).out.splitlines()))
    assert [len(line["tokens"]) for line in scores] == [4, 1, 3]
    assert command(*run, "--mode=score", lines, "--score.format=table").out.count("\n") == 9
    best = command(*run, "--mode=rescore", "--score.format=json", f"--input={tmp_path / 'nbest'}")
    assert best.result["text"] == "w0 w3"
    assert command(*run, "--mode=rescore", f"--input={tmp_path / 'nbest'}").out == "1 w0 w3\n"
    assert command(*run, "--mode=infer", "--prompt=w0 w3").out.startswith("w0 w3")
    assert command(*run, "--mode=complete", lines).out.count("\n") == 3
    alike = ({"id": 1, "text": f"w0 w3 w24 w{x}", "acoustic_score": 0} for x in range(3))
    assert len(lm.load(trained, device="gpu").rescore(alike).best) == 1  # As a prefix tree.
    assert real or ((counts() - before)["products"] > 0 and (counts() - before)["tf32_calls"] == 0)
    # An export is made and checked on the CPU, so its values are right even beside null GPUs.
    exported = command(*run, "--mode=export").result
    assert exported["savedmodel"]["max_difference"] < 1e-3
    if real:
        cpu, gpu = (lm.load(trained, device=device) for device in ("cpu", "gpu"))
        assert scores[0]["log_prob"] == pytest.approx(cpu.score("w0 w3 w24").log_prob, abs=1e-4)
        np.testing.assert_allclose(
            gpu.next_token_probs("w0"), cpu.next_token_probs("w0"), atol=1e-5
        )
