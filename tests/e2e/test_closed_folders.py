"""Models in files and folders that an ordinary user can't read."""

import json

from tests.support.disks import UNPRIVILEGED
from tests.support.hub import REPOSITORY
from tests.support.newcomer import NO_CONFIG, deny, gguf

DENIED = "it can't be read (Permission denied)"


def listed(swapper):
    return [model["id"] for model in swapper.http.get("/v1/models").json()["data"]]


def test_a_name_does_not_move_when_its_file_is_closed_half_written_or_gone(serve, newcomer):
    base = newcomer.put("m/base/chat.gguf", gguf("tiny-a"))
    newcomer.put("m/tuned/chat.gguf", gguf("tiny-b"))
    newcomer.put("m/base/code.gguf", gguf("tiny-a"))
    newcomer.put("m/tuned/Code.gguf", gguf("tiny-b"))
    args = [*NO_CONFIG, newcomer.home / "m"]
    swapper = serve(args=args, env=newcomer.env, prefix=UNPRIVILEGED)
    assert listed(swapper) == ["Code", "chat", "code", "tuned/chat"]

    def file_of(name):
        reply = swapper.http.get("/models").json()["data"]
        words = [w for e in reply if name in (e["id"], *e["aliases"]) for w in e["status"]["args"]]
        return next((word for word in words if word.endswith(".gguf")), None)

    base.chmod(0o600)  # which makes it the newer of the two
    swapper.restart()
    assert file_of("chat") == str(base)
    deny(base.parent)
    assert swapper.post("chat").status_code == 404
    in_any_case = swapper.http.post("/api/show", json={"model": "code"})
    assert in_any_case.status_code == 404
    base.parent.chmod(0o700)
    deny(base)
    swapper.restart()
    assert 'Ask for "tuned/chat"' in swapper.post("chat").json()["error"]["message"]
    assert swapper.http.delete("/models", params={"model": "chat"}).status_code == 403
    base.chmod(0o600)
    base.write_bytes(gguf("tiny-a")[:-5000])
    assert swapper.post("chat").status_code == 404
    base.write_bytes(gguf("tiny-a"))
    assert swapper.chat("chat").headers["x-swapper-model"] == "chat"

    base.unlink()
    assert swapper.http.get("/v1/models/chat").status_code == 404
    newcomer.env["SWAPPER_URL"] = swapper.url
    assert "The name is free now" in newcomer.cli("models", "remove", "chat").stdout
    assert file_of("chat") == file_of("tuned/chat") == str(newcomer.home / "m/tuned/chat.gguf")


def test_closed_stores_are_named_and_the_others_are_served(serve, newcomer):
    model = gguf("tiny-a")
    newcomer.env["OLLAMA_MODELS"] = str(newcomer.home / "service/.ollama/models")
    newcomer.env["LLAMA_CACHE"] = str(newcomer.home / "llama")
    newcomer.put("service/.ollama/models/manifests/a/b/c/d", b"{}")
    newcomer.put(".lmstudio/models/acme/Studio-GGUF/Studio-Q8_0.gguf", model)
    newcomer.put(".local/state/swapper/pulled/a.json", b"{}")
    newcomer.put_in_hub_cache("acme/One-GGUF", {"One-Q8_0.gguf": model})
    for name in ("Open", "Shut"):
        newcomer.put_in_hub_cache(f"acme/{name}-GGUF", {f"{name}-Q8_0.gguf": model}, "llama")
    closed = ["service", ".lmstudio", ".cache/huggingface", ".local/state/swapper/pulled"]
    closed.append("llama/models--acme--Shut-GGUF")
    for name in closed:
        deny(newcomer.home / name)

    swapper = serve(args=NO_CONFIG, env=newcomer.env, prefix=UNPRIVILEGED)
    assert listed(swapper) == ["acme/Open-GGUF:Q8_0"]
    for name in closed:
        assert DENIED in swapper.log.partition(f"Skipped {newcomer.home / name}")[2].split("\n")[0]
    swapper.stop()

    for words, expected in {
        "config check": "valid, with 1 model",
        "doctor": "Models: 1.",
        "models list": "acme/Open-GGUF:Q8_0",
        f"pull {REPOSITORY}:Q8_0": "Permission denied",
        f"models remove {REPOSITORY} --yes": DENIED,
    }.items():
        run = newcomer.unprivileged_cli(*words.split())
        assert "Traceback" not in run.stderr
        assert expected in run.stdout + run.stderr


def test_closed_folders_are_named_and_the_others_are_served(newcomer):
    for name in ("open/a", "open/inner/b", "shut/c", "outer/m/d", "blind/e"):
        newcomer.put(f"{name}.gguf", gguf("tiny-a"))
    (newcomer.home / "open/link.gguf").symlink_to(newcomer.home / "shut/c.gguf")
    (newcomer.home / "open/loop.gguf").symlink_to("loop.gguf")
    for name in ("open/inner", "shut", "outer"):
        deny(newcomer.home / name)
    (newcomer.home / "blind").chmod(0o400)  # it can be listed, but not entered

    places = ["outer/m", "open", "shut", "outer/m/d.gguf", "blind"]
    run = newcomer.unprivileged_cli("config", "check", "--json", *places)
    assert "Traceback" not in run.stderr
    result = json.loads(run.stdout)
    assert list(result["models"]) == ["a"]
    denied = [w.split(":")[0] for w in result["warnings"] if "Permission denied" in w]
    names = ["outer/m", "open/inner", "link.gguf", "shut", "outer/m/d.gguf", "e.gguf"]
    assert [
        text.removeprefix("Skipped ").removeprefix(f"{newcomer.home}/") for text in denied
    ] == names
    for words in ("models plan outer/m", "config init outer/m"):
        run = newcomer.unprivileged_cli(*words.split())
        assert ("Traceback" in run.stderr, DENIED in run.stderr) == (False, True)
