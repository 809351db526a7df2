"""A server for as long as a command needs one."""

import contextlib
import re
import subprocess
import sys
import time
from argparse import Namespace
from collections.abc import Iterator
from urllib.parse import urlsplit

from swapper.cli.client import Client
from swapper.errors import CommandError
from swapper.system.ports import is_listening
from swapper.system.storage import state_home

_LISTENING = re.compile(r"is listening on (http://[\d.:]+)")


@contextlib.contextmanager
def running(args: Namespace, client: Client) -> Iterator[None]:
    """At the client's address if that is free, so that other commands find it, and else at any.

    It stops when its input is closed, which happens even if this process is killed.
    """
    wanted = urlsplit(client.url).port or 0
    address = f"127.0.0.1:{0 if is_listening(wanted) else wanted}"
    words = ["serve", "--listen", address, "--until-input-ends"]
    words += ["--config", str(args.config)] if args.config else []
    words += ["--budget", args.budget] if args.budget else []
    state_home().mkdir(parents=True, exist_ok=True)
    log = state_home() / "run.log"
    with log.open("wb") as output:
        server = subprocess.Popen(
            [sys.executable, "-P", "-m", "swapper", *words],
            stdin=subprocess.PIPE,
            stdout=output,
            stderr=subprocess.STDOUT,
            start_new_session=True,  # Ctrl-C is for the reply
        )
    with server:
        while not (found := _LISTENING.search(log.read_text(errors="replace"))):
            if server.poll() is not None:
                raise CommandError(log.read_text(errors="replace").strip())
            time.sleep(0.02)
        client.url = found[1]
        yield
