"""Reloading, and llama-swap's command line."""

import json
import signal

import pytest

from tests.support.servers import fake, llama, run_cli, self_signed, wait_until
from tests.support.texts import prose

LONG = {"max_tokens": 2500}


def is_whole(stream):
    return stream.rest()[-2]["timings"]["predicted_n"] == LONG["max_tokens"]


def test_an_unchanged_model_runs_on_with_its_cache(serve):
    swapper = serve({"m": llama(vram="1GiB")}, budget="2GiB")
    swapper.chat("m", prose(1, 300))
    models = {"a-new-first": fake(vram="1GiB"), "m": llama(vram="1GiB", aliases=["other-name"])}
    swapper.write_config({"models": models, "budget": "2GiB"})
    swapper.process.send_signal(signal.SIGHUP)
    swapper.wait_for_log("was reloaded")
    swapper.chat("a-new-first")  # by its id it would get the port that m holds
    assert swapper.chat("other-name", prose(1, 300)).cache == "slot"
    assert swapper.model("m")["loads"] == 1


def test_a_changed_model_drains_and_waiters_carry_over(serve, bare, threads):
    swapper = serve({"a": llama("tiny-a", "-c 4096"), "b": fake(), "gone": fake()})
    with swapper.stream("a", **LONG) as stream:
        kept, dropped = (threads.submit(swapper.post, name) for name in ("b", "gone"))
        wait_until(lambda: len(swapper.status()["queue"]) == 2)
        swapper.write_config({"models": {"a": llama("tiny-b"), "b": fake()}})
        assert swapper.cli("config", "reload").returncode == 0
        changed = threads.submit(swapper.chat, "a")
        assert is_whole(stream)
    assert (kept.result().status_code, dropped.result().status_code) == (200, 404)
    assert changed.result().text == bare("tiny-b").chat("a").text


@pytest.mark.parametrize("how", ["unloaded", "removed"])
def test_nothing_is_cut_when_a_model_goes(serve, threads, how):
    swapper = serve({"a": llama("tiny-a", "-c 4096")})
    swapper.write_config({"models": {}})
    with swapper.stream("a", **LONG) as stream:
        asked = threads.submit(
            swapper.http.post, "/api/models/unload" if how == "unloaded" else "/api/reload"
        )
        swapper.wait_for("a", state="draining")
        assert is_whole(stream)
    assert asked.result().status_code == 200
    wait_until(lambda: not swapper.model_processes())


def test_a_change_during_a_load_starts_the_new_command(serve, threads, gate):
    swapper = serve({"a": fake(f"--load-gate {gate}")})
    waiting = threads.submit(swapper.chat, "a")
    swapper.wait_for("a", state="starting")
    swapper.write_config({"models": {"a": fake()}})
    swapper.http.post("/api/reload").raise_for_status()
    assert waiting.result().text


def test_a_bad_file_leaves_the_old_config_and_says_why(serve):
    swapper = serve({"a": fake()})
    swapper.config_path.write_text("models:\n  a:\n    ttl: soon\n")
    refusal = swapper.http.post("/api/reload")
    assert (refusal.status_code, "swapper.yaml:3: models.a.ttl" in refusal.text) == (400, True)
    swapper.wait_for_log("not reloaded.*models.a.ttl")
    swapper.chat("a")


def test_a_half_saved_file_opens_nothing_however_it_is_read(serve):
    args = ["serve", "--config", "swapper.yaml", "--listen", "127.0.0.1:0", "--watch-config"]
    swapper = serve({"a": fake(ttl=60)}, apiKeys=["sk-admin"], key="sk-admin", args=args)
    edited = swapper.config_path.read_text().replace("ttl: 60", "ttl: 90")
    no_keys, stump = edited[: edited.index("apiKeys")], edited[: edited.index("admin")]

    def statuses():
        headers = ({"authorization": f"Bearer {key}"} for key in ("sk-admin", "sk-", "none"))
        return [swapper.http.get("/v1/models", headers=h).status_code for h in headers]

    for text, words in ((no_keys, "has lost its apiKeys"), (stump, "only the start")):
        swapper.config_path.write_text(text)
        swapper.wait_for_log(f"was reloaded|not reloaded.*{words}")
        assert statuses() == [200, 401, 401]
        swapper.process.send_signal(signal.SIGHUP)
        swapper.wait_for_log(f"(?s)({words}.*){{2}}")
        assert words in swapper.http.post("/api/reload").json()["error"]["message"]
        assert statuses() == [200, 401, 401]

    swapper.stop()
    for text in (stump, no_keys):
        swapper.config_path.write_text(text)
        start = run_cli(*args, "--until-input-ends", input="", env=swapper.env, cwd=swapper.folder)
        assert (start.returncode, "failed save" in start.stderr) == (78, True), start.stdout
    swapper.config_path.write_text(no_keys + "apiKeys: []\n")
    swapper.start()
    assert statuses() == [200, 200, 200]
    swapper.config_path.write_text(no_keys)
    assert swapper.cli("config", "check").returncode == 0


def test_llama_swaps_flags_with_tls_a_folder_of_configs_and_watching(serve, tmp_path):
    (certificate, key), more = self_signed(tmp_path), tmp_path / "more"
    more.mkdir()
    args = ["-config=swapper.yaml", "-config-dir", more, "-listen", "127.0.0.1:0", "-watch-config"]
    swapper = serve(
        {"a": fake()}, args=[*args, "-tls-cert-file", certificate, "--tls-key-file", key]
    )
    assert swapper.url.startswith("https://")
    (more / "b.yml").write_text(json.dumps({"models": {"b": fake()}}))
    swapper.wait_for_log("was reloaded")
    assert swapper.chat("a").text == swapper.chat("b").text
    (more / "c.yml").write_text(json.dumps({"models": {"b": fake()}}))
    swapper.wait_for_log(r"c.yml:1: models.b: this is already set at .*b.yml:1")
    assert "both" in run_cli("-config", swapper.config_path, "-tls-cert-file", certificate).stderr
    assert run_cli("-version").stdout.startswith("version: ")


def test_config_check(tmp_path):
    path = tmp_path / "c.yaml"
    path.write_text(
        "store: {path: x}\nmodels:\n  a:\n    cmd: llama-server --port ${PORT} -m /no.gguf -fa\n"
        "    ttl: 1m\n  b: {cmd: 'no-such-program ${PORT}', aliases: [bee]}\n"
    )
    checked = run_cli("config", "check", "--json", "--config", path)
    result = json.loads(checked.stdout)
    assert (checked.returncode, result["valid"], result["errors"]) == (0, True, [])
    assert result["models"]["a"]["snapshots"] == {"enabled": True, "reason": ""}
    assert "can't see what the command starts" in result["models"]["b"].pop("snapshots")["reason"]
    assert result["models"]["b"] == {
        "aliases": ["bee"],
        "ttl": 0,
        "argv": ["no-such-program", "${PORT}"],
    }
    causes = ["has no effect", '"/no.gguf" does not exist', "Write `-fa on`", "was not found"]
    assert all(cause in warning for cause, warning in zip(causes, result["warnings"], strict=True))

    path.write_text("models: [a]")
    checked = run_cli("config", "check", "--json", "--config", path)
    assert (checked.returncode, json.loads(checked.stdout)["valid"]) == (1, False)
