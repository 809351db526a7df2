"""swapper serve. Only this command imports the server stack."""

import contextlib
import errno
import ipaddress
import resource
import shutil
import socket
from argparse import Namespace

import anyio

from swapper import __version__
from swapper.api.server import serve
from swapper.backends.failures import INSTALL_HINT
from swapper.cli.configs import read_source, source_of
from swapper.cli.errors import CommandError
from swapper.runtime import journal
from swapper.runtime.core import Runtime
from swapper.runtime.events import Events
from swapper.runtime.reloading import Reloader


def listen(address: str) -> socket.socket:
    host, _, port = address.rpartition(":")
    if not port.isdecimal() or int(port) > 65535:
        raise CommandError(f'"{address}" is no address. Write --listen like 127.0.0.1:8080.')
    if ":" not in address:
        host = "127.0.0.1"
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(
                ("", int(port)), family=socket.AF_INET6, dualstack_ipv6=True
            )
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host.strip("[]"), int(port)), family=family)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        cause = "another program is using it" if taken else error.strerror
        raise CommandError(
            f"Can't listen on {address}: {cause}. Choose another address with --listen."
        ) from None


def _allow_many_connections() -> None:
    """Each waiting request holds a descriptor, and the usual soft limit is 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS allows no more than the second
        with contextlib.suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            return


def run(args: Namespace) -> None:
    source = source_of(args)
    config, warnings = read_source(source)
    if source.folder and not shutil.which("llama-server"):
        raise CommandError(f"llama-server is not on PATH. {INSTALL_HINT}.")
    _allow_many_connections()
    listener = listen(args.listen)
    host, port = listener.getsockname()[:2]
    address = ipaddress.ip_address(host)
    shown = "127.0.0.1" if address.is_unspecified else f"[{host}]" if ":" in host else host

    events = Events()
    events.listen(lambda event: journal.write_line(event, config.log_level))
    for warning in warnings:
        events.warn(warning)
    if not address.is_loopback and not config.api_keys:
        events.warn(
            f"Listening on {args.listen} with no apiKeys: anyone who can reach this port can use "
            "the models. Set apiKeys, or listen on 127.0.0.1."
        )
    greeting = f"swapper {__version__} is listening on http://{shown}:{port}"
    if source.folder and config.models:
        events.tell(f"Models: {', '.join(config.models)}")

    async def main() -> None:
        async with Runtime.running(config, events) as runtime:
            await serve(runtime, Reloader(runtime, source), listener, greeting)

    anyio.run(main, backend_options={"use_uvloop": True})
