"""What an edit does to caches, and whether a miss is given its true cause."""

import shutil

import pytest

from tests.support.builds import NEW, OLD
from tests.support.servers import assistant, llama, llama_command, model_file, user, wait_until
from tests.support.texts import prose

CHAT = prose(1, 600)


def reconfigure(swapper, **changes):
    swapper.write_config(swapper.config | changes)
    swapper.http.post("/api/reload").raise_for_status()


def sessions(swapper):
    return swapper.http.get("/api/sessions").json()["sessions"]


def test_harmless_edits_keep_caches(serve):
    swapper = serve({"a": llama()})
    answer = swapper.chat("a", CHAT).text
    edits = [
        llama(flags="--temp 0.3"),
        llama(flags="-t 2 --metrics"),
        llama(flags="--alias other --top-k 1", env=["LLAMA_ARG_ENDPOINT_METRICS=1"]),
        {"cmd": "nice " + llama_command("tiny-a").replace("-c 2048", "--ctx_size 2048")},
    ]
    for model in edits:
        reconfigure(swapper, models={"a": model})
        reply = swapper.chat("a", CHAT)
        assert (reply.cache, reply.evaluated, reply.text) == ("restored", 1, answer)
    swapper.stop()
    swapper.write_config({"models": {"renamed": llama(flags="--seed 1")}})
    swapper.start()
    assert swapper.status()["snapshots"]["unusable_count"] == 0
    assert swapper.chat("renamed", CHAT).evaluated == 1
    assert len(swapper.snapshots()) == len([*swapper.snapshot_dir.glob("*/*.kv")]) == 1


def test_two_models_that_differ_harmlessly_leave_each_others_snapshots(serve):
    swapper = serve({"a": llama(), "b": llama(flags="--temp 1.5")})
    for name, text in (("a", CHAT), ("b", prose(2, 600))):
        swapper.chat(name, text)
        swapper.unload()
    assert sorted(session["model"] for session in sessions(swapper)) == ["a", "b"]
    assert swapper.chat("a", CHAT).evaluated == 1
    reconfigure(swapper, models={"a": llama(), "b": llama(flags="--temp 1.4")})
    swapper.unload()
    swapper.chat("a", CHAT)
    assert swapper.chat("b", prose(2, 600)).evaluated == 1


def test_wrapping_a_command_with_a_relative_path_keeps_caches(serve):
    command = llama_command("tiny-a").replace("llama-server", str(NEW))
    command = command.replace(str(model_file("tiny-a")), "a.gguf")
    swapper = serve({"a": {"cmd": command}})
    shutil.copy(model_file("tiny-a"), swapper.folder / "a.gguf")
    swapper.chat("a", CHAT)
    reconfigure(swapper, models={"a": {"cmd": f"bash -c '{command} | tee log'"}})
    assert swapper.chat("a", CHAT).evaluated == 1


@pytest.mark.parametrize("wrapper", ["{}", "sh -c '{} | cat'"])
def test_a_new_library_counts_as_a_new_llama_cpp(serve, tmp_path, wrapper):
    library = shutil.copy(NEW.resolve().with_name("libggml-base.so"), tmp_path / "libggml-base.so")
    command = wrapper.format(llama_command("tiny-a").replace("llama-server", str(NEW)))
    swapper = serve({"a": {"cmd": command, "env": [f"LD_PRELOAD={library}"]}})
    swapper.chat("a", CHAT)
    swapper.unload()
    with library.open("ab") as file:
        file.write(b"new")
    assert swapper.chat("a", CHAT).reused == 0
    assert swapper.last_reason() == "its snapshot can't be used, as llama.cpp has changed"


@pytest.mark.parametrize(
    ("model", "cause"),
    [
        (llama(flags="-ctk q8_0"), "`--cache-type-k` has changed"),
        (llama(env=["GGML_SOMETHING_NEW=1"]), "`GGML_SOMETHING_NEW` has changed"),
        (llama(flags="--keep 1 -ub 64"), "`--keep` and `--ubatch-size` have changed"),
    ],
    ids=["a flag", "an unknown variable", "two flags"],
)
def test_any_other_edit_is_named_and_can_be_undone(serve, model, cause):
    swapper = serve({"a": llama()})
    swapper.chat("a", CHAT)
    swapper.unload()
    reconfigure(swapper, models={"a": model})
    wait_until(lambda: sessions(swapper)[0]["unusable"] == cause)
    assert f"first to be deleted, as {cause}" in swapper.cli("sessions", "list").stdout
    assert "Unusable snapshots: 1" in swapper.cli("status").stdout
    assert swapper.chat("a", CHAT).reused == 0
    assert swapper.last_reason() == f"its snapshot can't be used, as {cause}"
    reconfigure(swapper, models={"a": llama()})
    assert swapper.chat("a", CHAT).evaluated == 1


def test_a_new_llama_cpp_is_named(serve, tmp_path):
    (program := tmp_path / "llama-server").symlink_to(OLD.resolve())
    swapper = serve({"a": {"cmd": f"{tmp_path}/{llama_command('tiny-a')}"}})
    swapper.chat("a", CHAT)
    swapper.unload()
    program.unlink()
    program.symlink_to(NEW.resolve())
    assert swapper.chat("a", CHAT).reused == 0
    assert swapper.last_reason() == "its snapshot can't be used, as llama.cpp has changed"


def test_a_new_key_is_named_and_a_living_keys_prompts_are_not(serve):
    swapper = serve({"a": llama()}, key="old", apiKeys=["old", "new"])
    swapper.chat("a", CHAT)
    swapper.chat("a", prose(2, 600))
    swapper.unload()
    swapper.http.headers["authorization"] = "Bearer new"
    swapper.chat("a", CHAT)
    assert swapper.last_reason() == "no earlier prompt with this API key starts the same way"
    reconfigure(swapper, apiKeys=["new"])
    swapper.chat("a", prose(2, 600))
    assert swapper.last_reason() == "its snapshot can't be used, as its API key has been removed"
    assert swapper.status()["snapshots"]["unusable_count"] == 2


@pytest.mark.disk_only
def test_a_failed_save_a_crash_and_a_full_store_are_named(serve):
    swapper = serve({"a": llama()}, snapshots={"maxSize": "10KiB"})
    chat = [user(CHAT), assistant(swapper.chat("a", CHAT).text), user("And?")]
    swapper.unload()
    assert swapper.chat("a", chat).cache == "miss"
    assert swapper.last_reason().startswith("its cache could not be saved: it was cut short or too")

    reconfigure(swapper, snapshots=True)
    swapper.model_processes()[0].kill()
    swapper.wait_for("a", state="failed")
    assert swapper.chat("a", chat).cache == "miss"
    assert swapper.last_reason() == "its server ended before its cache was saved"

    swapper.unload()
    room = swapper.status()["snapshots"]["bytes"] * 3 // 2
    reconfigure(swapper, snapshots={"maxSize": f"{room}B"})
    swapper.chat("a", prose(2, 600))
    swapper.unload()
    assert swapper.chat("a", chat).cache == "miss"
    assert swapper.last_reason() == "its snapshot was deleted to make room for newer ones"


@pytest.mark.disk_only
def test_unusable_snapshots_are_deleted_before_older_ones(serve, tmp_path):
    weights = shutil.copy(model_file("tiny-a"), tmp_path / "w.gguf")
    swapper = serve({"a": llama(), "b": llama(weights)})
    for name in ("a", "b"):
        swapper.chat(name, CHAT)
    swapper.unload()
    room = swapper.status()["snapshots"]["bytes"] * 5 // 4
    shutil.copy(model_file("tiny-b"), weights)
    reconfigure(swapper, snapshots={"maxSize": f"{room}B"})
    swapper.chat("b", prose(2, 600))
    assert swapper.chat("a", CHAT).evaluated == 1
    assert swapper.status()["snapshots"].items() >= {"count": 2, "unusable_count": 0}.items()
    swapper.chat("b", CHAT)
    assert "as the file w.gguf has changed, and has been deleted" in swapper.last_reason()
