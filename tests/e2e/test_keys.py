"""Keys share nothing, by any way that the server or a peer offers."""

import base64

import pytest

from tests.support.builds import IS_OLD, script
from tests.support.servers import fake, llama, llama_command, wait_until
from tests.support.texts import prose

KEYS = {"apiKeys": ["alice", "bobby"], "key": "alice"}
BOBBY = {"authorization": "Bearer bobby"}
P, Q, R = (prose(seed, 800) for seed in "PQR")
ONE_SLOT = llama_command("tiny-a", "-np 1")


def reused_by_the_second(swapper, between=lambda: None):
    for prompt in (P, Q):
        swapper.chat("a", prompt)
    between()
    swapper.chat("a", R, BOBBY)
    return swapper.chat("a", P, BOBBY).reused


SET_UPS = {
    "no snapshots": (ONE_SLOT, {"snapshots": False}),
    "a shell": (f"sh -c '{ONE_SLOT}'", {}),
    "its own size": (f"{ONE_SLOT} --cache-ram 512", {}),
    "its own size in a shell": (f"sh -c '{ONE_SLOT} -cram -1'", {}),
    "its own variable": (f"env LLAMA_ARG_CACHE_RAM=512 {ONE_SLOT}", {}),
}


@pytest.mark.parametrize(("command", "config"), SET_UPS.values(), ids=SET_UPS)
def test_the_servers_ram_cache(serve, command, config):
    swapper = serve({"a": {"cmd": command}}, **KEYS, **config)
    assert reused_by_the_second(swapper) < 20
    assert swapper.chat("a", P, BOBBY).evaluated == 1


def test_a_ram_cache_that_cannot_be_turned_off(serve, tmp_path):
    command = f"exec {ONE_SLOT.replace('${PORT}', '$1')} --cache-ram 512"
    swapper = serve({"a": {"cmd": f"{script(tmp_path / 'run', command)} ${{PORT}}"}}, **KEYS)
    assert reused_by_the_second(swapper) < 20
    assert ("--cache-ram 0" in swapper.log) != IS_OLD  # which never uses it for a pinned request


@pytest.mark.parametrize("snapshots", [True, False])
@pytest.mark.parametrize("keys", [["alice", "bobby"], ["bobby"]], ids=["added", "replaced"])
def test_a_key_that_comes_with_a_reload(serve, snapshots, keys):
    swapper = serve({"a": {"cmd": ONE_SLOT}}, apiKeys=["alice"], key="alice", snapshots=snapshots)

    def reload():
        swapper.write_config(swapper.config | {"apiKeys": keys})
        swapper.http.post("/api/reload").raise_for_status()

    assert reused_by_the_second(swapper, reload) < 20


def test_a_server_whose_slots_are_not_managed(serve):
    swapper = serve({"a": llama(checkEndpoint="none")}, **KEYS)
    wait_until(lambda: swapper.post("a", P).status_code == 200)
    assert swapper.chat("a", P, BOBBY).reused == 0


@pytest.mark.parametrize("route", ["/v1/responses", "/upstream/a/v1/responses", "/v1/messages"])
def test_extra_params_take_no_other_keys_slot(serve, route):
    swapper = serve({"a": llama()}, **KEYS)
    swapper.chat("a", R, BOBBY)
    slot = swapper.chat("a", P).slot
    extra = {"id_slot": int(slot), "cache_prompt": True}
    body = swapper.body("a", P, input=P, max_output_tokens=4, extra_params=extra)
    usage = swapper.http.post(route, json=body, headers=BOBBY).json()["usage"]
    cached = usage.get("input_tokens_details", {}).get("cached_tokens")
    assert usage.get("cache_read_input_tokens", cached) < 20
    assert swapper.chat("a", P).evaluated == 1


def test_a_peer_never_sees_one_of_our_keys(serve, bare):
    peers = {"far": {"proxy": bare(command=fake()["cmd"]).url, "models": ["x"]}}
    swapper = serve(peers=peers, apiKeys=["alice", "bobby"])
    basic = "Basic " + base64.b64encode(b"any:alice").decode()
    for headers in (
        BOBBY,
        {"x-api-key": "alice"},
        BOBBY | {"api-key": "bobby"},
        {"authorization": basic},
    ):
        for route in ("/v1/chat/completions", "/upstream/far/x/v1/chat/completions"):
            sent = headers | {"x-conversation-id": "c"}
            reply = swapper.http.post(route, json=swapper.body("x"), headers=sent)
            assert reply.json()["seen"]["headers"].keys().isdisjoint(sent)

    theirs = {"authorization": "Bearer for-the-peer"}
    for proxy in (swapper, serve(peers=peers)):
        seen = proxy.chat("x", headers=theirs | {"x-api-key": "alice"}).json["seen"]
        assert seen["headers"]["authorization"] == "Bearer for-the-peer"


FAILED_SAVES = {
    "empty": lambda text: "",
    "only its comment": lambda text: "# models: all of ours\r\n",
    "cut before the keys": lambda text: text[: text.index("hello") + 2],
    "cut after its first line": lambda text: text.splitlines(keepends=True)[0],
    "cut before the first key": lambda text: text[: text.index("- alice")],
    "cut in a key": lambda text: text[: text.index("alice") + 2],
}


@pytest.mark.parametrize("damage", FAILED_SAVES.values(), ids=FAILED_SAVES)
def test_a_failed_save_turns_no_key_off(serve, damage):
    swapper = serve({"a": fake("--say hello")}, **KEYS)
    swapper.config_path.write_text(damage(swapper.config_path.read_text()))
    refusal = swapper.http.post("/api/reload")
    assert (refusal.status_code, "failed save" in refusal.text) == (400, True)
    assert swapper.post("a", headers={"authorization": "Bearer al"}).status_code == 401
    assert swapper.chat("a").text


def test_keys_can_be_removed_on_purpose_but_not_by_an_emptied_file(serve, tmp_path):
    (tmp_path / "parts").mkdir()
    (keys := tmp_path / "parts/keys.yaml").write_text("apiKeys: [alice]\n")
    args = ["serve", "--config", "swapper.yaml", "--config-dir", keys.parent, "--listen", "0"]
    swapper = serve({"a": fake()}, args=args, key="alice")
    keys.write_text("")
    assert swapper.http.post("/api/reload").status_code == 400
    keys.write_text("apiKeys: []\n")
    assert "no request needs a key" in swapper.http.post("/api/reload").text
    assert swapper.chat("a", headers=BOBBY).text
