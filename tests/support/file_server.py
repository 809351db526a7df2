"""A server of files like GitHub's and Hugging Face's, with the refusals that those give."""

import re
import ssl
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

LARGEST_REPLY = 400 * 10**9  # Hugging Face answers 400 to a request for more


class FileServer(ThreadingHTTPServer):
    """`files` has the content at each path. A number stands for a huge file of that size."""

    def __init__(self, certificate_and_key=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        if certificate_and_key:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(*certificate_and_key)
            self.socket = context.wrap_socket(self.socket, server_side=True)
            self.url = self.url.replace("http", "https")
        self.files = {}
        self.moved = {}  # paths that lead to another
        self.refusals = []  # a status and headers for each of the next requests; None lets it pass
        self.takes_ranges = True
        self.requests = []  # the path and the Range header of each
        threading.Thread(target=self.serve_forever, args=[0.01], daemon=True).start()

    def __exit__(self, *error):
        self.shutdown()
        super().__exit__(*error)

    def handle_error(self, request, client_address):
        pass  # a client that has left


class _Handler(BaseHTTPRequestHandler):
    def log_message(self, *args):
        pass

    def answer(self, status, headers, content=b""):
        self.send_response_only(status)
        for name, value in {"content-length": len(content), **headers}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(content)

    def do_GET(self):
        server = self.server
        path = self.path.partition("?")[0]
        server.requests.append((path, self.headers["range"]))
        refusal = server.refusals.pop(0) if server.refusals else None
        if refusal:
            self.answer(*refusal)
        elif path in server.moved:
            self.answer(302, {"location": server.moved[path]})
        elif path in server.files:
            self.send_file(server.files[path])
        else:
            self.answer(404, {})

    def send_file(self, content):
        is_huge = isinstance(content, int)
        size = content if is_huge else len(content)
        asked = re.fullmatch(r"bytes=(\d+)-(\d*)", self.headers["range"] or "")
        status = 200
        start = 0
        end = size
        headers = {}
        if asked and self.server.takes_ranges:
            status = 206
            start = int(asked[1])
            end = min(int(asked[2] or size) + 1, size)
            headers["content-range"] = f"bytes {start}-{end - 1}/{size}"
        headers["content-length"] = end - start
        if end - start > LARGEST_REPLY:
            self.answer(400, {})
        else:
            self.answer(status, headers, bytes(1000) if is_huge else content[start:end])
