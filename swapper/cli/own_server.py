"""A server for as long as any `swapper run` needs one."""

import contextlib
import os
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
from swapper.system import tether
from swapper.system.file_system import make_private_folder
from swapper.system.ports import is_listening
from swapper.system.storage import state_home


@contextlib.contextmanager
def running(args: Namespace, client: Client) -> Iterator[None]:
    """Have a server run: the one that answers at the client's address, or else a new one.

    A new one is on a tether which each `run` holds, so it stops with the last of them.
    """
    pipe = state_home() / f"run-{urlsplit(client.url).port or 0}.pipe"
    if not tether.has_server(pipe) and _answers(client):  # it was started by hand
        yield
        return
    make_private_folder(state_home())
    turns = filelock.FileLock(state_home() / "run.lock")
    with turns:
        holding = tether.hold(pipe)
        if not _answers(client):
            engine.offer(args)
            _start(args, client, pipe)
    try:
        yield
    finally:
        with turns:  # so that no other `run` joins a server that is stopping
            os.close(holding)
            while not tether.has_holder(pipe) and tether.has_server(pipe):
                time.sleep(0.02)


def _answers(client: Client) -> bool:
    try:
        client.open("GET", "/health")
    except NotRunning:
        return False
    return True


def _start(args: Namespace, client: Client, pipe: Path) -> None:
    """Start a server, if possible at the client's address, where other commands find it."""
    wanted = urlsplit(client.url).port or 0
    address = f"127.0.0.1:{0 if is_listening(wanted) else wanted}"
    hearing, telling = os.pipe()
    words = ["serve", "--listen", address, "--until-input-ends"]
    words += ["--config", str(args.config)] if args.config else []
    words += ["--budget", args.budget] if args.budget else []
    log = state_home() / "run.log"
    with contextlib.suppress(FileNotFoundError, PermissionError):
        log.unlink()  # another server may still have it
    with log.open("wb") as output:
        argv = [sys.executable, "-P", "-m", "swapper", *words, "--ready-pipe"]
        server = tether.start_server(pipe, argv, output, telling)
    os.close(telling)
    with os.fdopen(hearing) as ready:
        url = ready.readline().strip()
    if not url:
        server.wait()
        raise CommandError(log.read_text(encoding="utf-8", errors="replace").strip())
    client.url = url
