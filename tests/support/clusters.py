"""A real NATS server, and swappers that join it."""

import signal
import subprocess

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


def node_of(reply):
    return reply.headers["x-swapper-node"]
