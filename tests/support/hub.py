"""Hugging Face and GitHub's releases on loopback, with the replies that their manuals describe."""

import hashlib
import json
import math
import re
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, quote, unquote

REPOSITORY, COMMIT = "acme/tiny-GGUF", "c" * 40
PIECES = 100
PEEK = "bytes=0-32767"  # the range in which swapper reads what a file is
XET_FILE_INFO = "application/vnd.xet-fileinfo+json"
# huggingface_hub tells these apart by the status, the message and the code.
REFUSALS = {
    "bad token": (401, "Invalid credentials in Authorization header"),
    "disabled": (403, "Access to this resource is disabled."),
    "rate limit": (429, "Too many requests"),
}


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def git_hash(data):
    return hashlib.sha1(b"blob %d\0%s" % (len(data), data)).hexdigest()


def is_large_file(name):
    """Whether git holds only a pointer to it, and a storage host its bytes."""
    return not name.endswith((".md", ".json", ".txt", ".gitattributes"))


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
        self.peeks = []  # the names of the files of which only the start was asked for
        self.repository = REPOSITORY
        self.former_names = []  # which redirect to it
        self.refusal = None  # one of REFUSALS
        self.waits = []  # the seconds that each of the next requests for metadata is told to wait
        self.most_without_bounds = math.inf  # the real storage refuses above about 400 GB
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
            if self.path.startswith("/storage/") and self.headers["range"] != PEEK:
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
        if hub.waits:
            return self.answer(429, ratelimit=f'"api";r=0;t={hub.waits.pop(0)}')
        if hub.refusal:
            return self.refuse(*REFUSALS[hub.refusal])
        if path == "/api/models":
            return self.answer(200, [{"id": hub.repository}])
        named = re.match(r"(?:/api/models)?/([^/]+/[^/]+)", path)
        asked = named[1] if named else ""
        if asked.lower() not in map(str.lower, (hub.repository, *hub.former_names)):
            # To a stranger, a missing repository looks like a private one.
            if self.headers["authorization"]:
                return self.refuse(404, "Repository not found", "RepoNotFound")
            return self.refuse(401, "Invalid username or password.")
        if asked != hub.repository:
            return self.answer(307, location=self.path.replace(asked, hub.repository, 1))
        if path.startswith("/api/"):
            return self.answer(200, self.description(path))
        return self.resolve(path)

    def refuse(self, status, message, code=None):
        headers = {"x_error_message": message} | ({"x_error_code": code} if code else {})
        self.answer(status, {"error": message}, content_type="application/json", **headers)

    def resolve(self, path):
        hub, given = self.server, self.headers["authorization"]
        if hub.token and given != f"Bearer {hub.token}":
            return self.refuse(403 if given else 401, "Access is restricted.", "GatedRepo")
        revision, _, name = path.partition("/resolve/")[2].partition("/")
        commit = hub.commit_of(revision)
        if name not in hub.files_at(commit):
            return self.refuse(404, "Entry not found", "EntryNotFound")
        data = hub.files_at(commit)[name]
        if not is_large_file(name):
            return self.answer(200, data, etag=f'"{git_hash(data)}"', x_repo_commit=commit)
        facts = {
            "x_linked_etag": f'"{sha256(data)}"',
            "x_linked_size": self.size(name, data),
            "x_repo_commit": commit,
        }
        if XET_FILE_INFO in self.headers.get("accept", ""):
            return self.answer(200, {}, content_type=XET_FILE_INFO, **facts)
        storage = f"{hub.url.replace('127.0.0.1', 'localhost')}storage"
        return self.answer(302, location=f"{storage}/{quote(name)}?commit={commit}", **facts)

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
        siblings = [self.sibling(name, data) for name, data in sorted(files.items())]
        return {
            "id": hub.repository,
            "sha": commit,
            "gated": bool(hub.token) and "manual",
            "siblings": siblings,
        }

    def sibling(self, name, data):
        entry = {"rfilename": name}
        if "blobs=true" in self.path.lower():
            entry |= {"size": self.size(name, data), "blobId": git_hash(data)}
            if is_large_file(name):
                entry["lfs"] = {"sha256": sha256(data), "size": entry["size"], "pointerSize": 130}
        return entry

    def tree_entry(self, name, data):
        entry = {"type": "file", "path": name, "size": len(data), "oid": git_hash(data)}
        if is_large_file(name):
            entry["lfs"] = {"oid": sha256(data), "size": len(data), "pointerSize": 130}
        return entry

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
        files = {"nightly-tag.txt": b"b100\n", **hub.files_at(commit), **hub.assets, **hub.wrong}
        data = files[name]
        if asked == PEEK:
            hub.peeks.append(name)
        elif self.command == "GET":
            hub.downloads.append((name, asked, self.headers["authorization"]))
        first, _, last = (asked or "").removeprefix("bytes=").partition("-")
        if not last and self.command == "GET" and len(data) > hub.most_without_bounds:
            return self.answer(400)
        if not asked:
            return self.answer(200, data, accept_ranges="bytes")
        start = int(first)
        if start >= len(data):
            return self.answer(416, content_range=f"bytes */{len(data)}")
        piece = data[start : int(last or len(data)) + 1]
        span = f"bytes {start}-{start + len(piece) - 1}/{len(data)}"
        return self.answer(206, piece, content_range=span)
