"""A SOCKS5 proxy on loopback (RFC 1928). It leads every connection to one server there."""

import contextlib
import select
import socket
import socketserver
import threading


class Socks(socketserver.ThreadingTCPServer):
    daemon_threads = True

    def __init__(self, target_port):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.address, self.target_port = f"127.0.0.1:{self.server_address[1]}", target_port
        self.connections, self.hangs_up = 0, False
        threading.Thread(target=self.serve_forever, args=[0.05], daemon=True).start()

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


class _Handler(socketserver.BaseRequestHandler):
    def read(self, size):
        return self.request.recv(size, socket.MSG_WAITALL)

    def handle(self):
        self.read(self.read(2)[1])  # the ways to sign in
        if self.server.hangs_up:
            return
        self.request.sendall(b"\x05\x00")
        is_name = self.read(4)[3] == 3
        self.read((self.read(1)[0] if is_name else 4) + 2)  # the host and its port
        self.server.connections += 1
        with socket.create_connection(("127.0.0.1", self.server.target_port)) as target:
            self.request.sendall(b"\x05\x00\x00\x01" + bytes(6))
            other_end = {self.request: target, target: self.request}
            with contextlib.suppress(OSError):
                while True:
                    ready = select.select(list(other_end), [], [])[0][0]
                    if not (data := ready.recv(65536)):
                        return
                    other_end[ready].sendall(data)
