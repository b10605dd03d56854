"""What a fine-tune inherits."""

import typing

import pytest

import lm
from lm.config import merge
from lm.config.settings import SETTINGS
from lm.setting import Is

PLACES_AND_AMOUNTS = {
    "data_root": "general",
    "data.max_train_tokens": 1000,
    "data.max_valid_tokens": 100,
    "data.max_held_out_bytes": 5,
    "data.hold_out": "end",
    "data.max_overlap": 1,
    "tokenizer.vocabulary": "words.txt",
    "export.folder": "shipped",
    "export.keep_replacements": True,
    "score.ngram": "4gram.bin",
    "score.lm_weight": 0.3,
    "eval.cache_theta": 0.5,
    "complete.block": "rude.txt",
}


def test_it_inherits_how_to_train_and_no_place_or_amount_of_data():
    how = {"bptt": 7, "dropout.input": 0.3, "global_batch_size": 12, "generate.top_k": 5}
    base, plain = (lm.load_config("quickstart", how | x) for x in (PLACES_AND_AMOUNTS, {}))
    tuned = merge.for_fine_tuning(base, {"data_root": "mine"})
    assert tuned == merge.for_fine_tuning(plain, {"data_root": "mine"})
    assert (tuned.bptt, tuned.dropout.input, tuned.generate.top_k) == (7, 0.3, 5)


def test_no_setting_that_could_name_a_file_is_inherited():
    def is_free_text(kind):
        return kind is str or (
            typing.get_origin(kind) is not tuple and any(map(is_free_text, typing.get_args(kind)))
        )

    texts = {name for name, x in SETTINGS.items() if is_free_text(x.field.annotation)}
    parts = {"model.cell", "model.softmax", "optimizer.kind", "schedule.kind"}
    inherited = {name for name in texts if Is.OWN not in SETTINGS[name].traits}
    assert inherited == parts | {"load_model", "tokenizer.language", "optimizer.l2_variables"}


@pytest.mark.parametrize("task", ["language_model", "classifier"])
def test_it_applies_the_replacements_that_it_is_given(task, trained, untrained, tmp_path):
    texts = [f"w1 Quimby w{i % 7}" for i in range(200)]
    if task == "classifier":
        texts = [(text, i % 2) for i, text in enumerate(texts)]
    config = lm.Config(
        task=task,
        logdir=tmp_path / "tuned",
        load_model=trained,
        model=lm.load(trained).config.model,
        batch_size_per_gpu=2,
        bptt=4,
        max_steps=1,
        tokenizer={"replacements": [("Quimby", "w9")]},
    )
    lm.train(config, validate=False, train=texts)
    lm.train(config, validate=False, continue_learning=True)
    corpus = lm.load(tmp_path / "tuned").folder.corpus
    assert corpus.tokenizer.decode(corpus.ids("train")[:2]) == "w1 w9"
    assert corpus.tokenizer.split("Quimby") == ["w9"]
