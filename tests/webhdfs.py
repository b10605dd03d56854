"""A name node and a data node in one server, after Hadoop's WebHDFS REST API and its FileSystem
specification. It keeps its files in a folder."""

import json
import shutil
from http.server import BaseHTTPRequestHandler
from urllib.parse import parse_qsl, unquote, urlsplit

from tests.support import serve

METHODS = {
    **dict.fromkeys(["GETFILESTATUS", "LISTSTATUS", "OPEN"], "GET"),
    **dict.fromkeys(["CREATE", "MKDIRS", "RENAME"], "PUT"),
    "APPEND": "POST",
    "DELETE": "DELETE",
}


def status_of(path, suffix):
    facts = path.stat()
    return {
        "pathSuffix": suffix,
        "type": "FILE" if path.is_file() else "DIRECTORY",
        "length": facts.st_size * path.is_file(),
        "modificationTime": facts.st_mtime_ns // 10**6,
    }


def webhdfs(root, unreadable=()):
    """The data node fails on the files whose names are in `unreadable`."""

    def local(name):
        return root / name.lstrip("/")

    def refusal(code, exception, path):
        return code, {
            "RemoteException": {"exception": exception, "message": f"{exception}: {path}"}
        }

    def rename(path, target):
        """It answers false, and does not fail, if the target is a file or has no folder."""
        target = target / path.name if target.is_dir() else target
        if allowed := path.exists() and not target.exists() and target.parent.is_dir():
            path.rename(target)
        return 200, {"boolean": allowed}

    def answer(op, path, query, body):
        if op in ("GETFILESTATUS", "LISTSTATUS", "OPEN", "APPEND") and not path.exists():
            return refusal(404, "FileNotFoundException", path.name)
        if op in ("OPEN", "CREATE", "APPEND") and "datanode" not in query:
            return 307, b""
        match op:
            case "GETFILESTATUS":
                return 200, {"FileStatus": status_of(path, "")}
            case "LISTSTATUS":
                found = (
                    [status_of(x, x.name) for x in path.iterdir()]
                    if path.is_dir()
                    else [status_of(path, "")]
                )
                return 200, {"FileStatuses": {"FileStatus": found}}
            case "OPEN" if path.name in unreadable:
                return refusal(403, "BlockMissingException", path.name)
            case "OPEN":
                start = int(query.get("offset", 0))
                return 200, path.read_bytes()[start:][: int(query.get("length", 2**62))]
            case "CREATE" if path.exists() and query.get("overwrite") != "true":
                return refusal(403, "FileAlreadyExistsException", path.name)
            case "CREATE" | "APPEND":
                path.parent.mkdir(parents=True, exist_ok=True)
                with path.open("wb" if op == "CREATE" else "ab") as file:
                    file.write(body)
                return 201 if op == "CREATE" else 200, b""
            case "MKDIRS":
                path.mkdir(parents=True, exist_ok=True)
                return 200, {"boolean": True}
            case "RENAME":
                return rename(path, local(query["destination"]))
            case "DELETE":
                if found := path.exists():
                    shutil.rmtree(path) if path.is_dir() else path.unlink()
                return 200, {"boolean": found}

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            url = urlsplit(self.path)
            query, path = (
                dict(parse_qsl(url.query)),
                local(unquote(url.path).removeprefix("/webhdfs/v1")),
            )
            body = self.rfile.read(int(self.headers.get("Content-Length", 0)))
            if METHODS.get(query.get("op")) == self.command:
                code, content = answer(query["op"], path, query, body)
            else:
                code, content = refusal(400, "IllegalArgumentException", query.get("op"))
            content = content if isinstance(content, bytes) else json.dumps(content).encode()
            self.send_response(code)
            if code == 307:
                self.send_header(
                    "Location", f"http://{self.headers['Host']}{self.path}&datanode=true"
                )
            self.send_header("Content-Length", str(len(content)))
            self.end_headers()
            self.wfile.write(content)

        do_PUT = do_POST = do_DELETE = do_GET

    return serve(Handler)
