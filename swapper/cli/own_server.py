"""A server for as long as any `swapper run` needs one."""

import contextlib
import errno
import os
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import urlsplit

import filelock

from swapper.cli import engine
from swapper.cli.client import Client, NotRunning
from swapper.errors import CommandError
from swapper.system.ports import is_listening
from swapper.system.storage import state_home


@contextlib.contextmanager
def running(args: Namespace, client: Client) -> Iterator[None]:
    """Have a server run: the one that answers at the client's address, or else a new one.

    A new one stops when its input ends. That is a named pipe which each `run` holds open, so it
    ends with the last of them, even if they are killed.
    """
    pipe = state_home() / f"run-{urlsplit(client.url).port or 0}.pipe"
    if not _has_reader(pipe) and _answers(client):  # it was started by hand
        yield
        return
    state_home().mkdir(parents=True, exist_ok=True)
    turns = filelock.FileLock(state_home() / "run.lock")
    with turns:
        with contextlib.suppress(FileExistsError):
            os.mkfifo(pipe, 0o600)
        holding = os.open(pipe, os.O_RDWR)
        if not _answers(client):
            engine.offer(args)
            _start(args, client, pipe)
    try:
        yield
    finally:
        with turns:  # so that no other `run` joins a server that is stopping
            os.close(holding)
            while not _has_writer(pipe) and _has_reader(pipe):
                time.sleep(0.02)


def _answers(client: Client) -> bool:
    try:
        client.open("GET", "/health")
    except NotRunning:
        return False
    return True


def _has_reader(pipe: Path) -> bool:
    try:
        os.close(os.open(pipe, os.O_WRONLY | os.O_NONBLOCK))
    except OSError as error:
        return error.errno not in (errno.ENXIO, errno.ENOENT, errno.ENOTDIR, errno.EACCES)
    return True


def _has_writer(pipe: Path) -> bool:
    with os.fdopen(os.open(pipe, os.O_RDONLY | os.O_NONBLOCK), "rb", buffering=0) as reading:
        return reading.read(1) != b""


def _start(args: Namespace, client: Client, pipe: Path) -> None:
    """Start a server, if possible at the client's address, where other commands find it."""
    wanted = urlsplit(client.url).port or 0
    address = f"127.0.0.1:{0 if is_listening(wanted) else wanted}"
    hearing, telling = os.pipe()
    words = ["serve", "--listen", address, "--until-input-ends", "--ready-pipe", str(telling)]
    words += ["--config", str(args.config)] if args.config else []
    words += ["--budget", args.budget] if args.budget else []
    log = state_home() / "run.log"
    log.unlink(missing_ok=True)  # another server may still have it
    with log.open("wb") as output, pipe.open("rb") as reading:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "swapper", *words],
            stdin=reading,
            stdout=output,
            stderr=subprocess.STDOUT,
            pass_fds=[telling],
            start_new_session=True,  # Ctrl-C is for the reply
        )
    os.close(telling)
    with os.fdopen(hearing) as ready:
        url = ready.readline().strip()
    if not url:
        server.wait()
        raise CommandError(log.read_text(errors="replace").strip())
    client.url = url
