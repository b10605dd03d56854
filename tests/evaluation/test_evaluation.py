import json

import numpy as np
import pytest

import lm
from lm import Config
from lm.config.overrides import override
from lm.data.corpus.prepare import prepare
from lm.data.pipeline import Windows
from lm.evaluation import cache, dynamic, perplexity, tuning
from lm.evaluation.perplexity import Evaluator, split_text
from lm.evaluation.segments import segments_at
from lm.evaluation.tuning import Adaptation
from lm.model.spec import model_spec
from lm.parallel.replicas import Replicas
from lm.runs.checkpoints import Checkpoint, as_model
from lm.runs.folder import RunFolder, StoredModel
from lm.util.framework import tf
from tests import reference
from tests.support import contents


def opened(folder, changes):
    run = RunFolder(folder)
    config = override(run.config, changes)
    weights = {k: tf.constant(v) for k, v in run.read_model(False).weights.items()}
    tokenizer = run.corpus.tokenizer
    evaluator = Evaluator(
        config, model_spec(config.model, len(tokenizer)), tokenizer.eos, Replicas(["/CPU:0"])
    )
    return run, config, weights, evaluator


def plain_pass(run, config, w, ids, start, stop, state=None):
    inputs = np.append(run.corpus.tokenizer.eos, ids)[start:stop, None].astype(np.int64)
    hidden, features, state = reference.network(config.model, w, inputs, state)
    return (
        reference.losses(w, hidden, ids[start:stop, None].astype(np.int64))[:, 0],
        features[:, 0].numpy(),
        state,
    )


@pytest.mark.parametrize(
    ("changes", "edges"),
    [
        ({"eval.streams": 3, "eval_batch_size_per_gpu": 2}, [0, 266, 533, 800]),
        ({"eval.carry_state": False, "eval.bptt": 300}, [0, 1, 301, 601, 800]),
    ],
)
def test_every_token_is_scored_once(changes, edges, trained, monkeypatch):
    monkeypatch.setattr(perplexity, "HELD_TOKENS", 100)
    run, config, weights, evaluator = opened(trained, changes | {"data.max_valid_tokens": 800})
    text, w = split_text(run.corpus, "valid", config), reference.doubled(weights)
    losses = np.concatenate(
        [plain_pass(run, config, w, text.ids, *pair)[0] for pair in segments_at(800, edges)]
    )
    result = evaluator.evaluate([weights], text)
    assert (result["tokens"], result["loss"]) == (800, pytest.approx(losses.mean(), abs=1e-6))
    assert result["bits_per_byte"] == pytest.approx(losses.sum() / np.log(2) / text.size.bytes)


def test_a_token_that_is_missed_spoils_the_result(trained, monkeypatch):
    run, config, weights, evaluator = opened(trained, {"eval_batch_size_per_gpu": 2})
    groups = perplexity._groups
    monkeypatch.setattr(perplexity, "_groups", lambda *arguments: list(groups(*arguments))[1:])
    assert np.isnan(evaluator.evaluate([weights], split_text(run.corpus, "valid", config))["loss"])


def test_with_sentences_a_split_scores_as_its_lines_do_and_by_the_word(
    tiny, command, text_folder, tmp_path
):
    flags = ["--data.sentences", "--tokenizer.kind=char", "--max_steps=5", "--mode=train_eval"]
    result = command(tiny, f"--logdir={tmp_path}", *flags).result
    run, config, weights, _ = opened(tmp_path, {})
    text, w = (text_folder / "valid.txt").read_text(), reference.doubled(weights)
    lines = [run.corpus.tokenizer.encode(line) for line in text.splitlines(keepends=True)]
    ids = np.array(
        [[run.corpus.tokenizer.eos, *np.resize(line, max(map(len, lines)))] for line in lines]
    ).T
    losses = reference.losses(w, reference.network(config.model, w, ids[:-1])[0], ids[1:]).numpy()
    nats = sum(losses[: len(line), i].sum() for i, line in enumerate(lines))
    assert (result["tokens"], result["loss"]) == (len(text), pytest.approx(nats / len(text)))
    assert result["word_perplexity"] == pytest.approx(
        np.exp(nats / (len(text.split()) + len(lines))), rel=1e-5
    )


CACHE = {"eval.cache_size": 20, "eval.cache_theta": 0.7, "eval.cache_lambda": 0.3}
DYNAMIC = {
    "eval.dynamic": True,
    "eval.dynamic_window": 8,
    "eval.dynamic_rate": 0.05,
    "eval.dynamic_decay": 0.1,
    "eval.dynamic_limit": 0.003,
}


def test_the_cache_matches_the_paper_and_sums_to_one(trained):
    run, config, weights, evaluator = opened(trained, CACHE)
    memory, ids = (
        Adaptation(run, StoredModel(0, weights), evaluator, weights),
        run.corpus.ids("valid")[:50],
    )
    losses, h, _ = plain_pass(run, config, reference.doubled(weights), ids, 0, 50)
    expected = np.exp(-losses.numpy())
    for t in range(1, 50):
        past = np.arange(max(0, t - 20), t)
        votes = np.exp(0.7 * h[past] @ h[t])
        expected[t] = 0.7 * expected[t] + 0.3 * votes[ids[past] == ids[t]].sum() / votes.sum()
    np.testing.assert_allclose(
        np.exp(memory.log_probs(weights, ids, segments_at(50, []))), expected, rtol=1e-4
    )

    words, eos = len(run.corpus.tokenizer), run.corpus.tokenizer.eos
    for length in (0, 30):  # With the cache empty, and full.
        endings = np.concatenate([[*ids[:length], word, eos] for word in range(words)])
        segments = segments_at(len(endings), np.arange(words) * (length + 2))
        assert np.exp(
            memory.log_probs(weights, endings, segments)[length :: length + 2]
        ).sum() == pytest.approx(1, abs=1e-5)
    assert cache.mixed(np.array([-2.0]), np.array([0.5]), 0) == -2


def test_dynamic_evaluation_matches_the_equations(trained, monkeypatch):
    monkeypatch.setattr(dynamic, "STATISTICS_BATCHES", 3)
    run, config, weights, evaluator = opened(trained, DYNAMIC)
    memory, ids = (
        Adaptation(run, StoredModel(0, weights), evaluator, weights),
        run.corpus.ids("valid")[:30],
    )
    w, state, squares = reference.doubled(weights), None, dict.fromkeys(weights, 0)
    ring = run.corpus.ids("train").astype(np.int64)
    windows = Windows(len(ring), dynamic.STATISTICS_ROWS, Config(bptt=8))
    for starts, time in map(windows.at, range(3)):
        window = ring.take(starts + np.arange(time + 1)[:, None], mode="wrap")
        with tf.GradientTape() as tape:
            hidden, _, state = reference.network(config.model, w, window[:-1], state)
            loss = tf.reduce_mean(reference.losses(w, hidden, window[1:]))
        squares = {k: squares[k] + g.numpy() ** 2 for k, g in tape.gradient(loss, w).items()}
    mean = np.mean([np.sqrt(square).mean() for square in squares.values()])
    state, expected = None, []
    for start in range(0, 30, 8):
        with tf.GradientTape() as tape:
            losses, _, state = plain_pass(run, config, w, ids, start, min(start + 8, 30), state)
            loss = tf.reduce_sum(losses) / 8
        expected += list(-losses.numpy())
        for name, gradient in tape.gradient(loss, w).items():
            rms = np.sqrt(squares[name]) / mean
            pull = np.minimum(0.1 * rms, 1) * (weights[name].numpy() - w[name].numpy())
            step = 0.05 * gradient.numpy() / (rms + 0.2)
            w[name].assign_add(pull - np.clip(step, -0.003, 0.003))
    np.testing.assert_allclose(
        memory.log_probs(weights, ids, segments_at(30, [])), expected, atol=1e-4
    )


@pytest.mark.parametrize("changes", [CACHE, DYNAMIC | CACHE], ids=["cache", "both"])
def test_a_later_token_never_changes_an_earlier_probability(changes, trained):
    run, config, weights, evaluator = opened(trained, changes)
    memory, text = (
        Adaptation(run, StoredModel(0, weights), evaluator, weights),
        split_text(run.corpus, "valid", config),
    )

    def log_probs(ids):
        found = []
        evaluator.evaluate(
            [weights],
            text._replace(ids=ids),
            lambda *a: found.append(memory.log_probs(*a)) or found[0],
        )
        return found[0]

    before = log_probs(text.ids)
    for place in (3, 12, 530, len(text.ids) - 2):
        ids = text.ids.copy()
        ids[place] = (ids[place] + 1) % 50
        after = log_probs(ids)
        assert (
            np.array_equal(after[:place], before[:place]) and after[place + 1] != before[place + 1]
        )


def test_each_memory_helps_is_tuned_once_and_leaves_the_checkpoints_alone(
    trained, command, tmp_path
):
    """On text that repeats itself, which the model was not trained on."""
    run, before = RunFolder(trained), contents(trained / "checkpoints")
    (tmp_path / "echo").mkdir()
    for split, lines in [("train", 200), ("valid", 30)]:
        (tmp_path / f"echo/{split}.txt").write_text("w90 w17 w55 w61 w8 w73\n" * lines)
    echo = prepare(Config(data_root=tmp_path / "echo", data={"max_overlap": 1}), run.tokenizer)
    run.write(run.config, echo)
    model = lm.load(trained)
    plain, cached = (model.evaluate(streams=1, cache_size=n)["loss"] for n in (0, 50))
    flags = ["--mode=eval", f"--logdir={trained}", "--eval.dynamic", "--eval.dynamic_window=8"]
    tuned = command(*flags)
    assert "Tuning" in tuned.err and max(cached, tuned.result["loss"]) < plain - 1
    assert len(json.loads((trained / "tuning.json").read_text())) == 3
    again = command(*flags, "--num_gpus=2", "--device=cpu")
    assert "Tuning" not in again.err and again.result["loss"] == tuned.result["loss"]
    assert contents(trained / "checkpoints") == before


def test_values_tuned_for_another_text_or_model_are_not_used(trained, command):
    def tunes(*more):
        flags = ["--mode=eval", f"--logdir={trained}", "--eval.cache_size=50"]
        return "Tuning" in command(*flags, *more).err

    assert tunes("--data.max_valid_tokens=20") and tunes() and not tunes()
    checkpoints = RunFolder(trained).checkpoints
    best = checkpoints.read_best()
    halved = as_model({name: x / 2 for name, x in best.weights.items()})
    checkpoints.save_best(Checkpoint(best.progress, halved))
    checkpoints.wait()
    assert tunes()


@pytest.mark.parametrize("best", [1e-5, 0.001, 0.128])
def test_the_search_for_a_rate_gets_out_of_those_that_diverge(best):
    def loss_at(rate):
        return np.log(rate / best) ** 2 if rate < 8 * best else np.nan

    assert best / 1.5 < tuning._descend(loss_at, 0.002, 2) < best * 1.5


@pytest.mark.parametrize(
    ("given", "expected"),
    [
        ({}, {"rate": 0.016, "decay": 0.006, "limit": 0.064}),
        ({"rate": 0.5}, {"rate": 0.5, "decay": 0.006, "limit": 0.064}),
        ({"limit": 0.5, "decay": 0.1}, {"rate": 0.016, "decay": 0.1, "limit": 0.5}),
    ],
)
def test_dynamic_evaluation_tunes_what_is_not_given(given, expected, trained, monkeypatch):
    class Bowl:
        def log_probs(self, ids, segments, observers, rule):
            shares = [rule.rate / 0.016, rule.decay / 0.006, rule.limit / 0.064]
            return -(np.log(shares) ** 2)

    monkeypatch.setattr(tuning, "DynamicEvaluation", lambda *_: Bowl())
    monkeypatch.setattr(tuning, "write_json", lambda *_: None)
    changes = {f"eval.dynamic_{name}": value for name, value in given.items()}
    run, _, weights, evaluator = opened(trained, changes | {"eval.dynamic": True})
    values = Adaptation(run, StoredModel(0, weights), evaluator, weights).values
    assert values == pytest.approx({f"dynamic_{name}": x for name, x in expected.items()})
