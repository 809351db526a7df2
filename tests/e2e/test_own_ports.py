"""A model's own port is no way round swapper."""

import httpx
import psutil
import pytest

from tests.support.builds import IS_OLD, script
from tests.support.servers import fake, llama, llama_command, wait_until

PLAIN = llama_command("tiny-a")
IN_A_SCRIPT = PLAIN.replace("${PORT}", '"$1"')
OWN = {"authorization": "Bearer the-commands-own"}
WARNING = "answers anyone on its own port"


def directly(swapper, path, headers=None):
    """The status with which the only loaded model answers at its own port."""
    (running,) = swapper.http.get("/running").json()["running"]
    url = running["proxy"].replace("localhost", "127.0.0.1") + path
    body = None if path in ("/health", "/props") else swapper.body("a", filename="copy")
    return httpx.request("POST" if body else "GET", url, json=body, headers=headers).status_code


def scripted(path, text, **keys):
    return {"cmd": f"{script(path, text)} ${{PORT}}", **keys}


@pytest.mark.parametrize("keys", [{"apiKeys": ["alice"], "key": "alice"}, {}], ids=["keys", "none"])
def test_a_llama_server_answers_only_swapper(serve, tmp_path, keys):
    models = {
        "plain": llama(),
        "shell": {"cmd": f"sh -c '{PLAIN} | cat'"},
        "script": scripted(tmp_path / "run", f"# No LLAMA_API_KEY here.\nenv\nexec {IN_A_SCRIPT}"),
        "checked by a closed route": llama(checkEndpoint="/props"),
        "unchecked": llama(checkEndpoint="none"),
    }
    swapper = serve(models, **keys)
    page = {"origin": "https://elsewhere.example"}
    for name in models:
        wait_until(lambda name=name: swapper.post(name).status_code == 200)
        swapper.chat(name)
        for path in ("/v1/chat/completions", "/slots/0?action=save", "/props"):
            assert directly(swapper, path, page) == 401, name
            assert directly(swapper, path, {"authorization": "Bearer alice"}) == 401, name
        assert directly(swapper, "/health") == 200
        assert swapper.model(name)["open_port"] is False

        key = swapper.model_processes()[-1].environ()["LLAMA_API_KEY"]
        assert not any(key in str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"]))
        assert key not in swapper.http.get("/logs").text
    assert WARNING not in swapper.log


def test_a_commands_own_key_is_never_replaced(serve, tmp_path):
    (tmp_path / "keys").write_text("the-commands-own\n")
    by_default = "export LLAMA_API_KEY=${LLAMA_API_KEY:-the-commands-own}"
    models = {
        "flag": llama(flags="--api-key the-commands-own"),
        "file": llama(flags=f"--api-key-file {tmp_path}/keys"),
        "variable": llama(env=["LLAMA_API_KEY=the-commands-own"]),
        "hidden flag": scripted(tmp_path / "one", f"exec {IN_A_SCRIPT} --api-key the-commands-own"),
        "hidden default": scripted(tmp_path / "two", f"{by_default}\nexec {IN_A_SCRIPT}"),
    }
    swapper = serve(models)
    for name in models:
        assert swapper.post(name).status_code == 401, name
        is_unpinned = IS_OLD and name.startswith("hidden")  # as it has no snapshots
        reply = swapper.chat(name, headers=OWN)
        assert (reply.cache, reply.slot) == ("miss", None if is_unpinned else "0")
        assert (directly(swapper, "/props"), directly(swapper, "/props", OWN)) == (401, 200)

    swapper.write_config({"models": models, "apiKeys": ["alice"]})
    swapper.http.post("/api/reload").raise_for_status()
    for name in models:
        assert swapper.chat(name, headers={"x-api-key": "alice"}).text


def test_a_port_that_stays_open_is_named_unless_that_is_wanted(serve, tmp_path):
    models = {
        "wanted": llama(openPort=True),
        "cleared": scripted(tmp_path / "run", f'exec env -i PATH="$PATH" {IN_A_SCRIPT}'),
        "other": fake(),
    }
    swapper = serve(models)
    for name in [*models, "other"]:
        swapper.unload()
        swapper.chat(name)
        assert (directly(swapper, "/props"), swapper.model(name)["open_port"]) == (200, True)
    assert [swapper.log.count(f'"{name}" {WARNING}') for name in models] == [0, 1, 1]
    assert "own port: wanted, cleared, other." in swapper.cli("status").stdout
    # Another kind of server gets its client's credentials, and no key of swapper's.
    assert swapper.chat("other", headers=OWN).json["seen"]["headers"].items() >= OWN.items()


def test_the_chat_pages_helper_hides_its_key_and_is_replaced_when_it_dies(serve):
    swapper = serve({"a": fake()})
    before = swapper.http.get("/llama/")
    (helper,) = swapper.model_processes()
    assert "--api-key" not in helper.cmdline()
    port = helper.cmdline()[helper.cmdline().index("--port") + 1]
    assert httpx.get(f"http://127.0.0.1:{port}/props").status_code == 401
    helper.kill()
    after = swapper.http.get("/llama/")
    assert (after.status_code, after.content) == (before.status_code, before.content)
    assert after.status_code != 502
