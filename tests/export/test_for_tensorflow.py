"""The SavedModel's signatures, and the Keras model."""

import json
import random
import sys
import unicodedata

import numpy as np
import pytest

import lm
from lm.data.text.spoken import Spoken
from lm.data.text.tokenizer import Tokenizer
from lm.export import saved_model
from lm.util.framework import tf
from tests.support import execute

LINES = ["w0 w3 w24", "", " w5\u00a0zebra\tw1 w10 "]
ODD = [
    *"aaAeIİßé.'  \t\n\r\0\x1f\x85\xa0\u2000\u3000\ufeff\uffff",
    *"ΣΣΟ한कि\u0958\u212b👩\u200d",
    *"\u0301\u0302\u0323\u1112\u1161\u11ab",  # Accents, and the letters of a Korean syllable.
    *("<unk>", "<eos>", "<UNK>", "\r\n"),
]
WITHOUT_US = """
import json, sys
import keras, numpy as np, tensorflow as tf
folder, ids, lengths, lines = sys.argv[1], *map(json.loads, sys.argv[2:])
ids, served = tf.constant(ids), tf.saved_model.load(f"{folder}/savedmodel").signatures
padded, k = {"ids": ids, "lengths": tf.constant(lengths)}, tf.constant(3)
found = {
    "score": served["score"](**padded),
    "score_text": served["score_text"](text=tf.constant(lines)),
    "top_k": served["top_k"](**padded, k=k),
    "top_k_text": served["top_k_text"](text=tf.constant(lines), k=k),
    "by_row": served["top_k"](**padded, k=tf.constant([1, 3, 2])),
    "by_row_text": served["top_k_text"](text=tf.constant(lines), k=tf.constant([1, 3, 2])),
}
for each in found.values():
    each.update({x: y.numpy().astype(str if x == "tokens" else float).tolist() for x, y in each.items()})
found["refused"] = 0
for bad in ([1, 2], [1, -1, 1]):
    try:
        served["top_k"](**padded, k=tf.constant(bad))
    except tf.errors.InvalidArgumentError as error:
        found["refused"] += "one for each row" in error.message
model, ids = keras.saving.load_model(f"{folder}/model.keras"), np.maximum(ids, 0)
found["layers"] = [type(x).__module__ for x in model.layers]
found["log_probs"] = tf.nn.log_softmax(model(ids)).numpy().tolist()
model.compile("adam", keras.losses.SparseCategoricalCrossentropy(from_logits=True))
found["losses"] = model.fit(ids[:, :-1], ids[:, 1:], epochs=20, verbose=0).history["loss"]
assert "lm" not in sys.modules
print(json.dumps(found))
"""


@pytest.mark.slow
def test_both_agree_with_the_checkpoint_in_a_process_without_us(trained):
    model = lm.load(trained)
    tf.keras.config.set_dtype_policy("mixed_float16")  # It is the program's, and not the export's.
    try:
        model.export(formats=["savedmodel", "keras"])
        assert tf.keras.config.dtype_policy().name == "mixed_float16"
    finally:
        tf.keras.config.set_dtype_policy("float32")
    rows = list(map(model.encode, LINES))
    ids = [row + [-1] * (4 - len(row)) for row in rows]
    given = map(json.dumps, (ids, list(map(len, rows)), LINES))
    found = json.loads(execute(sys.executable, "-c", WITHOUT_US, trained / "export", *given)[0])
    assert (found["score"], found["top_k"]) == (found["score_text"], found["top_k_text"])
    assert found["by_row"] == found["by_row_text"] and found["refused"] == 2
    for name, padding in {"ids": -1, "tokens": "", "log_probs": float(tf.float32.min)}.items():
        rows_of_k = zip(found["top_k"][name], [1, 3, 2], strict=True)
        assert found["by_row"][name] == [x[:k] + [padding] * (3 - k) for x, k in rows_of_k]
    for row, line in enumerate(model.score(LINES)):
        each = [x.log_prob for x in line.tokens]
        assert found["score"]["log_prob"][row] == pytest.approx(line.log_prob, abs=1e-4)
        assert found["score"]["token_log_probs"][row] == pytest.approx(
            each + [0] * (5 - len(each)), abs=1e-4
        )
        probs = model.next_token_probs(line.text)
        best = np.argsort(-probs)[:3]
        assert found["top_k"]["tokens"][row] == [model.vocabulary[x] for x in best]
        assert found["top_k"]["log_probs"][row] == pytest.approx(np.log(probs[best]), abs=1e-4)
    state = model.initial_state(3)
    for time, column in enumerate(np.maximum(ids, 0).T):
        expected, state = model.step(column, state)
        np.testing.assert_allclose(np.array(found["log_probs"])[:, time], expected, atol=1e-4)
    assert all(x.startswith("keras.") for x in found["layers"])
    assert found["losses"][-1] < found["losses"][0] - 0.3


def odd_lines(count):
    draw = random.Random(0)
    return ["".join(draw.choices(ODD, k=draw.randrange(7))) for _ in range(count)]


def test_strings_are_composed_as_python_composes_them():
    every = [x for x in map(chr, range(0x30000)) if unicodedata.normalize("NFD", x) != x]
    marks, draw = [x for x in map(chr, range(0x300, 0x370))], random.Random(0)
    lines = [*every, *(unicodedata.normalize("NFD", x) for x in every), *odd_lines(2000)]
    lines += [x + "".join(draw.choices(marks, k=3)) for x in every[:1000] * 5]
    found = saved_model.Composer()(tf.constant(lines)).numpy()
    assert [x.decode() for x in found] == [unicodedata.normalize("NFC", x) for x in lines]


@pytest.mark.parametrize("kind", ["word", "char"])
@pytest.mark.parametrize(
    "spoken",
    [Spoken(), Spoken(case="lower"), *(Spoken(case=x, edition=2) for x in ("lower", "upper"))],
)
def test_strings_are_cut_as_the_tokenizer_cuts_them(kind, spoken):
    lines = odd_lines(3000)
    tokens = (x for line in lines[::2] for x in Tokenizer(kind, spoken=spoken).split(line))
    known = dict.fromkeys(x for x in tokens if "\0" not in x and "\uffff" not in x)
    tokenizer = Tokenizer(kind, list({"<eos>": None, "<unk>": None} | known), spoken=spoken)
    ids, lengths = saved_model.Strings(tokenizer)(tf.constant(lines))
    for line, row, length in zip(lines, ids.numpy().tolist(), lengths.numpy(), strict=True):
        assert row[:length] == tokenizer.encode(line).tolist(), line
    assert not saved_model.takes_strings(Tokenizer(kind, replacements=[("a", "b")]))


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("--tokenizer.kind=word", marks=pytest.mark.slow),
        "--tokenizer.kind=char --data.sentences",
    ],
)
def test_a_run_and_its_exports_give_one_score(settings, tiny, command, tmp_path, untrained):
    lines = odd_lines(600)
    text = "\n".join(lines[:400]).replace("\0", "").replace("\uffff", "")
    (tmp_path / "text.txt").write_text(text)
    flags = [f"--data_root={tmp_path / 'text.txt'}", "--model.init_scale=1", "--max_steps=1"]
    command(tiny, f"--logdir={tmp_path / 'run'}", *flags, *settings.split())
    model = lm.load(tmp_path / "run")
    model.export(tmp_path / "out", formats=["savedmodel", "onnx"])
    lines = [x + end for x in lines[350:] for end in ("", "\n", "\r\n", " ", "\t \r\n")]
    expected = model.score(lines)
    served = tf.saved_model.load(str(tmp_path / "out/savedmodel")).signatures["score_text"]
    found = {name: x.numpy() for name, x in served(text=tf.constant(lines)).items()}
    totals = pytest.approx([x.log_prob for x in expected], abs=1e-3)
    assert found["log_prob"].tolist() == totals
    assert [x.log_prob for x in lm.load(tmp_path / "out").score(lines)] == totals
    assert (found["token_log_probs"] != 0).sum(1).tolist() == [len(x.tokens) for x in expected]
    empty = served(text=tf.constant([""]))["log_prob"].numpy()
    assert empty == pytest.approx(model.score("").log_prob, abs=1e-4)
    assert not served(text=tf.constant([], tf.string))["log_prob"].numpy().size


@pytest.mark.parametrize(
    ("settings", "refusal"),
    [
        ("cell=gru layers=16,16 residual=true tied=false output_bias=false input_scale=3", None),
        ("recurrent_projection=8 softmax=sampled spelling_vectors=8", None),
        ("cell=layer_norm", "none for model.cell=layer_norm"),
        ("softmax=adaptive", "no stock layer for model.softmax=adaptive"),
    ],
)
def test_other_models_in_keras(settings, refusal, tiny, command, tmp_path, untrained):
    command(
        tiny,
        f"--logdir={tmp_path}",
        "--model.init_scale=1",
        "--model.longest_memory=9",
        *(f"--model.{x}" for x in settings.split()),
    )
    done = command(
        f"--logdir={tmp_path}", "--mode=export", "--export.formats=keras", code=2 * bool(refusal)
    )
    assert refusal in done.err if refusal else done.result["keras"]["max_difference"] < 1e-4
