"""llama.cpp's router mode: its routes, held to the real one, and its presets file."""

import json
import os
import re
import shutil

import pytest
from playwright.sync_api import expect

from tests.support.builds import NEW, OLD
from tests.support.hub import REPOSITORY
from tests.support.servers import MODELS, fake, llama, run_cli, wait_until

PRESETS = f"""\ufeffversion = 1\r
; for all\r
[*]\r
c = 1024\r
top-k = 7 # inline\r
cont-batching = false\r
\r
[ own ]\r
model = {MODELS / "tiny-a.gguf"}\r
alias = mine, also\r
LLAMA_ARG_CTX_SIZE = 512\r
port = 1\r
load-on-startup = true\r
stop-timeout = 3\r
[in-a-folder]\r
temp = 0.25\r
"""


@pytest.fixture
def both(serve, bare, tmp_path):
    (tmp_path / "models/in-a-folder").mkdir(parents=True)
    shutil.copy(MODELS / "tiny-b.gguf", tmp_path / "models/in-a-folder/b-Q8_0.gguf")
    (ini := tmp_path / "models.ini").write_text(PRESETS)
    (plain := tmp_path / "plain.ini").write_text(
        PRESETS.replace("\ufeff", "").replace("[ own ]", "[own]")
    )
    ours = serve(args=["serve", tmp_path / "models", "--config", ini, "--listen", "127.0.0.1:0"])
    return ours, bare(
        command=f"{NEW} --port ${{PORT}} --models-dir {tmp_path / 'models'} --models-preset {plain}"
    )


def states(server):
    return {
        entry["id"]: entry["status"]["value"] for entry in server.http.get("/models").json()["data"]
    }


def test_a_client_sees_the_same_as_with_the_router(both):
    def session(server):
        def post(action, name):
            reply = server.http.post(f"/models/{action}", json={"model": name})
            return reply.status_code, reply.json().get("success") or reply.json()["error"][
                "message"
            ]

        def until(events, status):
            found = (json.loads(line[6:]) for line in events if line.startswith("data: "))
            event = next(e for e in found if e.get("data", {}).get("status") == status)
            return event["model"], event["event"]

        wait_until(lambda: states(server) == {"own": "loaded", "in-a-folder": "unloaded"})
        seen = [server.http.get("/props").json()["role"], post("unload", "in-a-folder")]
        with server.http.stream("GET", "/models/sse") as stream:
            events = stream.iter_lines()
            seen += [post("load", "in-a-folder"), until(events, "loading"), until(events, "loaded")]
            seen += [post("load", "in-a-folder"), post("load", "nope")[0]]
            for name in ("also", "in-a-folder"):
                settings = server.http.get(f"/props?model={name}").json()[
                    "default_generation_settings"
                ]
                seen += [
                    settings["n_ctx"],
                    settings["params"]["top_k"],
                    round(settings["params"]["temperature"], 2),
                ]
            seen += [post("unload", "in-a-folder"), until(events, "unloaded")]
        refused = server.http.post(
            "/tokenize?autoload=false", json={"model": "in-a-folder", "content": "a"}
        )
        return [*seen, refused.is_client_error, states(server)]

    assert session(both[0]) == session(both[1])
    ours, theirs = (max(s.http.get("/models").json()["data"], key=lambda e: e["id"]) for s in both)
    assert sorted(ours["aliases"]) == sorted(theirs["aliases"])
    assert "--no-cont-batching" in set(ours["status"]["args"]) & set(theirs["status"]["args"])


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (
            "[a]\nctx-sise = 1",
            'm.ini:2: [a] ctx-sise: this llama-server has no such flag. Did you mean "ctx-size"?',
        ),
        ("[a]\nc: 1", "m.ini:2: this is neither"),
    ],
)
def test_a_mistake_in_the_presets_is_named(tmp_path, text, words):
    (tmp_path / "m.ini").write_text(text)
    assert words in run_cli("config", "check", tmp_path / "m.ini").stdout


def test_a_download_and_a_deletion_come_as_events(serve, newcomer):
    swapper, name = newcomer.serve(serve, {"own": fake()}), f"{REPOSITORY}:Q8_0"
    with swapper.http.stream("GET", "/models/sse") as stream:
        events = (json.loads(line[6:]) for line in stream.iter_lines() if line.startswith("data: "))
        assert swapper.http.post("/models", json={"model": name}).json() == {"success": True}
        assert next(e["model"] for e in events if e["event"] == "download_finished") == name
        entries = swapper.http.get("/models").json()["data"]
        assert [(entry["id"], entry["can_remove"]) for entry in entries] == [
            (name, True),
            ("own", False),
        ]
        assert swapper.http.delete("/models", params={"model": "own"}).status_code == 403
        swapper.http.delete("/models", params={"model": name}).raise_for_status()
        assert next(e["model"] for e in events if e["event"] == "model_remove") == name


def test_llama_cpps_own_chat_page_chooses_a_model_and_chats(serve, browser):
    """Only the older build has the page, as the newer is built from a source without it."""
    models = {
        name: llama(flags=f"--grammar 'root ::= \"Iam{name}\"'") for name in ("first", "second")
    }
    swapper = serve(models, env={"PATH": f"{OLD.parent}:{os.environ['PATH']}"})
    swapper.chat("first")
    with browser.new_page() as page:
        page.goto(f"{swapper.url}/llama")
        page.get_by_role("button", name="first", exact=True).click()
        page.get_by_role("option", name="second").click()
        swapper.wait_for("second", state="ready")
        expect(page.get_by_role("button", name="second", exact=True)).to_be_enabled()
        page.locator("textarea").first.fill("Hello")
        page.get_by_role("button", name="Send").click()
        expect(page.get_by_role("main").first).to_contain_text("Iamsecond")
    assert swapper.last_request()["model"] == "second"


def test_a_preset_that_may_not_do_what_it_says_gets_a_warning(tmp_path):
    lines = [
        "[a]",
        "[a]",
        f"model = {MODELS / 'tiny-a.gguf'} ; a true comment",
        "samplers = min_p;top_k",
        'chat-template-kwargs = {"a": "b # c"}',
        "ctx-size = 512",
        "c = 256",
        "swa-full = maybe",
        "temp = '0.5'",
    ]
    (tmp_path / "m.ini").write_text("\n".join(lines))
    said = run_cli("config", "check", tmp_path / "m.ini").stdout
    assert sorted(re.findall(r"m.ini:(\d): \[a\]", said)) == ["2", "4", "5", "7", "8", "9"]
    assert 'the value is cut to "min_p"' in said
