import functools
import io
import json
import math
import re
import sys

import numpy as np
import pytest

import lm
from lm.config.settings import Generate
from lm.inference import generate
from lm.model.network import Network
from lm.runs.folder import RunFolder
from tests.support import execute

LINES = ["w0 w3 w24", "", "w1 never-seen w10", "w5 " * 700, "   ", "<b>w2</b>\u2028w4"]


@pytest.fixture(scope="module")
def model(_trained):
    return lm.load(_trained)


def test_a_score_stands_alone_and_equals_evaluation_and_stepping(model, trained, command, tmp_path):
    (tmp_path / "lines").write_bytes(b"\xef\xbb\xbf" + "\r\n".join(LINES).encode())
    out = command("--mode=score", f"--logdir={trained}", f"--input={tmp_path / 'lines'}").out
    scores = [json.loads(line) for line in out.splitlines()]
    assert [score["text"] for score in scores] == LINES
    assert [token.get("unknown", False) for token in scores[2]["tokens"]] == [
        False,
        True,
        False,
        False,
    ]
    assert [token["token"] for token in scores[2]["tokens"]] == ["w1", "never-seen", "w10", "<eos>"]
    for line, score in zip(LINES, scores, strict=True):
        assert model.score(line).log_prob == pytest.approx(score["log_prob"], abs=1e-4)

    (tmp_path / "one").write_text(LINES[0])
    result = command("--mode=eval", f"--logdir={trained}", f"--input={tmp_path / 'one'}").result
    assert -result["loss"] * result["tokens"] == pytest.approx(scores[0]["log_prob"], abs=1e-4)
    probs = model.next_token_probs("w0 w3")
    assert probs.sum() == pytest.approx(1, abs=1e-5)
    assert math.log(probs[model.encode("w24")[0]]) == pytest.approx(
        scores[0]["tokens"][2]["log_prob"], abs=1e-4
    )


def test_a_line_of_100000_words(model):
    short, long = model.score(["w1", "w0 w3 " * 50_000])
    assert (len(short.tokens), len(long.tokens)) == (2, 100_001)
    probs = np.array([token.log_prob for token in long.tokens])
    settled = [token.log_prob for token in model.score("w0 w3 " * 200).tokens[398:400]]
    np.testing.assert_allclose(probs[400:-1].reshape(-1, 2), [settled] * 49_800, atol=1e-4)
    assert long.log_prob == pytest.approx(probs.sum())


def test_the_table_from_stdin(model, trained, command, monkeypatch):
    monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(b"w0 zebra\n")))
    rows = [
        row.split("\t")
        for row in command(
            "--mode=score", f"--logdir={trained}", "--score.format=table"
        ).out.splitlines()
    ]
    assert [(row[2], row[5]) for row in rows] == [
        ("word", "unknown"),
        ("w0", "0"),
        ("zebra", "1"),
        ("<eos>", "0"),
    ]
    probs = model.next_token_probs()
    expected = [-np.log2(probs[model.encode("w0")[0]]), -(probs * np.log2(probs)).sum()]
    assert [float(x) for x in rows[1][3:5]] == pytest.approx(expected, abs=1e-3)


def test_rescoring_keeps_each_records_fields(trained, command, tmp_path):
    hypotheses = [
        ("a", "w0 w70 w9", -1),
        (7, "w0", -9),
        ("a", "w0 w3 w24", -2),
        (7, "w0 zebra", -1),
    ]
    path = tmp_path / "nbest.jsonl"
    path.write_text(
        "".join(
            json.dumps({"id": i, "text": t, "acoustic_score": s}) + "\n" for i, t, s in hypotheses
        )
    )
    flags = [
        "--mode=rescore",
        "--score.format=json",
        "--score.frequency_discount=0",
        f"--logdir={trained}",
        f"--input={path}",
    ]
    for more, expected in [
        (["--score.lm_weight=0", "--score.unknown_penalty=0"], ["w0 w70 w9", "w0 zebra"]),
        (["--score.lm_weight=1", "--score.unknown_penalty=100"], ["w0 w3 w24", "w0"]),
        (["--score.lm_weight=0", "--score.length_bonus=-9"], ["w0 w70 w9", "w0"]),
    ]:
        assert [
            json.loads(line)["text"] for line in command(*flags, *more).out.splitlines()
        ] == expected
    odd = tmp_path / "odd.jsonl"
    odd.write_text('{"id": 1, "text": "w0", "score": 0, "a": [NaN, 1e999], "b": "\\ud83d"}')
    out = command(*flags, f"--input={odd}").out
    assert '"a": [null, null], "b": "\\ud83d"' in out
    for bad, cause in [
        ("{", "line 5 is not JSON"),
        ('{"id": 1, "text": "a"}', "line 5 has no 'acoustic_score'"),
    ]:
        path.write_text("".join(path.read_text().splitlines(keepends=True)[:4]) + bad)
        assert cause in command(*flags, code=2).err


def test_python_does_what_the_command_does(trained, command, tmp_path, monkeypatch):
    model, run = lm.load(trained), f"--logdir={trained}"
    records = [
        {"id": "my file", "text": text, "acoustic_score": -n, "take": n}
        for n, text in enumerate(["w0 w70 w9", "w0  w3 w24"])
    ]
    (tmp_path / "said.jsonl").write_text('{"id": "my file", "text": "w0 w3 w24"}')
    best, weights, rates = model.rescore(records, tmp_path / "said.jsonl", lm_weight=1)
    assert best[0].items() > records[1].items() and weights["lm_weight"] == 1
    assert best[0]["log_prob"] == pytest.approx(model.score("w0 w3 w24").log_prob, abs=1e-4)
    assert (round(rates["wer_before"]), rates["wer_after"]) == (67, 0)
    flags = [run, "--mode=rescore", "--input=-", "--score.lm_weight=1"]
    for more, code in [(["--score.format=json"], 0), ([], 2)]:
        lines = "".join(f"{json.dumps(x)}\n" for x in records).encode()
        monkeypatch.setattr(sys, "stdin", io.TextIOWrapper(io.BytesIO(lines)))
        done = command(*flags, *more, code=code)
        assert "is not one word" in done.err if code else done.result == best[0]

    assert (
        model.evaluate("test").items() >= command(run, "--mode=eval", "--split=test").result.items()
    )
    assert list(model.export(tmp_path / "out", formats=["onnx"])) == ["onnx"]
    exported = lm.load(tmp_path / "out")
    assert exported.rescore(records, lm_weight=1).best[0]["take"] == 1
    with pytest.raises(lm.UserError, match="needs a run folder"):
        exported.evaluate()


def test_generation(model, trained, command, tmp_path):
    greedy = model.generate("zebra w0", max_tokens=1, temperature=0)
    assert (
        greedy
        == f"zebra w0 {model.vocabulary[model.next_token_probs('zebra w0').argmax()]}"
        == "zebra w0 w3"
    )
    assert model.generate(seed=1) == model.generate(seed=1) != model.generate(seed=2)
    (tmp_path / "prompts").write_text("w0\nw1\n")
    flags = [
        "--mode=infer",
        f"--logdir={trained}",
        f"--input={tmp_path / 'prompts'}",
        "--generate.stop_at_eos",
    ]
    assert not command(*flags, f"--infer_output_file={tmp_path / 'out'}", "--random_seed=4").out
    assert (tmp_path / "out").read_text().splitlines() == [
        model.generate(f"w{i}", seed=4 + i, stop_at_eos=True) for i in (0, 1)
    ]
    with pytest.raises(lm.UserError, match="top_p"):
        model.generate(top_p=2)


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({}, [0.1, 0.5, 0.15, 0.25]),
        ({"top_k": 2}, [0, 2 / 3, 0, 1 / 3]),
        ({"top_p": 0.8}, [0, 5 / 9, 1 / 6, 5 / 18]),
        ({"temperature": 0.5}, [0.029, 0.725, 0.065, 0.181]),
    ],
)
def test_sampling(settings, expected):
    random, log_probs, settings = (
        np.random.default_rng(0),
        np.log([0.1, 0.5, 0.15, 0.25]),
        Generate(**settings),
    )
    draws = [generate.draw(log_probs, settings, random) for _ in range(4000)]
    assert np.bincount(draws, minlength=4) / 4000 == pytest.approx(expected, abs=0.025)


def test_folders_that_are_no_run_or_too_new(trained, command, tmp_path):
    assert "is not a run folder" in command("--mode=eval", f"--logdir={tmp_path}", code=2).err
    assert (
        "do not fit"
        in command("--mode=infer", f"--logdir={trained}", "--model.layers=8", code=2).err
    )
    path = trained / "run.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | {"format": 99}))
    assert "from a newer lstm-lm" in command("--mode=score", f"--logdir={trained}", code=2).err


@pytest.mark.with_report
def test_users_text_stays_text_in_the_report(tiny, command, tmp_path):
    (tmp_path / "text.txt").write_text("<script>alert(1)</script> a & b\n" * 100)
    run = tmp_path / "<img src=x>"
    command(tiny, f"--data_root={tmp_path / 'text.txt'}", f"--logdir={run}", "--mode=train_eval")
    page = (run / "report.html").read_text()
    assert "&lt;script&gt;alert(1)" in page and page.count("<svg") == 6
    assert not any(word in page for word in ("<script", "<img", "http"))


IN_THEIR_RUNTIMES = """
import json, sys
import numpy as np, onnxruntime, tensorflow as tf
from ai_edge_litert.interpreter import Interpreter

def results(folder):
    saved = tf.saved_model.load(f"{folder}/savedmodel")
    session = onnxruntime.InferenceSession(f"{folder}/model.onnx")
    steps = {
        "savedmodel": saved.signatures["serving_default"],
        "onnx": lambda **x: dict(zip(["log_probs", "state"], session.run(["log_probs", "new_state"], x))),
        "litert": Interpreter(f"{folder}/model.tflite").get_signature_runner(),
    }
    for name, step in steps.items():
        state = np.zeros((2, json.load(open(f"{folder}/export.json"))["state_size"]), np.float32)
        for ids in np.array([[0, 1], [30, 2], [5, 45]], np.int32):
            outputs = step(ids=ids, state=state)
            state = np.array(outputs["state"])
        yield name, np.array(outputs["log_probs"]).tolist()

print(json.dumps([dict(results(folder)) for folder in sys.argv[1:]]))
assert "lm" not in sys.modules
"""


@pytest.mark.slow
def test_exports_run_in_their_own_runtimes(tiny, command, tmp_path, untrained):
    pytest.importorskip("ai_edge_litert")
    pytest.importorskip("onnxruntime")
    variants = {
        "sampled": ["--model.softmax=sampled"],
        "adaptive": [
            "--model.softmax=adaptive",
            "--model.cell=layer_norm",
            "--tokenizer.kind=sentencepiece",
        ],
        "projected": ["--model.recurrent_projection=8", "--model.layers=24,16"],
        "gru": ["--model.cell=gru"],
        "mogrifier": ["--model.cell=mogrifier", "--model.mogrifier_rounds=2", "--model.tied=false"],
    }
    for name, flags in variants.items():
        command(tiny, f"--logdir={tmp_path / name}", *flags)
        command(
            "--mode=export",
            f"--logdir={tmp_path / name}",
            "--export.formats=savedmodel,litert,onnx",
        )
    assert (tmp_path / "adaptive/export/sentencepiece.model").exists()
    out, _ = execute(
        sys.executable, "-c", IN_THEIR_RUNTIMES, *(tmp_path / name / "export" for name in variants)
    )
    for name, found in zip(variants, json.loads(out), strict=True):
        model = lm.load(tmp_path / name)
        state = model.initial_state(2)
        for ids in [[0, 1], [30, 2], [5, 45]]:
            expected, state = model.step(ids, state)
        assert len(found) == 3
        for log_probs in found.values():
            np.testing.assert_allclose(log_probs, expected, atol=1e-3)


def test_int8_holds_a_tied_table_once_and_costs_little(tiny, command, tmp_path):
    pytest.importorskip("ai_edge_litert")
    sizes = ["--model.embedding_size=256", "--model.layers=32", "--optimizer.learning_rate=0.005"]
    command(
        tiny,
        *sizes,
        "--tokenizer.kind=sentencepiece",
        "--model.input_scale=3",
        f"--logdir={tmp_path}",
    )
    model = lm.load(tmp_path)
    result = model.export(formats=["litert_int8"])["litert_int8"]
    assert abs(result["perplexity_ratio"] - 1) < 0.03
    weights, table = (
        sum(x.size for x in RunFolder(tmp_path).read_model(False).weights.values()),
        256 * len(model.vocabulary),
    )
    assert result["bytes"] < weights + table / 2


@pytest.mark.slow
@pytest.mark.parametrize("cell", ["--model.cell=gru", "--model.recurrent_projection=12"])
def test_other_shapes_of_state_in_every_mode(cell, tiny, command, tmp_path):
    flags = [
        tiny,
        cell,
        "--mode=train_eval",
        "--data.max_valid_tokens=200",
        "--continue_learning=auto",
    ]
    run = f"--logdir={tmp_path / 'run'}"
    first = command(*flags, run, "--max_steps=10").result["loss"]
    assert command(*flags, run, "--max_steps=100").result["loss"] < first - 0.3
    (tmp_path / "echo").write_text("w90 w17 w55 w61 w8 w73\n" * 20)
    evaluate = functools.partial(lm.load(tmp_path / "run").evaluate, input=tmp_path / "echo")
    cached = evaluate(cache_size=50, cache_theta=1, cache_lambda=0.3)["loss"]
    adapted = evaluate(
        dynamic=True, dynamic_window=8, dynamic_rate=0.1, dynamic_decay=0, dynamic_limit=0.05
    )["loss"]
    assert max(cached, adapted) < evaluate()["loss"] - 0.5
    model = lm.load(tmp_path / "run")
    expected = math.log(model.next_token_probs("w0 w3")[model.encode("w24")[0]])
    assert model.score("w0 w3 w24").tokens[2].log_prob == pytest.approx(expected, abs=1e-4)
    assert model.generate("w0", max_tokens=1, temperature=0) == "w0 w3"


def test_a_long_prompt_is_read_as_scoring_reads_it(model):
    """It spans whole windows and a rest, which take different ways."""
    prompt = "w0 w3 w24 w5 " * 260
    expected = model.score(prompt + "w7").tokens[-2].log_prob
    found = model.next_token_probs(prompt)[model.encode("w7")[0]]
    assert math.log(found) == pytest.approx(expected, abs=1e-4)


def test_a_shrinking_beam_gives_each_row_what_it_gets_alone(model):
    ids = np.arange(40)
    alone = [model.step([x], model.initial_state())[0][0] for x in ids]
    for rows in (40, 17, 3):
        together, _ = model.step(ids[:rows], model.initial_state(rows))
        np.testing.assert_allclose(together, alone[:rows], atol=1e-5)


def test_another_batch_size_or_prompt_length_is_not_traced_again(model, monkeypatch):
    def use(size):
        model.step(np.arange(size), model.initial_state(size))
        model.next_token_probs("w0 w3 " * size)
        model.score([f"{'w0 w3 ' * size}w{last}" for last in range(size)])

    use(3)
    monkeypatch.setattr(Network, "layers", lambda *_: pytest.fail("Python runs only in a trace."))
    for size in (5, 17, 40):
        use(size)


def test_unknown_text_gets_a_warning_in_training_and_evaluation(
    trained, tiny, text_folder, command, tmp_path
):
    (tmp_path / "upper").write_text((text_folder / "valid.txt").read_text().upper())
    for flags in [
        ["--mode=eval", f"--logdir={trained}", f"--input={tmp_path / 'upper'}"],
        ["--mode=prepare", f"--load_model={trained}", f"--data_root={tmp_path / 'upper'}"],
        ["--mode=prepare", tiny, f"--data.valid={tmp_path / 'upper'}"],
    ]:
        assert re.search(
            r"100.00% of the tokens of .* are unknown.* in lower case", command(*flags).err
        )
