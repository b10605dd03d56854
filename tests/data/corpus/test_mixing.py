import json

import numpy as np
import pytest

import lm
from lm import cli
from lm.data.corpus import mixing
from lm.data.corpus.prepare import prepare
from lm.parallel.replicas import Replicas
from lm.tasks import task_for
from tests import support
from tests.support import assert_identical, metrics

MIX = {"general/": 0.8, "clinic.txt": 0.2}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    """The small source is a fortieth of the text. Its words begin with c, the other's with w."""
    root = tmp_path_factory.mktemp("mix")
    support.write_corpus(root / "general", lines=(4000, 120, 60))
    small = support.write_corpus(root / "unused", words=30, lines=(100, 1, 1)) / "train.txt"
    (root / "clinic.txt").write_text(small.read_text().replace("w", "c"))
    return root


def of_the_clinic(corpus):
    """For each training token. The end of a line goes with the word before it."""
    ids, marked = corpus.ids("train"), np.char.startswith(corpus.tokenizer.tokens, "c")
    return np.where(ids == corpus.tokenizer.eos, np.roll(marked[ids], 1), marked[ids])


@pytest.mark.parametrize(("weights", "share"), [((0.8, 0.2), 0.2), ((1, 3), 0.75), ((99, 1), 0.01)])
def test_each_source_has_its_share_all_through_an_epoch(weights, share, root):
    config = support.config({"data.mix": dict(zip(MIX, weights, strict=True))}, data_root=root)
    corpus = prepare(config)
    clinic = of_the_clinic(corpus)
    assert clinic.mean() == pytest.approx(share, abs=0.001)
    for quarter in np.array_split(clinic, 4):
        assert quarter.mean() == pytest.approx(share, abs=0.01)
    assert corpus.counts.min(initial=1, where=np.array(corpus.tokenizer.tokens) != "<unk>") > 0

    # Lines stay whole, but for each source's last, and all of the larger source is read.
    lines = corpus.tokenizer.decode(corpus.ids("train")).splitlines()
    general = set((root / "general/train.txt").read_text().splitlines())
    assert len(set(lines) - general - set((root / "clinic.txt").read_text().splitlines())) <= 2
    assert len(general - set(lines)) <= 1

    # Nor do the rows of a batch change sources together.
    windows = task_for(config, corpus, Replicas(["/CPU:0"], processes=10)).pipeline.windows
    shares = [clinic[windows.at(step)[0] % len(clinic)].mean() for step in range(50)]
    assert np.std(shares) < 1.5 * np.sqrt(share * (1 - share) / windows.rows)


def test_a_mix_is_validated_by_source_resumes_exactly_and_ignores_the_replicas(
    root, tiny, command, tmp_path
):
    flags = [tiny, f"--data_root={root}", f"--data.mix={json.dumps(MIX)}", "--mode=train_eval"]
    whole = command(*flags, f"--logdir={tmp_path / 'whole'}").result
    losses = whole["sources"]
    assert list(losses) == list(MIX) and metrics(tmp_path / "whole")[-1]["sources"] == losses
    assert whole["loss"] == pytest.approx(sum(MIX[name] * losses[name] for name in MIX))
    use = [f"--logdir={tmp_path / 'whole'}", "--mode=eval"]
    assert command(*use).result["sources"] == pytest.approx(losses)
    alone = command(*use, f"--input={root / 'general/valid.txt'}").result["loss"]
    assert alone == pytest.approx(losses["general/"]) != losses["clinic.txt"]

    command(*flags, f"--logdir={tmp_path / 'parts'}", "--max_steps=20", "--mode=train")
    command(f"--logdir={tmp_path / 'parts'}", "--continue_learning", "--max_steps=30", flags[-1])
    assert_identical(tmp_path / "whole", tmp_path / "parts")
    three = command(
        *flags, f"--logdir={tmp_path / 'three'}", "--num_gpus=3", "--batch_size_per_gpu=2"
    )
    assert three.result["sources"] == pytest.approx(losses, abs=1e-3)

    other = f"--data.mix={json.dumps(MIX | {'clinic.txt': 0.3})}"
    assert "corpus or its tokenizer has changed" in (
        command(*flags, other, use[0], "--continue_learning", code=2).err
    )


@pytest.mark.parametrize(
    "tokenizer",
    [{"vocab_size": 30}, {"kind": "sentencepiece", "algorithm": "bpe", "vocab_size": 300}],
)
def test_the_tokenizer_is_learnt_from_the_mix(tokenizer, root, tmp_path):
    """SentencePiece joins no letter to a digit, so here the digits are letters."""
    for name, letters in [("general/train.txt", "abdefghijk"), ("clinic.txt", "LMNOPQRSTU")]:
        text = (root / name).read_text().translate(str.maketrans("0123456789", letters))
        (tmp_path / name[0]).write_text(text)

    def clinics_tokens(share):
        mix = {tmp_path / "g": 1 - share, tmp_path / "c": share}
        tokens = prepare(lm.Config(data={"mix": mix}, tokenizer=tokenizer)).tokenizer.tokens
        return sum("c" in token for token in tokens)

    assert clinics_tokens(0.9) > clinics_tokens(0.02) + 5


def test_repeating_a_source_does_not_make_its_rare_words_common(root, tmp_path):
    (tmp_path / "small.txt").write_text("once\n" + "c1 c2\n" * 50)
    mix = {root / "general": 1, tmp_path / "small.txt": 1}
    tokens = prepare(lm.Config(data={"mix": mix}, tokenizer={"min_count": 2})).tokenizer.tokens
    assert "c1" in tokens and "once" not in tokens


@pytest.mark.parametrize(
    ("flags", "cause"),
    [
        (['--data.mix={"general/": 1, "general/": 2}'], "has general/ twice"),
        (["--data.mix={general/: 1}"], "not JSON. In a shell, put single quotes"),
        (['--data.mix={"general/": 0}'], "greater than 0"),
        (["--data.mix={}"], "at least 1 item"),
        (['--data.mix={"general/": 1, "missing": 1}'], "data.mix's source"),
        (['--data.mix={"general/": 1}', "--data.valid=x"], "has its own splits"),
        (['--data.mix={"general/": 1}', "--task=classifier"], "is for a language model"),
        (['--data.mix={"general/": 1, "clinic.txt": 1e6}'], "--data.max_train_tokens sets"),
        (["--data_root=other"], "--data_root is given twice. Give it once. For several corpora"),
        (["--bptt", "3", "--bptt=4"], "--bptt is given twice"),
    ],
)
def test_refusals(flags, cause, root, capsys):
    assert cli.main(["--mode=prepare", f"--data_root={root}", *flags]) == 2
    assert cause in capsys.readouterr().err


def test_an_epoch_that_would_be_too_long_takes_the_length_that_is_set(root, monkeypatch):
    monkeypatch.setattr(mixing, "ALWAYS_ALLOWED", 0)
    data = {"mix": {"general/": 1, "clinic.txt": 49}, "max_train_tokens": 10_000}
    clinic = of_the_clinic(prepare(lm.Config(data_root=root, data=data)))
    assert (len(clinic), clinic.mean()) == (10_000, pytest.approx(0.98, abs=0.001))
