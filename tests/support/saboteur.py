"""`saboteur.py PLAN COMMAND...` runs a llama-server behind itself, and spoils its restores.

Each restore takes one word from the file PLAN: `die`, `hang`, or a status to answer with.
"""

import contextlib
import os
import re
import socket
import subprocess
import sys
import threading
from pathlib import Path

plan, command = Path(sys.argv[1]), sys.argv[2:]
port_at = command.index("--port") + 1
listener = socket.create_server(("127.0.0.1", int(command[port_at])))
with socket.create_server(("127.0.0.1", 0)) as spare:
    inner = spare.getsockname()
command[port_at] = str(inner[1])
server = subprocess.Popen(command)
folder = Path(command[command.index("--slot-save-path") + 1])


def failure_for(request):
    """swapper's own trial of a new server has no description beside it, and is left alone."""
    named = re.search(rb'action=restore.*"filename":"(\w+)', request, re.DOTALL)
    words = plan.read_text().split()
    if named and words and (folder / f"{named[1].decode()}.json").exists():
        plan.write_text("\n".join(words[1:]))
        return words[0]
    return None


def pass_on(source, target):
    with contextlib.suppress(OSError):
        while data := source.recv(65536):
            target.sendall(data)
        target.shutdown(socket.SHUT_WR)


def serve(client):
    with client, contextlib.suppress(OSError):
        request = client.recv(65536)
        while b"action=restore" in request and not request.endswith(b"}"):
            request += client.recv(65536)
        failure = failure_for(request)
        if failure == "die":
            server.kill()
            os._exit(3)
        if failure == "hang":
            threading.Event().wait()
        if failure:
            client.sendall(b"HTTP/1.1 %s No\r\nContent-Length: 0\r\n\r\n" % failure.encode())
            return
        with socket.create_connection(inner) as upstream:
            upstream.sendall(request)
            threading.Thread(target=pass_on, args=(client, upstream), daemon=True).start()
            pass_on(upstream, client)


while True:
    threading.Thread(target=serve, args=listener.accept()[:1], daemon=True).start()
