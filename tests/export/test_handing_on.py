"""An export is the model that one hands on: as a folder, an archive or a URL."""

import io
import json
import re
import shutil
import sys
import tarfile
import zipfile
from http.server import SimpleHTTPRequestHandler
from urllib.parse import parse_qs

import numpy as np
import pytest
from safetensors.numpy import load_file

import lm
from lm.storage import read_json, with_checksum, write_json
from tests.support import (
    contents,
    execute,
    metrics,
    serve,
    web_server,
    write_corpus,
    write_labelled,
)

LINES = ["w0 w3 w24", "w5 unheard w7"]


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("LSTM_LM_DATA", str(tmp_path / "data"))
    return tmp_path / "data" / "models"


@pytest.fixture
def export(spoken_run, tmp_path):
    return shutil.copytree(spoken_run / "export", tmp_path / "site" / "model")


def scores(address, **options):
    return [line.log_prob for line in lm.load(address, **options).score(LINES)]


def packed(export, kind="zip"):
    return shutil.make_archive(export, kind, export.parent, export.name)


def edit_manifest(export, **changes):
    content = read_json(export / "export.json", 4) | changes
    del content["seal"]
    write_json(export / "export.json", 4, with_checksum(content))


def examples_in(card):
    return [json.loads(x) for x in re.search(r"(?s)```json\n(.*?)\n```", card)[1].splitlines()]


def test_the_card_has_the_figures_and_lines_by_which_a_port_checks_itself(spoken_run, export):
    card, model = (export / "README.md").read_text(), lm.load(spoken_run)
    assert f"| `bits_per_byte` | {round(model.evaluate()['bits_per_byte'], 4)} |" in card
    weights = load_file(export / "model.safetensors")
    assert f"| Parameters | {sum(x.size for x in weights.values()):,}," in card
    assert str(spoken_run.parent) not in card and not re.search(r"w\d+ w\d+", card)
    examples = examples_in(card)
    assert len(examples) == 3
    for example in examples:
        assert example["ids"] == model.encode(example["text"])
        found = model.score(example["text"])
        assert example["log_prob"] == pytest.approx(found.log_prob, abs=1e-3)
        assert example["token_log_probs"] == pytest.approx(
            [x.log_prob for x in found.tokens], abs=1e-3
        )


def test_the_card_and_the_manifest_name_no_source_of_a_mix(tiny, command, untrained, tmp_path):
    mix = {str(write_corpus(tmp_path / name, seed=len(name))): 1 for name in ("clinic", "diaries")}
    flags = [f"--logdir={tmp_path / 'run'}", "--data_root=None", f"--data.mix={json.dumps(mix)}"]
    assert "clinic" in command(tiny, *flags, "--mode=train_eval", "--max_steps=1").out
    command(flags[0], "--mode=export", "--export.formats=keras")
    for name in ("README.md", "export.json"):
        text = (tmp_path / "run" / "export" / name).read_text()
        assert "bits_per_byte" in text and "clinic" not in text


def test_a_readme_that_the_user_wrote_stays(export, command):
    (export / "README.md").write_text("Licence: CC0\n")
    for _ in range(2):
        err = command(f"--logdir={export}", "--mode=export", "--export.formats=keras").err
        assert (export / "README.md").read_text() == "Licence: CC0\n" and "model-card.md" in err
    assert examples_in((export / "model-card.md").read_text())


def test_it_opens_from_an_archive_or_a_url(spoken_run, export, tmp_path):
    expected, archives = scores(spoken_run), [packed(export, kind) for kind in ("zip", "xztar")]
    flat = shutil.make_archive(tmp_path / "flat", "gztar", export)
    before = contents(export.parent)
    with web_server(export.parent) as site:
        urls = [
            f"{site}/model",
            f"{site}/model.zip",
            f"{site}/model.zip?signature=1",
            export.as_uri(),
        ]
        for address in (*archives, flat, *urls):
            assert scores(address) == pytest.approx(expected, abs=1e-4), address
    assert contents(export.parent) == before


@pytest.mark.slow
def test_it_opens_from_a_hub(export, tmp_path):
    """A stand-in answers the calls that `huggingface_hub` makes."""

    class Hub(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=export)

        def answer(self, content):
            self.send_response(200)
            self.send_header("Content-Length", str(len(body := json.dumps(content).encode())))
            self.end_headers()
            self.wfile.write(body)

        def translate_path(self, path):
            return super().translate_path(path.removeprefix("/me/model/resolve/main"))

        def entries(self, names):
            files = (export / name for name in names if (export / name).is_file())
            return [
                {"type": "file", "path": x.name, "size": x.stat().st_size, "oid": ""} for x in files
            ]

        def do_GET(self):
            if self.path.startswith("/api/models/me/model/tree/"):
                self.answer(self.entries(path.name for path in export.iterdir()))
            elif self.path.startswith("/api/models/me/model"):
                self.answer({"id": "me/model"})
            else:
                super().do_GET()

        def do_POST(self):
            asked = self.rfile.read(int(self.headers["Content-Length"])).decode()
            self.answer(self.entries(parse_qs(asked)["paths"]))

    program = f"import lm; print(lm.load('hf://me/model').score({LINES[0]!r}).log_prob)"
    with serve(Hub) as site:
        settings = {"HF_ENDPOINT": site, "HF_HOME": str(tmp_path / "hf"), "HF_HUB_DISABLE_XET": "1"}
        printed = execute(sys.executable, "-c", program, env=settings)[0]
    assert float(printed) == pytest.approx(scores(export)[0], abs=1e-5)


def test_a_format_may_be_left_out_but_not_the_tokenizer(export):
    expected = scores(export, int8=True)
    for name in ("model.onnx", "model.safetensors"):
        (export / name).unlink()
    assert scores(packed(export)) == expected
    (export / "words.filter").unlink()
    with pytest.raises(lm.UserError, match=r"words\.filter of .* is missing"):
        lm.load(packed(export, "tar"))


def test_a_download_is_cached_renewed_and_checked(export, cache, capsys):
    asked = []

    class Counting(SimpleHTTPRequestHandler):
        def __init__(self, *arguments):
            super().__init__(*arguments, directory=export.parent)

        def do_GET(self):
            asked.append(self.path)
            self.send_error(404) if is_gone else super().do_GET()

    def downloads():
        asked.clear()
        assert scores(f"{site}/model") == expected
        return "/model/model.onnx" in asked

    expected, is_gone = scores(export), False
    with serve(Counting) as site:
        assert downloads() and not downloads()
        next(cache.glob("*/*/model.onnx")).write_bytes(b"damaged in the cache")
        assert downloads()
        edit_manifest(export, step=101)
        assert downloads()
        is_gone = True
        assert not downloads() and "Using the copy" in capsys.readouterr().err
        is_gone = False
        edit_manifest(export, step=102)
        (export / "model.safetensors").write_bytes(b"damaged on the server")
        with pytest.raises(lm.UserError, match=r"model\.safetensors of http.* damaged"):
            lm.load(f"{site}/model")
        with pytest.raises(lm.UserError, match=r"has no export\.json"):
            lm.load(f"{site}/nothing")


def test_an_archive_writes_nothing_but_an_exports_files(export, cache, tmp_path):
    outside = tmp_path / "outside"
    names = ["model/../../../../../outside", str(outside), "model/code.py"]
    with zipfile.ZipFile(zipped := packed(export), "a") as archive:
        for name in names:
            archive.writestr(name, "text")
    with tarfile.open(tarred := packed(export, "tar"), "a") as archive:
        for name in names:
            archive.addfile(tarfile.TarInfo(name), io.BytesIO())
        link = tarfile.TarInfo("model/words.txt")
        link.type, link.linkname = tarfile.SYMTYPE, str(outside)
        archive.addfile(link)
    assert scores(zipped) == scores(tarred) == scores(export)
    copied = {path.name for path in cache.glob("*/*/*")}
    assert copied == {path.name for path in export.iterdir()} - {"README.md"}
    assert not list(tmp_path.rglob("outside"))


def test_what_is_no_export_is_refused(trained, command, tmp_path):
    (tmp_path / "notes.zip").write_text("no archive")
    for address, cause in [
        (packed(trained), "holds 0 exports"),
        (tmp_path / "notes.zip", "damaged"),
    ]:
        assert cause in command(f"--logdir={address}", "--mode=infer", code=2).err
    assert "--mirror" in command("--logdir=s3://bucket/run", "--data_root=x", code=2).err


def test_its_settings_name_no_file_and_no_code_runs_without_trust(
    export, command, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "theirs.py").write_text("open('ran', 'w')")
    settings = read_json(export / "export.json", 4)["config"]
    settings["model"]["cell"] = "theirs:Cell"
    edit_manifest(export, config=settings | {"export": {"folder": "elsewhere"}})
    model = lm.load(packed(export))
    assert model.config.export.folder is None and model.score("w0").log_prob < 0
    with pytest.raises(lm.UserError, match="trust_code"):
        model.export("again")
    text = f"--data_root={write_corpus(tmp_path / 'text')}"
    for more in ([], ["--config_file=auto"], ["--task=classifier"]):
        assert "--trust_code" in command(f"--load_model={export}", text, *more, code=2).err
    for name in ("model.onnx", "model-int8.onnx"):
        (export / name).unlink()
    assert "--trust_code" in command(f"--logdir={export}", "--mode=infer", code=2).err
    assert not (tmp_path / "ran").exists()


def test_it_is_exported_again_and_runs_without_onnx(spoken_run, export, command, tmp_path):
    flags = [f"--logdir={packed(export)}", "--mode=export", "--export.formats=savedmodel"]
    assert "--export.folder" in command(*flags, code=2).err
    again = tmp_path / "again"
    assert command(*flags, f"--export.folder={again}").result["savedmodel"]["max_difference"] < 1e-4
    for name in ("model.safetensors", "README.md", "tokenizer.json", "words.filter", "counts.bin"):
        assert (again / name).read_bytes() == (export / name).read_bytes()
    assert scores(again) == scores(spoken_run)


def test_one_from_before_the_weights_says_what_it_lacks(export, command, text_folder):
    checksums = read_json(export / "export.json", 4)["sha256"]
    edit_manifest(export, sha256={k: v for k, v in checksums.items() if k != "model.safetensors"})
    assert scores(packed(export)) == scores(export)
    err = command(
        f"--load_model={export}", f"--data_root={text_folder}", "--mode=prepare", code=2
    ).err
    assert "export that again" in err


def fine_tuned(command, source, text, logdir):
    flags = [f"--load_model={source}", f"--data_root={text}", f"--logdir={logdir}"]
    command(*flags, "--max_steps=8", "--device=cpu", "--dtype=float32")
    return [(x["step"], x["split"], x["loss"]) for x in metrics(logdir)]


def test_it_fine_tunes_as_its_run_does_and_passes_on_the_words_seen(
    spoken_run, export, command, tmp_path
):
    (text := tmp_path / "new.txt").write_text(
        "".join(f"w1 novel w{i % 9} w{i % 7}\n" for i in range(63))
    )
    with web_server(export.parent) as site:
        packed(export)
        ours = fine_tuned(command, f"{site}/model.zip", text, tmp_path / "ours")
    assert ours == fine_tuned(command, spoken_run, text, tmp_path / "theirs")
    assert ours[-1][2] < ours[0][2]
    command(f"--logdir={tmp_path / 'ours'}", "--mode=export", "--export.formats=keras")
    for folder in (tmp_path / "theirs", tmp_path / "ours", tmp_path / "ours" / "export"):
        tokenizer = lm.load(folder).folder.tokenizer
        assert [tokenizer.has_seen(x) for x in ("w24", "novel", "unheard")] == [True, True, False]
    assert not list((tmp_path / "data" / "prepared").rglob("*.filter"))


@pytest.mark.slow
@pytest.mark.parametrize(
    "flag", ["--model.cell=gru", "--model.softmax=adaptive", "--model.spelling_vectors=16"]
)
def test_other_models_are_handed_on_whole(flag, tiny, command, tmp_path):
    run, text = tmp_path / "run", write_corpus(tmp_path / "other", seed=1)
    command(tiny, flag, f"--logdir={run}")
    command(f"--logdir={run}", "--mode=export", "--export.formats=onnx")
    packed(run / "export")
    with web_server(run) as site:
        assert scores(f"{site}/export.zip") == pytest.approx(scores(run), abs=1e-4)
        ours = fine_tuned(command, f"{site}/export.zip", text, tmp_path / "ours")
    assert ours == fine_tuned(command, run, text, tmp_path / "theirs")


@pytest.mark.slow
def test_a_classifier_is_handed_on_whole(classifier_run, command, tmp_path):
    model, text = lm.load(classifier_run), write_labelled(tmp_path / "other", (90, 30))
    model.export(tmp_path / "model", formats=["onnx"])
    for example in examples_in((tmp_path / "model" / "README.md").read_text()):
        expected = list(model.classify(example["text"]).probabilities.values())
        assert np.exp(example["log_probs"]) == pytest.approx(expected, abs=1e-3)
    packed(tmp_path / "model")
    with web_server(tmp_path) as site:
        theirs = lm.load(f"{site}/model.zip")
        assert theirs.classify(LINES[0]).probabilities == pytest.approx(
            model.classify(LINES[0]).probabilities, abs=1e-5
        )
        assert theirs.evaluate(input=text / "valid.csv") == model.evaluate(input=text / "valid.csv")
        assert (
            theirs.export(tmp_path / "again", formats=["litert"])["litert"]["max_difference"] < 1e-4
        )
        ours = fine_tuned(command, f"{site}/model.zip", text, tmp_path / "ours")
    assert ours == fine_tuned(command, classifier_run, text, tmp_path / "theirs")
