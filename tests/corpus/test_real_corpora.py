import numpy as np
import pytest

from lm import Config
from lm.data.corpus import wikitext
from lm.data.corpus.prepare import prepare
from lm.data.corpus.splits import SPLITS
from lm.storage import sha256
from tests.support import metrics


def test_wikitext_2_has_its_known_size_and_evaluation_scores_all_of_it(
    corpora, tiny, command, tmp_path, untrained
):
    flags = [
        tiny,
        f"--data_root={corpora / 'wikitext-2'}",
        f"--logdir={tmp_path}",
        "--eval.streams=64",
    ]
    sizes = {
        "vocab_size": 33_278,
        "train_tokens": 2_088_628,
        "valid_tokens": 217_646,
        "test_tokens": 245_569,
    }
    assert command(*flags, "--mode=prepare").result == sizes
    flags += [
        "--max_steps=1",
        "--model.softmax=adaptive",
        "--model.cutoffs=500,3000",
        "--model.embedding_size=4",
    ]
    assert command(*flags, "--mode=train_eval").result["tokens"] == 217_646
    assert command(*flags, "--mode=eval", "--split=test").result["tokens"] == 245_569
    assert metrics(tmp_path)[-1]["split"] == "test"


@pytest.mark.parametrize(
    ("table", "plain"),
    [
        ("parquet/wikitext-103-v1/test-00000-of-00001.parquet", "wikitext-103/wiki.test.tokens"),
        (
            "parquet/wikitext-2-raw-v1/validation-00000-of-00001.parquet",
            "wikitext-103-raw/wiki.valid.raw",
        ),
    ],
)
def test_parquet_gives_the_ids_of_the_text(table, plain, corpora):
    known = [x for splits in wikitext.TEXT_SHA256.values() for x in splits.values()]
    assert wikitext.text_sha256([corpora / table]) == sha256(corpora / plain) in known
    ours, theirs = (
        prepare(Config(data_root=corpora, data=dict.fromkeys(SPLITS, name) | {"max_overlap": 1}))
        for name in (table, plain)
    )
    assert ours.tokenizer.tokens == theirs.tokenizer.tokens
    assert np.array_equal(ours.ids("train"), theirs.ids("train"))


@pytest.mark.parametrize(
    "name",
    [
        "other-scripts/en_alice_11-0.txt",
        "other-scripts/ja_ud_gsd.txt",
        "other-scripts/ru_turgenev_fathers_and_sons.txt",
        "wikitext-103-raw/wiki.valid.raw",
    ],
)
def test_sentencepiece_round_trips_real_text_and_a_model_trains(name, corpora, tiny, command):
    in_order = {"hold_out": "end", "max_overlap": 1}
    pieces = {"kind": "sentencepiece"}
    corpus = prepare(Config(data_root=corpora / name, data=in_order, tokenizer=pieces))
    decoded = "".join(
        corpus.tokenizer.decode(corpus.ids(split)) for split in ("train", "valid", "test")
    )
    assert decoded == (corpora / name).read_text("utf-8-sig").removesuffix("\n") + "\n"
    flags = [f"--data_root={corpora / name}", "--tokenizer.kind=sentencepiece", "--benchmark"]
    flags += [f"--data.{key}={value}" for key, value in in_order.items()]
    assert command(tiny, *flags).result["loss"] < np.log(len(corpus.tokenizer)) - 1


def test_japanese_under_the_word_tokenizer_suggests_sentencepiece(corpora, command):
    flags = [f"--data_root={corpora / 'other-scripts/ja_ud_gsd.txt'}", "--mode=prepare"]
    flags.append("--tokenizer.kind=word")
    assert "--tokenizer.kind=sentencepiece" in command(*flags, code=2).err
