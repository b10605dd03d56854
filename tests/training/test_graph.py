"""What a GPU would run, checked by tracing."""

import re

import pytest
from tensorflow.python.eager import context

import lm
from lm.data.corpus.prepare import prepare
from lm.evaluation.perplexity import Scorer
from lm.kernels import softmax
from lm.kernels.plan import plan_for
from lm.model.network import zero_state
from lm.model.spec import model_spec
from lm.parallel.replicas import Replicas
from lm.parallel.start import start
from lm.training.learner import Learner
from lm.util.framework import tf
from tests import support
from tests.graphs import walk
from tests.reference import VOCABULARY, random_weights
from tests.support import traced_step

WORDS = 267_735


@pytest.fixture(autouse=True)
def _no_gpu_to_check(monkeypatch):
    monkeypatch.setattr("lm.kernels.check.difference_from_step", lambda *_: 0.0)


def largest(ops):
    sizes = (
        out.shape.num_elements() or 0
        for op, _ in ops
        for out in op.outputs
        if out.dtype != tf.resource
    )
    return max(sizes)


@pytest.mark.parametrize("softmax", ["sampled", "full", "adaptive"])
@pytest.mark.slow
def test_the_full_size_step_traced_for_a_gpu(softmax, zipfian):
    config = lm.load_config(
        "lstm-wkt103-mixed", {"model.softmax": softmax, "global_batch_size": 224}
    )
    learner = Learner(config, zipfian, Replicas(["/GPU:0"]))
    ops = list(walk(traced_step(learner)))
    of_datasets = re.compile("Dataset|Iterator|Optional|PyFunc")
    assert not [op.type for op, _ in ops if of_datasets.search(op.type)]
    reading = tf.function(lambda: next(iter(tf.data.Dataset.range(2))), autograph=False)
    assert [
        op for op, _ in walk(reading.get_concrete_function().graph) if of_datasets.search(op.type)
    ]
    cudnn = [(op, in_xla) for op, in_xla in ops if op.type.startswith("Cudnn")]
    assert sorted(op.type for op, _ in cudnn) == ["CudnnRNNBackpropV3"] * 3 + ["CudnnRNNV3"] * 3
    assert all(
        "GPU:0" in op.device and not in_xla and op.get_attr("T") == tf.float16
        for op, in_xla in cudnn
    )
    assert {in_xla for op, in_xla in ops if "MatMul" in op.type or op.type in ("Exp", "Sqrt")} == {
        True
    }
    assert largest(ops) <= WORDS * 320  # The table; all the logits would be 67 times that.
    if softmax == "sampled":
        shapes = (out.shape for op, _ in ops for out in op.outputs if out.shape.rank)
        assert not [shape for shape in shapes if {WORDS, WORDS + 1} & set(shape)]


def test_evaluation_never_holds_a_tensor_larger_than_the_table():
    specs = [
        tf.TensorSpec([1024, 320]),
        tf.TensorSpec([1024], tf.int64),
        tf.TensorSpec([WORDS, 320]),
        tf.TensorSpec([WORDS]),
    ]
    config = lm.load_config("lstm-wkt103-mixed")
    plan = plan_for("/GPU:0", config, model_spec(config.model, WORDS), "score")
    graph = softmax.running_softmax.get_concrete_function(*specs, plan.exact.block_words).graph
    assert largest(walk(graph)) == WORDS * 320


def test_evaluation_on_a_gpu_uses_cudnn_even_where_training_cannot():
    config = lm.Config(dropout={"candidate": 0.1}, model={"embedding_size": 8, "layers": [8]})
    scorer = Scorer(config, model_spec(config.model, VOCABULARY), 0, "/GPU:0")
    arguments = (
        random_weights(config.model),
        tf.zeros([4, 2], tf.int64),
        zero_state(scorer.spec, 2),
    )
    ops = walk(scorer.forward.get_concrete_function(*arguments).graph)
    assert [op.get_attr("is_training") for op, _ in ops if op.type == "CudnnRNNV3"] == [False]


@pytest.mark.parametrize("settings", [{"iter_size": 2}, {"num_gpus": 3}], ids=str)
def test_a_step_adds_in_a_fixed_order(settings, text_folder):
    """An AddN of three or more starts from whichever buffer is free, so equal runs would drift apart."""
    changes = {"use_cpp_kernels": False, "batch_size_per_gpu": 32, "bptt": 2} | settings
    config = support.config(changes, data_root=text_folder)
    with start(config) as replicas:
        learner = Learner(config, prepare(config), replicas)
        step_input = next(learner.feed([0], lambda _: (0, False)))
        context.enable_run_metadata()
        try:
            learner.step(step_input)
            graphs = context.export_run_metadata().function_graphs
        finally:
            context.disable_run_metadata()
    nodes = [node for x in graphs for graph in x.partition_graphs for node in graph.node]
    sums = [x for x in nodes if x.op == "AddN" and x.attr["T"].type == tf.float32.as_datatype_enum]
    assert sums and max(x.attr["N"].i for x in sums) == 2
