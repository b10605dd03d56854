"""Files, archives and servers as users bring them."""

import contextlib
import csv
import io
import tarfile
import zipfile
from collections import Counter
from http.server import BaseHTTPRequestHandler

import lm
from lm.data.corpus.prepare import prepare
from lm.tasks.classifier.labelled import LabelledText
from tests.support import serve


def write(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def zipped(files):
    out = io.BytesIO()
    with zipfile.ZipFile(out, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return out.getvalue()


def tarred(files):
    out = io.BytesIO()
    with tarfile.open(fileobj=out, mode="w:gz") as archive:
        for name, content in files.items():
            info = tarfile.TarInfo(name)
            info.size = len(content.encode())
            archive.addfile(info, io.BytesIO(content.encode()))
    return out.getvalue()


TEXT = "".join(f"line {i} of the text\n" for i in range(400)).encode()


def serving(answer):
    """`answer(path, headers)` gives a status, headers, and the body or its parts."""

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            status, headers, body = answer(self.path, self.headers)
            self.send_response(status)
            size = {"Content-Length": len(body)} if isinstance(body, bytes) else {}
            for name, value in (size | headers).items():
                self.send_header(name, str(value))
            self.end_headers()
            with contextlib.suppress(ConnectionError):
                self.wfile.writelines([body] if size else body)

    return serve(Handler)


def prepared(root, **data):
    return prepare(lm.Config(task="classifier", data_root=root, data=data), reader=LabelledText())


def content(corpus, *splits):
    found = Counter()
    for examples in map(corpus.examples, splits or corpus.sizes):
        for ids, label in zip(examples.texts(), examples.labels, strict=True):
            found[corpus.tokenizer.decode(ids[:-1]), corpus.classes[label]] += 1
    return found


def write_table(path, rows, header=("text", "label"), **options):
    with path.open("w", newline="", encoding="utf-8-sig") as out:
        csv.writer(out, **options).writerows([header, *rows])
    return path
