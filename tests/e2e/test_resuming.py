"""Streams with X-Conversation-Id, which llama.cpp's chat page sends, and keep-alive comments."""

import pytest

from tests.support.builds import NEW, OLD
from tests.support.servers import fake, llama_command, stream_events, streamed_text, wait_until

NAMED = {"x-conversation-id": "chat::a"}
WHICH = {"conv_id": "chat::a"}
BOBBY = {"authorization": "Bearer bobby"}


def real(build):
    return llama_command("tiny-a", "-c 8192 -np 1").replace("llama-server", str(build))


def look_up(server, prefix="", headers=None):
    asked = {"conversation_ids": ["chat", 7]}
    return server.http.post(f"{prefix}/v1/streams/lookup", json=asked, headers=headers).json()


def leave(server, **fields):
    """Hang up once the reply has begun. Gives the bytes that had come."""
    body = server.body("a", stream=True, **fields)
    with server.http.stream("POST", "/v1/chat/completions", json=body, headers=NAMED) as reply:
        return next(reply.iter_raw())


@pytest.mark.parametrize("way", ["bare", "swapper", "upstream"])
def test_resuming_is_as_on_the_bare_server(serve, bare, way):
    server = bare(command=real(NEW)) if way == "bare" else serve({"a": {"cmd": real(NEW)}})
    prefix = "/upstream/a" * (way == "upstream")
    assert look_up(server, prefix) == []
    first = leave(server, max_tokens=2000)
    rest = server.http.get(f"{prefix}/v1/stream", params=WHICH | {"from": len(first)}).content
    events = stream_events((first + rest).decode().splitlines())
    assert (len(streamed_text(events)), events[-1]) == (2000, "[DONE]")
    (found,) = look_up(server, prefix)
    assert found.pop("completed_at") >= found.pop("started_at") > 0
    assert found == {
        "conversation_id": "chat::a",
        "is_done": True,
        "total_bytes": len(first + rest),
    }
    for params, status in (({}, 400), (WHICH | {"from": "x"}, 400), ({"conv_id": "other"}, 404)):
        assert server.http.get(f"{prefix}/v1/stream", params=params).status_code == status
    assert server.http.delete(f"{prefix}/v1/stream", params=WHICH).status_code == 204
    assert look_up(server, prefix) == []


def test_a_swap_waits_for_a_reply_whose_client_has_left(serve):
    swapper = serve({"a": {"cmd": real(NEW)}, "b": fake()})
    leave(swapper, max_tokens=3000)
    swapper.chat("b")
    events = stream_events(swapper.http.get("/upstream/a/v1/stream", params=WHICH).text.split("\n"))
    assert (len(streamed_text(events)), swapper.loads()) == (3000, 2)


def test_resume_and_stop_go_through_during_a_drain(serve, threads, gate):
    swapper = serve({"a": fake("--slots 1 --resumes"), "b": fake()})
    leave(swapper, gate=str(gate))
    waiting = threads.submit(swapper.chat, "b")
    swapper.wait_for("a", state="draining", in_flight=1)
    assert swapper.model("a")["slots"][0]["busy"]
    control = swapper.http.post("/upstream/a/v1/chat/completions/control", json={})
    assert control.json()["seen"]["path"] == "/v1/chat/completions/control"
    with swapper.http.stream("GET", "/upstream/a/v1/stream", params=WHICH) as resumed:
        assert swapper.http.delete("/upstream/a/v1/stream", params=WHICH).status_code == 204
        assert stream_events(resumed.iter_lines())[-1]["error"]["code"] == "cancelled"
    assert waiting.result().text
    assert swapper.http.post("/v1/chat/completions/control", json={"model": "a"}).status_code == 409


def test_a_stream_belongs_to_its_key(serve):
    swapper = serve({"a": {"cmd": real(NEW)}}, apiKeys=["alice", "bobby"], key="alice")
    with swapper.stream("a", headers=NAMED) as stream:
        text = streamed_text(stream.rest())
    for prefix in ("", "/upstream/a"):
        assert swapper.http.get(f"{prefix}/v1/stream", params=WHICH, headers=BOBBY).is_error
        assert look_up(swapper, prefix, BOBBY) == []
        swapper.http.delete(f"{prefix}/v1/stream", params=WHICH, headers=BOBBY)
    with swapper.stream("a", "Other.", headers=NAMED | BOBBY) as stream:
        stream.rest()
    again = swapper.http.get("/v1/stream", params=WHICH).text
    assert streamed_text(stream_events(again.splitlines())) == text
    swapper.http.delete("/api/sessions").raise_for_status()
    assert (len(look_up(swapper)), len(look_up(swapper, headers=BOBBY))) == (0, 1)


@pytest.mark.parametrize("command", [real(OLD), fake()["cmd"]], ids=["old", "not llama-server"])
def test_where_the_server_would_stop_the_reply_stops(serve, gate, command):
    swapper = serve({"a": {"cmd": command}})
    leave(swapper, max_tokens=8000, gate=str(gate))
    swapper.wait_for_log("client_left")
    wait_until(lambda: look_up(swapper) == [])


def test_keep_alive_comments_are_no_progress(serve, gate):
    swapper = serve({"a": fake("--ping"), "b": fake()}, stallTimeout="1s")
    with swapper.stream("a", gate=str(gate)) as stream:
        swapper.chat("b")
        assert stream.rest()[-1]["error"]["code"] == "stream_stalled"


def test_a_long_prompt_with_comments_is_no_stall(serve, threads, gate):
    swapper = serve({"a": fake("--ping")}, stallTimeout="1s")
    with swapper.stream("a", first_token_gate=str(gate)) as stream:
        wait_until(lambda: swapper.status()["running"][0]["seconds"]["total"] > 2.5)
        gate.touch()
        assert (stream.headers["x-swapper-model"], stream.rest()[-1]) == ("a", "[DONE]")


@pytest.mark.parametrize(
    ("flags", "route", "last"),
    [
        ("--slots 1", "/v1/chat/completions", "[DONE]"),
        ("--slots 1", "/v1/messages", "message_stop"),
        ("", "/v1/chat/completions", "[DONE]"),
    ],
)
def test_a_client_that_hangs_up_at_the_last_event_has_not_left(serve, flags, route, last):
    swapper, slow_end = serve({"a": fake(flags)}), {"seconds_to_close": 0.2}
    body = swapper.body("a", stream=True, id_slot=0, extra_params=slow_end, **slow_end)
    with swapper.http.stream("POST", route, json=body) as reply:
        assert any(last in line for line in reply.iter_lines())
    (request,) = wait_until(lambda: swapper.http.get("/api/requests").json()["requests"])
    assert request["error"] is None
