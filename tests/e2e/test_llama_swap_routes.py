"""llama-swap's routes, filters and ways of naming a model."""

import json

import psutil
import pytest
from websockets.exceptions import ConnectionClosed, InvalidStatus
from websockets.sync.client import connect

from swapper.api.routes.inference import POST_PATHS
from tests.support.servers import assistant, fake, free_port, llama, user, wait_until
from tests.support.texts import prose


def seen(reply):
    return reply.raise_for_status().json()["seen"]


def served_by(swapper, *args, **fields):
    return swapper.chat(*args, **fields).headers["x-swapper-model"]


def test_every_inference_route_is_relayed_even_without_a_content_type(serve):
    swapper = serve({"a": fake()})
    body = json.dumps({"model": "a", "messages": []})
    form = {"content-type": "application/x-www-form-urlencoded"}  # what `curl -d` sends
    paths = {
        path: seen(swapper.http.post(path, content=body, headers=form))["path"]
        for path in POST_PATHS
    }
    assert (paths["/v/messages"], paths["/audioapi/v1/tasks/run"]) == ("/messages", "/v1/tasks/run")
    assert all(
        sent == path for path, sent in paths.items() if not path.startswith(("/v/", "/audioapi"))
    )
    assert seen(swapper.http.get("/sdapi/v1/loras?model=a"))["path"] == "/sdapi/v1/loras?model=a"


def test_an_upload_is_spooled_and_gets_the_models_own_name(serve, tmp_path):
    swapper = serve({"a": fake(useModelName="whisper-1")})
    swapper.chat("a")
    process = psutil.Process(swapper.process.pid)
    before = process.memory_info().rss
    with (tmp_path / "long.wav").open("w+b") as audio:
        audio.truncate(150 << 20)
        form = {
            "data": {"model": "a", "language": "en"},
            "files": {"file": ("é.wav", audio, "audio/wav")},
        }
        reply = swapper.http.post("/v1/audio/transcriptions", **form)
    assert reply.json()["size"] > 150 << 20
    sent = seen(reply)["body"].encode("latin-1").decode()
    assert all(
        part in sent
        for part in ("\r\nwhisper-1\r\n", "\r\nen\r\n", 'filename="é.wav"', "audio/wav")
    )
    assert process.memory_info().rss - before < 50 << 20


def test_filters_apply_in_order(serve):
    filters = {
        "stripParams": "top_p, model, options.secret",
        "setParams": {"temperature": 0.5, "options.depth": 2, "whole": {"a": 1}, "model": "no"},
        "setParamsByID": {"${MODEL_ID}:cold": {"temperature": 0.0, "whole.b": [1]}},
    }
    swapper = serve({"a": fake(filters=filters, useModelName="inner")})
    asked = {"top_p": 1, "options": {"secret": 1, "kept": 1}, "whole": {"gone": 1}}
    for name, changed in (("a:cold", {"temperature": 0.0, "whole": {"a": 1, "b": [1]}}), ("a", {})):
        assert seen(swapper.post(name, **asked))["body"] == swapper.body(
            "inner",
            **{"temperature": 0.5, "options": {"kept": 1, "depth": 2}, "whole": {"a": 1}} | changed,
        )


def test_the_model_list(serve):
    model = fake(
        name="A",
        aliases=["also", "any-*"],
        metadata={"port": "${PORT}", "size": 7},
        capabilities={"in": ["text", "image"], "out": ["text"], "tools": True, "context": 4096},
    )
    swapper = serve(
        {"a": model},
        includeAliasesInList=True,
        peers={"far": {"proxy": "http://127.0.0.1:9", "models": ["x"]}},
        selectors={"s": {"strategy": "pin", "targets": ["a"]}},
    )
    listed = {entry["id"]: entry for entry in swapper.http.get("/v1/models").json()["data"]}
    kinds = {name: entry["meta"]["llamaswap"]["type"] for name, entry in listed.items()}
    assert kinds == {"a": "model", "also": "alias", "far/x": "peer", "s": "selector"}
    assert listed["a"]["meta"] == {
        "llamaswap": {
            "type": "model",
            "aliases": ["also"],
            "port": str(swapper.start_port),
            "size": 7,
        },
        "n_ctx": 4096,
    }
    assert listed["a"]["capabilities"] == {"vision": True, "function_calling": True}
    assert listed["a"]["architecture"]["modality"] == "text+image->text"
    assert swapper.http.get("/v1/models/a").json() == listed["a"]


def test_running_unload_and_version(serve):
    swapper = serve({"org/a": fake("--api-key hunter22", ttl=60, aliases=["short"])})
    for unload, answer in (
        (lambda: swapper.http.get("/unload"), "OK"),
        (lambda: swapper.http.post("/api/models/unload"), '{"msg":"ok"}'),
        (lambda: swapper.http.post("/api/models/unload/org/a"), "OK"),
        (lambda: swapper.http.post("/api/models/unload/short"), "OK"),
    ):
        swapper.chat("short")
        (row,) = swapper.http.get("/running").json()["running"]
        assert (row["model"], row["state"], row["ttl"]) == ("org/a", "ready", 60)
        assert row["cmd"].endswith(f"--port {swapper.start_port} --api-key [secret]")
        assert unload().text == answer
        assert swapper.http.get("/running").json() == {"running": []}
    assert swapper.http.post("/api/models/unload/nope").status_code == 404
    assert swapper.http.get("/api/version").json().keys() == {"version", "commit", "build_date"}


def test_upstream_reaches_any_route_and_keeps_the_cache(serve):
    swapper = serve({"org/a": llama(), "org": fake()})
    tokens = swapper.http.post("/upstream/org/a/tokenize", json={"content": "abc"})
    assert len(tokens.json()["tokens"]) == 4
    body = swapper.body("ignored", prose(1, 300))
    swapper.http.post("/upstream/org/a/v1/chat/completions", json=body).raise_for_status()
    assert seen(swapper.http.get("/upstream/org/x%2Fy%20z?q=%26"))["path"] == "/x%2Fy%20z?q=%26"
    assert swapper.chat("org/a", prose(1, 300)).evaluated == 1
    redirect = swapper.http.get("/upstream/org/a?x=1", follow_redirects=True).history[0]
    assert (redirect.status_code, redirect.headers["location"]) == (301, "./a/?x=1")
    assert swapper.http.post("/upstream/org/a").status_code == 308
    assert swapper.http.get("/upstream/nope/").status_code == 404


def test_a_poll_never_loads_a_model(serve):
    swapper = serve({"a": llama()})
    polls = ["/props?model=a", "/upstream/a/props", "/upstream/a/slots", "/upstream/a/app.js"]
    assert [swapper.http.get(path).status_code for path in polls] == [409] * 4
    for path in ("/running", "/v1/models", "/health", "/wol-health", "/logs", "/api/profiles"):
        swapper.http.get(path).raise_for_status()
    assert swapper.loads() == 0
    swapper.chat("a")
    live = swapper.http.get("/props?model=a").json()
    swapper.http.get("/unload")
    assert swapper.http.get("/props?model=a").json() == live
    assert swapper.states() == {"a": "stopped"}


def socket_to(swapper, path):
    return connect(swapper.url.replace("http", "ws") + path, proxy=None)


def test_a_websocket_holds_its_model_until_it_closes(serve, threads):
    swapper = serve({"a": fake(), "b": fake()})
    with socket_to(swapper, "/upstream/a/ws") as socket:
        waiting = threads.submit(swapper.chat, "b")
        swapper.wait_for("a", state="draining")
        for message in ("é", b"\xff"):
            socket.send(message)
            assert socket.recv() == message
    assert waiting.result().text


def test_a_waiting_websocket_can_be_cancelled_or_leave_and_forces_no_swap(serve, threads, gate):
    swapper = serve({"a": fake(), "b": fake()})
    with swapper.stream("b", gate=str(gate)) as running:
        cancelled = threads.submit(socket_to, swapper, "/upstream/a/ws")
        (waiting,) = wait_until(lambda: swapper.status()["queue"])
        swapper.http.post(f"/api/inflight/{waiting['id']}/cancel").raise_for_status()
        wait_until(lambda: not swapper.status()["queue"], "the cancel to take effect")
        with pytest.raises(InvalidStatus, match="410"):
            cancelled.result()

        with swapper.connection() as leaving:
            leaving.sendall(
                b"GET /upstream/a/ws HTTP/1.1\r\nhost: localhost\r\nconnection: upgrade\r\n"
                b"upgrade: websocket\r\nsec-websocket-version: 13\r\n"
                b"sec-websocket-key: MDEyMzQ1Njc4OWFiY2RlZg==\r\n\r\n"
            )
            swapper.wait_for("a", queued=1)
        swapper.wait_for("a", queued=0)
        gate.touch()
        running.rest()
    swapper.chat("b")
    assert swapper.loads() == 1


def test_a_silent_websocket_gives_way(serve):
    swapper = serve({"a": fake(), "b": fake()}, stallTimeout="300ms")
    with socket_to(swapper, "/upstream/a/ws") as socket:
        swapper.chat("b")
        with pytest.raises(ConnectionClosed, match="1001"):
            socket.recv()


def test_comfyui_is_loaded_by_anything_but_what_an_open_tab_asks_for(serve):
    swapper = serve({"comfyui_auto": fake(), "b": fake()})
    for poll in ("/comfyui/api/jobs?limit=9", "/comfyui/assets/index.js", "/comfyui/ws/a"):
        assert swapper.http.get(poll).status_code == 409
    for method, path in (("GET", "/queue"), ("POST", "/api/jobs")):
        assert seen(swapper.http.request(method, f"/comfyui{path}"))["path"] == path
        swapper.unload()
    with pytest.raises(InvalidStatus, match="409"):
        socket_to(swapper, "/comfyui/ws")
    assert seen(swapper.http.get("/comfyui/"))["path"] == "/"
    with socket_to(swapper, "/comfyui/ws"):
        swapper.chat("b")


def test_logs(serve):
    swapper = serve({"a": fake("--say from-a"), "b": fake("--say from-b")})
    swapper.chat("a")
    assert all(part in swapper.http.get("/logs").text for part in ("from-a", "a: loaded"))
    assert swapper.http.get("/logs/stream/nope").status_code == 400
    with (
        swapper.http.stream("GET", "/logs/stream/upstream") as both,
        swapper.http.stream("GET", "/logs/stream/b?no-history") as only_b,
        swapper.http.stream("GET", "/logs/stream/proxy?no-history") as proxy,
    ):
        swapper.chat("b")
        lines = both.iter_lines()
        assert [next(lines) for _ in range(3)] == ["from-a", "listening", "from-b"]
        assert next(only_b.iter_lines()) == "from-b"
        assert "a: stopped" in next(line for line in proxy.iter_lines() if "stopped" in line)


def test_cancel_ends_a_stream_with_an_error(serve, gate):
    swapper = serve({"a": fake()})
    with swapper.stream("a", gate=str(gate)) as stream:
        assert swapper.http.post("/api/inflight/1/cancel").json() == {"msg": "ok"}
        assert stream.rest()[-1]["error"]["code"] == "cancelled"
    assert swapper.http.post("/api/inflight/1/cancel").status_code == 404


def test_a_concurrency_limit_applies_only_where_it_is_set(serve, threads, gate):
    swapper = serve({"limited": fake(concurrencyLimit=1), "open": fake()})
    with swapper.stream("limited", gate=str(gate)):
        refusal = swapper.post("limited")
        assert (refusal.status_code, refusal.headers["retry-after"]) == (429, "1")
        assert refusal.json()["error"]["code"] == "concurrency_limit"
        replies = [threads.submit(swapper.chat, "open") for _ in range(30)]
        swapper.wait_for("open", queued=30)
    assert all(reply.result().text for reply in replies)


def test_profiles_rename_and_disable(serve):
    profile = {"description": "Cheap", "pins": {"best": "b", "a": None}}
    swapper = serve({"a": fake(aliases=["best"]), "b": fake()}, profiles={"cheap": profile})
    assert served_by(swapper, "best") == "a"
    assert swapper.http.put("/api/profiles/active", json={"name": "cheap"}).json() == {
        "active": "cheap"
    }
    assert (served_by(swapper, "best"), swapper.post("a").status_code) == ("b", 404)
    assert swapper.http.get("/api/profiles").json() == {
        "active": "cheap",
        "profiles": [{"id": "cheap", **profile}],
    }
    assert [entry["id"] for entry in swapper.http.get("/v1/models").json()["data"]] == ["b", "best"]
    for body, status in (({"name": "x"}, 404), ({}, 400), ({"name": None}, 200)):
        assert swapper.http.put("/api/profiles/active", json=body).status_code == status
    assert served_by(swapper, "a") == "a"


def test_an_old_profile_runs_its_models_together(serve):
    swapper = serve({name: fake() for name in "abc"}, profiles={"pair": ["a", "b"]})
    assert [served_by(swapper, name) for name in ("pair:a", "pair:b")] == ["a", "b"]
    assert swapper.states() == {"a": "ready", "b": "ready", "c": "stopped"}
    swapper.chat("c")
    assert swapper.states() == {"a": "stopped", "b": "stopped", "c": "ready"}


def test_groups_and_preloading(serve):
    groups = {
        "pair": {"members": ["a", "b"], "swap": False},
        "always": {"members": ["small"], "exclusive": False, "persistent": True},
    }
    hooks = {"on_startup": {"preload": ["small", "a", "b", "unknown"]}}
    swapper = serve({name: fake() for name in ("a", "b", "c", "small")}, groups=groups, hooks=hooks)
    wait_until(lambda: list(swapper.states().values()) == ["ready", "ready", "stopped", "ready"])
    swapper.chat("c")
    assert list(swapper.states().values()) == ["stopped", "stopped", "ready", "ready"]


def test_selectors(serve, gate):
    selectors = {
        name: {"strategy": name, "targets": ["a", "b"]} for name in ("pin", "warm", "spillover")
    }
    groups = {"both": {"members": ["a", "b"], "swap": False}}
    swapper = serve({"a": fake(), "b": fake()}, selectors=selectors, groups=groups)
    swapper.chat("b")
    assert [served_by(swapper, name) for name in ("warm", "spillover", "pin")] == ["b", "b", "a"]
    session, opening = {"x-swapper-session": "s"}, [user("An opening.")]
    with swapper.stream("spillover", gate=str(gate)) as stream:
        assert stream.headers["x-swapper-model"] == "a"
        assert served_by(swapper, "spillover", headers=session) == "b"
        assert served_by(swapper, "spillover", opening) == "b"
    swapper.wait_for("a", in_flight=0)
    assert served_by(swapper, "spillover") == "a"
    assert served_by(swapper, "spillover", headers=session) == "b"
    assert served_by(swapper, "spillover", [*opening, assistant("x"), user("More.")]) == "b"


def test_peers(serve, bare, gate):
    remote = bare(command=fake()["cmd"])
    peers = {
        "far": {
            "proxy": remote.url,
            "models": ["org/x", "a"],
            "apiKey": "their-key",
            "filters": {"setParams": {"top_k": 1}},
            "timeouts": {"responseHeader": "500ms"},
        },
        "down": {"proxy": f"http://127.0.0.1:{free_port()}", "models": ["y"]},
    }
    swapper = serve({"a": fake()}, peers=peers, apiKeys=["our-key"], key="our-key")
    for name in ("org/x", "far/org/x"):
        sent = seen(swapper.post(name))
        assert (sent["body"]["model"], sent["body"]["top_k"]) == ("org/x", 1)
        assert (sent["headers"]["authorization"], sent["headers"]["x-api-key"]) == (
            "Bearer their-key",
            "their-key",
        )
    assert (served_by(swapper, "a"), served_by(swapper, "far/a")) == ("a", "far/a")
    assert swapper.post("y").status_code == 502
    assert "responseHeader" in swapper.post("org/x", gate=str(gate)).text
