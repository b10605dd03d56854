import json
import re
import shutil
import sys

import numpy as np
import pytest

import lm
from tests.support import CLASSES, execute, labelled_rows, metrics

TEXTS = ["", "w1", "W2, unheard of", "w30 " * 70 + "w3", *(text for text, _ in labelled_rows(9, 7))]


@pytest.fixture(scope="module")
def model(classifier_run):
    return lm.load(classifier_run)


@pytest.fixture(scope="module")
def export(classifier_run, tmp_path_factory):
    folder = tmp_path_factory.mktemp("export")
    assert (
        lm.cli.main([f"--logdir={classifier_run}", "--mode=export", f"--export.folder={folder}"])
        == 0
    )
    return folder


def probs_of(predictions):
    return np.array([list(each.probabilities.values()) for each in predictions])


def test_evaluation_counts_what_classify_says(model, classifier_run, command, tmp_path):
    run = shutil.copytree(classifier_run, tmp_path / "run")
    result = command(f"--logdir={run}", "--mode=eval", "--split=test").result
    assert list(result) == ["split", "loss", "accuracy", "macro_f1", "examples"]
    assert result["accuracy"] > 0.9 and metrics(run)[-1] == {"step": 300, **result}
    texts, labels = map(list, zip(*labelled_rows(40, 2), strict=True))
    labels[:12] = ["low"] * 12  # So that there are mistakes to count.
    rows = (json.dumps({"text": a, "label": b}) + "\n" for a, b in zip(texts, labels, strict=True))
    (tmp_path / "own.jsonl").write_text("".join(rows))
    flags = [f"--input={tmp_path / 'own.jsonl'}", "--num_gpus=3", "--device=cpu"]
    result = command(f"--logdir={run}", "--mode=eval", *flags).result
    found = model.classify(texts)
    labels, guesses = np.array(labels), np.array([each.label for each in found])
    precisions = np.array([np.mean(labels[guesses == x] == x) for x in CLASSES])
    recalls = np.array([np.mean(guesses[labels == x] == x) for x in CLASSES])
    loss = -np.mean([np.log(each.probabilities[x]) for each, x in zip(found, labels, strict=True)])
    assert (result["accuracy"], result["examples"]) == (np.mean(labels == guesses), 40)
    assert result["macro_f1"] == pytest.approx(np.mean(2 / (1 / precisions + 1 / recalls)))
    assert result["loss"] == pytest.approx(loss, abs=1e-5) and result["accuracy"] < 0.9


def test_a_text_is_the_same_alone_in_any_batch_and_in_the_export(model, export):
    alone = probs_of(map(model.classify, TEXTS))
    np.testing.assert_allclose(alone.sum(1), 1, atol=1e-5)
    for each in (model, lm.load(export)):
        np.testing.assert_allclose(probs_of(each.classify(TEXTS)), alone, atol=1e-5)
        np.testing.assert_allclose(
            probs_of(each.classify(TEXTS[::-1] * 11))[12::-1], alone, atol=1e-5
        )
        assert each.classify([]) == [] and each.classes == ("<high>", "low", "mid")
    np.testing.assert_allclose(
        probs_of(lm.load(export, int8=True).classify(TEXTS)), alone, atol=0.05
    )
    assert (export / "savedmodel").exists() and (export / "model.tflite").exists()


def test_an_export_classifies_without_tensorflow(model, export):
    code = "import sys; sys.modules['tensorflow'] = None; import lm\n"
    code += f"print(lm.load({str(export)!r}).classify('w1').label)"
    assert execute(sys.executable, "-c", code)[0] == f"{model.classify('w1').label}\n" == "mid\n"


def test_infer_gives_a_line_for_each_line_or_row(model, export, command, tmp_path):
    (tmp_path / "a.txt").write_text("\r\n".join(TEXTS))
    (tmp_path / "a.csv").write_text('id,sentence,label\n1,"w30\nw2",\n2,,x\n')
    for name, texts in [("a.txt", TEXTS), ("a.csv", ["w30\nw2", ""])]:
        out = command(f"--logdir={export}", "--mode=infer", f"--input={tmp_path / name}").out
        assert list(map(json.loads, out.splitlines())) == [
            {
                "text": x.text,
                "label": x.label,
                "probabilities": pytest.approx(x.probabilities, abs=1e-5),
            }
            for x in model.classify(texts)
        ]
    assert command(f"--logdir={export}", "--mode=infer", "--prompt=w3").result["label"] == "low"


def test_the_report_has_the_matrix_and_the_mistakes_as_text(labelled, command, tmp_path):
    result = command(*labelled, "--mode=train_eval", "--max_steps=2", f"--logdir={tmp_path}").result
    page = (tmp_path / "report.html").read_text()
    matrix = np.array(re.findall(r'class="number"[^>]*>(\d+)<', page), int).reshape(3, 3)
    assert (matrix.sum(), matrix.trace() / 61) == (61, result["accuracy"])
    assert matrix.sum(1)[1] == sum(label == "low" for _, label in labelled_rows(61, 1))
    shown = list(map(float, re.findall(r"<td>([\d.]+)%</td>", page)))
    assert len(shown) == 20 and shown == sorted(shown, reverse=True)
    assert "&lt;high&gt;" in page and "<high>" not in page and "Perplexity" not in page


def test_one_tasks_uses_are_refused_on_the_others_run(
    model, classifier_run, trained, tiny, command
):
    for flags in (["--mode=score"], ["--mode=rescore"], ["--mode=infer", tiny]):
        assert "holds a classifier" in command(f"--logdir={classifier_run}", *flags, code=2).err
    for flag in ("--task=classifier", "--config_file=lstm-classifier"):
        assert (
            "holds a language model"
            in command(f"--logdir={trained}", "--mode=eval", flag, code=2).err
        )
    with pytest.raises(lm.UserError, match="A classifier has no `generate`"):
        model.generate("w1")
    with pytest.raises(lm.UserError, match="holds a language model"):
        lm.load(trained).classify(["w1"])
    with pytest.raises(lm.UserError, match="Item 2 of texts must be a string"):
        model.classify(["w1", None])
    idle = command(f"--logdir={classifier_run}", "--mode=eval", "--eval.cache_size=9").err
    assert "eval.cache_size: no effect without task=language_model" in idle
