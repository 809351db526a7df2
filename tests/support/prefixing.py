"""A reverse proxy that serves swapper under a path prefix, as nginx would."""

import contextlib
import socket
import socketserver
import threading

import httpx


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            sink.sendall(data)
        sink.shutdown(socket.SHUT_WR)


@contextlib.contextmanager
def prefixing_proxy(url, prefix):
    class Handler(socketserver.BaseRequestHandler):
        def handle(self):
            line, _, rest = self.request.recv(65536).partition(b"\r\n")
            if f" {prefix}/".encode() not in line:
                return
            line = line.replace(prefix.encode(), b"", 1)
            with socket.create_connection(("127.0.0.1", httpx.URL(url).port)) as server:
                # One request a connection, so that each has its prefix taken off.
                server.sendall(line + b"\r\n" + rest.replace(b"keep-alive", b"close", 1))
                threading.Thread(target=_pump, args=(self.request, server), daemon=True).start()
                _pump(server, self.request)

    with socketserver.ThreadingTCPServer(("127.0.0.1", 0), Handler) as proxy:
        proxy.daemon_threads, proxy.block_on_close = True, False
        threading.Thread(target=proxy.serve_forever, daemon=True).start()
        try:
            yield f"http://127.0.0.1:{proxy.server_address[1]}{prefix}"
        finally:
            proxy.shutdown()
