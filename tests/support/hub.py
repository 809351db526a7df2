"""Hugging Face and GitHub's releases on loopback, with the replies that their manuals describe."""

import hashlib
import json
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote

REPOSITORY, COMMIT = "acme/tiny-GGUF", "c" * 40
PIECES = 100


def sha256(data):
    return hashlib.sha256(data).hexdigest()


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        """`files` maps the names in its one repository to their contents."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}/"
        self.commit, self.token = COMMIT, None  # with a token, the repository is gated
        self.history = {}  # the files of each earlier commit
        self.tags = {}  # with their commits
        self.assets, self.wrong = {}, {}  # of the release; and what to send in a file's place
        self.sizes = {}  # to claim in place of the real ones
        self.downloads = []  # the name, the Range header and the credentials of each
        self.before_piece = lambda number: None
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def publish(self, commit, files):
        """A new commit on main, which changes these files."""
        self.history[self.commit] = self.files
        self.files = self.files | files
        self.commit = commit

    def commit_of(self, revision):
        return self.commit if revision == "main" else self.tags.get(revision, revision)

    def files_at(self, commit):
        return self.files if commit == self.commit else self.history.get(commit, {})

    def handle_error(self, request, client_address):
        pass  # a client that was killed


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, content=b"", **headers):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        for name, value in {"content_length": len(data), **headers}.items():
            self.send_header(name.replace("_", "-"), str(value))
        self.end_headers()
        size = len(data) // PIECES + 1
        for number in range(PIECES) if self.command == "GET" else ():
            if self.path.startswith("/storage/"):
                self.server.before_piece(number)
            self.wfile.write(data[number * size : (number + 1) * size])

    def do_HEAD(self):
        self.do_GET()

    def do_GET(self):
        hub, path = self.server, unquote(self.path.partition("?")[0])
        if path.startswith("/storage/"):
            return self.send_file(path.removeprefix("/storage/"))
        if path.startswith("/releases/"):
            return self.answer(200, self.release(path))
        if path == "/api/models":
            return self.answer(200, [{"id": REPOSITORY}])
        if not f"{path.lower()}/".startswith(
            (f"/{REPOSITORY}/".lower(), f"/api/models/{REPOSITORY}/".lower())
        ):
            return self.answer(
                401, {"error": "Invalid username or password."}, x_error_code="RepoNotFound"
            )
        if path.startswith("/api/"):
            return self.answer(200, self.description(path))
        if hub.token and self.headers["authorization"] != f"Bearer {hub.token}":
            return self.answer(401, b"", x_error_code="GatedRepo")
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit = hub.commit_of(revision)
        if name not in hub.files_at(commit):
            return self.answer(404, b"", x_error_code="EntryNotFound")
        data = hub.files_at(commit)[name]
        facts = {"x_linked_etag": f'"{sha256(data)}"', "x_repo_commit": commit}
        elsewhere = f"{hub.url.replace('127.0.0.1', 'localhost')}storage/{name}?commit={commit}"
        return self.answer(302, location=elsewhere, x_linked_size=self.size(name, data), **facts)

    def size(self, name, data):
        return self.server.sizes.get(name, len(data))

    def description(self, path):
        hub = self.server
        if path.endswith("/refs"):
            return {"branches": [{"name": "main", "targetCommit": hub.commit}]}
        named = re.search("/(?:tree|revision)/([^/]+)", path)
        commit = hub.commit_of(named[1] if named else "main")
        files = hub.files_at(commit)
        if "/tree/" in path:
            return [self.tree_entry(name, data) for name, data in files.items()]
        siblings = [{"rfilename": n, "size": self.size(n, data)} for n, data in files.items()]
        return {
            "id": REPOSITORY,
            "sha": commit,
            "gated": bool(hub.token) and "manual",
            "siblings": siblings,
        }

    def tree_entry(self, name, data):
        lfs = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
        return {"type": "file", "path": name, "size": len(data), "oid": "0" * 40, "lfs": lfs}

    def release(self, path):
        assets = {"nightly-tag.txt": b"b100\n"} if path.endswith("/latest") else self.server.assets
        assert path.endswith(("/latest", "/tags/b100"))
        url = f"{self.server.url}storage"
        return {
            "assets": [
                {
                    "name": n,
                    "size": len(d),
                    "digest": f"sha256:{sha256(d)}",
                    "browser_download_url": f"{url}/{n}",
                }
                for n, d in assets.items()
            ]
        }

    def send_file(self, name):
        hub, asked = self.server, self.headers["range"]
        (commit,) = parse_qs(self.path.partition("?")[2]).get("commit", [hub.commit])
        data = {"nightly-tag.txt": b"b100\n", **hub.files_at(commit), **hub.assets, **hub.wrong}[
            name
        ]
        if self.command == "GET":
            hub.downloads.append((name, asked, self.headers["authorization"]))
        if not asked:
            return self.answer(200, data, accept_ranges="bytes")
        start = int(asked.removeprefix("bytes=").partition("-")[0])
        return self.answer(
            206, data[start:], content_range=f"bytes {start}-{len(data) - 1}/{len(data)}"
        )
