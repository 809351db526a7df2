"""Starting swapper as a fork of a process that has done its imports.

Those take longer than a typical test does. The fork runs the same `__main__` as the command.
"""

import contextlib
import functools
import json
import os
import signal
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

# What a fork can't change: Python reads these variables as it starts.
_READ_AT_START = ("PYTHON", "LANG", "LC_")
_surroundings = set()
_asking = threading.Lock()


def allow(prefix=(), pythonpath=None):
    """From now on, commands with this prefix and this PYTHONPATH are forks.

    Each pair gets a server of its own, so only one that many tests use is worth it. A
    sitecustomize on that path runs in the server, and must read its variables later.
    """
    _surroundings.add((tuple(prefix), pythonpath))


def is_allowed(prefix, env):
    is_same_python = _settings_of_python(env) == _settings_of_python(os.environ)
    return is_same_python and (tuple(prefix), env.get("PYTHONPATH")) in _surroundings


def _settings_of_python(env):
    names = (name for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH")
    return {name: env[name] for name in names}


@functools.cache
def _server(prefix, pythonpath):
    """The socket on which it takes requests, and its process."""
    env = os.environ | {"PYTHONPATH": pythonpath}
    command = [*prefix, sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(command, env=env, stdin=theirs, stdout=subprocess.DEVNULL)
    return ours, process


class Forked:
    """As much of `subprocess.Popen` as the tests use. All of its streams are pipes."""

    def __init__(self, args, env, folder, prefix=(), *, joins_output=True):
        self.args = args
        self.returncode = None
        input_end, self.stdin = _pipe()
        self.stdout, output_end = _pipe()
        self.stderr, error_end = (None, output_end) if joins_output else _pipe()
        channel, channel_end = socket.socketpair()
        with _asking, channel_end, input_end, output_end, error_end:
            requests, _ = _server(tuple(prefix), env.get("PYTHONPATH", ""))
            ends = [end.fileno() for end in (channel_end, input_end, output_end, error_end)]
            socket.send_fds(requests, [b"!"], ends)
        command = {"args": args, "env": env, "folder": folder}
        with channel:
            channel.sendall(json.dumps(command, default=os.fspath).encode() + b"\n")
            answers = channel.makefile()
        self.pid = int(answers.readline())
        self._waiter = threading.Thread(target=self._await_exit, args=[answers], daemon=True)
        self._waiter.start()

    def _await_exit(self, answers):
        with answers:
            self.returncode = int(answers.readline())

    def poll(self):
        return self.returncode

    def wait(self, timeout=None):
        self._waiter.join(timeout)
        if self.returncode is None:
            raise subprocess.TimeoutExpired(self.args, timeout)
        return self.returncode

    def send_signal(self, number):
        if self.returncode is None:
            with contextlib.suppress(ProcessLookupError):
                os.kill(self.pid, number)

    def terminate(self):
        self.send_signal(signal.SIGTERM)

    def kill(self):
        self.send_signal(signal.SIGKILL)


def run(args, env, folder, prefix, typed, timeout):
    """As `subprocess.run`, with both outputs captured as text."""
    process = Forked(args, env, folder, prefix, joins_output=False)
    pool = ThreadPoolExecutor()
    outputs = [pool.submit(_read_all, stream) for stream in (process.stdout, process.stderr)]
    try:
        with contextlib.suppress(BrokenPipeError), process.stdin:
            process.stdin.write(typed)
        code = process.wait(timeout)
        stdout, stderr = (output.result(timeout) for output in outputs)
    finally:
        process.kill()
        pool.shutdown(wait=False)
    return subprocess.CompletedProcess(args, code, stdout, stderr)


def _pipe():
    reader, writer = os.pipe()
    return os.fdopen(reader), os.fdopen(writer, "w")


def _read_all(stream):
    with stream:
        return stream.read()
