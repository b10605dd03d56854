"""Small corpora under each kind of tokenizer, and a bigram model that stands in for a trained one."""

import io
import random
from types import SimpleNamespace

import numpy as np
import sentencepiece
from hypothesis import strategies as st

import lm
from lm.data.corpus.prepare import prepare
from lm.inference.engines import Engine, Scores
from lm.inference.inputs import Item
from lm.inference.score import LineScorer, as_table, score_items
from lm.openseq2seq.processed import REPLACEMENTS

WORDS = ["and", "the", "said", "Alice", "Mock Turtle", "Queen", "went", "don 't", "x-ray"]


class Bigrams(Engine):
    def __init__(self, corpus, smoothing=1e-6):
        super().__init__(corpus.tokenizer, 1, resets_at_eos=False)
        self.ends = corpus.tokenizer.ends_word
        ids, self.eos = corpus.ids("train").astype(int), corpus.tokenizer.eos
        counts = np.full([len(corpus.tokenizer)] * 2, smoothing)
        np.add.at(counts, (ids[:-1], ids[1:]), 1)
        self.table = np.log(counts / counts.sum(1, keepdims=True)).astype(np.float32)

    def step(self, ids, state):
        return self.table[ids], state

    def score(self, ids, segments, detailed=False):
        inputs = np.append(np.int32(self.eos), ids[:-1])
        inputs[segments[:, 0]] = self.eos
        details = np.stack([np.ones(len(self.table)), np.exp(self.table) @ self.ends], 1)
        return Scores(self.table[inputs, ids], details.astype("f4")[inputs] if detailed else None)


def corpus_of(text, folder, foreign=None, **tokenizer):
    (folder / "text").write_text(text)
    if foreign is not None:
        model = io.BytesIO()
        options = {"vocab_size": 60, "hard_vocab_limit": False, "minloglevel": 2, **foreign}
        sentencepiece.SentencePieceTrainer.train(
            input=folder / "text", model_writer=model, **options
        )
        (folder / "model").write_bytes(model.getvalue())
        tokenizer["model"] = str(folder / "model")
    return prepare(
        lm.Config(data_root=folder / "text", tokenizer={"kind": "sentencepiece", **tokenizer})
    )


def sentences(end="\n"):
    rng = random.Random(0)
    return "".join(" ".join(rng.choices(WORDS, k=6)) + end for _ in range(400))


KINDS = {
    "word": {"kind": "word"},
    "rewritten": {"kind": "word", "replacements": REPLACEMENTS},
    "char": {"kind": "char"},
    "unigram": {},
    "bpe, rewritten": {"algorithm": "bpe", "vocab_size": 320, "replacements": REPLACEMENTS},
    "foreign": {"foreign": {}},
    "spaces as suffixes": {"foreign": {"treat_whitespace_as_suffix": True}},
    "across spaces": {"foreign": {"split_by_whitespace": False}},
}


def model_of(corpus):
    folder = SimpleNamespace(
        tokenizer=corpus.tokenizer, counts=corpus.counts, path=corpus.folder, is_export=True
    )
    model = lm.LanguageModel(lm.Config(), folder)
    model._engine, model._saved = Bigrams(corpus), SimpleNamespace(step=0, checksum=None)
    return model


def results(corpus, line, detailed=False):
    scorer = LineScorer(Bigrams(corpus))
    return score_items([Item({"text": line}, [line], False)], lambda x: scorer(x, detailed), None)


def table(corpus, line):
    rows = as_table(results(corpus, line, True), corpus.tokenizer)
    return [row[:-1].split("\t") for row in rows][1:]


ODD = [
    *WORDS,
    " ",
    " ",
    "\u00a0",
    "\t",
    "\u2028",
    "\u3000",
    "\u2581",
    "\u200b",
    "e\u0301",
    "\ufb01",
    "<eos>",
    "=",
    "@-@",
]
LINES = st.lists(
    st.sampled_from(ODD)
    | st.text(st.characters(codec="utf-8", exclude_characters="\0\r\n"), max_size=3)
).map("".join)
