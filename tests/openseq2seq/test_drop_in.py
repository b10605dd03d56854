import builtins
import json
import shutil
import sys

import numpy as np
import pytest

import lm
from lm import resolve
from lm.evaluation.segments import segments_of
from lm.openseq2seq import variables
from lm.training.schedule import learning_rate
from lm.util.framework import tf
from tests.openseq2seq.every_key import EVERY_KEY
from tests.support import RUN, contents, finish, slurm_environments, started


@pytest.fixture
def old(tmp_path):
    (tmp_path / "old.py").write_text(EVERY_KEY)
    return tmp_path / "old.py"


def test_keys_keep_their_meaning_and_nothing_stays_patched(old, capsys):
    importer = builtins.__import__
    config = lm.load_config(
        old, {"data_root": "text", "bptt": "7", "lr_policy_params/learning_rate": "0.25"}
    )
    assert (
        builtins.__import__ is importer
        and "open_seq2seq" not in sys.modules
        and sys.modules["tensorflow"].Tensor is tf.Tensor
    )
    assert capsys.readouterr().err.count("save_summaries_steps") == 1
    assert (
        config.model.cell,
        config.model.layers,
        config.model.softmax,
        config.model.init_scale,
    ) == ("layer_norm", (12, 8), "sampled", 0.2)
    rates = {
        "input": 0.2,
        "hidden": 0.6,
        "last_hidden": 0.55,
        "output": 0.3,
        "table": 0.1,
        "candidate": 0.4,
    }
    rates |= {"input_weight": 0.05, "weight": 0.15, "locked": False}
    assert config.dropout.model_dump(exclude_defaults=True) == rates
    assert (config.bptt, config.eval.bptt, config.eval.carry_state, config.data.carry_state) == (
        7,
        None,
        False,
        False,
    )
    assert (config.optimizer.kind, config.optimizer.momentum, config.optimizer.l2) == (
        "sgd",
        0.9,
        1e-4,
    )
    assert config.optimizer.freeze == "(layer_0/norm_gain)$"
    assert (config.data.max_train_tokens, config.data.max_valid_tokens, config.data.shuffle) == (
        9004,
        200,
        True,
    )
    assert learning_rate(config, 25, 100, 10) == 0.25 / 4
    cudnn = lm.load_config(old, {"data_root": "text", "encoder_params/use_cudnn_rnn": "True"})
    assert (cudnn.model.cell, cudnn.model.layers, cudnn.dropout.output, cudnn.dropout.table) == (
        "lstm",
        (8, 8),
        0,
        0.1,
    )


@pytest.mark.parametrize(
    ("policy", "params", "rate"),
    [
        ("fixed_lr", {}, 0.5),
        ("piecewise_constant", {"boundaries": [1, 3], "decay_rates": [0.2, 0.1]}, 0.1),
        ("poly_decay", {"decay_steps": 40, "power": 2, "begin_decay_at": 4, "min_lr": 0.1}, 0.2),
        ("cosine_decay", {"decay_steps": 48, "min_lr": 0.2}, 0.3),
        ("transformer_policy", {"d_model": 16, "warmup_steps": 9, "coefficient": 2}, 0.05),
        ("inv_poly_decay", {"decay_steps": 24, "min_lr": 0.01}, 0.01),
    ],
)
def test_rate_policies_at_step_24(policy, params, rate, old):
    old.write_text(
        f"{EVERY_KEY}base_params.update(lr_policy={policy!r}, "
        f"lr_policy_params=dict(learning_rate=0.5, **{params}))"
    )
    assert learning_rate(lm.load_config(old, {"data_root": "text"}), 24, 100, 10) == pytest.approx(
        rate
    )


@pytest.mark.parametrize(
    ("change", "flag", "message"),
    [
        (("import LSTMLM", "import Speech2Text"), "--data_root=x", "is for Speech2Text"),
        (
            ("WKTDataLayer", "ParallelTextDataLayer"),
            "--data_root=x",
            "is for ParallelTextDataLayer",
        ),
        (("", ""), "--bptt=5", "placeholder [YOUR DATA]. Give --data_root"),
        (("", ""), "--encoder_params/emb_sise=4", "Did you mean encoder_params/emb_size"),
        (("", ""), "--optimizer=Ftrl", "Ftrl is not supported"),
    ],
)
def test_refusals(change, flag, message, old, command):
    old.write_text(EVERY_KEY.replace(*change))
    assert message in command(f"--config_file={old}", flag, code=2).err


@pytest.mark.slow
def test_it_trains_on_two_replicas_and_under_horovod(old, text_folder, tmp_path, command):
    flags = [f"--config_file={old}", f"--data_root={text_folder}", "--device=cpu", "--max_steps=6"]
    run = f"--logdir={tmp_path / 'run'}"
    done = command(
        *flags,
        run,
        "--mode=train_eval",
        "--enable_logs",
        "--use_xla_jit",
        "--no_dir_check",
        "--debug_port=1",
    )
    assert "model.cell=layer_norm keeps cuDNN off" in done.err and done.result["tokens"] == 200
    samples = command(f"--config_file={old}", run, "--mode=infer").out.splitlines()
    assert [sample.split()[0] for sample in samples] == ["w1", "w2"]
    (tmp_path / "native.py").write_text(command(*flags, "--print_config").out)
    assert lm.load_config(tmp_path / "native.py") == lm.load_config(
        old, dict(flag[2:].split("=") for flag in flags[1:])
    )
    pytest.importorskip("horovod")
    words = [
        *RUN,
        *flags,
        f"--logdir={tmp_path / 'ranks'}",
        "--mode=train_eval",
        "--use_horovod=True",
    ]
    with started([words] * 2, slurm_environments(2)) as ranks:
        out, err = finish(ranks)[0]
    assert "(Horovod" in err and "rank 0 of size 2" in err
    assert json.loads(out)["loss"] == pytest.approx(done.result["loss"], rel=1e-3)


def test_new_text_gets_the_old_preprocessing(old, tmp_path):
    (tmp_path / "text").write_text("x-ray @-@ etc . don 't\n" * 99 + "once\n")
    tokenizer = resolve.corpus_for(lm.load_config(old, {"data_root": tmp_path / "text"}))[
        1
    ].tokenizer
    assert (
        tokenizer.decode(tokenizer.encode("x-ray @-@ etc , don 't once"))
        == "x - ray - etc. do n't <unk>"
    )


@pytest.mark.slow
def test_a_real_run_gives_its_own_losses_and_is_never_changed(
    corpora, tmp_path, command, monkeypatch
):
    home = shutil.copytree(corpora / "openseq2seq-run", tmp_path / "old")
    before, logdir = contents(home), f"--logdir={home / 'run'}"
    model = resolve.opened(None, {"logdir": home / "run", "bptt": "20"}, "eval")
    config, ids = model.config, model.folder.corpus.ids("valid")
    losses = -model._engine.score(ids, segments_of(ids, config, model.eos_id), False).log_probs
    theirs = np.loadtxt(home / "valid-losses.txt").ravel()
    np.testing.assert_allclose(losses[1 : len(theirs) + 1], theirs, atol=1e-4)

    monkeypatch.chdir(tmp_path)
    assert command("--mode=eval", logdir, "--bptt=20").result["loss"] == pytest.approx(
        losses.mean(), abs=1e-5
    )
    assert command("--mode=infer", logdir, "--prompt=the").out.startswith("the ")
    command("--mode=export", logdir, "--export.formats=savedmodel")
    assert "--load_model" in command(logdir, "--data_root=x", "--continue_learning", code=2).err
    flags = [
        f"--load_model={home / 'run'}",
        f"--processed_data_folder={home / 'processed'}",
        "--bptt=20",
        "--device=cpu",
    ]
    tuned = command(
        *flags, "--logdir=new", "--mode=train_eval", "--max_steps=1", "--optimizer.learning_rate=0"
    )
    assert tuned.result["loss"] == pytest.approx(losses.mean(), abs=1e-5)
    assert contents(home) == before and (tmp_path / "run-export/savedmodel").is_dir()


def their_log_probs(variables, cell, words, forget_bias):
    """After these words, in OpenSeq2Seq's own layout, without layer norm."""
    h = c = np.zeros(6)
    for word in words:
        x = np.append(variables["EncoderEmbeddingMatrix"][word], h)
        i, j, f, o = np.split(x @ variables[f"{cell}/kernel"] + variables[f"{cell}/bias"], 4)
        c = c / (1 + np.exp(-f - forget_bias)) + np.tanh(j) / (1 + np.exp(-i))
        h = np.tanh(c) / (1 + np.exp(-o))
    logits = h @ variables["dense/kernel"] + variables["dense/bias"]
    return logits - np.log(np.exp(logits).sum())


@pytest.mark.parametrize("mixed", [False, True])
@pytest.mark.parametrize(
    ("cell", "forget_bias"),
    [
        ("decoder/multi_rnn_cell/cell_0/weight_drop_layer_norm_basic_lstm_cell", 1),
        ("cudnn_rnn/rnn/multi_rnn_cell/cell_0/cudnn_compatible_lstm_cell", 0),
    ],
    ids=["cell", "cudnn"],
)
def test_untied_and_mixed_precision_checkpoints(cell, forget_bias, mixed, tmp_path):
    (tmp_path / "processed").mkdir()
    for name, content in [
        ("vocab.txt", "0\t<unk>\t0\n1\ta\t9\n2\t<eos>\t5\n3\t<unk>\t4\n"),
        ("train.ids", "1\t3\t2"),
        ("valid.ids", "1\t2"),
    ]:
        (tmp_path / "processed" / name).write_text(content)
    random = np.random.default_rng(0)
    shapes = {
        "EncoderEmbeddingMatrix": (4, 5),
        f"{cell}/kernel": (11, 24),
        f"{cell}/bias": 24,
        "dense/kernel": (6, 4),
        "dense/bias": 4,
    } | ({"cudnn_rnn/opaque_kernel": 312} if "cudnn" in cell else {})
    saved = {}
    (tmp_path / "run/logs/best_models").mkdir(parents=True)
    for best, prefix in [
        (False, "logs/model.ckpt-40"),
        (True, "logs/best_models/val_loss=1.2000-20"),
    ]:
        saved[best] = {
            name: random.normal(size=shape).astype(np.float32) for name, shape in shapes.items()
        }
        tensors = {}
        for name, value in saved[best].items():
            name = f"ForwardPass/rnn_encoder_awd/{name}"
            master = f"Loss_Optimization/FP32-master-copy/{name}" if mixed else name
            tensors |= {name: value.astype(np.float16), master: value, f"{master}/Adam": value * 0}
        tf.raw_ops.SaveV2(
            prefix=str(tmp_path / "run" / prefix),
            tensor_names=list(tensors),
            shape_and_slices=[""] * len(tensors),
            tensors=[tf.constant(v) for v in tensors.values()],
        )
    for best, values in saved.items():
        model = lm.load(tmp_path / "run", best=best)
        assert model.encode("a zebra") == [1, 3]
        np.testing.assert_allclose(
            np.log(model.next_token_probs("a a")),
            their_log_probs(values, cell, [2, 1, 1], forget_bias),
            atol=1e-5,
        )


def test_gru_settings_translate_and_train_and_its_checkpoints_are_refused(
    old, text_folder, command, tmp_path
):
    text = EVERY_KEY.replace(
        "core_cell=WeightDropLayerNormBasicLSTMCell", "core_cell=tf.nn.rnn_cell.GRUCell"
    )
    old.write_text(text.replace("CudnnLSTM", "CudnnGRU").replace("/.*/gamma", "/gru_cell/.*/bias"))
    config = lm.load_config(old, {"data_root": "text"})
    assert (config.model.cell, config.model.layers, config.dropout.weight) == ("gru", (12, 8), 0)
    assert config.optimizer.freeze == "(layer_0/bias|layer_0/candidate_bias)$"
    flags = [f"--config_file={old}", f"--data_root={text_folder}", "--device=cpu", "--num_gpus=1"]
    assert "gru 8-8" in command(*flags, "--encoder_params/use_cudnn_rnn=True", "--benchmark").err

    name, prefix = (
        f"{variables.SCOPE}{variables.GRU_CELL.format(0)}gates/kernel",
        str(tmp_path / "model"),
    )
    tf.raw_ops.SaveV2(
        prefix=prefix, tensor_names=[name], shape_and_slices=[""], tensors=[tf.zeros([2])]
    )
    with pytest.raises(lm.UserError, match="holds a GRU"):
        variables.converted(prefix, 1)
