"""The loopback sockets must fail in the same ways as httpx's own."""

import os
import socket
import struct
import sys

import anyio
import httpx
import psutil
import pytest

from swapper.system import event_loop, transport
from swapper.system.machine import ThisMachine

NO_LINGER = struct.pack("HH" if sys.platform == "win32" else "ii", 1, 0)
HEAD = b"HTTP/1.1 413 Too Large\r\n"


@pytest.fixture(params=["127.0.0.1", "localhost"], ids=["ours", "httpx's"])
def ask(request, threads):
    """Sends a request to a server that does `behave` with its connection, once it has the head."""

    def ask(behave, body=b"", timeout=None):
        with socket.create_server(("127.0.0.1", 0)) as listener:

            def serve():
                with listener.accept()[0] as connection:
                    connection.recv(4096)
                    behave(connection)

            threads.submit(serve)
            url = f"http://{request.param}:{listener.getsockname()[1]}"
            return fetch(httpx.Request("POST", url, content=body, extensions=timeout or {}))

    return ask


def fetch(request):
    return event_loop.run(ThisMachine(watchdog=None).fetch, request)


def reset_after(data):
    def behave(connection):
        connection.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
        connection.sendall(data)
        connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, NO_LINGER)

    return behave


def test_a_whole_reply_before_a_reset_is_kept(ask):
    reply = ask(reset_after(HEAD + b"content-length: 2\r\n\r\nno"))
    assert (reply.status_code, reply.text) == (413, "no")


@pytest.mark.xfail("WINEPREFIX" in os.environ, reason="Wine's sockets give a reset as a plain end")
def test_a_reset_is_not_taken_for_the_end_of_a_reply_without_a_length(ask):
    assert ask(lambda connection: connection.sendall(HEAD + b"\r\nall")).text == "all"
    with pytest.raises(httpx.ReadError):
        ask(reset_after(HEAD + b"\r\nhalf"))


def test_a_reset_in_mid_upload_is_an_error(ask):
    with pytest.raises(httpx.TransportError):
        ask(reset_after(b""), body=bytes(32 << 20))


def test_silence_is_a_timeout(ask):
    with pytest.raises(httpx.ReadTimeout):
        ask(lambda connection: connection.recv(1), timeout={"timeout": {"read": 0.01}})


def test_a_closed_port_is_a_connect_error():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        with pytest.raises(httpx.ConnectError):
            fetch(httpx.Request("GET", f"http://127.0.0.1:{unheard.getsockname()[1]}"))


def test_only_loopback_addresses_get_our_sockets(ask, request):
    stream = ask(reset_after(HEAD + b"content-length: 0\r\n\r\n")).extensions["network_stream"]
    is_ours = type(stream).__module__ == transport.local_http.__name__
    assert is_ours == (request.node.callspec.id == "ours")


@pytest.mark.parametrize("host", ["127.0.0.1", "localhost"])
def test_a_request_that_is_cancelled_at_any_step_leaves_no_connection(host):
    async def cancel_at_each_step(url):
        for steps in [*range(30)] * 3:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(ThisMachine(watchdog=None).fetch, httpx.Request("GET", url))
                for _ in range(steps):
                    await anyio.lowlevel.checkpoint()
                tasks.cancel_scope.cancel()
        await anyio.wait_all_tasks_blocked()
        return [c for c in psutil.Process().net_connections() if c.raddr and c.raddr.port == port]

    with socket.create_server(("127.0.0.1", 0), backlog=200) as listener:
        port = listener.getsockname()[1]
        assert event_loop.run(cancel_at_each_step, f"http://{host}:{port}") == []
