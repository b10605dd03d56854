import re
import sys

import numpy as np
import psutil
import pytest

import lm
from benchmarks.numpy_batches import BatchBuilder, Sampler, TextBatches
from lm.data import pipeline
from lm.data.batches import Loader
from lm.data.corpus.prepare import prepare
from lm.data.pipeline import (
    WindowPipeline,
    Windows,
    bucket_sizes,
    cluster_members,
    inclusion_probs,
    padded,
    uniform,
)
from lm.model.spec import model_spec
from lm.tasks.classifier.batches import TextPipeline
from lm.tasks.classifier.labelled import LabelledText
from lm.util.framework import tf
from lm.util.tensors import map_leaves
from tests import support
from tests.graphs import walk

WORDS = 267_735
# Settings, and the number of replicas.
CASES = [
    ("data.sentences=true data.max_train_tokens=3000", 1),
    ("model.softmax=sampled data.varied_windows=true global_batch_size=13", 2),
    ("model.softmax=sampled model.batch_negatives=true iter_size=2 data.sentences=true", 3),
    ("model.softmax=sampled model.batch_negatives=true model.num_sampled=70 bptt=3", 1),
    ("model.softmax=adaptive data.varied_windows=true iter_size=2", 2),
    ("model.softmax=adaptive data.shuffle=true data.carry_state=false", 8),
]


def assert_equals_the_oracle(pipeline, oracle, steps, replicas):
    for step, found in zip(steps, pipeline.batches(steps, replicas), strict=True):
        expected = tuple(oracle.at(step, replicas))
        tf.nest.assert_same_structure(found, expected)
        for ours, theirs in zip(tf.nest.flatten(found), tf.nest.flatten(expected), strict=True):
            assert (ours is None) == (theirs is None)
            if ours is not None:
                assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
                assert ours.numpy().tobytes() == theirs.tobytes()


def both(settings, replicas, text_folder):
    config = support.config(dict(x.split("=") for x in settings.split()), data_root=text_folder)
    corpus = prepare(config)
    layout = model_spec(config.model, len(corpus.counts)).layout
    facts = config, layout, corpus.ids("train"), corpus.counts, corpus.tokenizer.eos, replicas
    return WindowPipeline(*facts), BatchBuilder(*facts)


@pytest.mark.parametrize(("settings", "replicas"), CASES)
def test_batches_equal_the_oracles(settings, replicas, text_folder, monkeypatch):
    """From mid-run, over the end of an epoch and of a table, for a rank that is not the first."""
    monkeypatch.setattr("lm.data.batches.TABLE_STEPS", 100)
    pipeline, oracle = both(settings, replicas, text_folder)
    first = 3 * pipeline.steps_per_epoch - 7
    own = range(replicas // 2, replicas)
    assert_equals_the_oracle(pipeline, oracle, range(first, first + 130), own)


def test_a_classifiers_batches_equal_the_oracles(tmp_path):
    changes = {"task": "classifier", "classifier.max_tokens": 20, "global_batch_size": 15}
    config = support.config(changes, bptt=8, data_root=support.write_labelled(tmp_path))
    corpus = prepare(config, reader=LabelledText())
    facts = config, corpus.examples("train"), len(corpus.counts), corpus.tokenizer.eos, 2
    assert_equals_the_oracle(TextPipeline(*facts), TextBatches(*facts), range(30, 130), [0, 1])


def test_the_pipeline_stays_on_the_host_under_a_gpus_scope_and_runs_no_python(text_folder):
    pipeline, _ = both(*CASES[2], text_folder)
    loader = Loader(pipeline, [0])

    @tf.function(autograph=False)
    def on_a_gpu():
        with tf.device("/GPU:0"):
            loader.dataset(range(3), lambda _: [0])

    ops = [op for op, _ in walk(on_a_gpu.get_concrete_function().graph)]
    assert {"ParallelMapDatasetV2", "PrefetchDataset", "DenseBincount"} <= {op.type for op in ops}
    assert {op.device for op in ops if "Dataset" in op.type} == {"/device:CPU:0"}
    assert not [op for op in ops if "GPU" in op.device or re.search("PyFunc|Generator", op.type)]


def test_a_pipeline_can_be_dropped_while_it_reads_ahead(text_folder):
    for _ in range(3):
        pipeline, oracle = both(*CASES[0], text_folder)
        batches = pipeline.batches(range(1000), [0])
        del pipeline
        assert np.array_equal(
            next(batches)[0].microbatches.inputs, oracle.at(0, [0])[0].microbatches.inputs
        )


@pytest.mark.skipif(sys.platform != "linux", reason="it reads what Linux says is not from a file")
def test_the_corpus_is_read_where_it_lies(tmp_path):
    def own_memory():
        info = psutil.Process().memory_info()
        return info.rss - info.shared

    with (tmp_path / "ids").open("wb") as file:
        file.truncate(size := 2**30)
    ids, config = np.memmap(tmp_path / "ids", "<u4", "r").view(np.ndarray), lm.Config()
    layout, before = model_spec(config.model, 10).layout, own_memory()
    batches = WindowPipeline(config, layout, ids, np.ones(10), 0, 1).batches(range(9), [0])
    assert not next(batches)[0].microbatches.inputs.numpy().any()
    assert own_memory() - before < size / 4


@pytest.mark.parametrize(
    "data", [{}, {"varied_windows": True}, {"shuffle": True, "carry_state": False}]
)
def test_an_epoch_reads_each_target_at_most_once_and_streams_follow_on(data):
    windows = Windows(1000, 4, lm.Config(bptt=10, data=data))

    def read(step):
        starts, time = windows.at(step)
        return (starts[:, None] + np.arange(time + 1)) % 1000

    steps = range(windows.steps_per_epoch, 2 * windows.steps_per_epoch)
    targets = np.concatenate([read(step)[:, 1:].ravel() for step in steps])
    assert len(set(targets)) == len(targets) > 950
    follows = [bool((read(step - 1)[:, -1] == read(step)[:, 0]).all()) for step in steps]
    assert follows == [windows.carries_state(step) for step in steps]
    assert len({read(step).shape for step in steps}) == (4 if "varied_windows" in data else 1)


def test_the_samplers_search_finds_what_a_plain_one_does(zipfian):
    ours, plain = (kind(zipfian.counts, 8192, 0.75) for kind in (pipeline.Sampler, Sampler))
    for u in [1e-6, 0.25, np.nextafter(0.25, 0), 1 - 1e-6, *np.random.default_rng(0).random(20)]:
        assert np.array_equal(ours.draw(tf.constant(u, tf.float64)).words, plain.draw(u)[0])


def test_negatives_are_distinct_and_drawn_with_their_stated_probabilities():
    random = np.random.default_rng(0)
    counts = random.permutation(10_000 // np.arange(1, 301))  # In no order of frequency.
    sampler = Sampler(counts, 60, 0.75)
    draws = np.array([sampler.draw(uniform(random))[0] for _ in range(4000)])
    assert all(len(set(draw)) == 60 for draw in draws)
    probs = inclusion_probs(counts, 60, 0.75)
    words, log_q = sampler.draw(0.5)
    np.testing.assert_allclose(np.exp(log_q), probs[words], rtol=1e-6)
    assert probs[counts.argmax()] == 1
    np.testing.assert_allclose(np.bincount(draws.ravel(), minlength=300) / 4000, probs, atol=0.03)


@pytest.mark.parametrize("wanted", [0, 12, 200])
def test_with_the_batchs_words_each_word_still_counts_once_on_average(wanted):
    random = np.random.default_rng(0)
    sampler = Sampler(random.permutation(10_000 // np.arange(1, 301)), 60, 0.75)
    ids, weights = np.arange(wanted), np.zeros(300)
    for key in random.integers(1 << 32, size=4000):
        words, log_q = sampler.draw_with(ids, uniform(random), key)
        assert len(set(words)) == len(words) == 60 and log_q.max() == 0
        assert wanted > 12 or set(ids) <= set(words[log_q == 0])
        weights[words] += np.exp(-log_q) / 4000
    np.testing.assert_allclose(weights, 1, atol=0.25)
    assert weights.mean() == pytest.approx(1, abs=0.01)


@pytest.mark.parametrize("softmax", ["sampled", "adaptive"])
def test_a_run_at_full_size_has_one_shape_for_each_window_length(softmax, zipfian):
    changes = {"model.softmax": softmax, "data.varied_windows": True}
    config = lm.load_config("lstm-wkt103-mixed", changes)
    layout, ids = model_spec(config.model, WORDS).layout, zipfian.ids("train")
    pipeline = WindowPipeline(config, layout, ids, zipfian.counts, 0, 8)
    oracle, steps = (
        BatchBuilder.like(config, zipfian, layout, 8),
        range(3 * pipeline.steps_per_epoch),
    )
    batches = [map_leaves(np.asarray, batch) for (batch,) in pipeline.batches(steps, [3])]
    shapes = {tuple(np.shape(x) for x in tf.nest.flatten(batch)) for batch in batches}
    assert len(shapes) == len({batch.microbatches.inputs.shape for batch in batches}) > 1
    for step, (parts, _, _, sample) in zip(steps, batches, strict=True):
        window = oracle.window(step)[3 * 224 : 4 * 224].T
        assert np.array_equal(parts.inputs[0], window[:-1])
        if sample:
            real = sample.touched[sample.touched != WORDS]
            assert len(set(real)) == len(real) > len(sample.touched) * 0.95
            assert np.array_equal(sample.touched[parts.touched_inputs[0]], window[:-1])
        assert np.array_equal(
            sample.touched[parts.targets[0]] if sample else parts.targets[0], window[1:]
        )


def test_what_is_beyond_the_usual_room_is_kept_whole():
    sizes = tf.constant(bucket_sizes(8))
    found = padded(tf.range(21, dtype=tf.int64), sizes, 99)
    assert found.numpy().tolist() == [*range(21), 99, 99, 99]
    found = cluster_members(tf.sequence_mask([3, 0, 21], 30), sizes)
    assert found.numpy().tolist() == [[0, 1, 2] + [30] * 21, [30] * 24, [*range(21), 30, 30, 30]]
