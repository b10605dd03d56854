"""`decode_ctc`, against every path through a few frames."""

import itertools
import json
import os
import tracemalloc
import wave
from collections import defaultdict
from pathlib import Path
from unittest import mock

import numpy as np
import pytest

import lm
from lm.inference import ctc, fusion
from tests.bigrams import corpus_of, model_of, sentences
from tests.support import ROOT, execute

LABELS = ["", " ", "w", "0", "3"]
WEIGHTS = {"lm_weight": 0.8, "length_bonus": 1.5, "unknown_penalty": 2.0, "frequency_discount": 0.3}


@pytest.fixture(scope="module")
def model(spoken_run):
    return lm.load(spoken_run / "export")


def noise(seed, frames, labels=5, spread=1.5):
    x = np.random.default_rng(seed).normal(0, spread, (frames, labels))
    return x - np.logaddexp.reduce(x, 1, keepdims=True)


def exhaustive(model, log_probs, labels):
    """Each text's total, as rescoring gives it to the sum over the text's paths."""
    probs = defaultdict(float)
    for path in itertools.product(range(len(labels)), repeat=len(log_probs)):
        text = "".join(labels[label] for label, _ in itertools.groupby(path)).replace("\u2581", " ")
        probs[" ".join(text.split())] += np.exp(log_probs[range(len(path)), path].sum())
    records = (
        {"id": i, "text": x, "acoustic_score": np.log(p)} for i, (x, p) in enumerate(probs.items())
    )
    return {x["text"]: x["total_score"] for x in model.rescore(records, **WEIGHTS).best}


def assert_exhaustive(model, labels, seeds):
    for seed in seeds:
        log_probs = noise(seed, 5, len(labels))
        expected, decoder = (
            exhaustive(model, log_probs, labels),
            model._decoder([log_probs], labels, None, 5000, WEIGHTS),
        )
        (found,) = decoder([log_probs])
        totals = {
            text: x.acoustic_score + decoder.weights.total(x.terms) for text, x in found.items()
        }
        assert totals == pytest.approx(expected, abs=1e-3)
        assert model.decode_ctc(log_probs, labels, 5000, **WEIGHTS) == max(
            expected, key=expected.get
        )


@pytest.mark.parametrize("labels", [LABELS, ["\u2581w", "0", "3", "\u2581w1", ""]])
def test_it_finds_what_exhaustive_search_finds(labels, model, monkeypatch):
    assert_exhaustive(model, labels, range(3))
    monkeypatch.setattr(fusion, "CACHED_LOGITS", 1)
    assert_exhaustive(model, labels, [3])


@pytest.mark.parametrize("kind", ["word", "char", "sentencepiece"])
def test_each_tokenizer_even_where_a_word_changes_the_one_before(kind, tmp_path):
    corpus = corpus_of(sentences(), tmp_path, kind=kind, replacements=[("and the", "said")])
    assert_exhaustive(model_of(corpus), ["", " ", "and", "the"], range(2))


def test_a_list_gets_what_each_gets_alone_in_few_steps_of_the_model(model, spoken_run, monkeypatch):
    monkeypatch.setattr(ctc, "UTTERANCES_PER_BATCH", 4)
    utterances = [noise(seed, 5 * seed, spread=3) for seed in range(9)]
    monkeypatch.setattr(model._engine, "step", step := mock.Mock(wraps=model._engine.step))
    alone = [model.decode_ctc(x, LABELS, **WEIGHTS) for x in utterances]
    steps_alone = step.call_count
    assert model.decode_ctc(utterances, LABELS, **WEIGHTS) == alone and len(set(alone)) > 6
    assert step.call_count - steps_alone < 0.6 * steps_alone
    assert lm.load(spoken_run).decode_ctc(utterances, LABELS, **WEIGHTS) == alone
    assert (alone[0], model.decode_ctc([], LABELS)) == ("", [])


def test_the_forms_that_recognisers_give(model):
    x = noise(1, 30, spread=3)
    expected = model.decode_ctc(x, LABELS)
    assert model.decode_ctc(x + 7, ["<pad>", "|", "W", "0", "3"]) == expected.upper()
    assert model.decode_ctc(np.exp(x).tolist(), LABELS) == expected
    assert model.decode_ctc(np.roll(x, -1, 1)[None], LABELS[1:]) == [expected]
    for bad, labels, beam, cause in [
        (x.T, LABELS, 8, r"\[frames, 5\]"),
        (x * np.nan, LABELS, 8, "NaN"),
        (x, dict.fromkeys(LABELS), 8, "list of strings"),
        (x, LABELS, 0, "beam"),
    ]:
        with pytest.raises(lm.UserError, match=cause):
            model.decode_ctc(bad, labels, beam)


def spoken(frames, labels, doubt):
    """Each frame is one letter, or two of which the first sounds likelier by `doubt`."""
    x = np.full((2 * len(frames), len(labels)), -30.0)
    x[1::2, 0] = 0
    for time, letters in enumerate(frames):
        for place, letter in enumerate(letters):
            x[2 * time, labels.index(letter)] = -doubt * place
    return x


def test_tuning_finds_weights_that_mend_what_the_mild_ones_leave(model):
    labels = [*LABELS, "1"]
    choices = [("03", 3), ("30", 1), ("13", 2), ("31", 4)]
    given = [spoken([*"w1 w0 w", letters], labels, doubt) for letters, doubt in choices], labels
    assert model.decode_ctc(*given)[0] == "w1 w0 w0"
    weights = model.tune_ctc(*given, ["W1 w0 w3."] * 4, length_bonus=0.5)
    assert model.decode_ctc(*given, **weights) == ["w1 w0 w3"] * 4
    assert weights["length_bonus"] == 0.5 and weights["lm_weight"] < 5
    with pytest.raises(lm.UserError, match="cannot be what was said"):
        model.tune_ctc(*given, ["other words entirely"] * 4)


def test_untuned_a_word_model_does_not_run_words_together(tmp_path):
    model, labels = model_of(corpus_of(sentences(), tmp_path, kind="word")), ["", *" adeinstw"]
    x = spoken([*"said", ("", " "), *"and", (" ", ""), *"went"], labels, doubt=0.5)
    assert model.decode_ctc(x, labels) == "said and went"


def with_noise(source, target):
    """In the clean clips, wav2vec 2.0 leaves nothing to mend."""
    with wave.open(str(source)) as clean, wave.open(str(target), "wb") as noisy:
        x = np.frombuffer(clean.readframes(clean.getnframes()), "<i2")
        noisy.setparams(clean.getparams())
        noisy.writeframes(
            np.random.default_rng(0).normal(x / 2, x.std() / 5).astype("<i2").tobytes()
        )


@pytest.mark.slow
def test_the_examples_go_from_real_recordings_to_an_error_rate(tiny, command, tmp_path):
    """The model has learnt these sentences by heart, so this shows only that it is listened to."""
    python, clips = ROOT / ".venv-speech/bin/python", os.environ.get("LSTM_LM_CLIPS")
    if not (python.exists() and clips):
        pytest.skip("run `make speech`, and set LSTM_LM_CLIPS as .ci/run does")
    lines = Path(clips, "transcription").read_text().splitlines()
    said = {line.split()[-1].strip("()"): " ".join(line.split()[1:-2]) for line in lines}
    for key in said:
        with_noise(Path(clips, f"{key}.wav"), tmp_path / f"{key}.wav")
    (tmp_path / "references.txt").write_text("".join(f"{k} {text}\n" for k, text in said.items()))
    (tmp_path / "text").write_text("".join(f"{text}\n" for text in said.values()) * 60)
    run = f"--logdir={tmp_path / 'run'}"
    form = ["--tokenizer.spell_out", "--tokenizer.drop_punctuation", "--tokenizer.case=upper"]
    command(
        tiny, run, f"--data_root={tmp_path / 'text'}", *form, "--data.sentences", "--max_steps=150"
    )
    command(run, "--mode=export", "--export.formats=onnx")
    for name in ("wav2vec2_ctc.py", "whisper_lists.py"):
        script, folders = (
            ROOT / "examples/speech" / name,
            [tmp_path / "run/export", tmp_path, tmp_path],
        )
        *texts, last = execute(python, script, *folders, env={"PYTHONPATH": str(ROOT)})[
            0
        ].splitlines()
        rates = json.loads(last)
        assert len(texts) == 5 and rates["wer_after"] < rates["wer_before"] < 50
        assert rates["wer_untuned"] <= rates["wer_before"]


def test_a_narrow_beam_does_not_put_off_paying_for_a_word(tmp_path):
    model, labels = model_of(corpus_of(sentences(), tmp_path, kind="word")), ["", *" adeinstw"]
    gap = (" ", "")
    x = spoken([*"said", gap, *"and", gap, *"went", gap, *"and", gap, *"said"], labels, doubt=0.5)
    assert model.decode_ctc(x, labels, 1, lm_weight=1, length_bonus=2) == "said and went and said"


def test_memory_is_linear_in_the_length(model):
    labels, peaks = [*LABELS, "1"], []
    model.decode_ctc(spoken("w1 w0", labels, 1), labels)
    for words in (60, 600):
        x = spoken(["w", "013", " "] * words, labels, doubt=1)
        tracemalloc.start()
        text = model.decode_ctc(x, labels, 4)
        peaks.append(tracemalloc.get_traced_memory()[1])
        tracemalloc.stop()
        assert len(text.split()) == words
    assert peaks[1] < 12 * peaks[0]
