"""As much of `http.server` as the fake server uses. Importing that takes half of its start."""

import socketserver
import time


class Handler(socketserver.StreamRequestHandler):
    """It serves a connection with its `do_METHOD`s. The names in `headers` are in lower case."""

    disable_nagle_algorithm = True

    def handle(self):
        self.close_connection = False
        while not self.close_connection and (line := self.read_line()):
            self.command, self.path, _ = line.split()
            fields = (field.partition(":") for field in iter(self.read_line, ""))
            self.headers = {name.lower(): value.strip() for name, _, value in fields}
            self.close_connection = self.headers.get("connection", "").lower() == "close"
            getattr(self, f"do_{self.command}", self.refuse_method)()

    def read_line(self):
        return self.rfile.readline().decode("latin-1").rstrip("\r\n")

    def send_head(self, status, headers):
        date = time.strftime("%a, %d %b %Y %H:%M:%S GMT", time.gmtime())
        headers = {"Server": "fake", "Date": date, **headers}
        fields = "".join(f"{name}: {value}\r\n" for name, value in headers.items())
        self.wfile.write(f"HTTP/1.1 {status} Fake\r\n{fields}\r\n".encode())

    def refuse_method(self):
        self.close_connection = True
        self.send_head(501, {"Connection": "close", "Content-Length": 0})


class Server(socketserver.ThreadingTCPServer):
    allow_reuse_address = True
    daemon_threads = True
    request_queue_size = 4096

    def handle_error(self, request, client_address):
        pass  # a client that has left
