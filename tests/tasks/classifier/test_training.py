import shutil

import numpy as np
import pytest

import lm
from lm import resolve
from lm.cli import arguments
from lm.model.dropout import Dropout
from lm.model.network import word_vectors, zero_state
from lm.model.spec import model_spec
from lm.parallel.replicas import Replicas
from lm.runs.folder import RunFolder
from lm.tasks import task_for
from lm.tasks.classifier.pooling import framed
from lm.training.learner import Learner
from lm.util.framework import tf
from lm.util.tensors import map_leaves
from tests import reference
from tests.support import assert_identical, metrics, take_steps


def settings_and_corpus(*flags):
    flags, changes = arguments.parse(arguments.last_of_each(flags))
    return resolve.corpus_for(resolve.training_config(flags.config_file, changes, "train"))


def starting_weights(source, config, corpus):
    return task_for(config, corpus, Replicas(["/CPU:0"])).starting_weights(source)


def learner_for(*flags):
    return Learner(*settings_and_corpus(*flags), Replicas(["/CPU:0"]))


def plain_loss(config, w, text, label):
    """One text, without padding. The gradient stops between windows."""
    state, outputs = None, []
    for start in range(0, len(text), config.bptt):
        _, features, state = reference.network(
            config.model, w, text[start:, None][: config.bptt], state
        )
        state = map_leaves(tf.stop_gradient, state)
        outputs.append(features[:, 0])
    x = tf.concat(outputs, 0)
    pooled = tf.concat([x[-1], tf.reduce_mean(x, 0), tf.reduce_max(x, 0)], 0)
    return -tf.nn.log_softmax(pooled[None] @ w["classifier/kernel"] + w["classifier/bias"])[
        0, label
    ]


@pytest.mark.parametrize("several_windows", [False, True])
def test_losses_and_gradients_are_those_of_each_text_alone(several_windows, labelled):
    learner = learner_for(
        *labelled, "--model.layers=12,12", "--model.residual", "--batch_size_per_gpu=3"
    )
    pipeline, config, weights = learner.pipeline, learner.config, learner.variables[0].model()

    def suits(step):
        lengths = [len(pipeline.examples.text(i)) + 1 for i in pipeline.texts.members(step)]
        return len(set(lengths)) > 1 and (
            max(lengths) > 16 if several_windows else max(lengths) < 8
        )

    step = next(filter(suits, range(1000)))
    part = map_leaves(lambda x: x[0], pipeline.at(step)[0].microbatches)
    done = learner.train_step.objective(
        weights,
        part._replace(touched_inputs=None),
        None,
        zero_state(learner.spec, 3),
        Dropout(),
        tf.constant(2.0),
    )
    w, examples = reference.doubled(weights), pipeline.examples
    with tf.GradientTape() as tape:
        losses = [
            plain_loss(config, w, framed(examples.text(i), pipeline.eos), examples.labels[i])
            for i in pipeline.texts.members(step)
        ]
        total = 2 * sum(losses)
    np.testing.assert_allclose(done.losses, losses, atol=1e-5)
    for name, expected in tape.gradient(total, w).items():
        assert abs(expected.numpy()).max() > 1e-4
        np.testing.assert_allclose(done.gradients[name], expected, atol=1e-5, err_msg=name)


def test_an_epoch_has_each_text_in_batches_of_few_shapes(labelled):
    pipeline = learner_for(
        *labelled, "--batch_size_per_gpu=7", "--classifier.max_tokens=20"
    ).pipeline
    epochs = np.array([pipeline.texts.members(step) for step in range(2 * 86)]).reshape(2, -1)
    assert [len(set(each)) for each in epochs] == [600, 600] and (epochs[0] != epochs[1]).any()
    assert {pipeline.shape_at(step) for step in range(86)} == {(4, False), (8, False), (8, True)}
    batches = [map_leaves(np.asarray, batch) for (batch,) in pipeline.batches(range(86), [0])]
    real = [batch.microbatches.tokens_left > 0 for batch in batches]
    assert sum(x.sum() for x in real) > 0.7 * sum(x.size for x in real)
    for batch, own in zip(batches, real, strict=True):
        assert (batch.touched[batch.microbatches.touched_inputs] == batch.microbatches.inputs)[
            own
        ].all()
    assert framed(np.arange(1, 31), 0, 20).tolist() == [0, *range(10, 31)]


def test_lower_layers_learn_and_decay_more_slowly(labelled):
    learner = learner_for(*labelled, "--optimizer.weight_decay=0.5")
    before = {name: value.numpy() for name, value in learner.variables[0].model().items()}
    take_steps(learner, [0], 0.01)
    after = learner.variables[0].model()
    for name, rate in [
        ("classifier/kernel", 0.01),
        ("layer_0/kernel", 0.007),
        ("input/table", 0.0049),
    ]:
        moves = abs(after[name].numpy() - before[name] * (1 - 0.5 * rate))
        assert moves.max() == pytest.approx(rate, rel=1e-3)  # As Adam's first step does.
    assert np.median(moves) < 1e-7  # The words that were not read have only decayed.


def test_two_replicas_evaluate_alike_and_a_resume_is_exact(labelled, command, tmp_path):
    """test_global_batch.py trains one on several replicas."""
    flags = [*labelled, "--mode=train_eval", "--averaging.kind=moving", "--optimizer.kind=adamw"]
    flags.append("--bptt=3")  # Fewer shapes to compile.
    one = command(*flags, f"--logdir={tmp_path / 'one'}", "--save_checkpoint_steps=20").result
    two = command(
        f"--logdir={tmp_path / 'one'}", "--mode=eval", "--device=cpu", "--num_gpus=2"
    ).result
    assert (two["loss"], two["accuracy"]) == pytest.approx((one["loss"], one["accuracy"]), abs=1e-5)
    cut = shutil.copytree(tmp_path / "one", tmp_path / "cut")
    (cut / "checkpoints/step-00000030.npz").unlink()
    assert (
        "from step 20" in command(f"--logdir={cut}", "--mode=train_eval", "--continue_learning").err
    )
    assert_identical(cut, tmp_path / "one")


@pytest.mark.slow
def test_it_learns_from_nothing_in_float16(labelled, command, tmp_path):
    flags = ["--dtype=mixed", "--loss_scale.initial=1024", "--max_steps=300", "--mode=train_eval"]
    assert command(*labelled, *flags, f"--logdir={tmp_path}").result["accuracy"] > 0.9
    assert metrics(tmp_path, "train")[-1]["skipped"] < 5


def test_a_language_models_vectors_and_layers_are_kept(labelled, tiny, command, tmp_path):
    command(tiny, "--model.softmax=adaptive", "--max_steps=1", f"--logdir={tmp_path}")
    source = RunFolder(tmp_path)
    old, words = source.read_model(False).weights, source.corpus.tokenizer
    spec = model_spec(source.config.model, len(words))
    vectors = word_vectors(spec, map_leaves(tf.constant, old), tf.range(len(words))).numpy()
    for keep in (True, False):
        flags = [f"--load_model={tmp_path}", f"--keep_tokenizer={keep}", "--model.layers=3,3"]
        config, corpus = settings_and_corpus(*labelled, *flags)
        new = starting_weights(source, config, corpus)
        assert config.model.layers == (24,) and (corpus.tokenizer == words) == keep
        np.testing.assert_equal(new["layer_0/recurrent"], old["layer_0/recurrent"])
        for word in ("w0", "w20", "w59"):
            found = new["input/table"][corpus.tokenizer.index[word]]
            np.testing.assert_allclose(found, vectors[words.index[word]], atol=1e-6)


def test_a_classifier_starts_from_a_classifier_and_no_language_model_does(
    classifier_run, labelled, tiny
):
    source = RunFolder(classifier_run)
    old = source.read_model(False).weights
    flags = [*labelled, f"--load_model={classifier_run}"]
    np.testing.assert_equal(starting_weights(source, *settings_and_corpus(*flags)), old)
    other = settings_and_corpus(*flags, "--classifier.pooling=max")
    assert starting_weights(source, *other)["classifier/kernel"].shape == (24, 3)
    with pytest.raises(lm.UserError, match="holds a classifier, from which no language model"):
        settings_and_corpus(tiny, flags[-1])
