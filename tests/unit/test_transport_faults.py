"""Which of anyio's errors stands for a connection that was reset as it opened."""

import socket

import anyio
import httpx
import pytest
from anyio._backends._asyncio import SocketStream

from swapper.system import transport


@pytest.mark.parametrize(
    ("its_socket", "raised"), [(None, httpx.ConnectError), (1, AttributeError)]
)
def test_only_a_missing_socket_is_taken_for_a_reset(monkeypatch, its_socket, raised):
    monkeypatch.setattr(SocketStream, "_raw_socket", its_socket)
    with socket.create_server(("127.0.0.1", 0)) as listener, pytest.raises(raised):
        url = f"http://localhost:{listener.getsockname()[1]}"
        anyio.run(transport.send, httpx.Request("GET", url))
