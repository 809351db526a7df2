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
_CHECKOUT = str(Path(__file__).parents[2])
_surroundings = set()
_patches = set()
_asking = threading.Lock()


class Limits(list):
    """A prefix that limits a command's resources. A fork sets the same limits itself."""

    def __init__(self, *, descriptors=None, data_kib=None, cpu_seconds=None):
        import resource  # which Windows lacks

        self.by_kind = []
        script = []
        for amount, flag, kind, unit in (
            (descriptors, "-n", resource.RLIMIT_NOFILE, 1),
            (data_kib, "-d", resource.RLIMIT_DATA, 1024),
            (cpu_seconds, "-t", resource.RLIMIT_CPU, 1),
        ):
            if amount is not None:
                self.by_kind.append((kind, amount * unit))
                script.append(f"ulimit {flag} {amount}")
        super().__init__(["sh", "-c", " && ".join([*script, 'exec "$@"']), "sh"])


def allow(prefix=(), pythonpath=None):
    """From now on, commands with this prefix and this PYTHONPATH are forks.

    Each pair gets a server of its own, so only one that many tests use is worth it.
    """
    if hasattr(os, "fork"):
        _surroundings.add((tuple(prefix), pythonpath))


def allow_patches(folder):
    """From now on, this folder on PYTHONPATH needs no new interpreter and no server of its own.

    A fork runs the folder's sitecustomize after swapper's imports, so it must work that late.
    """
    _patches.add(str(folder))


def is_allowed(prefix, env):
    is_same_python = _settings_of_python(env) == _settings_of_python(os.environ)
    return is_same_python and _surroundings_of_server(prefix, env) in _surroundings


def _surroundings_of_server(prefix, env):
    """The prefix and the PYTHONPATH, less what a fork can take on by itself."""
    pythonpath = env.get("PYTHONPATH") or None
    if pythonpath in _patches or pythonpath == _CHECKOUT:
        pythonpath = None
    if isinstance(prefix, Limits):
        prefix = ()
    return tuple(prefix), pythonpath


def _settings_of_python(env):
    names = (name for name in env if name.startswith(_READ_AT_START) and name != "PYTHONPATH")
    return {name: env[name] for name in names}


@functools.cache
def _server(prefix, pythonpath):
    """The socket on which it takes requests, and its process."""
    env = os.environ | {"PYTHONPATH": pythonpath or _CHECKOUT}
    command = [*prefix, sys.executable, "-P", Path(__file__).with_name("fork_server.py")]
    ours, theirs = socket.socketpair()
    with theirs:
        process = subprocess.Popen(command, env=env, stdin=theirs, stdout=subprocess.DEVNULL)
    return ours, process


class Forked:
    """As much of `subprocess.Popen` as the tests use. All of its streams are pipes.

    Leaving its `with` block kills it.
    """

    def __init__(self, args, env, folder, prefix=(), *, joins_output=True):
        self.args = args
        self.returncode = None
        input_end, self.stdin = _pipe()
        self.stdout, output_end = _pipe()
        self.stderr, error_end = (None, output_end) if joins_output else _pipe()
        channel, channel_end = socket.socketpair()
        with _asking, channel_end, input_end, output_end, error_end:
            requests, _ = _server(*_surroundings_of_server(prefix, env))
            ends = [end.fileno() for end in (channel_end, input_end, output_end, error_end)]
            socket.send_fds(requests, [b"!"], ends)
        command = {
            "args": args,
            "env": env,
            "folder": folder,
            "limits": prefix.by_kind if isinstance(prefix, Limits) else [],
            "patches": env["PYTHONPATH"] if env.get("PYTHONPATH") in _patches else None,
        }
        with channel:
            channel.sendall(json.dumps(command, default=os.fspath).encode() + b"\n")
            answers = channel.makefile()
        self.pid = int(answers.readline())
        self._waiter = threading.Thread(target=self._await_exit, args=[answers], daemon=True)
        self._waiter.start()

    def __enter__(self):
        return self

    def __exit__(self, *error):
        self.kill()
        self.wait()
        for stream in filter(None, (self.stdin, self.stdout, self.stderr)):
            stream.close()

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
