"""An export holds no training text but the vocabulary."""

import gzip
import json
import random
import shutil
from types import SimpleNamespace

import pyarrow.parquet
import pytest
import sentencepiece

import lm
from lm import resolve
from lm.data.text.tokenizer import OPENSEQ2SEQ_REPLACEMENTS, Tokenizer, spells_text
from lm.data.text.unknown import WordFilter
from lm.export import privacy
from lm.inference import rescore
from lm.inference.rescore import save_tuned, tuned_now
from tests.support import config, contents

SECRET = "hunter2zebra"
EXPORT = ["--mode=export", "--export.formats=savedmodel"]


def holding(text, folder):
    return [x.name for x in folder.rglob("*") if x.is_file() and text.encode() in x.read_bytes()]


def test_a_secret_reaches_no_export_and_no_model_that_never_saw_it(
    spoken_run, text_folder, command, tmp_path, untrained
):
    lines = (text_folder / "train.txt").read_text()
    (tmp_path / "private.txt").write_text(f"w1 {SECRET}\n{lines}")
    (tmp_path / "other.txt").write_text(f"w1 fresh\n{lines}")

    def tuned(name, base, text):
        flags = [f"--load_model={base}", f"--data_root={tmp_path / text}", "--max_steps=1"]
        command(*flags, f"--logdir={tmp_path / name}", "--device=cpu")
        return tmp_path / name

    private = tuned("private", spoken_run, "private.txt")
    heir = {"load_model": private, "data_root": tmp_path / "other.txt"}
    _, corpus = resolve.corpus_for(resolve.training_config(None, heir, "prepare"))
    assert {SECRET, "fresh", "w1"} <= set(corpus.tokenizer.word_list.split())
    assert not holding(SECRET, corpus.folder)
    assert not holding(SECRET, tuned("public", spoken_run, "other.txt"))

    weights = tuned_now(rescore.DEFAULT_WEIGHTS, tmp_path / "lm.arpa", lm.load(private)._stored)
    save_tuned(private, weights, is_export=False)
    command(*EXPORT, f"--logdir={private}", f"--score.ngram={tmp_path / 'lm.arpa'}")
    assert not holding(SECRET, private / "export") + holding(str(tmp_path), private / "export")
    tokenizer = Tokenizer.load(private / "export")
    assert tokenizer.unseen_words(f"w1 {SECRET} never fresh", None) == 2


def test_a_classifier_ships_no_words_of_its_base(spoken_run, labelled):
    root = labelled[-1].partition("=")[2]
    settings, corpus = resolve.corpus_for(
        config(task="classifier", data_root=root, load_model=spoken_run)
    )
    shipped = privacy.tokenizer_to_ship(corpus, settings, corpus.tokenizer.word_list.split())
    assert not (corpus.tokenizer.word_list or shipped.word_list or shipped.word_filter)


def test_the_filter_knows_every_word_and_few_others():
    words = [f"word{i}" for i in range(5000)]
    found = WordFilter(WordFilter.of(words).content)
    assert all(word in found for word in words) and b"word" not in found.content
    assert 5 < sum(f"other{i}" in found for i in range(30_000)) < 60


def test_replacements_that_spell_text_are_the_users_choice(text_folder):
    private = ["Ann Lee", "[Jj]o", r"\b(?:acme|initech)\b", "555-0100", "李明", "[a][b]", r"\u674e"]
    harmless = [r"\d+", "[0-9]{3}-[0-9]{4}", r"[A-Za-z\u0400-\u04ff]+@\S+", r"(?i)(?P<x>\w)\1", "’"]
    assert all(map(spells_text, private))
    assert not any(
        map(spells_text, harmless + [pattern for pattern, _ in OPENSEQ2SEQ_REPLACEMENTS])
    )
    rules = [("Ann Lee", "<name>"), (r"\s{3}", " ")]
    _, corpus = resolve.corpus_for(config({"tokenizer.replacements": rules}, data_root=text_folder))

    def shipped(*choices):
        chosen = config({f"export.{x}_replacements": True for x in choices})
        return privacy.tokenizer_to_ship(corpus, chosen, []).replacements

    assert shipped("keep") == list(map(list, rules)) and shipped("drop") == [list(rules[1])]
    for choices in [(), ("keep", "drop")]:
        with pytest.raises(lm.UserError, match=r"1 of tokenizer\.replacements") as error:
            shipped(*choices)
        assert "Ann" not in str(error.value)


def test_a_given_piece_model_loses_the_path_of_its_text(text_folder, tmp_path):
    text = shutil.copy(text_folder / "train.txt", tmp_path / "patients.txt")
    options = {"vocab_size": 30, "hard_vocab_limit": False, "minloglevel": 2}
    sentencepiece.SentencePieceTrainer.train(input=text, model_prefix=tmp_path / "own", **options)
    pieces = {"tokenizer.kind": "sentencepiece", "tokenizer.model": str(tmp_path / "own.model")}
    settings, corpus = resolve.corpus_for(config(pieces, data_root=text_folder))
    shipped = privacy.tokenizer_to_ship(corpus, settings, corpus.tokenizer.word_list.split())
    assert b"patients" in corpus.tokenizer.piece_model
    assert str(tmp_path).encode() not in shipped.piece_model
    assert shipped.split("w1 w23") == corpus.tokenizer.split("w1 w23")


def test_words_seen_once_are_counted_in_their_own_text(tmp_path, capsys):
    for name, text in {
        "a": "once twice\ntwice\n" + "a b\n" * 500,
        "b": "rare\n" + "c\n" * 40,
    }.items():
        (tmp_path / name).write_text(text)
    settings, corpus = resolve.corpus_for(
        lm.Config(data_root=tmp_path, data={"mix": {"a": 1, "b": 1}})
    )
    privacy.tokenizer_to_ship(corpus, settings, corpus.tokenizer.word_list.split())
    assert "2 were seen only once" in capsys.readouterr().err


def test_a_check_that_fails_exports_nothing(trained, command, tmp_path):
    model, lines = lm.load(trained), tmp_path / "lines.txt"
    flags = [*EXPORT, f"--logdir={trained}", f"--export.check={lines}"]
    starts = (f"w{i} w{(7 * i + 3) % 100}" for i in range(100))
    greedy = (model.generate(x, temperature=0, max_tokens=2, stop_at_eos=True) for x in starts)
    recited = next(line for line in greedy if len(line.split()) == 4)
    unlikely = f"{recited.rpartition(' ')[0]} {model.vocabulary[-2]}"

    lines.write_text(f"{unlikely}\n\n{SECRET} {SECRET}\n")
    assert "were seen only once" in command(*flags).err
    assert json.loads((trained / "export/export.json").read_bytes())["step"] == 200
    before = contents(trained)
    for text, cause in [
        (f"\ufeff{unlikely}\r\n{recited}\r\n", "line 2 is recited"),
        (f"{unlikely}\nw17\n", "line 2 is in savedmodel/"),
        ("\n", "is empty"),
    ]:
        lines.write_text(text)
        err = command(*flags, code=2).err
        assert cause in err and recited not in err and contents(trained) == before


def refusal(path, tmp_path, recites="", holds="", **settings):
    """Of an export whose model recites one text and whose file holds another."""
    tokenizer = Tokenizer("word", ["<eos>", "<unk>", "Anne", "17"], [(r"\d{6,}", "<number>")])
    engine = SimpleNamespace(recited=lambda lines: [x for x in lines if lines[x] == recites])
    (tmp_path / "out").mkdir(exist_ok=True)
    (tmp_path / "out/model").write_text(f"\0 17 en <number> {holds}\0")
    try:
        check = privacy.Check(config({"export.check": str(path), **settings}), tokenizer)
        check.model(engine)
        check.files(tmp_path / "out")
    except lm.UserError as error:
        return str(error)
    return None


@pytest.mark.parametrize(
    ("name", "content"),
    [
        ("a.txt.gz", "Bo has gout\n"),
        ("a.jsonl", '{"id": 17, "text": "Bo has gout", "language": "en"}\n'),
        ("lines.txt", '{"text": "Dear all\\r\\nBo has gout\\n"}\n'),
        ("a.csv", "\ufeffid;Text\r\n17;Bo has gout\r\n"),
        ("a.tsv.gz", "text\tnote\nall is well\tBo has gout\n"),
        ("a.json", '{"notes": [{"by": null, "says": "Bo has gout"}], "open": true}\n'),
        ("a.parquet", {"text": ["all is well"], "note": ["Bo has gout"], "id": [17]}),
        ("a.srt", "1\n00:00:01,000 --> 00:00:02,000\n<i>Bo has gout</i>\n"),
        ("a.trn", "Bo has gout (ward-1)\n"),
        ("a.trans.txt", "12-34-0001 Bo has gout\n"),
    ],
)
def test_the_check_reads_every_kind_of_file(name, content, tmp_path):
    path = tmp_path / name
    if name.endswith(".parquet"):
        pyarrow.parquet.write_table(pyarrow.table(content), path)
    else:
        path.write_bytes((gzip.compress if name.endswith(".gz") else bytes)(content.encode()))
    assert refusal(path, tmp_path) is None
    for how, cause in [("recites", "is recited"), ("holds", "is in model")]:
        message = refusal(path, tmp_path, **{how: "Bo has gout"})
        assert cause in message and "gout" not in message


def test_every_field_is_private(tmp_path):
    (path := tmp_path / "a.jsonl").write_text('{"body": "en", "card": 44851212}\n')
    assert refusal(path, tmp_path) is None
    assert "line 1 (card) is in model" in refusal(path, tmp_path, holds="44851212")
    assert "line 1 is in model" in refusal(path, tmp_path, **{"data.text_field": "body"})
    path.write_text('{"text": "all is well"}\n{"text": "", "name": "Anne"}\n')
    assert "line 2 (name) is in the vocabulary" in refusal(path, tmp_path)


def test_the_search_finds_what_a_plain_one_does(tmp_path, monkeypatch):
    monkeypatch.setattr(privacy, "CHUNK", 50)
    draw = random.Random(0)
    for size in [0, 1, 7, 50, 51, 2000]:
        content = bytes(draw.choices(b"aaab\0", k=size))
        (tmp_path / "file").write_bytes(content)
        cuts = (content[x : x + draw.randrange(1, 70)] for x in range(size))
        wanted = {x + end for x in cuts for end in (b"", b"b", b"\0")} | {b"c"}
        assert privacy.Search(wanted).found_in(tmp_path / "file") == {
            x for x in wanted if x in content
        }
