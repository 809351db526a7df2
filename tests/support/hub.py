"""A model hub on loopback, with one repository, which sends a file as it is told to."""

import hashlib
import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

REPOSITORY, COMMIT = "acme/tiny-GGUF", "c" * 40
PIECES = 100


class Hub(ThreadingHTTPServer):
    def __init__(self, files):
        """`files` maps names to their contents."""
        super().__init__(("127.0.0.1", 0), _Handler)
        self.files, self.url = files, f"http://127.0.0.1:{self.server_port}/"
        self.before_piece = lambda number: None
        threading.Thread(target=self.serve_forever, daemon=True).start()

    def handle_error(self, request, client_address):
        pass  # a client that was killed


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def content(self):
        if self.path.endswith("/refs"):
            return json.dumps({"branches": [{"name": "main", "targetCommit": COMMIT}]}).encode()
        if "/tree/" in self.path:
            oids = {
                name: hashlib.sha256(data).hexdigest() for name, data in self.server.files.items()
            }
            tree = [{"type": "file", "path": n, "lfs": {"oid": oid}} for n, oid in oids.items()]
            return json.dumps(tree).encode()
        return self.server.files.get(self.path.partition(f"/resolve/{COMMIT}/")[2])

    def do_HEAD(self):
        content = self.content()
        self.send_response(404 if content is None else 200)
        self.send_header("content-length", str(len(content or b"")))
        self.end_headers()
        return content or b""

    def do_GET(self):
        content = self.do_HEAD()
        size = len(content) // PIECES + 1
        for number in range(PIECES):
            if "/resolve/" in self.path:
                self.server.before_piece(number)
            self.wfile.write(content[number * size : (number + 1) * size])
