import itertools

import numpy as np
import pytest

from lm import Config
from lm.data.batches import Sharding
from lm.runs.folder import RunFolder
from tests.support import assert_identical, last_checkpoint


def test_each_row_has_one_seat_in_the_fewest_parts_that_fit():
    for size, replicas, most in itertools.product(range(1, 40), range(1, 9), (1, 3, 8, 64)):
        sharding = Sharding.of(Config(global_batch_size=size, batch_size_per_gpu=most), replicas)
        weights = [sharding.weights(i) if sharding.padding else 1 for i in range(replicas)]
        seats = np.array([np.broadcast_to(each, sharding.rows.shape[1:]) for each in weights])
        assert np.bincount(sharding.rows.ravel(), seats.ravel()).tolist() == [1] * size
        assert (
            sharding.microbatch_rows <= most
            and (sharding.microbatches - 1) * most * replicas < size
        )
        assert sharding.padding < replicas * sharding.microbatches


def assert_alike(run, other):
    ours, theirs = last_checkpoint(run), last_checkpoint(other)
    assert ours.keys() == theirs.keys()
    for name in ours:
        np.testing.assert_allclose(ours[name], theirs[name], atol=2e-4, err_msg=name)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["language model", "classifier"])
def test_replicas_that_do_not_divide_it_train_the_same_model(
    kind, tiny, labelled, command, tmp_path
):
    flags = [*labelled, "--bptt=2"]
    if kind == "language model":
        flags = [tiny, "--model.softmax=adaptive", "--dropout.activation_penalty=2"]
        flags.append("--dropout.temporal_penalty=1")
    flags.append("--max_steps=10")
    command(*flags, "--batch_size_per_gpu=7", f"--logdir={tmp_path / 'one'}")
    spread = ["--global_batch_size=7", "--num_gpus=3", "--batch_size_per_gpu=2"]
    err = command(*flags, *spread, f"--logdir={tmp_path / 'three'}").err
    assert "each replica takes 2 x 2 rows, and 5 in all are padding" in err
    assert_alike(tmp_path / "one", tmp_path / "three")


def test_a_resume_on_other_replicas_keeps_the_global_batch(tiny, command, tmp_path):
    flags = [tiny, "--batch_size_per_gpu=5", "--model.softmax=sampled"]
    command(*flags, f"--logdir={tmp_path / 'plain'}")
    flags += [f"--logdir={tmp_path / 'run'}", "--continue_learning=auto"]
    command(*flags, "--max_steps=10")
    err = command(*flags, "--max_steps=20", "--num_gpus=2").err
    assert "Keeping the run's global batch of 5 rows, now on 2 replicas" in err
    assert RunFolder(tmp_path / "run").config.global_batch_size == 5
    command(*flags)
    assert_alike(tmp_path / "run", tmp_path / "plain")


def test_a_resume_keeps_its_batch_under_a_recipe_that_states_another(tiny, command, tmp_path):
    """As a run of an earlier release does, under the same command."""
    recipe = tmp_path / "recipe.py"
    changes = {"global_batch_size": 48, "batch_size_per_gpu": 12}
    recipe.write_text(f"import lm\nconfig = lm.load_config({tiny.partition('=')[2]!r}, {changes})")
    command(tiny, f"--logdir={tmp_path / 'plain'}")
    flags = [f"--logdir={tmp_path / 'run'}", "--continue_learning=auto"]
    command(tiny, *flags, "--max_steps=10")
    for steps in (20, 30):
        err = command(f"--config_file={recipe}", *flags, f"--max_steps={steps}").err
        assert "Keeping the run's global batch of 6 rows, and not the config's 48" in err
    assert_identical(tmp_path / "run", tmp_path / "plain")
