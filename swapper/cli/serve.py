"""swapper serve. Only this command imports the server stack."""

import contextlib
import errno
import importlib.util
import ipaddress
import signal
import socket
import ssl
import sys
import threading
from argparse import Namespace
from collections.abc import Iterator

from swapper.api.context import Context
from swapper.api.server import Listening, serve
from swapper.cli.configs import address_of, listen_address, read_source, source_of
from swapper.config.types import Config
from swapper.errors import CommandError
from swapper.models.catalog import missing_server
from swapper.runtime import Runtime
from swapper.service import former_state
from swapper.service.diagnosis import NEEDS_EXTRA
from swapper.service.log import Log
from swapper.system import event_loop, garbage, limits, sockets, systemd, tether
from swapper.system.machine import Machine, ThisMachine
from swapper.telemetry.events import Events
from swapper.telemetry.log import Writer


def listen(address: str, fix: str = "Choose another address with --listen") -> socket.socket:
    host, port = listen_address(address)
    try:
        if not host and socket.has_dualstack_ipv6():
            return sockets.create_server(("", port), family=socket.AF_INET6, dualstack_ipv6=True)
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return sockets.create_server((host, port), family=family)
    except OSError as error:
        taken = error.errno == errno.EADDRINUSE
        cause = "another program is using it" if taken else error.strerror
        message = f"Can't listen on {address}: {cause}. {fix}."
        raise CommandError(message) from None


def _check_tls(args: Namespace) -> None:
    if bool(args.tls_cert_file) != bool(args.tls_key_file):
        raise CommandError("Give both --tls-cert-file and --tls-key-file, or neither.")
    if args.tls_cert_file:
        try:
            context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
            context.load_cert_chain(args.tls_cert_file, args.tls_key_file)
        except OSError as error:
            cause = f"Can't use {args.tls_cert_file} and {args.tls_key_file} for TLS: {error}"
            raise CommandError(f"{cause}. They must be a PEM certificate and its key.") from None


def _listening(args: Namespace, address: str, ollama: str) -> Listening:
    listener = listen(address)
    for_ollama = listen(ollama, "Stop Ollama, or change ollama.listen") if ollama else None
    host, port = listener.getsockname()[:2]
    is_any = ipaddress.ip_address(host).is_unspecified
    shown = "127.0.0.1" if is_any else f"[{host}]" if ":" in host else host
    url = f"{'https' if args.tls_cert_file else 'http'}://{shown}:{port}"
    ready_pipe = None
    if args.ready_pipe is not None:
        ready_pipe = tether.open_ready_pipe(args.ready_pipe)
    return Listening(
        main=listener,
        url=url,
        certificate=args.tls_cert_file,
        key=args.tls_key_file,
        for_ollama=for_ollama,
        ready_pipe=ready_pipe,
    )


def exposure_warnings(host: str, config: Config) -> list[str]:
    if ipaddress.ip_address(host).is_loopback or config.api_keys:
        return []
    risk = "anyone who can reach this port can use the models"
    return [f"Listening on {host} with no apiKeys: {risk}. Set apiKeys, or listen on 127.0.0.1."]


def _stop_with_input() -> None:
    tether.wait_for_release()
    signal.raise_signal(signal.SIGTERM)


def _check_needs(config: Config) -> None:
    if config.discovers_models and (problem := missing_server()):
        raise CommandError(problem)
    if config.cluster and not importlib.util.find_spec("nats"):
        raise CommandError(f"`cluster` {NEEDS_EXTRA}")


@contextlib.contextmanager
def _failing_with(status: int) -> Iterator[None]:
    try:
        yield
    except CommandError as error:
        systemd.report_failure(str(error))
        sys.exit(status)


def run(args: Namespace) -> None:
    about_state = former_state.take_over()
    with _failing_with(1):  # a disk or a port may be there at the next try
        source = source_of(args)
    source.is_served = True
    watch_from = source.stamps() if args.watch_config else None
    with _failing_with(systemd.BAD_CONFIG):
        config, warnings = read_source(source)
        _check_needs(config)
        _check_tls(args)
    warnings += about_state
    limits.raise_limit()
    address = address_of(args)
    with _failing_with(1):
        listening = _listening(args, address, config.ollama.listen)
    for listener in filter(None, (listening.main, listening.for_ollama)):
        warnings += exposure_warnings(listener.getsockname()[0], config)
    warnings += source.remember_keys()
    if args.until_input_ends:
        threading.Thread(target=_stop_with_input, daemon=True).start()

    async def main(machine: Machine, writer: Writer) -> None:
        events = Events(machine.clock)
        log = Log(events, config, writer)
        for warning in warnings:
            events.warn(warning)
        if config.discovers_models and config.models:
            events.tell(f"Models: {', '.join(config.models)}")
        running = Runtime.running(config, machine, events, name=source.name, address=address)
        async with running as runtime:
            context = Context.around(runtime, source, log)
            await serve(context, listening, watch_from, args.early_signals)

    garbage.put_off_full_collections()
    with contextlib.closing(Writer()) as writer, ThisMachine.guarded() as machine:
        event_loop.run(main, machine, writer)
