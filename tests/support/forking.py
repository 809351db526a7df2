"""Starting swapper as a fork of a process that has done most of its imports.

Those take longer than a typical test does. The fork runs the same `main` as the command.
"""

import multiprocessing
import os
import subprocess
import sys

_context = multiprocessing.get_context("forkserver")
# Not the cluster's modules, which draw a node's random id as they are imported.
_context.set_forkserver_preload(
    [
        __name__,
        *(f"swapper.{name}" for name in ("runtime", "service.reloading", "service.metrics")),
        *("starlette.applications", "uvicorn", "uvloop", "anyio._backends._asyncio"),
        *("uvicorn.protocols.http.httptools_impl", "uvicorn.protocols.websockets.auto"),
    ]
)


def _run(args, env, folder, output):
    os.setsid()
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(env)
    for stream in (sys.stdout, sys.stderr):
        os.dup2(output.fileno(), stream.fileno())
    output.close()
    sys.argv = ["swapper", *args]
    from swapper.cli.main import main

    main()


class Forked:
    """As much of `subprocess.Popen` as the tests use."""

    def __init__(self, args, env, folder):
        reader, writer = _context.Pipe(duplex=False)
        self._process = _context.Process(target=_run, args=(args, env, folder, writer))
        with reader, writer:
            self._process.start()
            self.stdout = os.fdopen(os.dup(reader.fileno()))
        self.pid = self._process.pid
        self.terminate, self.kill = self._process.terminate, self._process.kill

    def poll(self):
        return self._process.exitcode

    def send_signal(self, number):
        if self.poll() is None:
            os.kill(self.pid, number)

    def wait(self, timeout=None):
        self._process.join(timeout)
        if (code := self.poll()) is None:
            raise subprocess.TimeoutExpired("swapper", timeout)
        return code
