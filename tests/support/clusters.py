"""A real NATS server, and swappers that join it."""

import contextlib
import signal
import socket
import subprocess
import threading
from urllib.parse import urlsplit

from msgspec.structs import replace

from swapper.cluster.node_auth import HEADER, NodeAuth
from swapper.service.callers import Caller
from swapper.system.clock import Clock
from tests.support.servers import Swapper, free_port, wait_until

SECRET = "a-long-shared-secret"


class Nats:
    def __init__(self, folder, *flags, host="127.0.0.1"):
        self.url = f"nats://{host}:{(port := free_port())}"
        self._command = [
            "nats-server",
            "-js",
            "-a",
            host,
            "-p",
            str(port),
            "-sd",
            str(folder),
            *map(str, flags),
        ]
        self.start()

    def start(self):
        self.process = subprocess.Popen(self._command, stderr=subprocess.PIPE, text=True)
        assert any("Server is ready" in line for line in self.process.stderr)

    def close(self):
        self.process.kill()
        self.process.communicate()


class Line(contextlib.AbstractContextManager):
    """A way to a NATS server on loopback that can be cut."""

    def __init__(self, url):
        self._target = ("127.0.0.1", urlsplit(url).port)
        self._listener = socket.create_server(("127.0.0.1", 0))
        self.url = f"nats://127.0.0.1:{self._listener.getsockname()[1]}"
        self._ends, self._is_cut = [], False
        threading.Thread(target=self._accept, daemon=True).start()

    def _accept(self):
        with contextlib.suppress(OSError):
            while near := self._listener.accept()[0]:
                if self._is_cut:
                    near.close()
                    continue
                far = socket.create_connection(self._target)
                self._ends += [near, far]
                for ends in ((near, far), (far, near)):
                    threading.Thread(target=self._pass_on, args=ends, daemon=True).start()

    @staticmethod
    def _pass_on(source, target):
        with contextlib.suppress(OSError):
            while data := source.recv(65536):
                target.sendall(data)

    def cut(self):
        self._is_cut = True
        while self._ends:
            with self._ends.pop() as end, contextlib.suppress(OSError):
                end.shutdown(socket.SHUT_RDWR)

    def mend(self):
        self._is_cut = False

    def __exit__(self, *error):
        self.cut()
        with self._listener, contextlib.suppress(OSError):
            self._listener.shutdown(socket.SHUT_RDWR)


class Cluster:
    def __init__(self, folder, nats):
        self.folder, self.nats, self.nodes = folder, nats, []

    def add(
        self, models, *, host="127.0.0.1", prefix=(), key=None, settings=None, env=None, **config
    ):
        name, address = f"n{len(self.nodes)}", f"{host}:{free_port()}"
        joining = {
            "name": name,
            "nats": self.nats.url,
            "advertise": f"http://{address}",
            "secret": SECRET,
        }
        config = {"models": models, "cluster": joining | (settings or {}), **config}
        args = ["serve", "--config", "swapper.yaml", "--listen", address]
        self.nodes.append(
            Swapper(self.folder / name, config, args=args, key=key, prefix=prefix, env=env)
        )
        self.nodes[-1].name = name
        return self.nodes[-1]

    def start(self, *models_of_each, **config):
        nodes = [self.add(models, **config) for models in models_of_each]
        self.wait_until_all_see(len(nodes))
        return nodes

    def wait_until_all_see(self, count, nodes=None):
        def sees(node):
            status = node.status()
            return (
                status["nats_connected"]
                and sum(n["state"] == "up" for n in status["nodes"]) == count
            )

        wait_until(lambda: all(map(sees, nodes or self.nodes)), f"each node to see {count}")

    def named(self, name):
        return next(node for node in self.nodes if node.name == name)

    def close(self):
        for node in self.nodes:
            node.process.send_signal(signal.SIGCONT)
            node.close()
        self.nats.close()


def signed(request, to, *, model="", secret=SECRET, **changes):
    """The request, with the header by which a node would vouch for it."""
    auth = NodeAuth(secret, "a test", Clock())
    token = replace(auth.token(to, request.url.path, Caller(), model), **changes)
    request.headers[HEADER] = auth.sign(token, request.method, request.url.query, [request.read()])
    return request


def node_of(reply):
    return reply.headers["x-swapper-node"]
