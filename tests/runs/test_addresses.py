"""No password or signature in an address is printed or stored."""

import base64
import re
import shutil

import pytest

import lm
from lm.data.corpus.prepare import prepare
from lm.util import urls
from tests.files import TEXT, serving
from tests.support import free_port


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("https://ann:s3cret@host/a.txt", "https://ann:***@host/a.txt"),
        ("s3://KEY:s3/cr@et@bucket/a", "s3://KEY:***@bucket/a"),
        ("https://s3cret@host:8443/a@b", "https://***@host:8443/a@b"),
        (
            "Cannot read http://h/a?id=7&X-Amz-Signature=s3cret: 403",
            "Cannot read http://h/a?id=7&X-Amz-Signature=***: 403",
        ),
        ("with url: /a?sv=2024&sig=s3cret%3D (Caused by", "with url: /a?sv=***&sig=*** (Caused by"),
        ('{"http://h/a?0123456789abcdef": 1}', '{"http://h/a?***": 1}'),
        ("ftp://me@example.com:s3cret@host/a", "ftp://me@example.com:***@host/a"),
        ("https://me@example.com:s3cret@host:8443/a", "https://***@example.com:***@host:8443/a"),
        ("at sftp://Ann O'Lee:my s3@cret@host/a now", "at sftp://Ann O'Lee:***@host/a now"),
        ("smb://OFFICE/ann:s3?cr#et@host/a", "smb://OFFICE/ann:***@host/a"),
        ("abfs://box/a.txt?sig=s3cret", "abfs://box/a.txt?sig=***"),
        (
            "Port could not be cast to integer value as 's3'",
            "Port could not be cast to integer value as ***",
        ),
        ("Cannot read ftp://host:21: ask ann@host", None),
        ("s3://bucket/10:30@v2/a.txt", None),
        ("webhdfs://ann@host:9870/a/part-?.txt", None),
        ("Is it 3/4? x=1, ann@host", None),
    ],
)
def test_masking(text, expected):
    assert urls.redact(text) == urls.redact(urls.redact(text)) == (expected or text)


@pytest.mark.parametrize(
    "glob",
    [
        "file:///a/train-?????-of-01024.txt",
        "file:///a/part?lang=en.txt",
        "s3://bucket/train-?????-of-01024.txt",
        "gs://bucket/day-?/lang=en/*.txt",
    ],
)
def test_a_glob_is_no_secret(glob):
    assert urls.redact(glob) == urls.identity(glob) == glob and not urls.is_masked(glob)


def test_a_glob_that_was_stored_masked_still_names_its_prepared_corpus():
    assert urls.is_masked("s3://b/train-?***")
    assert urls.identity("s3://b/train-?***") == "s3://b/train-"


def test_an_unknown_part_of_a_query_is_hidden_and_still_tells_files_apart():
    first, again, other = (f"http://h/get?doc={x}&token={y}" for x, y in ["ax", "ay", "bx"])
    assert re.fullmatch(r"http://h/get\?doc=\*{3}\w{6}&token=\*{3}", urls.redact(first))
    assert urls.identity(first) == urls.identity(again) == urls.identity(urls.redact(first))
    assert urls.identity(first) != urls.identity(other)


def test_a_signed_link_is_stored_nowhere_and_may_expire(command, tmp_path, monkeypatch, untrained):
    monkeypatch.chdir(tmp_path)  # Or the logs keep this checkout's diff.
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    valid, login = {"FIRSTSIGNATURE"}, f"Basic {base64.b64encode(b'ann:PASSWORD').decode()}"

    def answer(path, headers):
        allowed = path.rpartition("=")[2] in valid and headers["Authorization"] == login
        return (200, {}, TEXT) if allowed else (403, {}, b"")

    with serving(answer) as url:
        link = f"{url.replace('//', '//ann:PASSWORD@')}/a.txt?Expires=1&Signature="
        source = (
            f"import lm\nconfig = lm.Config(data_root='{link}FIRSTSIGNATURE', bptt=4, max_steps=2)"
        )
        (file := tmp_path / "config.py").write_text(source)
        monkeypatch.setattr("sys.argv", ["run.py", f"--data_root={link}FIRSTSIGNATURE"])
        home, small = (
            tmp_path / "out",
            ["--model.layers=4", "--model.embedding_size=4", "--device=cpu"],
        )
        run = [f"--logdir={home / 'run'}", f"--mirror={home / 'copy'}", "--enable_logs", *small]
        run += [f"--processed_data_folder={home / 'ids'}", "--continue_learning=auto"]
        done = [command(f"--config_file={file}", *run, *more) for more in (["--print_config"], [])]
        valid = {"SECONDSIGNATURE"}
        # By the run's own settings, by the link that has expired, and by one that is signed anew.
        for step, more in enumerate(
            [[], [f"--config_file={file}"], [f"--data_root={link}SECONDSIGNATURE"]], 3
        ):
            done.append(command(*run, *more, f"--max_steps={step}"))
            assert done[-1].result["step"] == step and "Preparing" not in done[-1].err
        for path in (x for x in home.rglob("*") if x.is_file()):
            assert b"SIGNATURE" not in path.read_bytes() and b"PASSWORD" not in path.read_bytes(), (
                path
            )
        shutil.rmtree(home / "ids")
        done.append(command(*run, code=2))
        assert "is not stored. Give it again" in done[-1].err
        done.append(command(*run, f"--config_file={file}", code=2))
    said = "".join(each.out + each.err for each in done)
    assert "403" in said and "SIGNATURE" not in said and "PASSWORD" not in said


def test_an_error_in_python_has_no_secret(monkeypatch):
    monkeypatch.setattr(lm.data.corpus.web, "RETRY", 0)
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    with pytest.raises(lm.UserError, match=r"token=\*\*\*") as error:
        prepare(lm.Config(data_root=f"http://127.0.0.1:{free_port()}/a.txt?token=SECRET"))
    assert "SECRET" not in str(error.value)
