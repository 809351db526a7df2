"""What the fake server imitates, asked of both it and the real one, and the tiny models."""

import pytest

from tests.support.builds import NEW
from tests.support.servers import fake, llama_command, streamed_text
from tests.support.texts import prose

COMMANDS = {"real": llama_command("tiny-a", "-np 2 -c 8192"), "fake": fake("--slots 2")["cmd"]}


@pytest.fixture(params=COMMANDS)
def server(request, bare):
    return bare(command=COMMANDS[request.param])


def test_health_and_properties(server):
    assert server.http.get("/health").json() == {"status": "ok"}
    props = server.http.get("/props").json()
    assert (props["total_slots"], props["default_generation_settings"]["n_ctx"]) == (2, 4096)


def test_a_whole_reply(server):
    reply = server.chat("any", max_tokens=5)
    assert len(reply.text) == 5
    assert reply.json["choices"][0]["finish_reason"] == "length"
    assert reply.headers["content-type"] == "application/json; charset=utf-8"


def test_a_stream(server):
    with server.stream("any", max_tokens=5) as stream:
        events = stream.rest()
    assert stream.headers["content-type"] == "text/event-stream"
    assert len(streamed_text(events)) == 5
    assert (events[-2]["choices"][0]["finish_reason"], events[-1]) == ("length", "[DONE]")


def test_a_pinned_slot_shows_as_busy(server, gate):
    with server.stream("any", max_tokens=4000, id_slot=1, gate=str(gate)):
        slots = server.http.get("/slots").json()
    assert [(slot["id"], slot["is_processing"]) for slot in slots] == [(0, False), (1, True)]


@pytest.mark.parametrize("which", ["real", "fake"])
def test_a_newer_build_has_a_stream_route_and_sends_comments_during_a_prompt(bare, gate, which):
    real = llama_command("smollm2-135m", "-t 1 -c 8192").replace("llama-server", str(NEW))
    server = bare(command=real if which == "real" else fake("--resumes --ping")["cmd"])
    assert server.http.get("/v1/stream").status_code == 400
    fields = {"stream": True, "sse_ping_interval": 1, "first_token_gate": str(gate)}
    body = server.body("any", prose(1, 50_000), **fields)
    with server.http.stream("POST", "/v1/chat/completions", json=body) as reply:
        assert next(reply.iter_lines()) == ":"


@pytest.mark.parametrize("name", ["tiny-a", "tiny-hybrid", "tiny-windowed"])
def test_a_tiny_models_answer_shows_what_its_prompt_began_with(bare, name):
    """Or the tests that compare answers would not notice another conversation's cache."""
    server = bare(name)
    noticed = 0
    for number in range(8):
        ending = prose(number, 200)
        theirs = server.chat("any", prose(f"theirs {number}", 500) + ending).text
        noticed += not server.agrees("any", prose(f"ours {number}", 500) + ending, theirs)
    assert noticed >= 6
