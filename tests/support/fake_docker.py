"""A stand-in for `docker run`, `stop` and `kill`, as Docker's reference describes them.

The server is no child of the client, gets only the variables of `-e`, outlives a client that is
killed, and keeps its name until it has ended. Mounts are imitated by rewriting paths.
`make test-podman` holds the same tests to a real container engine.
"""

import argparse
import contextlib
import fcntl
import os
import signal
import subprocess
import sys
from pathlib import Path

STATE = Path(os.environ["FAKE_DOCKER_STATE"])
parser = argparse.ArgumentParser()
for repeated in ("-v", "-e"):
    parser.add_argument(repeated, action="append", default=[])
for single in ("--name", "-p", "--user"):
    parser.add_argument(single, default="")
parser.add_argument("--rm", action="store_true")
parser.add_argument("image")
parser.add_argument("args", nargs=argparse.REMAINDER)


def send(name, number):
    with contextlib.suppress(ProcessLookupError, ValueError):
        os.kill(int((STATE / name).read_text()), number)


def wait_for(name):
    with (STATE / name).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def run(options):
    def on_host(text):
        for source, target, *_ in (volume.split(":") for volume in options.v):
            if text.startswith(target):
                return source + text.removeprefix(target)
        return text

    name = options.name or f"unnamed{os.getpid()}"
    lock = (STATE / name).open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f'Conflict. The container name "/{name}" is already in use')
    pairs = (entry.partition("=") for entry in options.e)
    env = {key: on_host(value if has else os.environ.get(key, "")) for key, has, value in pairs}
    program = STATE / options.image.rpartition(":")[2]
    argv = [program.resolve(), "--port", options.p.split(":")[-2], *map(on_host, options.args)]
    if (pid := os.fork()) == 0:
        server = subprocess.Popen(argv, env=env, pass_fds=[lock.fileno()], start_new_session=True)
        (STATE / name).write_text(str(server.pid))
        os._exit(0)
    os.waitpid(pid, 0)
    lock.close()
    signal.signal(signal.SIGTERM, lambda number, _: send(name, number))
    wait_for(name)


if sys.argv[1] == "run":
    run(parser.parse_args(sys.argv[2:]))
else:
    send(sys.argv[-1], signal.SIGKILL if sys.argv[1] == "kill" else signal.SIGTERM)
    wait_for(sys.argv[-1])
