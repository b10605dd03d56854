"""Damage or delete any one file of a run: the answer is right, or a message names that file."""

import contextlib
import io
import random
import shutil
from pathlib import Path

import pytest

import lm
from lm import cli
from lm.data.corpus.prepare import prepare
from lm.runs.folder import RunFolder
from tests.support import last_wins

FILES = [
    *("run.json", "metrics.jsonl", "tuning.json", "report.html", "checkpoints/best.npz"),
    *("checkpoints/step-00000010.npz", "checkpoints/step-00000020.npz", "corpus/corpus.json"),
    *("corpus/tokenizer.json", "corpus/sentencepiece.model", "corpus/counts.bin"),
    *("corpus/train.bin", "corpus/valid.bin", "corpus/test.bin", "corpus/words.txt"),
]
HARMS = ["delete", "empty", "cut", "zero", "zero a part", "flip"]
CACHE = ["--mode=eval", "--eval.cache_size=10", "--split=test"]


def harm(path, how, prob):
    content = bytearray(path.read_bytes())
    place = prob.randrange(len(content) - 2)
    if how == "delete":
        return path.unlink()
    if how in ("empty", "cut"):
        del content[place if how == "cut" else 0 :]
    elif how == "flip":
        content[place] ^= 1 << prob.randrange(8)
    else:
        span = slice(place, place + 64) if how == "zero a part" else slice(None)
        content[span] = bytes(len(content[span]))
    path.write_bytes(content)


@pytest.fixture(scope="module")
def whole(tiny, tmp_path_factory):
    run = tmp_path_factory.mktemp("whole") / "run"
    flags = [tiny, "--mode=train_eval", "--tokenizer.kind=sentencepiece", "--averaging.kind=moving"]
    flags += ["--max_steps=20", "--save_checkpoint_steps=10", "--data.max_valid_tokens=200"]
    assert cli.main([*flags, f"--logdir={run}"]) == 0
    with contextlib.redirect_stdout(io.StringIO()) as out:
        assert cli.main([*CACHE, f"--logdir={run}"]) == 0
    kept = {str(x.relative_to(run)) for x in run.rglob("*.*") if "tensorboard" not in x.parts}
    assert kept - {".lock"} == set(FILES)
    return run, flags, out.getvalue()


def what_is_read(folder):
    run = RunFolder(folder)
    yield run.config.model_dump(exclude={"logdir"})
    for best in (False, True):
        yield {name: value.tobytes() for name, value in run.read_model(best).weights.items()}
    corpus = run.corpus
    yield corpus.tokenizer, corpus.tokenizer.word_list, corpus.counts.tobytes(), corpus.sizes
    yield [corpus.ids(split).tobytes() for split in ("train", "valid", "test")]


def names(message, file):
    """A newest checkpoint that is gone leaves no name, only the step that is missing."""
    return Path(file).name in message or ("20.npz" in file and "reached step 20" in message)


@pytest.mark.parametrize("file", FILES)
def test_what_is_read_is_right_or_the_file_is_named(file, whole, tmp_path, capsys):
    run, prob = shutil.copytree(whole[0], tmp_path / "run"), random.Random(file)
    expected = list(what_is_read(run))
    for how in HARMS + ["flip"] * 60 + ["cut", "zero a part"] * 10:
        harm(run / file, how, prob)
        try:
            right, message = list(what_is_read(run)) == expected, capsys.readouterr().err
        except lm.UserError as error:
            right, message = False, str(error)
        assert right or names(message, file), (how, message)
        assert "Delete" not in message
        shutil.copy(whole[0] / file, run / file)


@pytest.mark.slow
@pytest.mark.parametrize("file", FILES)
def test_evaluating_and_resuming(file, whole, tmp_path, capsys):
    source, flags, expected = whole
    run, prob = shutil.copytree(source, tmp_path / "run"), random.Random(file)
    harm(run / file, prob.choice(HARMS[:4]), prob)
    code = cli.main([*CACHE, f"--logdir={run}"])
    out, err = capsys.readouterr()
    assert (code, out) == (0, expected) or names(err, file), err

    # At this rate, training only does harm.
    worse = [*flags, "--max_steps=22", "--optimizer.learning_rate=9", "--continue_learning=auto"]
    code = cli.main(last_wins([*worse, f"--logdir={run}"]))
    assert code == 0 or names(capsys.readouterr().err, file)
    if file != "checkpoints/best.npz":
        assert (run / "checkpoints/best.npz").read_bytes() == (
            source / "checkpoints/best.npz"
        ).read_bytes()
    if file.startswith("corpus"):  # As the message advises, the resume has mended it.
        assert list(what_is_read(run))[3:] == list(what_is_read(source))[3:]


@pytest.mark.parametrize("how", HARMS[:4])
@pytest.mark.parametrize("file", [file for file in FILES[:-1] if file.startswith("corpus")])
def test_damage_shows_in_a_run_of_the_first_release_too(file, how, tmp_path):
    """It has fewer checksums, and no word list."""
    stored = Path(__file__).parents[1] / "release/v1/adaptive-mogrifier-sentencepiece"
    run = shutil.copytree(stored, tmp_path / "run")
    harm(run / file, how, random.Random(0))
    with pytest.raises(lm.UserError, match=Path(file).name):
        list(what_is_read(run))


def test_a_damaged_prepared_corpus_is_prepared_again(text_folder, tmp_path, capsys):
    config = lm.Config(data_root=text_folder, processed_data_folder=tmp_path)
    corpus = prepare(config)
    expected = corpus.ids("train").tolist()
    harm(corpus.folder / "train.bin", "zero", random.Random(0))
    with pytest.raises(lm.UserError, match=r"train\.bin is damaged.*--data_root"):
        prepare(lm.Config(processed_data_folder=tmp_path))
    assert prepare(config).ids("train").tolist() == expected
    assert "is damaged, and is prepared again" in capsys.readouterr().err
