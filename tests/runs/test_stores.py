"""Mirrors and corpora on each kind of store. Each server is started here."""

import contextlib
import io
import shutil
import threading

import pytest
from pyftpdlib.authorizers import DummyAuthorizer
from pyftpdlib.handlers import FTPHandler
from pyftpdlib.ioloop import IOLoop
from pyftpdlib.servers import FTPServer

from lm import Config, UserError
from lm.data.corpus.prepare import prepare
from lm.runs.mirror import Remote
from tests.files import write
from tests.support import assert_identical, contents
from tests.webhdfs import webhdfs


@contextlib.contextmanager
def ftp(root):
    class Handler(FTPHandler):
        authorizer = DummyAuthorizer()

    Handler.authorizer.add_user("ann", "PASSWORD", str(root), perm="elradfmw")
    server, ended = FTPServer(("127.0.0.1", 0), Handler, ioloop=IOLoop()), threading.Event()

    def serve():
        while not ended.is_set():
            server.serve_forever(0.01, blocking=False)
        server.close_all()

    (thread := threading.Thread(target=serve)).start()
    try:
        yield f"ftp://ann:PASSWORD@127.0.0.1:{server.address[1]}"
    finally:
        ended.set()
        thread.join()


@pytest.fixture
def store(request, tmp_path, monkeypatch):
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    (root := tmp_path / "store").mkdir()
    if request.param in ("memory", "s3"):
        yield (
            request.getfixturevalue("bucket")
            if request.param == "s3"
            else f"memory://{root.parent.name}"
        )
    else:
        with {"webhdfs": webhdfs, "ftp": ftp}[request.param](root) as url:
            yield url.replace("http://", "webhdfs://")


@pytest.mark.parametrize("store", ["webhdfs", "ftp", "memory", "s3"], indirect=True)
def test_a_file_is_made_in_a_new_folder_and_replaced(store):
    remote = Remote(f"{store}/new/run[lr=0.1]", lambda: None)
    assert remote.names() == remote.names("checkpoints") == [] and remote.read("a") is None
    for content in (b"first", b"second"):
        remote.put("checkpoints/best.npz", io.BytesIO(content))
        assert remote.read("checkpoints/best.npz") == content
    assert (remote.names(), remote.names("checkpoints")) == (["checkpoints"], ["best.npz"])


@pytest.mark.parametrize("store", ["webhdfs"], indirect=True)
def test_a_corpus_and_a_mirror_on_hdfs(store, tiny, trained, text_folder, command, tmp_path):
    shutil.copytree(text_folder, tmp_path / "store/text")
    flags = [f"--logdir={trained}", f"--mirror={store}/runs/a", f"--data_root={store}/text"]
    flags += [
        "--continue_learning",
        "--mode=train_eval",
        "--device=cpu",
        "--save_checkpoint_steps=2",
    ]
    command(*flags, "--max_steps=206")
    assert_identical(trained, tmp_path / "store/runs/a")
    moved = trained.rename(tmp_path / "gone")
    assert (
        "Fetching step-00000206.npz"
        in command(tiny, *flags, "--max_steps=206", "--eval_steps=100").err
    )
    for name in ("checkpoints/best.npz", "metrics.jsonl"):
        assert (trained / name).read_bytes().startswith((moved / name).read_bytes())


@pytest.mark.parametrize("store", ["ftp"], indirect=True)
def test_a_mirrors_password_is_not_stored(store, tiny, command, tmp_path, untrained):
    run = [f"--logdir={tmp_path / 'run'}", "--continue_learning=auto"]
    assert "PASSWORD" not in command(tiny, *run, f"--mirror={store}/new/run").err
    assert (tmp_path / "store/new/run/checkpoints/step-00000030.npz").exists()
    assert not [path for path in contents(tmp_path) if b"PASSWORD" in path.read_bytes()]
    assert "Give --mirror again" in command(*run, code=2).err


def test_a_mirror_overwrites_nothing_that_is_not_its_runs(
    tiny, trained, command, tmp_path, untrained
):
    for path in trained.glob("checkpoints/step-*"):
        path.unlink()
    (own := tmp_path / "own").mkdir()
    (own / "metrics.jsonl").write_text("the user's")
    before, run = contents(tmp_path), [tiny, f"--logdir={tmp_path / 'run'}"]
    assert "already holds another run" in command(*run, f"--mirror={trained}", code=2).err
    for place in (own, own / "metrics.jsonl"):
        assert "files that are no run's" in command(*run, f"--mirror={place}", code=2).err
    assert contents(tmp_path) == before
    command(*run, f"--mirror={trained}", "--continue_learning", "--mode=train_eval")
    best = trained / "checkpoints/best.npz"
    assert contents(tmp_path)[best] == before[best]


def test_a_data_nodes_error_is_not_a_files_content(tmp_path):
    files = {"train.txt": "a b\n", "valid.txt": "b a\n"}
    with webhdfs(write(tmp_path / "store", files).parent, unreadable=["valid.txt"]) as url:
        url = url.replace("http://", "webhdfs://") + "/store"
        remote = Remote(url, lambda: None)
        assert remote.read("train.txt") == b"a b\n"
        with pytest.raises(OSError, match="answered 403"):
            remote.read("valid.txt")
        with pytest.raises(OSError, match="answered 403"):
            remote.get("valid.txt", tmp_path / "copy")
        assert not (tmp_path / "copy").exists()
        local = {"data_root": tmp_path / "store/train.txt", "data": {"valid": f"{url}/valid.txt"}}
        for settings in ({"data_root": url}, local):
            with pytest.raises(UserError, match=r"valid\.txt: the server answered 403"):
                prepare(Config(**settings, processed_data_folder=tmp_path / "ids"))
