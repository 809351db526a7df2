"""API keys, and what web pages may do without them."""

import pytest

from tests.support.servers import fake

BROWSER = {"user-agent": "Mozilla/5.0", "accept-language": "en"}


def test_keys_guard_everything_but_health(serve):
    swapper = serve({"a": fake()}, apiKeys=["first-key", "second-key"])
    assert swapper.http.get("/health").status_code == 200
    for path in ("/v1/models", "/api/status", "/api/sessions", "/nowhere"):
        assert swapper.http.get(path).status_code == 401
    for wrong in ({}, {"authorization": "Bearer first-ke"}, {"authorization": "Basic !"}):
        refusal = swapper.post("a", headers=wrong)
        assert (refusal.status_code, refusal.json()["error"]["code"]) == (401, "invalid_api_key")
    assert swapper.model_processes() == []
    swapper.chat("a", headers={"authorization": "Bearer first-key"})
    swapper.chat("a", headers={"x-api-key": "second-key"})
    assert swapper.http.get("/v1/models", auth=("anyone", "first-key")).status_code == 200


def test_with_keys_any_page_may_call_unless_the_browser_supplied_the_key(serve):
    swapper = serve({"a": fake()}, apiKeys=["first-key"])
    page = {"origin": "https://chat.example"}
    preflight = swapper.http.options("/v1/chat/completions", headers=page)
    assert preflight.status_code == 204
    reply = swapper.chat("a", headers=page | {"x-api-key": "first-key"})
    assert reply.headers["access-control-allow-origin"] == "https://chat.example"
    assert swapper.http.get("/api/status", headers=page, auth=("", "first-key")).status_code == 403


CASES = {
    "an SDK": ({}, 200),
    "an SDK in a container": ({"host": "swapper:8080", "sec-fetch-mode": "cors"}, 200),
    "PowerShell on the LAN": ({"host": "box.lan", "user-agent": "Mozilla/5.0 PowerShell/7"}, 200),
    "our own page": ({"host": "localhost:8080", "origin": "http://localhost:8080"}, 200),
    "our page by a listed name": ({"host": "llm.example", "origin": "https://llm.example"}, 200),
    "a listed page": ({"origin": "https://chat.example"}, 200),
    "a foreign page": ({"origin": "https://evil.example"}, 403),
    "another port": ({"host": "localhost:8080", "origin": "http://localhost:3000"}, 403),
    "a sandboxed frame": ({"origin": "null"}, 403),
    "no origin, but cross-site": (BROWSER | {"sec-fetch-site": "cross-site"}, 403),
    "only a referer": (BROWSER | {"referer": "http://evil.example/page"}, 403),
    "a rebound name": ({"host": "evil.example:8080", "origin": "http://evil.example:8080"}, 403),
    "a rebound name, no origin": (BROWSER | {"host": "evil.example:8080"}, 403),
}


def test_without_keys_only_our_own_and_listed_pages_may_call(serve):
    swapper = serve(
        {"a": fake()}, allowedOrigins=["https://Chat.example/"], allowedHosts=["llm.example"]
    )
    for method, path in (("POST", "/v1/chat/completions"), ("GET", "/api/status")):
        statuses = {
            name: swapper.http.request(
                method, path, json={"model": "a"}, headers=headers
            ).status_code
            for name, (headers, _) in CASES.items()
        }
        assert statuses == {name: status for name, (_, status) in CASES.items()}


@pytest.mark.parametrize(
    ("origin", "allowed"), [("https://chat.example", True), ("https://x.y", False)]
)
def test_only_listed_pages_may_read_replies(serve, origin, allowed):
    swapper = serve(allowedOrigins=["https://chat.example"])
    for method in ("OPTIONS", "GET"):
        reply = swapper.http.request(method, "/v1/models", headers={"origin": origin})
        assert reply.headers.get("access-control-allow-origin") == (origin if allowed else None)


def test_desktop_apps_may_call_and_pages_that_look_like_them_may_not(serve):
    swapper = serve({"a": fake()})

    def answers(origin):
        headers = {"origin": origin, "sec-fetch-site": "cross-site", "user-agent": "Mozilla/5.0"}
        replies = (
            swapper.http.options("/v1/models", headers=headers),
            swapper.post("a", "Hi", headers),
        )
        return {(r.is_success, r.headers.get("access-control-allow-origin")) for r in replies}

    apps = (
        "app://obsidian.md",
        "tauri://localhost",
        "vscode-webview://0a1b",
        "http://tauri.localhost",
    )
    assert [answers(origin) for origin in apps] == [{(True, origin)} for origin in apps]
    for origin in ("null", "https://app.example", "http://tauri.localhost.example", "ipfs://page"):
        assert answers(origin) == {(False, None)}
