import gc
import itertools
import re
import shutil

import pytest
from tensorflow.python.framework import op_callbacks

import lm
from benchmarks.timeline import our_copies, steps_of
from lm.parallel import devices
from lm.parallel.replicas import Replicas
from lm.training.learner import Learner
from lm.training.planning import footprint_of
from lm.util.framework import tf
from tests.graphs import walk
from tests.openseq2seq.every_key import EVERY_KEY
from tests.support import metrics, take_steps, traced_step, write_corpus

STEPS = ["--mode=train_eval", "--max_steps=8", "--loss_scale.initial=1024"]
# Between them, each softmax, cell, dtype and optimizer, and every regulariser.
SETTINGS = {
    "cuDNN in float32": [
        "model.cell=gru model.softmax=full model.tied=false optimizer.kind=rmsprop dropout.table=0.1 "
        "dropout.input_weight=0.1 dropout.locked=false optimizer.larc.eta=0.1 "
        "model.spelling_vectors=8 model.longest_memory=20 iter_size=3",
        "model.softmax=adaptive dtype=mixed_bfloat16 optimizer.kind=muon averaging.kind=moving "
        "iter_size=3",
    ],
    "cuDNN in float16": [
        "model.softmax=sampled dtype=mixed loss_scaling=LogMax optimizer.kind=adamw "
        "model.recurrent_projection=8 averaging.kind=asgd model.spelling_vectors=8 "
        "model.batch_negatives=true "
        "cluster.wire_dtype=float16 data.sentences=true global_batch_size=13 num_gpus=2 "
        "dropout.activation_penalty=1",
    ],
    "model.cell=layer_norm keeps cuDNN off": [
        "model.cell=layer_norm dtype=mixed_bfloat16 optimizer.kind=adagrad data.sentences=true"
    ],
    "model.cell=mogrifier keeps cuDNN off": [
        "model.cell=mogrifier model.mogrifier_rounds=2 dtype=mixed optimizer.kind=sgd "
        "optimizer.momentum=0.9"
    ],
    "use_cudnn=false keeps cuDNN off": ["use_cudnn=false num_gpus=2 cluster.reduction=copy"],
}


@pytest.fixture
def train(command, real, tmp_path, before_steps):
    """Train on GPUs, and on real ones compare with the CPU. Also gives the counts of steps 3 to 7."""

    def train(*flags):
        done = command(
            "--num_gpus=1", *STEPS, *flags, "--device=gpu", f"--logdir={tmp_path / 'gpu'}"
        )
        assert "Devices:    GPU:0" in done.err and done.result["step"] == 8
        done.counts = before_steps[7] - before_steps[2]
        if real:
            on_cpu = command(
                "--num_gpus=1", *STEPS, *flags, "--device=cpu", f"--logdir={tmp_path / 'cpu'}"
            )
            assert done.result["loss"] == pytest.approx(on_cpu.result["loss"], rel=0.01)
        return done

    return train


@pytest.mark.parametrize(
    ("kernel", "settings"), [(k, each) for k, group in SETTINGS.items() for each in group]
)
def test_steps_neither_copy_nor_compile(kernel, settings, tiny, train, real):
    done = train(tiny, *(f"--{setting}" for setting in settings.split()))
    assert kernel in done.err and "rows at once, and is well used from" in done.err
    if not real:
        assert done.counts["launches"] > 0
        assert (done.counts["to_host"], done.counts["waits"], done.counts["modules"]) == (0, 0, 0)
        assert our_copies(done.counts) == 0  # The first step's copy has brought all eight.
        assert bool(done.counts["rnn_calls"]) == ("off" not in kernel)


@pytest.mark.parametrize("name", ["lstm-phone", "lstm-wkt2-fp32"])
def test_shipped_configs_train_through_cudnn(name, train, real, tmp_path):
    text = write_corpus(tmp_path / "text", lines=(9000, 60, 10))
    done = train(f"--config_file={name}", f"--data_root={text}")
    assert "Kernel:     cuDNN" in done.err
    assert real or (done.counts["rnn_calls"] >= 5 * 3 and done.counts["to_host"] == 0)


def test_the_benchmark_times_no_compilation(null, tiny, command, before_steps, counts):
    flags = [
        "--data.varied_windows",
        "--model.softmax=sampled",
        "--bench_steps=100",
        "--bench_start=4",
    ]
    command(tiny, "--device=gpu", "--num_gpus=1", "--benchmark", *flags)
    assert (before_steps[4] - before_steps[3])["modules"] > 0  # The fourth window length.
    assert (counts() - before_steps[4])["modules"] == 0


@pytest.mark.parametrize("more", [[], ["--iter_size=3", "--data.sentences"]], ids=" ".join)
def test_the_gpus_work_side_by_side_and_sum_during_the_backward_pass(
    more, null, tiny, command, tmp_path, monkeypatch
):
    monkeypatch.setenv("NULL_CUDA_RNN_MS", "40")
    monkeypatch.setenv("NULL_CUDA_REDUCE_MS", "20")
    monkeypatch.setenv("NULL_CUDA_TIMELINE", str(timeline := tmp_path / "timeline"))
    flags = ["--model.layers=16,16,16,16", "--model.softmax=sampled", *more]
    command(tiny, *flags, "--device=gpu", "--num_gpus=2", "--benchmark", "--bench_steps=4")
    first, second = (steps_of(timeline, device)[-3:] for device in (0, 1))

    def sums_overlap(step):
        """The head's sum goes with the top layer, and the last one with none."""
        layers = [call for call in step if call.kind == "backward"][-4:]
        *sums, _ = (call for call in step if call.kind == "all_reduce")
        return all(x.start < layer.end for x, layer in zip(sums, layers, strict=True))

    def keeps_up(step, other):
        """No layer starts after the other GPU has ended the next."""
        ours, theirs = ([x for x in each if x.kind != "all_reduce"] for each in (step, other))
        return all(x.start < later.end for x, later in zip(ours, theirs[1:], strict=False))

    assert all(map(sums_overlap, first + second))
    # A busy machine may hold up one GPU's thread, but not in every step.
    assert any(map(keeps_up, first, second)) and any(map(keeps_up, second, first))


def test_a_classifier_trains_through_cudnn_and_is_used(
    labelled, trained, train, command, real, before_steps
):
    flags = ["--dtype=mixed", "--num_gpus=2", "--bptt=3", f"--load_model={trained}"]
    done = train(*labelled, *flags)
    assert "Kernel:     cuDNN in float16" in done.err and done.result["examples"] == 61
    assert real or (done.counts["rnn_calls"] and done.counts["to_host"] == 0)
    steps = [after - before for before, after in itertools.pairwise(before_steps)]
    # A shape's first step compiles, and sends its constants. In the others all copies are cuDNN's own:
    # a window of a long text has one more forward call than `our_copies` knows.
    later = [step for step in steps if not step["modules"]]
    assert len(later) >= 3 and all(x["to_device"] <= x["rnn_calls"] * 3 / 4 for x in later)
    run = f"--logdir={trained.parent / 'gpu'}"
    assert command(run, "--mode=infer", "--prompt=w1", "--device=gpu").result["text"] == "w1"


def test_an_openseq2seq_config(train, text_folder, tmp_path):
    (tmp_path / "old.py").write_text(EVERY_KEY)
    done = train(
        f"--config_file={tmp_path / 'old.py'}", f"--data_root={text_folder}", "--num_gpus=2"
    )
    assert "MirroredStrategy" in done.err


def test_a_run_goes_from_a_cpu_to_two_gpus_and_is_resumed_there(
    trained, tiny, command, real, tmp_path
):
    plain = shutil.copytree(trained, tmp_path / "plain")
    flags = [tiny, "--mode=train_eval", "--continue_learning"]
    gpus = [f"--logdir={trained}", "--device=gpu", "--num_gpus=2", "--batch_size_per_gpu=3"]
    for step in (200, 205):
        assert f"Resuming from step {step}" in command(*flags, *gpus, f"--max_steps={step + 5}").err
    if real:
        expected = command(*flags, f"--logdir={plain}", "--max_steps=210").result["loss"]
        assert metrics(trained)[-1]["loss"] == pytest.approx(expected, abs=1e-2)


def test_a_run_that_is_out_of_memory_fits_with_the_batch_that_it_is_told(tiny, command, tmp_path):
    text = write_corpus(tmp_path / "text", lines=(40_000, 10, 10))
    flags = [tiny, "--device=gpu", "--num_gpus=1", f"--logdir={tmp_path / 'run'}", "--max_steps=2"]
    flags += [
        f"--data_root={text}",
        "--model.layers=2048",
        "--batch_size_per_gpu=3000",
        "--bptt=100",
    ]
    err = command(*flags, code=2).err
    advice = re.search(r"Out of device memory. Set (\S+=(\d+)) (--global_batch_size=3000):", err)
    assert int(advice[2]) > 500
    gc.collect()
    assert command(*flags, advice[1], advice[3]).result["step"] == 2


def test_each_dataset_op_runs_on_the_host_and_only_dense_tensors_leave_it(zipfian):
    config = lm.Config(model={"embedding_size": 8, "layers": [8], "softmax": "sampled"})
    learner, made = Learner(config, zipfian, Replicas(["/GPU:0"])), {}

    def note(kind, inputs, attributes, outputs, *_, **__):
        kind = tf.compat.as_str(kind)
        if re.search("Dataset|Iterator", kind) and tf.executing_eagerly():
            made.setdefault(kind, set()).update(x.backing_device[-5:] for x in outputs)

    op_callbacks.add_op_callback(note)
    try:
        with tf.device("/GPU:0"):
            learner.pipeline.at(0)
    finally:
        op_callbacks.remove_op_callback(note)
    assert {
        "TensorSliceDataset",
        "ParallelMapDatasetV2",
        "PrefetchDataset",
        "IteratorGetNext",
    } <= set(made)
    assert set().union(*made.values()) == {"CPU:0"}

    (packed,) = next(learner.feed([0], lambda _: (0, False))).packed
    assert [(x.backing_device[-5:], x.dtype) for x in packed] == [
        ("GPU:0", tf.float32),
        ("CPU:0", tf.int32),
    ]
    step = [op.type for op, _ in walk(traced_step(learner))]
    assert "CudnnRNNV3" in step and not re.search("Dataset|Iterator", " ".join(step))

    # The control: the same dataset, sent to the GPU.
    dataset, _ = learner.loader.dataset([0], lambda _: [0])
    message = "No unary variant device copy function found.*DatasetVariantWrapper"
    with tf.device("/GPU:0"), pytest.raises(tf.errors.OpError, match=message):
        tf.identity(tf.data.experimental.to_variant(dataset))


NOT_FITTED = {
    "model.layers": [640] * 4,
    "model.cell": "gru",
    "dtype": "float32",
    "bptt": 200,
    "batch_size_per_gpu": 72,
}


@pytest.mark.parametrize(
    ("name", "changes"),
    [("lstm-wkt103-mixed", NOT_FITTED), ("lstm-wkt103-adaptive", {})],
    ids=["not fitted", "fitted"],
)
def test_one_replica_of_eight_needs_the_memory_that_its_plan_says(name, changes, zipfian):
    """The plan's factors were fitted to the two WikiText-103 recipes, so one case is unlike both.
    All eight would compile for minutes: the clusters page has that command."""
    gc.collect()
    before = tf.config.experimental.get_memory_info("GPU:0")["current"] / 2**30
    learner = Learner(lm.load_config(name, changes), zipfian, Replicas(["/GPU:0"], processes=8))
    tf.config.experimental.reset_memory_stats("GPU:0")
    take_steps(learner, range(2), 0.001)
    planned = footprint_of(learner.config, learner.task).on_a_gpu(
        learner.sharding.microbatch_rows, True
    )
    peak = devices.peak_memory(["/GPU:0"])["peak_gpu_gib"] - before
    assert planned / 2**30 == pytest.approx(peak, rel=0.25)
