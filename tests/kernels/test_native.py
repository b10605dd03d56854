"""The C++ ops against float64, at sizes that cross each of their blocks, and in every build."""

import dataclasses
from pathlib import Path

import numpy as np
import pytest

from lm import Config
from lm.cli import build_kernels
from lm.kernels import native
from lm.kernels.native import Library, NativeLSTM, NativeSoftmax
from lm.kernels.softmax import Tokens
from lm.model.heads import Cluster
from lm.model.network import Masks
from lm.model.spec import model_spec
from lm.util.framework import tf
from lm.util.machine import cpu_instructions
from lm.util.tensors import Lines

WORDS = Cluster(0, 0, 1, 1)
# Time, rows, width and units.
LAYERS = [(1, 1, 1, 1), (3, 7, 17, 33), (2, 101, 5, 16), (35, 33, 9, 24), (2, 2, 1100, 530)]
# Tokens, width, words and negatives.
HEADS = [(1, 1, 2, 0), (7, 33, 17, 0), (37, 20, 90, 35), (200, 3, 11_000, 0), (1100, 70, 40, 19)]
TOLERANCES = {tf.float32: 2e-5, tf.bfloat16: 0.03}


@pytest.fixture(autouse=True)
def _every_thread_works(monkeypatch):
    monkeypatch.setattr(native, "WORK_PER_THREAD", 1)


def drawn(seed, *shapes):
    """Values that bfloat16 holds exactly."""
    random = np.random.default_rng(seed)
    return [random.integers(-100, 100, shape) / 128 for shape in shapes]


def floats(values):
    return [tf.constant(each, tf.float32) for each in values]


def layer_results(library, dtype, time, rows, width, units):
    shapes = [(time, rows, width), (width, 4 * units), (units, 4 * units), [4 * units]]
    x, kernel, recurrent, bias, dy, mask, h, c = drawn(
        0, *shapes, *[(time, rows, units)] * 2, *[(rows, units)] * 2
    )
    inputs, keep = [x, kernel / width**0.5, recurrent / units**0.5, bias], mask[..., 0] > -0.5

    def plain(x, kernel, recurrent, bias):
        state, ys = (h, c), []
        for t in range(time):
            before, cell = (part * keep[t, :, None] for part in state)
            i, f, g, o = tf.split(x[t] @ kernel + tf.matmul(before, recurrent) + bias, 4, 1)
            cell = tf.sigmoid(f) * cell + tf.sigmoid(i) * tf.tanh(g) * mask[t]
            state = tf.sigmoid(o) * tf.tanh(cell), cell
            ys.append(state[0])
        return tf.stack(ys), state

    def ours(x, *weights):
        (layer,) = model_spec(Config(model={"layers": [units]}).model, 9).layers
        p = dict(zip(("kernel", "recurrent", "bias"), weights, strict=True))
        masks = Masks(Lines(*floats([keep]), None, None), *floats([mask]))
        return NativeLSTM(library)(layer, p, tf.cast(x, dtype), floats([h, c]), masks)

    def with_gradients(function, values):
        with tf.GradientTape() as tape:
            tape.watch(values)
            y, state = function(*values)
        return [y, *state, *tape.gradient(y, values, tf.cast(dy, y.dtype))]

    # In a graph, the gradient overwrites what the forward pass saved.
    found = tf.function(lambda x: with_gradients(ours, x), autograph=False)(floats(inputs))
    return found, with_gradients(plain, list(map(tf.constant, inputs)))


def head_results(library, dtype, count, width, words, sampled):
    random = np.random.default_rng(0)
    targets, negatives = random.integers(words, size=count), random.permutation(words)[:sampled]
    *inputs, weights, log_q = drawn(1, (count, width), (words, width), words, count, sampled)
    hidden, table, bias = floats(inputs)
    ours = NativeSoftmax(library).sampled(
        WORDS,
        {WORDS.table: table, WORDS.bias: bias},
        Tokens(tf.cast(hidden, dtype), tf.constant(targets), *floats([weights])),
        tf.constant(negatives),
        *floats([log_q]),
    )
    shares = np.full((count, words), 0.0 if sampled else 1.0)
    shares[:, negatives] = np.exp(-log_q)
    shares[np.arange(count), targets] = 1
    hidden, table, bias = inputs = list(map(tf.constant, inputs))
    with tf.GradientTape() as tape:
        tape.watch(inputs)
        logits = tf.matmul(hidden, table, transpose_b=True) + bias
        losses = tf.math.log(tf.reduce_sum(tf.exp(logits) * shares, 1))
        losses -= tf.gather(logits, targets, batch_dims=1)
    expected = [losses, *tape.gradient(losses, inputs, tf.constant(weights))]
    return [ours.losses, ours.d_hidden, *ours.gradients.values()], expected


def errors(found, expected):
    pairs = zip(found, expected, strict=True)
    return [np.abs(a.numpy().astype(float) - b).max() / np.abs(b).max() for a, b in pairs]


CASES = [(layer_results, each) for each in LAYERS] + [(head_results, each) for each in HEADS]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=lambda x: x.name)
@pytest.mark.parametrize(("results", "sizes"), CASES, ids=lambda x: getattr(x, "__name__", str(x)))
def test_results_are_right_and_the_same_on_any_threads(library, results, sizes, dtype):
    found, expected = results(dataclasses.replace(library, threads=1), dtype, *sizes)
    assert max(errors(found, expected)) < TOLERANCES[dtype]
    shared, _ = results(dataclasses.replace(library, threads=5), dtype, *sizes)
    assert all(np.array_equal(a, b) for a, b in zip(found, shared, strict=True))


def test_bfloat16_rounds_the_products_and_not_their_sums(library):
    assert errors(*layer_results(library, tf.bfloat16, *LAYERS[1]))[-2] > 1e-4
    # This head's operands are exact.
    assert errors(*head_results(library, tf.bfloat16, *HEADS[2]))[0] < TOLERANCES[tf.float32]


@pytest.mark.parametrize("dtype", TOLERANCES, ids=lambda x: x.name)
def test_extreme_values(library, dtype):
    """A step is skipped for a NaN, so none may be lost, and a large value must not make one."""
    (layer,) = model_spec(Config(model={"layers": [3]}).model, 9).layers
    x = tf.cast([[[1e30], [-1e30], [1e-6], [np.nan]]], dtype)
    p = {"kernel": tf.ones([1, 12]), "recurrent": tf.ones([3, 12]), "bias": tf.zeros(12)}
    _, (h, _) = NativeLSTM(library)(layer, p, x, (tf.zeros([4, 3]),) * 2, Masks())
    np.testing.assert_allclose(h[:, 0], [np.tanh(1), 0, 2.5e-7, np.nan], 0.01, 1e-30)
    params = {WORDS.table: tf.constant([[1.0], [-1.0]]), WORDS.bias: tf.zeros(2)}
    tokens = Tokens(x[0], tf.ones(4, tf.int64), tf.ones(4))
    losses = NativeSoftmax(library).full(WORDS, params, tokens).losses
    np.testing.assert_allclose(losses, [2e30, 0, np.log(2), np.nan], 0.01)
    with pytest.raises(tf.errors.InvalidArgumentError, match="out of range"):
        NativeSoftmax(library).full(WORDS, params, tokens._replace(targets=2 * tokens.targets))


EMULATED_AMX = native.Variant(
    "emulated_amx",
    frozenset(["avx512f"]),
    f"-mavx512f -mfma -DWITH_AMX -include '{Path(__file__).with_name('amx.h')}'",
)


@pytest.mark.slow
@pytest.mark.parametrize("variant", [*native.VARIANTS, EMULATED_AMX], ids=lambda x: x.name)
def test_the_builds_for_other_cpus(variant, library, tmp_path):
    if variant == library.variant or not variant.needs <= cpu_instructions():
        pytest.skip("it is tested above, or this CPU cannot run it")
    other = Library(variant, tmp_path / "kernels.so", 2)
    native.compile_to(other.path, variant._replace(options=f"{variant.options} -Og"))
    for dtype, tolerance in TOLERANCES.items():
        for results, sizes in CASES:
            assert max(errors(*results(other, dtype, *sizes))) < tolerance, sizes


def test_training_says_which_kernels_it_has(library, tiny, command, tmp_path, monkeypatch):
    flags = [tiny, "--benchmark", "--bench_steps=2", "--bench_start=1"]
    assert f"C++ for {library.variant.name}" in command(*flags).err
    off = command(*flags, "--use_cpp_kernels=false").err
    assert "compiled loop" in off and "lstm-lm-kernels" not in off
    for module in ("lm.util.machine", "lm.kernels.native"):
        monkeypatch.setattr(f"{module}.cpu_instructions", frozenset)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    bare = command(*flags, "--dtype=mixed_bfloat16").err
    assert all(x in bare for x in ("compiled loop", "lstm-lm-kernels", "neither avx512_bf16"))


@pytest.mark.parametrize(
    ("compiler", "cause"), [("no-c++", "not on PATH"), ("false", "not compile")]
)
def test_a_build_that_fails_leaves_nothing(compiler, cause, tmp_path, monkeypatch, capsys):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("CXX", compiler)
    assert build_kernels.main([]) == 2 and cause in capsys.readouterr().err
    assert not native.built()
