"""What runs is what the equations say, whichever kernels there are."""

import math

import pytest

import lm
from lm.kernels.check import KernelCheck, difference_from_step
from lm.kernels.plan import plan_for
from lm.kernels.scan import Scan
from lm.kernels.softmax import AutodiffHead, PlainLogProbs
from lm.model.cells import LSTM
from lm.model.heads import FullSoftmax, logits
from lm.model.spec import model_spec
from lm.util.framework import tf
from tests.support import config, metrics


def leaky(self, p, x, state, candidate_mask=1.0):
    h, c = state
    i, f, g, o = tf.split(x @ p["kernel"] + h @ p["recurrent"] + p["bias"], 4, axis=1)
    c = 0.5 * tf.sigmoid(f) * c + tf.sigmoid(i) * tf.tanh(g) * candidate_mask
    return tf.sigmoid(o) * tf.tanh(c), c


def test_with_another_step_the_loss_changes_and_every_use_agrees(
    trained, tiny, command, tmp_path, monkeypatch
):
    monkeypatch.setattr(LSTM, "step", leaky)
    done = command(tiny, f"--logdir={tmp_path / 'run'}", "--max_steps=10")
    assert "differs from LSTM.step" in done.err
    assert abs(metrics(tmp_path / "run")[0]["loss"] - metrics(trained)[0]["loss"]) > 1e-3
    model, line = lm.load(trained), "w0 w3 w24"
    assert abs(model.evaluate()["loss"] - metrics(trained)[-1]["loss"]) > 1e-3
    model.export(formats=["onnx"])
    expected = model.score(line).tokens[2].log_prob
    assert math.log(model.next_token_probs("w0 w3")[model.encode("w24")[0]]) == pytest.approx(
        expected, abs=1e-4
    )
    assert lm.load(trained / "export").score(line).tokens[2].log_prob == pytest.approx(
        expected, abs=1e-4
    )


def test_an_export_that_is_not_the_evaluated_model_is_refused(trained, monkeypatch):
    monkeypatch.setattr(LSTM, "step", leaky)
    monkeypatch.setattr("lm.kernels.check.difference_from_step", lambda *_: 0.0)
    with pytest.raises(lm.UserError, match="differs from the checkpoint"):
        lm.load(trained).export(formats=["savedmodel"])


class Same(LSTM):
    pass


class Nudged(LSTM):
    def step(self, p, x, state, candidate_mask=1.0):
        return super().step(p, x, (state[0], 0.995 * state[1]), candidate_mask)


class Clipped(LSTM):
    def step(self, p, x, state, candidate_mask=1.0):
        h, c = super().step(p, x, state, candidate_mask)
        return h, tf.clip_by_value(c, -10, 10)


class Unmasked(LSTM):
    def step(self, p, x, state, candidate_mask=1.0):
        return super().step(p, x, state)


class Blind(LSTM):
    def step(self, p, x, state, candidate_mask=1.0):
        return super().step(p, x, (tf.stop_gradient(state[0]), state[1]), candidate_mask)


@pytest.mark.parametrize("in_cpp", [True, False])
@pytest.mark.parametrize("cell", [Same, Nudged, Clipped, Unmasked, Blind])
def test_a_fast_kernel_gives_way_to_any_other_step(cell, in_cpp, capsys):
    settings = config({"model.cell": cell, "dropout.candidate": 0.1, "use_cpp_kernels": in_cpp})
    kernel = plan_for("/CPU:0", settings, model_spec(settings.model, 9), "train").recurrence
    gives_way = f"differs from {cell.__name__}.step" in capsys.readouterr().err
    assert gives_way == (cell is not Same)
    assert isinstance(getattr(kernel, "recurrence", kernel), Scan) >= gives_way


class ByMatmul(LSTM):
    """It uses its matrices in a way that no kernel can take over, and one weight not at all."""

    def step(self, p, x, state, candidate_mask=1.0):
        gates = tf.matmul(tf.concat([x, state[0]], 1), tf.concat([p["kernel"], p["recurrent"]], 0))
        i, f, g, o = tf.split(gates, 4, axis=1)
        c = tf.sigmoid(f) * state[1] + tf.sigmoid(i) * tf.tanh(g)
        return tf.sigmoid(o) * tf.tanh(c), c


def test_any_step_runs_in_the_loop():
    assert (
        difference_from_step(Scan(ByMatmul(), True), ByMatmul(), KernelCheck(tf.float32, True))
        < 1e-5
    )


def test_another_head_is_trained_and_evaluated_by_its_own_equations(monkeypatch, capsys):
    monkeypatch.setattr(
        FullSoftmax, "log_probs", lambda _, p, x: tf.nn.log_softmax(30 * tf.tanh(logits(p, x) / 30))
    )
    settings = config()
    plan = plan_for("/CPU:0", settings, model_spec(settings.model, 99), "score")
    assert isinstance(plan.head_pass, AutodiffHead) and isinstance(plan.exact, PlainLogProbs)
    assert "FullSoftmax.log_probs is no plain softmax" in capsys.readouterr().err
    settings = config({"model.softmax": "sampled"})
    with pytest.raises(lm.UserError, match="all that sampling can train"):
        plan_for("/CPU:0", settings, model_spec(settings.model, 99), "train")
