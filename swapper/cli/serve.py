"""swapper serve. Only this command imports the server stack."""

import contextlib
import errno
import gc
import importlib.util
import ipaddress
import resource
import socket
import ssl
from argparse import Namespace

import anyio

from swapper.api.context import Context
from swapper.api.server import Listening, serve
from swapper.cli.configs import read_source, source_of, split_address
from swapper.cli.errors import CommandError
from swapper.cluster.node import Node
from swapper.config.types import Config
from swapper.models.catalog import missing_server
from swapper.runtime import Runtime
from swapper.service.metrics import Metrics
from swapper.service.names import Names
from swapper.service.reloading import Reloader
from swapper.telemetry.events import Events
from swapper.telemetry.log import Log, Writer


def listen(address: str) -> socket.socket:
    host, port = split_address(address)
    try:
        if not host and socket.has_dualstack_ipv6():
            return socket.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family)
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


def _check_tls(args: Namespace) -> None:
    if bool(args.tls_cert_file) != bool(args.tls_key_file):
        raise CommandError("Give both --tls-cert-file and --tls-key-file, or neither.")
    if args.tls_cert_file:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(args.tls_cert_file, args.tls_key_file)
        except OSError as error:
            raise CommandError(
                f"Can't use {args.tls_cert_file} and {args.tls_key_file} for TLS: {error}. "
                "They must be a PEM certificate and its key."
            ) from None


def _listening(args: Namespace, address: str) -> Listening:
    listener = listen(address)
    host, port = listener.getsockname()[:2]
    is_any = ipaddress.ip_address(host).is_unspecified
    shown = "127.0.0.1" if is_any else f"[{host}]" if ":" in host else host
    url = f"{'https' if args.tls_cert_file else 'http'}://{shown}:{port}"
    return Listening(listener, url, args.tls_cert_file, args.tls_key_file)


def exposure_warnings(host: str, config: Config) -> list[str]:
    if ipaddress.ip_address(host).is_loopback or config.api_keys:
        return []
    return [
        f"Listening on {host} with no apiKeys: anyone who can reach this port can use the models. "
        "Set apiKeys, or listen on 127.0.0.1."
    ]


def run(args: Namespace) -> None:
    source = source_of(args)
    watch_from = source.stamps() if args.watch_config else None
    config, warnings = read_source(source)
    if source.folder and (problem := missing_server()):
        raise CommandError(problem)
    if config.cluster and not importlib.util.find_spec("nats"):
        raise CommandError(
            '`cluster` needs an extra. In swapper\'s checkout: pip install ".[cluster]"'
        )
    _check_tls(args)
    _allow_many_connections()
    address = args.listen or "127.0.0.1:8080"
    if args.as_llama_swap and not args.listen:
        address = ":8443" if args.tls_cert_file else ":8080"
    listening = _listening(args, address)
    warnings += exposure_warnings(listening.socket.getsockname()[0], config)

    async def main(writer: Writer) -> None:
        events = Events()
        log = Log(events, config, writer)
        for warning in warnings:
            events.warn(warning)
        if source.folder and config.models:
            events.tell(f"Models: {', '.join(config.models)}")
        async with Runtime.running(config, source.name, events) as runtime:
            log.config = lambda: runtime.config
            names, node = Names(runtime), Node(runtime, config.cluster) if config.cluster else None
            reloader = Reloader(runtime, source, names)
            context = Context(runtime, names, reloader, log, Metrics(runtime), node)
            await serve(context, listening, watch_from, args.early_signals)

    gc.freeze()  # modules never go, so collections needn't stop a stream to look through them
    with contextlib.closing(Writer()) as writer:
        anyio.run(main, writer, backend_options={"use_uvloop": True})
