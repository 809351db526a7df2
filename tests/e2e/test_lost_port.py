"""A server that loses its port to another program, and doesn't say so."""

import socket

from tests.support.builds import script
from tests.support.servers import free_port, llama_command, wait_until


def test_a_server_that_loses_its_port_without_a_word_gets_another(serve, threads, gate, tmp_path):
    waiting = tmp_path / "waiting"
    server = llama_command("tiny-a").replace("${PORT}", "$1")
    text = f"touch {waiting}; until [ -e {gate} ]; do sleep 0.01; done; exec {server} 2>/dev/null"
    port = free_port()
    command = f"{script(tmp_path / 'start', text)} ${{PORT}}"
    swapper = serve({"a": {"cmd": command}}, startPort=port)
    reply = threads.submit(swapper.chat, "a")
    wait_until(waiting.exists)
    with socket.create_server(("127.0.0.1", port)):
        gate.touch()
        assert reply.result().text
    assert "is still open" not in swapper.log
    assert "bind" not in swapper.http.get("/api/logs/a").text
