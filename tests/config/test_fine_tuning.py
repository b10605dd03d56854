"""What a fine-tune inherits."""

import typing

import pytest

import lm
from lm.config import merge
from lm.config.settings import FIELDS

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


def test_it_inherits_the_model_and_nothing_that_was_sized_for_another_text():
    use = {"bptt": 7, "eval.carry_state": False, "generate.top_k": 5, "data.sentences": True}
    base, plain = (lm.load_config("quickstart", use | x) for x in (PLACES_AND_AMOUNTS, {}))
    inherited = merge.inherited(base)
    assert inherited == merge.inherited(plain)
    assert use.items() <= inherited.items() and inherited["model.layers"] == (192,)
    assert not {"max_steps", "optimizer.learning_rate", "dropout.input"} & inherited.keys()


def test_a_new_vocabulary_keeps_the_replacements(tiny, command, untrained, text_folder, tmp_path):
    command(
        tiny, f"--logdir={tmp_path}", "--max_steps=1", "--tokenizer.replacements=[('w7', 'w8')]"
    )
    flags = [f"--load_model={tmp_path}", f"--data_root={text_folder}", "--keep_tokenizer=false"]
    assert "('w7', 'w8')" in command(*flags, "--print_config").out


def test_no_setting_that_could_name_a_file_is_inherited():
    def is_free_text(kind):
        return kind is str or (
            typing.get_origin(kind) is not tuple and any(map(is_free_text, typing.get_args(kind)))
        )

    texts = {name for name, x in FIELDS.items() if is_free_text(x.annotation)}
    inherited = texts & merge.inherited(lm.Config()).keys()
    assert inherited == {"model.cell", "model.softmax", "tokenizer.language"}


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
