"""No model is stopped, loaded or held for nothing."""

import socket

import pytest

from tests.support.builds import NEW
from tests.support.servers import MODELS, fake, llama, llama_command


def test_a_start_that_is_sure_to_fail_stops_no_other_model(serve, tmp_path):
    weights = (MODELS / "tiny-a.gguf").read_bytes()
    (tmp_path / "half.gguf").write_bytes(weights[: len(weights) // 2])
    (tmp_path / "page.gguf").write_text("<html>Not found</html>")
    (tmp_path / "script").write_text("#!/bin/sh")
    with socket.create_server(("127.0.0.1", 0)) as stranger:
        port = stranger.getsockname()[1]
        fixed = llama_command("tiny-a").replace("${PORT}", str(port))
        doomed = {
            'late.gguf" does not exist': llama(tmp_path / "late.gguf"),
            'eyes.gguf" does not exist': llama(flags=f"--mmproj {tmp_path}/eyes.gguf"),
            "is incomplete": llama(tmp_path / "half.gguf"),
            "not a GGUF model": llama(tmp_path / "page.gguf"),
            "invalid argument: --ctx-sise": llama(flags="--ctx-sise 5"),
            "was not found": {"cmd": "no-such-server --port ${PORT}"},
            "not executable": {"cmd": f"{tmp_path}/script --port ${{PORT}}"},
            "listening on its port": {"cmd": fixed, "proxy": f"http://127.0.0.1:{port}"},
        }
        swapper = serve({"works": fake(), **{f"m{n}": m for n, m in enumerate(doomed.values())}})
        swapper.chat("works")
        for number, cause in enumerate(doomed):
            reply = swapper.post(f"m{number}")
            assert reply.status_code == 502
            assert cause in reply.json()["error"]["message"]
            assert cause in swapper.model(f"m{number}")["reason"]
    swapper.wait_for_log("ERROR .*late.gguf")
    assert (swapper.states()["works"], swapper.loads()) == ("ready", 1)
    (tmp_path / "late.gguf").write_bytes(weights)
    assert swapper.chat("m0").text


@pytest.mark.parametrize("asked_by", ["a command", "a hook", "a client that left"])
def test_an_unload_ends_a_load_that_no_request_needs(serve, threads, gate, asked_by):
    hooks = {"on_startup": {"preload": ["a"] * (asked_by == "a hook")}}
    swapper = serve({"a": fake(f"--load-gate {gate}")}, hooks=hooks)
    if asked_by == "a command":
        loading = threads.submit(swapper.http.post, "/api/models/load/a")
    if asked_by == "a client that left":
        with swapper.send_only("a"):
            swapper.wait_for("a", state="starting")
    swapper.wait_for("a", state="starting")
    swapper.unload()
    assert swapper.states() == {"a": "stopped"}
    if asked_by == "a command":
        assert loading.result().status_code == 410


def test_a_page_that_is_left_open_loads_nothing(serve):
    swapper = serve({"a": llama(), "b": fake()})
    swapper.chat("a")
    swapper.chat("b")
    page = {"referer": f"{swapper.url}/upstream/a/", "accept": "*/*"}
    lookup = swapper.http.post("/upstream/a/v1/streams/lookup", json={"conversation_ids": ["x"]})
    assert lookup.json() == []
    for path in ("favicon.svg", "manifest.webmanifest", "models/sse", "metrics"):
        assert swapper.http.get(f"/upstream/a/{path}").status_code == 409
    for path in ("v1/models", "health", "tools"):
        assert swapper.http.get(f"/upstream/a/{path}", headers=page).status_code == 409
    assert swapper.loads() == 2
    swapper.http.get("/upstream/a/", headers=page | {"accept": "text/html"})
    assert swapper.states()["a"] == "ready"


def test_watching_a_model_does_not_hold_it(serve):
    command = llama_command("tiny-a").replace("llama-server", str(NEW))  # the old has no such route
    swapper = serve({"a": {"cmd": command}, "b": fake()})
    swapper.chat("a")
    with swapper.http.stream("GET", "/upstream/a/models/sse") as watching:
        assert watching.status_code == 200
        lines = watching.iter_lines()
        assert next(lines).startswith("data:")
        assert swapper.chat("b").text
        assert swapper.states() == {"a": "stopped", "b": "ready"}
