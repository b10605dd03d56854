import pytest

import lm
from lm.runs.folder import RunFolder
from tests.support import contents, labelled_rows, write_labelled

TRANSFER = """
import tensorflow as tf
from open_seq2seq.data import {layer}
from open_seq2seq.decoders import FakeDecoder
from open_seq2seq.encoders import LMEncoder
from open_seq2seq.losses import CrossEntropyLoss
from open_seq2seq.models import LSTMLM
from open_seq2seq.optimizers.lr_policies import fixed_lr
from open_seq2seq.parts.rnns.weight_drop import WeightDropLayerNormBasicLSTMCell

base_model = LSTMLM
base_params = dict(
    logdir="old", use_horovod=False, num_gpus=1, batch_size_per_gpu=8, num_epochs=1,
    load_model="[A RUN]", lm_vocab_file="[ITS FOLDER]/vocab.txt", processed_data_folder=None,
    optimizer="Adam", lr_policy=fixed_lr, lr_policy_params=dict(learning_rate=1e-2),
    regularizer=tf.contrib.layers.l2_regularizer, regularizer_params=dict(scale=1e-5),
    encoder=LMEncoder, decoder=FakeDecoder, loss=CrossEntropyLoss, dtype=tf.float32,
    encoder_params=dict(
        emb_size=32, encoder_layers=2, core_cell=WeightDropLayerNormBasicLSTMCell,
        core_cell_params=dict(num_units=48, forget_bias=1.0), weight_tied=True, fc_use_bias=True,
        use_cell_state={cell_state}, recurrent_keep_prob=0.9,
    ),
)
shared = dict(max_length=12, binary={binary}, small=False, get_stats=True, num_classes=2)
train_params = dict(data_layer={layer}, data_layer_params=dict(shared, data_root="[DATA]", shuffle=True))
eval_params = dict(data_layer={layer}, data_layer_params=dict(shared, shuffle=False))
infer_params = dict(data_layer={layer}, data_layer_params=dict(shared, seed_tokens="w1"))
"""


def config_file(folder, **choices):
    (folder / "old.py").write_text(TRANSFER.format(**choices))
    return f"--config_file={folder / 'old.py'}"


@pytest.mark.slow
def test_sst_from_a_real_run_of_openseq2seq(corpora, command, tmp_path):
    old = corpora / "openseq2seq-run"
    vocabulary, before = next(old.rglob("vocab.txt")), contents(old)
    logdir = next(old.rglob("*.index")).parent
    flags = [config_file(tmp_path, layer="SSTDataLayer", cell_state=True, binary=True)]
    flags += [
        f"--data_root={corpora / 'sst2'}",
        f"--logdir={tmp_path / 'run'}",
        "--mode=train_eval",
    ]
    assert "leaves load_model as the placeholder" in command(*flags, code=2).err
    flags += [
        f"--load_model={logdir}",
        f"--lm_vocab_file={vocabulary}",
        "--device=cpu",
        "--max_steps=5",
    ]
    done = command(*flags)
    assert done.result["examples"] == 872 and "in place of the cell state" in done.err
    run = RunFolder(tmp_path / "run")
    assert run.config.classifier.model_dump(exclude_defaults=True) == {"max_tokens": 12}
    assert (run.config.model.cell, run.config.model.layers) == ("layer_norm", (48, 32))
    assert run.corpus.classes == ["0", "1"] and contents(old) == before
    assert command(flags[0], flags[2], "--mode=eval", "--device=cpu").result[
        "loss"
    ] == pytest.approx(done.result["loss"])


def test_imdbs_ratings_from_nothing_with_a_given_vocabulary(command, tmp_path):
    for number, (text, _) in enumerate(labelled_rows(100)):
        rating = [1, 4, 10][number % 3]
        folder = tmp_path / "imdb" / "train" / ("pos" if rating > 5 else "neg")
        folder.mkdir(parents=True, exist_ok=True)
        (folder / f"{number}_{rating}.txt").write_text(text)
    (tmp_path / "vocab.txt").write_text("".join(f"{i}\tw{i}\t5\n" for i in range(50)) + "50\n")
    flags = [config_file(tmp_path, layer="IMDBDataLayer", cell_state=False, binary=False)]
    flags += [f"--data_root={tmp_path / 'imdb'}", f"--lm_vocab_file={tmp_path / 'vocab.txt'}"]
    result = command(*flags, "--load_model=None", "--mode=prepare").result
    assert (result["vocab_size"], result["classes"], result["valid_examples"]) == (52, 3, 3)
    changes = {"data_root": write_labelled(tmp_path / "x"), "load_model": None}
    config = lm.load_config(
        tmp_path / "old.py", changes | {"freeze_variables_regex": ".*Embedding"}
    )
    assert (config.classifier.pooling, config.optimizer.freeze) == (("last",), "(input/table)$")
    assert config.optimizer.l2_variables == "classifier/kernel"
