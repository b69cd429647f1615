"""A stand-in for the Hugging Face Hub's read API, after its docs and its client's source.

`python -m tests.support.hub FOLDER PORT` serves the repositories that `Hub.publish` has written.
"""

import hashlib
import json
import re
import socket
import subprocess
import sys
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import parse_qs, unquote, urlsplit

import yaml

from tests.support import CHECKOUT

TOKEN = "hf_" + "stAndIn0" * 4 + "ab"
_LARGE = (".safetensors", ".bin", ".h5", ".onnx", ".parquet")
_API = (
    r"/api/(model|dataset)s/(.+?)(?:/(revision|tree|paths-info|auth-check)(?:/([^/]+))?(?:/(.*))?)?"
)
_FILE = r"/(?:(dataset)s/)?(.+?)/resolve/([^/]+)/(.+)"


class Hub:
    def __init__(self, folder):
        self.folder = folder
        folder.mkdir(parents=True, exist_ok=True)
        with socket.create_server(("127.0.0.1", 0)) as free:
            self.port = free.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def publish(self, name, files, kind="model", branch="main", access="public"):
        """`access` is public, gated or private. Returns the new commit."""
        files = {
            path: text.encode() if isinstance(text, str) else text for path, text in files.items()
        }
        commit = hashlib.sha1(b"".join([name.encode(), *files.values()])).hexdigest()
        repository = self.folder / kind / name
        for path, content in files.items():
            (repository / commit / path).parent.mkdir(parents=True, exist_ok=True)
            (repository / commit / path).write_bytes(content)
        (repository / f"{branch}.ref").write_text(commit)
        (repository / "access").write_text(access)
        return commit

    @contextmanager
    def serving(self, prefix=(), name="requests"):
        """`prefix` starts it on another host, whose own loopback then has it."""
        (self.folder / name).touch()
        command = [*prefix, sys.executable, "-m", __name__, self.folder, str(self.port), name]
        pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
        with subprocess.Popen(command, cwd=CHECKOUT, **pipes) as server:
            assert server.stdout.readline()
            yield self

    def downloads(self, name="requests"):
        """The names of the files that it has sent."""
        return re.findall(r"(?m)^GET .*/resolve/[^/]+/(.+)", (self.folder / name).read_text())


class _Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        with open(self.server.log, "a") as log:
            print(self.command, self.path, file=log)
        path = urlsplit(self.path).path
        if found := re.fullmatch(_FILE, path):
            (kind, name, revision, inner), action = found.groups(), "resolve"
        elif found := re.fullmatch(_API, path):
            kind, name, action, revision, inner = found.groups()
        else:
            return self._reply(200 if path in ("/api/models", "/api/datasets") else 404, b"[]")
        repository, revision = (
            self.server.folder / (kind or "model") / name,
            unquote(revision or "main"),
        )
        access = (repository / "access").read_text() if (repository / "access").exists() else None
        has_token = self.headers.get("Authorization") == f"Bearer {TOKEN}"
        if access is None or (access == "private" and not has_token):
            return self._refuse(401, "RepoNotFound")
        if access == "gated" and not has_token and action in ("resolve", "auth-check"):
            return self._refuse(401, "GatedRepo")
        reference = repository / f"{revision}.ref"
        folder = repository / (reference.read_text() if reference.exists() else revision)
        if not folder.is_dir():
            return self._refuse(404, "RevisionNotFound")
        if action == "resolve":
            return self._send_file(folder, unquote(inner))
        if action in ("tree", "paths-info"):
            return self._list(folder, unquote(inner or ""), action)
        return self._describe(name, folder, access)

    do_HEAD = do_POST = do_GET

    def _send_file(self, folder, name):
        headers = {"X-Repo-Commit": folder.name}
        if not (folder / name).is_file():
            return self._refuse(404, "EntryNotFound", headers)
        entry, content = _entry(folder, folder / name), (folder / name).read_bytes()
        headers["ETag"] = f'"{entry.get("lfs", entry)["oid"]}"'
        if wanted := re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers.get("Range", "")):
            return self._reply(
                206, content[int(wanted[1]) : int(wanted[2] or len(content)) + 1], headers
            )
        return self._reply(200, content, headers)

    def _list(self, folder, inner, action):
        if action == "paths-info":
            body = self.rfile.read(int(self.headers["Content-Length"])).decode()
            paths = [folder / path for path in parse_qs(body).get("paths", ())]
        elif not (folder / inner).is_dir():
            return self._refuse(404, "EntryNotFound")
        else:
            paths = (folder / inner).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        entries = [_entry(folder, path) for path in sorted(paths) if path.exists()]
        return self._reply(200, json.dumps(entries).encode())

    def _describe(self, name, folder, access):
        entries = (_entry(folder, path) for path in sorted(folder.rglob("*")) if path.is_file())
        siblings = [
            {"rfilename": each["path"], "size": each["size"], "blobId": each["oid"]}
            | ({"lfs": each["lfs"] | {"sha256": each["lfs"]["oid"]}} if "lfs" in each else {})
            for each in entries
        ]
        readme = (folder / "README.md").read_text() if (folder / "README.md").exists() else ""
        card = yaml.safe_load(readme.split("---")[1]) if readme.startswith("---") else None
        info = {"id": name, "sha": folder.name, "siblings": siblings, "cardData": card}
        info |= {"gated": access == "gated" and "auto", "private": access == "private"}
        return self._reply(200, json.dumps(info).encode())

    def _refuse(self, status, code, headers=None):
        return self._reply(status, b"{}", {"X-Error-Code": code, **(headers or {})})

    def _reply(self, status, body, headers=None):
        self.send_response(status)
        for key, value in {"Content-Length": len(body), **(headers or {})}.items():
            self.send_header(key, str(value))
        self.end_headers()
        self.wfile.write(b"" if self.command == "HEAD" else body)

    def log_message(self, *arguments):
        pass


def _entry(folder, path):
    name = path.relative_to(folder).as_posix()
    if path.is_dir():
        return {"type": "directory", "path": name, "oid": "0" * 40}
    content = path.read_bytes()
    oid = hashlib.sha1(b"blob %d\0%s" % (len(content), content)).hexdigest()
    large = {"oid": hashlib.sha256(content).hexdigest(), "size": len(content), "pointerSize": 134}
    entry = {"type": "file", "path": name, "oid": oid, "size": len(content)}
    return entry | ({"lfs": large} if name.endswith(_LARGE) else {})


if __name__ == "__main__":
    import threading

    server = ThreadingHTTPServer(("127.0.0.1", int(sys.argv[2])), _Handler)
    server.folder, server.log = Path(sys.argv[1]), Path(sys.argv[1], sys.argv[3])
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print("ready", flush=True)
    sys.stdin.read()
