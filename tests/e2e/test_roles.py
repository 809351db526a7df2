"""Users and admins on one swapper."""

import re
import signal

import httpx
import pytest
from starlette.routing import WebSocketRoute
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from swapper.api.routes import ROUTES
from swapper.cluster.node_auth import HEADER
from tests.support.clusters import node_of, signed
from tests.support.servers import fake, llama, user, wait_until

KEYS = [
    "admins-key",
    {"key": "kids-key", "name": "kids", "models": ["chat"]},
    {"key": "anns-key", "name": "ann"},
    {"key": "bobs-key", "name": "bob", "role": "admin"},
]
KIDS, ANN, BOB = ({"authorization": f"Bearer {n}-key"} for n in ("kids", "anns", "bobs"))

# Written out, so that opening a route to users takes a change here too.
CALLS = """/v1/chat/completions /v1/completions /v1/responses /v1/messages /completion /infill
/v1/messages/count_tokens /v1/embeddings /v1/rerank /v1/reranking /rerank /reranking
/v/chat/completions /v/completions /v/responses /v/messages /v/messages/count_tokens /v/embeddings
/v/rerank /v/reranking /chat/completions /completions /responses /embedding /embeddings /tokenize
/detokenize /apply-template /v1/systemone /chat/completions/input_tokens /responses/input_tokens
/v1/chat/completions/input_tokens /v1/responses/input_tokens /tts /audio/speech
/audio/transcriptions /v1/chat/completions/control /audioapi/v1/tasks/run /v1/audio/speech
/v1/audio/transcriptions /v1/images/generations /v1/images/edits /sdapi/v1/txt2img /sdapi/v1/img2img
/ollama/api/chat /ollama/api/generate /ollama/api/embed /ollama/api/embeddings /v2/rerank"""
FOR_A_MODEL = {("POST", path) for path in CALLS.split()}
FOR_A_MODEL |= {("GET", "/v1/audio/voices"), ("GET", "/sdapi/v1/loras")}
FOR_NODES = FOR_A_MODEL | {("DELETE", "/api/sessions"), ("DELETE", "/api/sessions/{name}")}
FOR_NODES |= {("POST", "/api/cluster/snapshot"), ("POST", "/api/cluster/handover")}
FOR_NODES |= {("POST", "/v1/audio/voices")}
FOR_A_MODEL |= {("GET", "/props"), ("POST", "/models/load"), ("POST", "/ollama/api/show")}
FOR_A_MODEL |= {("SOCKET", "/v1/realtime"), ("GET", "/api/models/show/{name}")}
READS = """/ /ui /ui/{name} /favicon.ico /upstream /health /v1/health /wol-health /llama
/llama/{file} /api/status /api/live /api/updates /api/updates/models
/api/requests /api/usage /api/sessions /api/sessions/{name} /api/version /v1/models /v1/models/
/v1/models/{name} /models /models/sse /v1/stream /ollama /ollama/ /ollama/api/version
/ollama/api/status /ollama/api/tags /ollama/api/ps"""
FOR_USERS = FOR_A_MODEL | {("GET", path) for path in READS.split()}
FOR_USERS |= {("DELETE", p) for p in ("/v1/stream", "/api/sessions", "/api/sessions/{name}")}
FOR_USERS |= {("POST", "/v1/streams/lookup"), ("POST", "/api/inflight/{number}/cancel")}


def route_table():
    for route in ROUTES:
        for method in ["SOCKET"] if isinstance(route, WebSocketRoute) else route.methods - {"HEAD"}:
            yield method, route.path_format


def status_of(swapper, method, path, model, headers):
    parts = {"name": model, "rest": f"{model}/slots", "file": "index.html", "source": "proxy"}
    path = re.sub(r"\{(\w+)\}", lambda found: parts.get(found[1], "0"), path)
    body = {"model": model, "messages": [user("Hi")], "prompt": "Hi", "input": "Hi", "hashes": []}
    options = {"params": {"model": model}, "json": body}
    if callable(headers):
        headers = headers(swapper.http.build_request(method, path, **options))
    headers = {"authorization": "", **headers}
    if method == "SOCKET":
        try:
            url = f"ws{swapper.url[4:]}{path}?model={model}"
            with connect(url, additional_headers=headers, proxy=None):
                return 101
        except InvalidStatus as refusal:
            return refusal.response.status_code
    with swapper.http.stream(method, path, headers=headers, **options) as reply:
        return reply.status_code


def test_every_route_is_closed_to_users_and_nodes_unless_it_is_listed(cluster):
    models = {name: fake("--slots 2") for name in ("chat", "big", "comfyui_auto", "audiocpp_auto")}
    swapper = cluster.add(models, key="admins-key", apiKeys=KEYS)

    def passed(routes, model, headers):
        return {r for r in routes if status_of(swapper, *r, model, headers) not in (401, 403)}

    def as_node(request):
        return {HEADER: signed(request, "n0", model="chat").headers[HEADER]}

    assert passed(FOR_A_MODEL, "big", KIDS) == set()
    assert swapper.loads() == 0
    assert passed(route_table(), "chat", KIDS) == FOR_USERS
    assert passed(route_table(), "chat", as_node) == FOR_NODES
    assert swapper.model("big")["loads"] == 0


def test_a_user_gets_only_inference_and_the_page_under_upstream(serve):
    peers = {"cloud": {"proxy": "http://127.0.0.1:1", "models": ["far"]}}
    keys = ["admins-key", {"key": "kids-key", "models": ["chat", "far"]}]
    swapper = serve({"chat": llama(), "big": fake()}, key="admins-key", apiKeys=keys, peers=peers)

    def status(method, path):
        body = swapper.body("chat") if method == "POST" else None
        return swapper.http.request(
            method, f"/upstream/{path}", json=body, headers=KIDS
        ).status_code

    assert status("POST", "chat/v1/chat/completions") == status("GET", "chat/props") == 200
    assert status("GET", "chat/") == swapper.http.get("/upstream/chat/").status_code
    for path in ("lora-adapters", "props", "slots/0", "v1/chat/completions/../../../props"):
        assert status("POST", f"chat/{path.replace('..', '%2e%2e')}") == 403
    for path in ("chat/metrics", "chat/slots", "chat/lora-adapters", "big/props", "far/v1/models"):
        assert status("GET", path) == 403
    assert "big" not in swapper.http.get("/upstream/nope/props", headers=KIDS).text


def test_a_user_has_only_its_models_by_any_name(serve):
    models = {"chat": fake("--slots 1", aliases=["gpt-*"]), "big": fake("--slots 1", aliases=["*"])}
    selectors = {"any": {"strategy": "warm", "targets": ["big", "chat"]}}
    swapper = serve(models, key="admins-key", apiKeys=KEYS, selectors=selectors, defaultModel="big")
    swapper.chat("chat")
    swapper.chat("big", headers=ANN)
    for name in ("big", "any", "warm:big", "whatever", None):
        refusal = swapper.post(name, headers=KIDS)
        assert refusal.status_code == 403
        assert refusal.json()["error"]["message"].endswith("Use one of: chat.")
    assert swapper.http.get("/api/ps", headers=KIDS).json()["models"] == []
    for name in ("warm", "gpt-4", "chat"):
        assert swapper.chat(name, headers=KIDS).headers["x-swapper-model"] == "chat"
    for path in ("/v1/models", "/models", "/api/tags", "/api/status"):
        listed = swapper.http.get(path, headers=KIDS).text
        assert ('"chat"' in listed, "big" in listed, "fake_server" in listed) == (True, 0, 0)
    assert "big" not in str(swapper.http.get("/api/updates", headers=KIDS).json()["changes"])
    assert "big" not in swapper.cli("models", "list", SWAPPER_API_KEY="kids-key").stdout
    assert swapper.cli("status", SWAPPER_API_KEY="kids-key").returncode == 0
    unloading = swapper.cli("models", "unload", "chat", SWAPPER_API_KEY="kids-key")
    assert (unloading.returncode, "needs an admin's key" in unloading.stderr) == (1, True)


def test_a_profile_that_renames_a_model_does_not_open_it(serve):
    models, frugal = {"chat": fake(), "big": fake(aliases=["huge"])}, {"pins": {"big": "chat"}}
    swapper = serve(models, key="admins-key", apiKeys=KEYS, profiles={"frugal": frugal})
    swapper.http.put("/api/profiles/active", json={"name": "frugal"}).raise_for_status()
    assert swapper.chat("big", headers=KIDS).headers["x-swapper-model"] == "chat"
    for path in ("/models/load", "/upstream/huge/v1/chat/completions"):
        assert swapper.http.post(path, json=swapper.body("big"), headers=KIDS).status_code == 403


def test_keep_alive_is_an_admins_to_set(serve):
    swapper = serve({"chat": llama()}, key="admins-key", apiKeys=KEYS)
    body = {"model": "chat", "keep_alive": 0, "stream": False, "options": {"num_predict": 1}}
    reply = swapper.http.post("/api/generate", json=body | {"prompt": "Hi"}, headers=KIDS)
    assert reply.headers["x-swapper-ignored"] == "keep_alive"
    assert swapper.http.post("/api/generate", json=body, headers=KIDS).status_code == 403
    assert swapper.states() == {"chat": "ready"}


def test_a_user_sees_cancels_and_forgets_only_its_own(serve, gate):
    swapper = serve({"chat": llama(), "held": fake()}, key="admins-key", apiKeys=KEYS)

    def get(path, key):
        return swapper.http.get(path, headers=key).json()

    swapper.chat("chat", headers=ANN | {"x-swapper-session": "diary"})
    swapper.chat("chat", "Hello again", headers=KIDS)
    (anns,), (kids,) = (get("/api/sessions", key)["sessions"] for key in (ANN, KIDS))
    slots = get("/api/status", KIDS)["models"][0]["slots"]
    assert {slot["session"] for slot in slots} == {None, kids["id"]}
    assert swapper.http.delete(f"/api/sessions/{anns['id']}", headers=KIDS).status_code == 404
    assert swapper.http.delete("/api/sessions?key=ann", headers=KIDS).status_code == 403
    assert swapper.http.delete("/api/sessions", headers=KIDS).json() == {"forgotten": 1}
    assert "diary" in swapper.cli("sessions", "list", "--key", "ann").stdout

    with swapper.stream("held", headers=ANN, gate=str(gate)) as running:
        (call,) = get("/api/status", ANN)["running"]
        seen = get("/api/status", KIDS)
        assert (seen["running"], seen["totals"]["requests"]) == ([], 1)
        cancel = f"/api/inflight/{call['id']}/cancel"
        assert swapper.http.post(cancel, headers=KIDS).status_code == 403
        assert swapper.http.post(cancel, headers=ANN).status_code == 200
        assert running.rest()[-1]["error"]["code"] == "cancelled"
    swapper.last_request()
    assert [r["key"] for r in get("/api/requests", KIDS)["requests"]] == ["kids"]
    assert [r["key"] for r in get("/api/requests", BOB)["requests"]] == ["ann", "kids", "ann"]
    with swapper.http.stream("GET", "/api/live", headers=KIDS) as live:
        first = next(live.iter_lines())
        assert ('"kids"' in first, '"ann"' in first, '"id":"held"' in first) == (True, 0, 0)
    assert (
        swapper.cli("sessions", "forget", "--all", "--key", "ann").stdout == "Forgot 1 session.\n"
    )


def test_a_keys_name_is_shown_and_the_key_never(serve):
    swapper = serve({"chat": llama()}, key="admins-key", apiKeys=KEYS, logFormat="json")
    swapper.chat("chat", headers=KIDS)
    swapper.http.get("/logs", headers=ANN)
    swapper.http.post("/api/models/unload", headers=BOB)
    swapper.wait_for_log("bob asks for POST")
    assert re.search(r"200 in .* for kids", swapper.log)
    assert "403 not_allowed for ann" in swapper.log
    metrics = swapper.http.get("/metrics").text
    assert 'swapper_key_requests_total{key="kids",model="chat"} 1' in metrics
    assert 'swapper_key_tokens_total{key="kids",kind="generated"} 8' in metrics
    assert 'swapper_key_errors_total{code="not_allowed",key="ann"} 1' in metrics
    assert "s-key" not in swapper.log + metrics + swapper.http.get("/api/requests").text


@pytest.mark.parametrize("afterwards", [[], [{"key": "other-key"}]], ids=["removed", "demoted"])
def test_a_reload_ends_the_streams_of_a_key_that_it_changes(serve, afterwards):
    swapper = serve({"a": fake()}, key="admins-key", apiKeys=["admins-key", "other-key"])
    other = {"authorization": "Bearer other-key"}
    requests = [swapper.http.build_request("GET", "/logs/stream")]
    requests += [
        swapper.http.build_request("GET", path, headers=other)
        for path in ("/logs/stream", "/api/live", "/models/sse")
    ]
    own, *streams = (swapper.http.send(request, stream=True) for request in requests)
    assert [stream.status_code for stream in (own, *streams)] == [200] * 4
    url = f"ws{swapper.url[4:]}/upstream/a/ws"
    with connect(url, additional_headers=other, proxy=None) as socket:
        swapper.write_config(swapper.config | {"apiKeys": ["admins-key", *afterwards]})
        swapper.process.send_signal(signal.SIGHUP)
        with pytest.raises(ConnectionClosed):
            socket.recv(timeout=30)
    assert not any(b"reloaded" in stream.read() for stream in streams)
    assert any("reloaded" in line for line in own.iter_lines())


def test_the_first_key_ends_the_streams_that_had_none(serve):
    swapper = serve({"a": fake()})
    with swapper.http.stream("GET", "/logs/stream") as stream:
        assert stream.status_code == 200
        swapper.write_config(swapper.config | {"apiKeys": ["admins-key"]})
        swapper.process.send_signal(signal.SIGHUP)
        assert b"reloaded" not in stream.read()


def test_one_user_cannot_take_the_whole_queue(serve, gate):
    limits = {"userRequests": 2, "userBytes": "1MiB"}
    models = {"chat": fake(f"--load-gate {gate}")}
    swapper = serve(models, key="admins-key", apiKeys=KEYS, limits=limits)
    with swapper.send_only("chat", "x" * 600_000, KIDS):
        swapper.wait_for("chat", queued=1)
        assert "limits.userBytes" in swapper.post("chat", "x" * 600_000, KIDS).text
        with swapper.send_only("chat", headers=KIDS), swapper.send_only("chat", headers=ANN) as ann:
            swapper.wait_for("chat", queued=3)
            assert "limits.userRequests" in swapper.post("chat", headers=KIDS).text
            gate.touch()
            assert ann.recv(12) == b"HTTP/1.1 200"
    wait_until(lambda: swapper.post("chat", headers=KIDS).status_code == httpx.codes.OK)


def test_a_user_stays_a_user_on_another_node(cluster):
    door, other = cluster.start(
        {}, {"chat": llama(), "big": fake()}, key="admins-key", apiKeys=KEYS
    )
    assert node_of(door.chat("chat", headers=KIDS)) == "n1"
    assert other.last_request()["key"] == "kids"
    assert door.post("big", headers=KIDS).status_code == 403
    assert '"big"' not in door.http.get("/api/status", headers=KIDS).text
    body = {"model": "chat", "prompt": "Hi", "keep_alive": 0, "options": {"num_predict": 1}}
    door.http.post("/api/generate", json=body, headers=KIDS).raise_for_status()
    other.last_request()
    assert other.states()["chat"] == "ready"
