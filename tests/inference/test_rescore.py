import itertools
import json
import random
import re
import tarfile

import jiwer
import numpy as np
import pytest

import lm
from lm import storage
from lm.inference import nbest, rescore
from lm.inference.nbest import Groups
from lm.inference.rescore import Ngram, read_tuned, tune_weights
from lm.runs.folder import RunFolder
from tests.files import write


@pytest.fixture(scope="module")
def speech(text_folder):
    """References, and lists in which the truth has a little less than the best acoustic score."""
    prob, references, nbest = random.Random(0), {}, {}
    for i, truth in enumerate((text_folder / "test.txt").read_text().splitlines()):
        words = truth.split()
        wrong = [
            [f"w{prob.randrange(100)}" if k == j else x for k, x in enumerate(words)]
            for j in range(3)
        ]
        texts = [*map(" ".join, wrong), truth, ""][: 5 - i % 2 - i % 3]
        references[f"a-{i}"] = truth
        nbest[f"a-{i}"] = [
            (text, round(-rank / 2 - (not text) * 300, 2)) for rank, text in enumerate(texts)
        ]
    return references, nbest


@pytest.fixture
def files(speech, tmp_path):
    references, nbest = speech
    found = dict.fromkeys(
        ["lists.jsonl", "kaldi/1/words_text", "kaldi/1/ac_cost", "kaldi/1/lm_cost"], ""
    )
    for i, (key, group) in enumerate(nbest.items()):
        for rank, (text, score) in enumerate(group, 1):
            home = f"espnet/output.{1 + i // 5}/{rank}best_recog"
            for name, line in {
                "lists.jsonl": json.dumps({"id": key, "text": text, "acoustic_score": score}),
                f"{home}/text": f"{key} {text}",
                f"{home}/score": f"{key} tensor({score}, device='cuda:0')"
                if i % 2
                else f"{key} tensor({score})",
                "kaldi/1/words_text": f"{key}-{rank} {text} ",
                "kaldi/1/ac_cost": f"{key}-{rank} {-5 * score}",
                "kaldi/1/lm_cost": f"{key}-{rank} {-score / 2}",
            }.items():
                found[name] = f"{found.get(name, '')}{line}\n"
    found["references"] = "\ufeff" + "".join(
        f"{key}\t{text}\r\n" for key, text in references.items()
    )
    return write(tmp_path / "speech", found)


def chosen(out):
    return dict(line.partition(" ")[::2] for line in out.splitlines() if not line.startswith("{"))


def test_each_format_gives_the_plain_sums_choice(speech, files, trained, command):
    model, expected, counts = lm.load(trained), {}, RunFolder(trained).corpus.counts
    frequencies = np.log((counts + 0.5) / counts.sum())
    for key, group in speech[1].items():
        scores = model.score([text for text, _ in group])
        totals = [
            x
            + 0.2 * (line.log_prob - frequencies[model.encode(text + "\n")].sum())
            - line.unseen_words
            for (text, x), line in zip(group, scores, strict=True)
        ]
        expected[key] = group[totals.index(max(totals))][0]
    assert expected != {key: group[0][0] for key, group in speech[1].items()}
    for name in ("lists.jsonl", "espnet", "kaldi"):
        done = command("--mode=rescore", f"--logdir={trained}", f"--input={files / name}")
        assert list(chosen(done.out).items()) == list(expected.items())
        assert "not tuned" in done.err and "no effect" not in done.err


def test_tuning_is_kept_and_the_rates_are_jiwers(speech, files, trained, command):
    references, nbest = speech
    flags = [
        "--mode=rescore",
        f"--logdir={trained}",
        f"--input={files / 'espnet'}",
        f"--references={files / 'references'}",
    ]
    mild, tuned = command(*flags), command(*flags, "--tune")
    truths = list(references.values())
    oracle = [
        min((text for text, _ in nbest[key]), key=lambda text: jiwer.wer(references[key], text))
        for key in nbest
    ]
    texts = {
        "before": [x[0][0] for x in nbest.values()],
        "after": list(chosen(tuned.out).values()),
        "oracle": oracle,
    }
    rates = {
        f"wer_{name}": pytest.approx(100 * jiwer.wer(truths, each)) for name, each in texts.items()
    }
    weights = tuned.result["weights"]
    assert tuned.result == {
        "utterances": 60,
        "words": len(" ".join(truths).split()),
        **rates,
        "weights": weights,
    }
    assert tuned.result["wer_after"] < min(mild.result["wer_after"], mild.result["wer_before"]) - 3
    gain, low, high = map(float, re.search(r"Gain: (\S+) .* (\S+) to (\S+)", tuned.err).groups())
    assert 0 < low < gain < high

    assert command(*flags).out == tuned.out
    overruled = command(*flags, "--score.lm_weight=1").result["weights"]
    assert overruled == weights | {"lm_weight": 1}
    command("--mode=export", f"--logdir={trained}", "--export.formats=savedmodel")
    assert json.loads((trained / "export/rescoring.json").read_bytes())["weights"] == weights
    path = trained / "rescoring.json"
    path.write_text(path.read_text().replace('"graph_weight": 1', '"graph_weight": 7'))
    damaged = command(*flags)
    assert "rescoring.json is damaged" in damaged.err and damaged.out == mild.out


def test_ids_without_a_reference_are_named(speech, files, trained, command):
    write(files, {"some": "a-0 w0\nother w1\n", "none": "other w1\n"})
    flags = ["--mode=rescore", f"--logdir={trained}", f"--input={files / 'espnet'}"]
    done = command(*flags, f"--references={files / 'some'}")
    assert re.search("59 utterances have no reference.*a-1, a-2", done.err) and "other" in done.err
    assert (done.result["utterances"], len(chosen(done.out))) == (2, 60)
    assert "such as a-0" in command(*flags, f"--references={files / 'none'}", code=2).err
    assert "--tune needs --references" in command(*flags, "--tune", code=2).err


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ({"a": ""}, "holds no hypotheses"),
        (
            {"1best_recog/text": "u a\n", "1best_recog/score": "u tensor(nan)\n"},
            r"tensor\(nan\) for u",
        ),
        ({"1best_recog/text": "u a\n", "1best_recog/score": "v 1\n"}, "nothing for u"),
        ({"1best_recog/text": "u a\n"}, "score: No such file"),
        ({"text": "u-1 4 17\n", "ac_cost": "u-1 3\n"}, "int2sym"),
        ({"text": "u a\n", "ac_cost": "u 3\n"}, "does not end in a rank"),
    ],
)
def test_bad_lists_are_refused(content, cause, tmp_path):
    with pytest.raises(lm.UserError, match=cause):
        nbest.read_lists(write(tmp_path, content), "utf-8")


def test_a_real_recognisers_error_rates(corpora, trained, command, tmp_path):
    with tarfile.open(corpora / "librispeech-10best.tar.xz") as archive:
        archive.extraction_filter = getattr(tarfile, "data_filter", None)
        archive.extractall(tmp_path)
    home = tmp_path / "dev_clean"
    flags = [
        f"--logdir={trained}",
        f"--input={home / 'logdir'}",
        f"--references={home / 'references.txt'}",
    ]
    result = command("--mode=rescore", *flags).result
    assert (result["utterances"], result["words"]) == (2703, 54_402)
    assert (result["wer_before"], result["wer_oracle"]) == pytest.approx((6.12, 4.04), abs=0.005)


def test_tuning_finds_a_narrow_valley_at_any_scale():
    random = np.random.default_rng(0)
    weighted, groups = random.normal(size=(2400, 6)), Groups([6] * 400)
    weighted = np.pad(weighted, [(0, 0), (0, 1)])
    weighted[..., 3:5] = 0
    weighted[..., 5] = 0.1 * weighted[..., 5] - weighted[..., 0]  # These two nearly cancel.
    truth = rescore.RescoringWeights(2, -1, 3, 1, 0, 2)
    for scale in (0.1, 1, 30):
        features = rescore.Features(
            scale * np.sort(random.normal(size=(400, 6)))[:, ::-1].ravel(), weighted, groups
        )
        errors = np.ones(2400)
        errors[features.choices(rescore.RescoringWeights(*np.multiply(truth, scale)))] = 0
        found = tune_weights(features, errors, rescore.DEFAULT_WEIGHTS, fixed=())
        assert errors[features.choices(found)].mean() < 0.05
        assert (found.graph_weight, found.ngram_weight) == (1, 0)
    assert (
        tune_weights(features, errors, rescore.DEFAULT_WEIGHTS, ["lm_weight"]).lm_weight
        == rescore.DEFAULT_WEIGHTS.lm_weight
    )


def test_unseen_words_and_rare_tokens_are_weighed(spoken_run, command, tmp_path):
    model, counts = lm.load(spoken_run), RunFolder(spoken_run).corpus.counts
    texts = {"W0, w00": 0, "w0 w1": -1}
    records = ({"id": "u", "text": x, "acoustic_score": y} for x, y in texts.items())
    (tmp_path / "lists").write_text("".join(json.dumps(each) + "\n" for each in records))
    assert not any(token.unknown for token in model.score("W0, w00").tokens)
    unigram_nll = [
        -np.log((counts[model.encode(x + "\n")] + 0.5) / counts.sum()).sum() for x in texts
    ]
    turns = {"unknown_penalty": 1, "frequency_discount": 1 / (unigram_nll[1] - unigram_nll[0])}
    flags = [
        f"--input={tmp_path / 'lists'}",
        *(f"--score.{name}=0" for name in ("lm_weight", *turns)),
        f"--logdir={spoken_run / 'export'}",
    ]
    for factor, text in zip((0.99, 1.01), texts, strict=True):
        for name, turn in turns.items():
            assert (
                command("--mode=rescore", *flags, f"--score.{name}={factor * turn}").out
                == f"u {text}\n"
            )


def arpa_of(texts):
    """Each word costs 2 in log10, or 0.1 after one that it follows in `texts`."""
    lines = [f"<s> {text} </s>".split() for text in texts]
    words = [f"-2\t{word}\t0" for word in sorted({x for line in lines for x in line})]
    pairs = sorted({f"-0.1\t{a} {b}" for line in lines for a, b in itertools.pairwise(line)})
    head = ["\\data\\", f"ngram 1={len(words)}", f"ngram 2={len(pairs)}", ""]
    return "\n".join([*head, "\\1-grams:", *words, "", "\\2-grams:", *pairs, "", "\\end\\", ""])


def test_an_ngram_model_joins_in_and_is_remembered(speech, files, trained, command):
    pytest.importorskip("kenlm")
    write(files, {"lm.arpa": arpa_of(speech[0].values()), "small.arpa": arpa_of(["a b"])})
    scores = Ngram(files / "small.arpa").log_probs(["a b", "b", "a c"])
    assert np.divide(list(scores.values()), np.log(10)) == pytest.approx([-0.3, -2.1, -12.1])
    assert Ngram(files / "small.arpa").log_probs(["A B"]) == {"A B": scores["a b"]}

    flags = ["--mode=rescore", f"--logdir={trained}", f"--input={files / 'espnet'}"]
    flags += [f"--references={files / 'references'}"]
    alone = command(*flags, "--tune").result
    assert "not tuned with" in command(*flags, f"--score.ngram={files / 'lm.arpa'}").err
    both = command(*flags, "--tune", f"--score.ngram={files / 'lm.arpa'}").result
    assert both["wer_after"] < alone["wer_after"] and both["weights"]["ngram_weight"] > 0
    assert command(*flags).result == both
    (files / "lm.arpa").unlink()
    assert "lm.arpa is not a file" in command(*flags, code=2).err
    assert command(*flags, "--score.ngram_weight=0").result["weights"]["ngram_weight"] == 0
    assert (
        "KenLM cannot read" in command(*flags, f"--score.ngram={files / 'references'}", code=2).err
    )


def test_weights_stored_in_format_1_open(tmp_path):
    weights = {"lm_weight": 0.3, "length_bonus": 1, "unknown_penalty": 2, "graph_weight": 1}
    storage.write_json(
        tmp_path / "rescoring.json", 1, storage.with_checksum({"step": 5, "weights": weights})
    )
    assert read_tuned(tmp_path)[:3] == ((0.3, 1, 2, 1, 0, 0, 0), None, 5)
