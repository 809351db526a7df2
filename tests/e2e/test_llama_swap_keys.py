"""Keys that llama-swap gained after v250: pools, `fit`, defaults, capabilities and peers' lists."""

import http.server
import json
import threading

import pytest

from tests.support.servers import PATIENCE, fake, llama, wait_until


def seen(reply):
    assert reply.status_code == 200, reply.text
    return reply.json()["seen"]


def served_by(swapper, name):
    return swapper.chat(name).headers["x-swapper-model"]


def running(swapper):
    return {name for name, state in swapper.states().items() if state != "stopped"}


def listed(swapper):
    return {row["id"]: row for row in swapper.http.get("/v1/models").json()["data"]}


def reload(swapper, **keys):
    swapper.write_config(swapper.config | keys)
    swapper.http.post("/api/reload").raise_for_status()


def pool(size):
    return {"router": {"use": "capacity", "settings": {"capacity": {"pools": {"card": size}}}}}


def fit(*targets, **settings):
    return {"strategy": "fit", "targets": list(targets), "settings": settings}


def test_pools_decide_who_leaves_and_fit_chooses_by_that(serve, gate):
    amounts = {"dear": 5, "large": 5, "one": 3, "two": 2}
    models = {name: fake(capacities={"card": amount}) for name, amount in amounts.items()}
    models["dear"]["evict_cost"] = 4
    selectors = {"any": fit("large", "two"), "polite": fit("large", "one", no_evict=True)}
    swapper = serve(models, routing=pool(10), selectors=selectors, holdTurns=False)
    swapper.chat("dear")
    swapper.chat("one")
    assert served_by(swapper, "any") == "two"
    assert served_by(swapper, "polite") == "one"

    with swapper.stream("two", gate=str(gate)) as reply, swapper.send_only("large"):
        swapper.wait_for("two", state="draining")
        gate.touch()
        assert reply.rest()[-1] == "[DONE]"
        swapper.wait_for("large", state="ready")
    assert running(swapper) == {"dear", "large"}
    assert served_by(swapper, "any") == "large"

    reload(swapper, routing=pool(7))
    swapper.wait_for("large", state="stopped")
    refused = swapper.post("polite")
    assert (refused.status_code, refused.json()["error"]["code"]) == (429, "no_room")
    assert running(swapper) == {"dear"}

    reload(swapper, models=models | {"dear": models["dear"] | {"resident": True}})
    assert (
        'of the pool "card", and "dear" must stay'
        in swapper.post("large").json()["error"]["message"]
    )
    assert served_by(swapper, "any") == "two"


def test_fit_goes_by_a_budget_too(serve):
    sizes = {"large": "150MiB", "small": "60MiB", "other": "100MiB"}
    models = {name: fake(vram={"host": size}) for name, size in sizes.items()}
    selectors = {"any": {"strategy": "fit", "targets": ["large", "small"]}}
    swapper = serve(models, budget={"host": "200MiB"}, selectors=selectors)
    swapper.chat("other")
    assert served_by(swapper, "any") == "small"
    assert running(swapper) == {"other", "small"}


def test_a_question_mark_makes_a_default(serve):
    defaults = {"seed?": 7, "top_k?": 5, "min_p?": 1, "min_p": 2, "extra.deep?": 3, "model?": "x"}
    filters = {
        "stripParams": "top_k",
        "setParams": defaults,
        "setParamsByID": {"cool": {"seed?": 8, "top_p?": 0.5}},
    }
    swapper = serve({"a": fake(filters=filters)})
    always = swapper.body("a") | {"top_k": 5, "min_p": 2}
    assert seen(swapper.post("a"))["body"] == always | {"seed": 7, "extra": {"deep": 3}}
    for own in (0, False, None):
        fields = {"seed": own, "extra": {"deep": own}}
        assert seen(swapper.post("a", top_k=9, min_p=9, **fields))["body"] == always | fields
    sent = seen(swapper.post("cool", extra={"other": 1}))["body"]
    assert (sent["seed"], sent["top_p"], sent["extra"]) == (7, 0.5, {"other": 1, "deep": 3})


def test_a_profile_is_active_at_start_and_after_a_reload(serve):
    hooks = {"on_startup": {"profile": "work"}}
    swapper = serve({"a": fake()}, profiles={"work": {"pins": {"coder": "a"}}}, hooks=hooks)
    assert served_by(swapper, "coder") == "a"
    swapper.http.put("/api/profiles/active", json={"name": None}).raise_for_status()
    assert swapper.post("coder").status_code == 404
    reload(swapper)
    assert served_by(swapper, "coder") == "a"


def test_listings_fill_in_what_the_config_does_not_say(serve):
    film = {"in": ["text", "video"], "out": ["decisions"], "embeddings": True}
    swapper = serve(
        {
            "chat": llama(flags="-np 2 -c 1024", metadata={"context_length": 1}),
            "vectors": llama(flags="--embeddings"),
            "said": llama(capabilities=film),
            "quiet": llama(capabilities={"disableAuto": True, "tools": True}),
        }
    )
    swapper.chat("chat")
    swapper.unload()
    rows = listed(swapper)
    assert rows["chat"]["architecture"]["modality"] == "text->text"
    assert rows["chat"]["context_window"] == rows["chat"]["context_length"] == 512
    assert rows["chat"]["meta"]["llamaswap"]["context_length"] == 1
    assert rows["vectors"]["capabilities"] == {"embeddings": True}
    assert rows["said"]["architecture"]["modality"] == "text+video->decisions"
    assert rows["said"]["capabilities"].keys() >= {"embeddings", "decisions"}
    assert rows["quiet"]["capabilities"] == {"function_calling": True}
    assert rows["quiet"].keys().isdisjoint({"architecture", "context_length"})


class Lister(http.server.BaseHTTPRequestHandler):
    """Another server, with a list of models. It echoes what is posted to it."""

    protocol_version = "HTTP/1.1"

    def answer(self, status, content):
        data = content if isinstance(content, bytes) else json.dumps(content).encode()
        self.send_response(status)
        self.send_header("content-type", "application/json")
        self.send_header("content-length", len(data))
        self.send_header("location", "/v1/models")
        self.end_headers()
        self.wfile.write(data)

    def do_GET(self):
        self.server.asked.append((self.path, self.headers["authorization"]))
        self.server.may_answer.wait(PATIENCE)
        self.answer(*self.server.answers.get(self.path, (404, {})))

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["content-length"])))
        headers = {name.lower(): value for name, value in self.headers.items()}
        self.answer(200, {"seen": {"body": body, "headers": headers, "from": self.client_address}})

    def log_message(self, *_):
        pass


@pytest.fixture
def lister():
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Lister) as server:
        server.url = f"http://127.0.0.1:{server.server_port}"
        server.asked = []
        server.answers = {}
        server.may_answer = threading.Event()
        server.may_answer.set()
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield server
        server.may_answer.set()
        server.shutdown()


def rows(*entries):
    return 200, {"data": [{"id": entry} if isinstance(entry, str) else entry for entry in entries]}


def test_a_server_that_is_not_llama_cpp_is_asked_for_its_context(serve, lister):
    base = {"id": "base", "max_model_len": 9000, "architecture": {"input_modalities": ["image"]}}
    lister.answers = {"/v1/models": rows(base, {"id": "tuned", "max_model_len": 7000})}
    model = {"cmd": "sleep 600", "proxy": lister.url, "checkEndpoint": "none"}
    model |= {"disableKeepAlives": True, "capabilities": {"tools": True}}
    swapper = serve({"a": model})
    assert seen(swapper.post("a"))["from"] != seen(swapper.post("a"))["from"]
    wait_until(lambda: listed(swapper)["a"].get("context_window") == 9000)
    swapper.unload()
    assert listed(swapper)["a"]["capabilities"] == {"vision": True, "function_calling": True}

    for change, context in (
        ({"useModelName": "tuned"}, 7000),
        ({"capabilities": {"context": 100}}, 100),
        ({"capabilities": {"disableAuto": True}}, None),
        ({"cmd": "sleep 601"}, None),
    ):
        reload(swapper, models={"a": model | change})
        assert listed(swapper)["a"].get("context_length") == context


def test_a_peers_models_are_chosen_from_its_list(serve, lister):
    described = {
        "id": "fox-large",
        "name": "Fox",
        "description": "Quick.",
        "owned_by": "them",
        "context_length": 4000,
        "status": {"value": "loaded"},
        "meta": {"llamaswap": {"type": "model", "aliases": ["f"], "family": "fox"}},
    }
    relayed = {"id": "fox-relayed", "meta": {"llamaswap": {"type": "peer"}}}
    others = ("fox-embed", "fox-taken", "fox-mini", "hound")
    lister.answers = {"/v1/models": rows(described, relayed, *others), "/few": rows(relayed, "z")}
    far = {"proxy": lister.url, "models": ["fixed", "add fox", "remove embed$"], "apiKey": "theirs"}
    far["filters"] = {"setParams": {"top_k?": 20}}
    few = {"proxy": lister.url, "catalog": {"path": "/few", "limit": 1, "transitive": True}}
    swapper = serve(
        {"far/fox-taken": fake(aliases=["*-mini"])},
        peers={"far": far, "few": few, "plain": {"proxy": lister.url, "models": ["x"]}},
        selectors={"pinned": {"strategy": "pin", "targets": ["far/fox-large"]}},
        allowedOrigins=["https://chat.example"],
    )
    found = listed(swapper)
    peers = {name for name, row in found.items() if row["meta"]["llamaswap"]["type"] == "peer"}
    assert peers == {"far/fixed", "far/fox-large", "far/fox-mini", "few/fox-relayed", "plain/x"}
    fox = found["far/fox-large"]
    assert (fox["name"], fox["description"], fox["owned_by"]) == ("far: Fox", "Quick.", "them")
    assert (fox["context_window"], fox["status"]) == (4000, {"value": "loaded"})
    assert fox["meta"]["llamaswap"] == {"type": "peer", "peerID": "far", "family": "fox"}

    of_page = {"origin": "https://chat.example", "referer": "x", "sec-fetch-mode": "cors"}
    for name in ("far/fox-large", "fox-large", "pinned"):
        sent = seen(swapper.post(name, headers=of_page | {"x-mine": "1"}))
        assert (sent["body"]["model"], sent["body"]["top_k"]) == ("fox-large", 20)
        assert sent["headers"].keys() & {*of_page, "x-mine"} == {"x-mine"}
    assert served_by(swapper, "fox-mini") == "far/fox-taken", "a peer's list took a local name"
    assert {swapper.post(name).status_code for name in ("add fox", "far/hound")} == {404}

    far, few, plain = swapper.http.get("/api/peers").json()
    assert (far["models"], far["catalog"]["dropped"]) == (3, ["far/fox-taken"])
    assert (few["catalog"]["truncated"], few["catalog"]["source"]) == (1, "live")
    assert plain == {"id": "plain", "models": 1}
    assert swapper.http.post("/api/peers/plain/refresh").json() == plain
    assert swapper.http.post("/api/peers/none/refresh").status_code == 404
    assert set(lister.asked) == {("/v1/models", "Bearer theirs"), ("/few", None)}
    swapper.wait_for_log("Raise its catalog.limit")


def test_a_peers_last_list_outlasts_failures_reloads_and_restarts(serve, lister):
    lister.answers = {"/v1/models": rows("fox", "hound")}
    swapper = serve(peers={"far": {"proxy": lister.url}})
    assert seen(swapper.post("fox"))["body"]["model"] == "fox"
    wait_until(lambda: list(swapper.folder.glob("state/swapper/peers/*.json")))

    lister.may_answer.clear()
    swapper.restart()
    assert listed(swapper).keys() == {"far/fox", "far/hound"}
    reload(swapper, peers={"far": {"proxy": lister.url, "models": ["add ^h"]}})
    lister.answers = {
        "/v1/models": (200, b"<html>"),
        "/moved": (307, {}),
        "/huge": (200, b" " * 5**10),
    }
    lister.may_answer.set()
    swapper.wait_for_log("is not a list of models. Its last list stands")
    assert listed(swapper).keys() == {"far/hound"}
    assert swapper.http.get("/api/peers").json()[0]["catalog"]["source"] == "cache"

    paths = {
        name: {"proxy": lister.url, "catalog": {"path": f"/{name}"}} for name in ("huge", "moved")
    }
    reload(swapper, peers=paths)
    swapper.wait_for_log('"huge" did not list its models: its answer is over 4 MB')
    swapper.wait_for_log('"moved" did not list its models: it answered with 307')
    assert "no model has been found on its peer" in swapper.post("moved/fox").text
    assert listed(swapper) == {}


def test_a_peer_that_is_a_swapper_leaves_the_models_name_alone(serve):
    near = serve({"fox": fake()})
    reload(near, peers={"far": {"proxy": near.url, "models": ["fox"]}})
    assert served_by(near, "far/fox") == "far/fox"
