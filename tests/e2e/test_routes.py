"""The HTTP interface."""

import json
import re

import pytest
from websockets.sync.client import connect

from tests.support.servers import fake, llama, model_file, stream_events, user

REQUESTS = {
    "/v1/chat/completions": {"messages": [user("Hello")], "max_tokens": 6},
    "/v1/completions": {"prompt": "Hello", "max_tokens": 6},
    "/v1/responses": {"input": "Hello", "max_output_tokens": 6},
    "/v1/messages": {"messages": [user("Hello")], "max_tokens": 6},
    "/completion": {"prompt": "Hello", "n_predict": 6},
    "/infill": {"input_prefix": "def f(", "input_suffix": "):", "n_predict": 6},
}
VARYING = {"id", "item_id", "created", "created_at", "completed_at", "timings", "id_slot"}


def comparable(value):
    if isinstance(value, dict):
        return {name: comparable(item) for name, item in value.items() if name not in VARYING}
    return [comparable(item) for item in value] if isinstance(value, list) else value


@pytest.mark.parametrize("path", REQUESTS)
def test_a_route_answers_as_the_bare_server_does(serve, bare, path):
    servers = serve({"a": llama()}), bare(flags="--alias a")
    body = {"model": "a", "temperature": 0, **REQUESTS[path]}
    ours, theirs = (server.http.post(path, json=body) for server in servers)
    assert ours.status_code == 200
    assert comparable(ours.json()) == comparable(theirs.json())
    assert ours.headers["x-swapper-model"] == "a"
    assert [part.split(";")[0] for part in ours.headers["server-timing"].split(", ")] == [
        "queue",
        "load",
        "restore",
    ]

    ours, theirs = (server.http.post(path, json=body | {"stream": True}) for server in servers)
    assert ours.headers["content-type"] == "text/event-stream"
    events = [comparable(stream_events(reply.text.splitlines())) for reply in (ours, theirs)]
    assert events[0] == events[1]
    assert ours.headers["x-swapper-cache"] == "slot"


@pytest.mark.parametrize(
    ("path", "flags", "body"),
    [
        ("/v1/embeddings", "--embeddings --pooling mean", {"input": ["one", "two"]}),
        ("/v1/rerank", "--reranking", {"query": "one", "documents": ["one", "two"]}),
    ],
)
def test_embeddings_and_reranking(serve, bare, path, flags, body):
    servers = serve({"a": llama(flags=f"{flags} -np 1")}), bare(flags=f"{flags} -np 1")
    ours, theirs = (server.http.post(path, json={"model": "a", **body}) for server in servers)
    assert ours.status_code == 200
    assert ours.json() == theirs.json()


def test_the_servers_own_refusal_passes_through(serve):
    refusal = serve({"a": llama()}).post("a", "x" * 3000, stream=True)
    assert refusal.status_code == 400
    assert refusal.json()["error"]["type"] == "exceed_context_size_error"


def test_listing_and_health_load_nothing(serve):
    swapper = serve({"b": fake(name="Bee"), "a": fake(), "hidden": fake(unlisted=True)})
    assert swapper.http.get("/health").text == "OK"
    listed = swapper.http.get("/v1/models").json()["data"]
    assert [(m["id"], m["status"]["value"]) for m in listed] == [
        ("a", "unloaded"),
        ("b", "unloaded"),
    ]
    assert swapper.model_processes() == []
    swapper.chat("b")
    assert swapper.http.get("/v1/models").json()["data"][1]["status"]["value"] == "loaded"


def test_aliases_patterns_and_the_default_model(serve):
    models = {
        "a": fake(aliases=["gpt-4o", "claude-*"]),
        "b é\n": fake(aliases=["claude-haiku-*", "b"]),
    }
    swapper = serve(models, defaultModel="b")
    names = ["gpt-4o", "claude-opus-9", "claude-haiku-9", None, ""]
    served = [swapper.chat(name).headers["x-swapper-model"] for name in names]
    assert served == ["a", "a", *["b %C3%A9%0A"] * 3]


def test_errors_take_the_shape_of_the_api(serve):
    swapper = serve({"a": fake()})
    openai_error = swapper.post("nope")
    assert openai_error.status_code == 404
    assert openai_error.json()["error"] == {
        "message": 'There is no model "nope". Use one of: a.',
        "type": "invalid_request_error",
        "code": "model_not_found",
        "param": None,
    }
    anthropic_error = swapper.http.post("/v1/messages", json={"model": "nope"}).json()
    assert (anthropic_error["type"], anthropic_error["error"]["type"]) == (
        "error",
        "not_found_error",
    )
    assert swapper.http.get("/v1/chat/completions").status_code == 405
    assert swapper.http.get("/nowhere").json()["error"]["code"] == "not_found"

    deep = '{"model": "a", "messages": ' + "[" * 100_000 + "]" * 100_000 + "}"
    for body in (
        "",
        "{",
        "[]",
        '{"model": 1}',
        '{"model": "a", "x": NaN}',
        b'{"model": "\xff"}',
        deep,
    ):
        refusal = swapper.http.post("/v1/chat/completions", content=body)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (400, "invalid_request")
    assert swapper.model_processes() == []


def test_env_proxy_path_and_check_endpoint(serve):
    model = fake(
        env=["GREETING=hi there"], proxy="http://127.0.0.1:${PORT}/base", checkEndpoint="/up"
    )
    swapper = serve({"a": model})
    assert swapper.chat("a").json["seen"]["path"] == "/base/v1/chat/completions"
    assert swapper.model_processes()[0].environ()["GREETING"] == "hi there"


def test_models_list(serve):
    swapper = serve(
        {"a": llama(flags="-np 2", vram="600MiB"), "b": fake(vram="1GiB")}, budget="1GiB"
    )
    swapper.chat("a")
    assert json.loads(swapper.cli("models", "list", "--json").stdout) == swapper.status()["models"]
    head, a, b, _, note = swapper.cli("models", "list").stdout.splitlines()
    assert head.split()[:3] == ["MODEL", "STATE", "MEMORY"]
    assert re.fullmatch(
        r"a ready 600 MiB declared 0 of 2 1024 0 on - [\d,.]+ [\d.]+ m?s", " ".join(a.split())
    )
    assert " ".join(b.split()) == "b stopped 1.0 GiB declared - - 0 off - - -"
    assert note.startswith("No snapshots for b: only until its first load, if it starts")

    swapper.stop()
    offline = swapper.cli("models", "list", "--json", "--config", swapper.config_path)
    assert [(m["id"], m["state"], m["context"]) for m in json.loads(offline.stdout)] == [
        ("a", "stopped", 1024),
        ("b", "stopped", None),
    ]


def test_serve_explains_a_bad_address(serve):
    swapper = serve()
    taken = swapper.cli("serve", "--listen", swapper.url.removeprefix("http://"))
    assert (taken.returncode, "another program is using it" in taken.stderr) == (1, True)
    assert "like 127.0.0.1:8080" in swapper.cli("serve", "--listen", "nonsense").stderr


ROUTER_REQUESTS = {
    "/tokenize": {"content": "Hello"},
    "/detokenize": {"tokens": [300, 301]},
    "/apply-template": {"messages": [user("Hello")]},
    "/v1/chat/completions/input_tokens": {"messages": [user("Hello")]},
    "/responses/input_tokens": {"input": "Hello"},
    "/embeddings": {"input": "Hello"},
    "/props": {},
}


def test_the_routes_that_llama_cpps_router_relays_by_model(serve, bare):
    flags = f"--metrics --alias a --lora {model_file('tiny-lora')}"
    swapper, reference = serve({"a": llama(flags=flags)}), bare(flags=flags)
    assert [swapper.http.get(f"{p}?model=a").status_code for p in ("/slots", "/metrics")] == [
        409
    ] * 2
    for path, fields in ROUTER_REQUESTS.items():
        body = {"model": "a", **fields}
        ours, theirs = (server.http.post(path, json=body) for server in (swapper, reference))
        assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json()), path
        assert ours.headers["x-swapper-model"] == "a"
    unversioned = swapper.http.post("/chat/completions", json=swapper.body("a"))
    assert unversioned.headers["x-swapper-slot"] == "0"

    swapper.http.post("/lora-adapters?model=a", json=[{"id": 0, "scale": 0.5}]).raise_for_status()
    assert swapper.http.get("/lora-adapters?model=a").json()[0]["scale"] == 0.5
    assert len(swapper.http.get("/slots?model=a").json()) == 4
    assert "llamacpp:" in swapper.http.get("/metrics?model=a").text
    assert "swapper_" in swapper.http.get("/metrics").text
    erased = swapper.http.post("/slots/0?action=erase", json={"model": "a"})
    assert erased.json()["error"]["code"] == "slots_are_managed"
    assert swapper.http.get("/slots?model=nope").json()["error"]["code"] == "model_not_found"


def test_a_realtime_socket_goes_to_the_model_in_its_query(serve):
    swapper = serve({"a": fake()})
    with connect(f"ws{swapper.url.removeprefix('http')}/v1/realtime?model=a") as socket:
        socket.send("Hello")
        assert socket.recv() == "Hello"
