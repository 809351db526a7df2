"""llama-swap's settings and routes for limits, other sites, logs, pauses and voices."""

import re

import pytest
from websockets.exceptions import InvalidStatus
from websockets.sync.client import connect

from tests.support.servers import fake, wait_until

LISTED = {"origin": "https://chat.example"}
UNLISTED = {"origin": "https://other.example"}
TOGETHER = {"all": {"members": ["a", "b"], "swap": False}}


def code_of(reply):
    return reply.status_code, reply.json()["error"]["code"]


def cors_of(reply):
    prefix = "access-control-"
    return {k.removeprefix(prefix): v for k, v in reply.headers.items() if k.startswith(prefix)}


def test_the_global_limit_counts_inference_on_every_model_and_peer(serve, bare, gate):
    peers = {"far": {"proxy": bare(command=fake()["cmd"]).url, "models": ["x"]}}
    models = {"a": fake(), "b": fake()}
    swapper = serve(models, groups=TOGETHER, peers=peers, globalConcurrencyLimit=1)
    for running in ("a", "x"):
        with swapper.stream(running, gate=str(gate)):
            refusals = [swapper.post(name) for name in ("a", "b", "x")]
            assert set(map(code_of, refusals)) == {(429, "concurrency_limit")}
            assert refusals[0].headers["retry-after"] == "1"
            assert swapper.http.post("/api/chat", json=swapper.body("b")).status_code == 429
            passed = swapper.http.post("/upstream/b/v1/chat/completions", json=swapper.body("b"))
            assert passed.status_code == 200
            assert swapper.http.get("/props?model=b").status_code == 200
        wait_until(lambda: not swapper.status()["running"])
    assert [swapper.post("b").status_code for _ in range(20)] == [200] * 20


def test_the_body_limit_holds_for_json_and_uploads(serve):
    swapper = serve({"a": fake()}, maxRequestBodyMB=1)
    upload = {"data": {"model": "a"}, "files": {"file": b"x" * (1 << 20)}}
    refusals = [
        swapper.post("a", "x" * (1 << 20)),
        swapper.http.post("/v1/audio/transcriptions", **upload),
    ]
    assert set(map(code_of, refusals)) == {(413, "request_too_large")}
    assert all("maxRequestBodyMB" in refusal.text for refusal in refusals)
    assert swapper.post("a", "x" * 1_000_000).status_code == 200


def test_a_listed_site_gets_the_configured_headers_and_others_stay_refused(serve):
    cors = {
        "allowedOrigins": ["https://chat.example"],
        "allowCredentials": True,
        "allowPrivateNetwork": True,
        "allowedMethods": ["GET", "POST"],
        "allowedHeaders": ["Content-Type"],
        "exposedHeaders": ["Retry-After"],
        "maxAge": 60,
    }
    swapper = serve({"a": fake()}, security={"cors": cors})
    asks = {"access-control-request-private-network": "true"}
    preflight = cors_of(swapper.http.options("/v1/chat/completions", headers=LISTED | asks))
    assert preflight.pop("expose-headers").endswith(", Retry-After")
    assert preflight == {
        "allow-origin": "https://chat.example",
        "allow-credentials": "true",
        "allow-private-network": "true",
        "allow-methods": "GET, POST",
        "allow-headers": "Content-Type",
        "max-age": "60",
    }
    assert cors_of(swapper.chat("a", headers=LISTED))["allow-origin"] == "https://chat.example"
    assert cors_of(swapper.chat("a")) == {}
    refusal = swapper.post("a", headers=UNLISTED)
    assert (code_of(refusal), cors_of(refusal)) == ((403, "origin_not_allowed"), {})


@pytest.mark.parametrize("has_credentials", [False, True])
def test_with_keys_only_listed_sites_read_replies_or_borrow_a_password(serve, has_credentials):
    cors = {"allowedOrigins": ["https://chat.example"], "allowCredentials": has_credentials}
    swapper = serve(apiKeys=["the-key"], security={"cors": cors})
    key = {"x-api-key": "the-key"}
    allowed = cors_of(swapper.http.get("/v1/models", headers=LISTED | key))
    assert allowed["allow-origin"] == "https://chat.example"
    assert ("allow-credentials" in allowed) == has_credentials
    assert cors_of(swapper.http.get("/v1/models", headers=UNLISTED | key)) == {}

    def with_password(headers):
        return swapper.http.get("/unload", headers=headers, auth=("", "the-key")).status_code

    assert with_password(LISTED) == (200 if has_credentials else 403)
    sites = ("cross-site", "same-site", "same-origin")
    assert [with_password({"sec-fetch-site": site}) for site in sites] == [403, 403, 200]


def test_the_access_log_has_its_own_stream_and_no_query_key_or_forged_field(serve):
    models = {"a": fake("--say from-a")}
    swapper = serve(models, logToStdout="proxy, http", apiKeys=["the-key"], key="the-key")
    agent = {"user-agent": 'odd" 500 the-key', "x-forwarded-for": "forged, 192.0.2.7"}
    with swapper.http.stream("GET", "/logs/stream/http?no-history") as stream:
        swapper.http.get("/health")
        size = len(swapper.http.get("/v1/models?text=private", headers=agent).content)
        line = next(stream.iter_lines())
    expected = f'Request 192.0.2.7 "GET /v1/models HTTP/1.1" 200 {size} "odd\\" 500 [secret]" '
    assert expected in line
    swapper.chat("a")
    swapper.wait_for_log(re.escape('"POST /v1/chat/completions HTTP/1.1" 200'))
    assert expected in swapper.log
    assert "a: loaded" in swapper.log
    assert "from-a" not in swapper.log
    assert (
        "Request " not in swapper.http.get("/logs").text + swapper.http.get("/api/logs/proxy").text
    )


def test_a_request_whose_client_left_is_logged_as_499(serve, gate):
    swapper = serve({"a": fake()}, logToStdout="proxy,http")
    with swapper.send_only("a", gate=str(gate)):
        swapper.wait_for("a", in_flight=1)
    swapper.wait_for_log(re.escape('"POST /v1/chat/completions HTTP/1.1" 499 0'))


def test_its_pause_drains_spares_peers_and_ends_with_a_restart(serve, bare, gate, threads):
    peers = {"far": {"proxy": bare(command=fake()["cmd"]).url, "models": ["x"]}}
    swapper = serve({"a": fake()}, peers=peers)
    with swapper.stream("a", gate=str(gate)) as stream:
        pausing = threads.submit(swapper.http.post, "/api/models/pause")
        swapper.wait_for("a", state="draining")
        gate.touch()
        assert stream.rest()[-1] == "[DONE]"
    assert pausing.result().json() == {"paused": True}
    assert swapper.model_processes() == []
    swapper.http.post("/api/reload").raise_for_status()
    assert code_of(swapper.post("a")) == (503, "paused")
    swapper.chat("x")
    assert swapper.http.post("/api/models/resume").json() == {"paused": False}
    swapper.chat("a")
    swapper.http.post("/api/models/pause")
    swapper.restart()
    swapper.chat("a")


def test_audiocpp_has_a_prefix_and_listed_voices_load_nothing(serve):
    swapper = serve({"audiocpp_auto": fake(), "tts": fake(capabilities={"voices": ["ann", "bo"]})})
    voices = swapper.http.get("/v1/audio/voices?model=tts").json()
    assert (voices, swapper.loads()) == ({"model": "tts", "voices": ["ann", "bo"]}, 0)
    assert swapper.http.get("/audiocpp?x=1").headers["location"] == "./audiocpp/?x=1"
    assert swapper.http.get("/audiocpp/app.js?x=1").json()["seen"]["path"] == "/app.js?x=1"
    own = swapper.http.get("/v1/audio/voices?model=audiocpp_auto").json()
    assert own["seen"]["path"].startswith("/v1/audio/voices")
    assert code_of(swapper.http.get("/comfyui/")) == (404, "model_not_found")


def test_props_without_autoload_tell_whether_a_model_is_loaded(serve, gate, threads):
    swapper = serve({"a": fake(f"--slots 1 --load-gate {gate}")})

    def ask(value):
        return swapper.http.get(f"/props?model=a&autoload={value}").status_code

    loading = threads.submit(swapper.chat, "a")
    swapper.wait_for("a", state="starting")
    asking = threads.submit(ask, "false")
    swapper.http.get("/health")
    gate.touch()
    loading.result()
    assert asking.result() == 200
    swapper.unload()
    values = ("false", "no", "0", "true", "1", "")
    assert list(map(ask, values)) == [409, 409, 409, 200, 200, 200]


def test_what_swapper_lacks_on_purpose_is_said_where_it_is_asked_for(serve):
    swapper = serve({"a": fake()})
    words = {"/api/mcp": "help agent", "/api/tailcat": "tunnel", "/api/events/logs": "/logs/stream"}
    for path, word in (words | {"/api/captures/26120109-x3Fa": "no captures"}).items():
        assert word in swapper.http.get(path).json()["error"]["message"]
    with pytest.raises(InvalidStatus) as refused:
        connect(swapper.url.replace("http", "ws") + "/v1/realtime", proxy=None)
    assert b"/v1/realtime?model=NAME" in refused.value.response.body
