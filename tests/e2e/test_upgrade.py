"""What an earlier release has stored is used after an upgrade."""

import os
import shutil

import pytest

from tests.support.builds import NEW
from tests.support.servers import assistant, free_port, llama, llama_command, model_file, user
from tests.support.texts import prose

WRAPPED = llama_command("tiny-a", "--slot-save-path ${SLOT_DIR}")
MODELS = {
    "dense": llama("tiny-a"),
    "hybrid": llama("tiny-hybrid"),
    "wrapped": {"cmd": f"sh -c 'exec {WRAPPED}'"},
}


@pytest.mark.parametrize("name", MODELS)
def test_snapshots_and_learned_figures_are_reused(serve, bare, release, name):
    swapper = serve({name: MODELS[name]}, env=release, key="k", apiKeys=["k"], budget="8GiB")
    chat = [user(prose(1, 1000))]
    chat += [assistant(swapper.chat(name, chat).text), user("And then?")]
    sessions = swapper.http.get("/api/sessions").json()["sessions"]

    assert not list(swapper.snapshot_dir.glob("*.tenant"))  # so it is the release that runs

    del swapper.env["PYTHONPATH"]
    swapper.restart()
    assert list(swapper.snapshot_dir.glob("*.tenant"))
    assert swapper.model(name).items() >= {"memory_source": "measured", "loads": 0}.items()
    reply = swapper.chat(name, chat)
    assert (reply.cache, reply.reused >= 1000) == ("restored", True)
    assert bare("tiny-hybrid" if name == "hybrid" else "tiny-a").agrees(name, chat, reply.text)
    (session,) = swapper.http.get("/api/sessions").json()["sessions"]
    assert session["id"] == sessions[0]["id"]


def test_a_harmless_edit_made_with_the_upgrade_keeps_snapshots(serve, release):
    swapper = serve({"a": llama("tiny-a", "--top-k 5")}, env=release)
    swapper.chat("a", prose(1, 1000))
    swapper.stop()
    del swapper.env["PYTHONPATH"]
    swapper.write_config({"models": {"a": llama("tiny-a", "--metrics --top-k 5 --temp 0.2")}})
    swapper.start()
    assert swapper.chat("a", prose(1, 1000)).evaluated == 1


def test_forgetting_after_an_upgrade_spares_a_swapper_that_is_yet_to_be_upgraded(
    serve, release, tmp_path
):
    shared = {"dir": str(tmp_path / "shared")}
    ours = serve({"a": llama("tiny-a")}, snapshots=shared, env=release)
    theirs = serve({"a": llama("tiny-b")}, snapshots=shared, env=release)
    for swapper in (ours, theirs):
        swapper.chat("a", prose(1, 1000))
        swapper.stop()
        del swapper.env["PYTHONPATH"]
    ours.args[-1] = f"127.0.0.1:{free_port()}"
    ours.start()
    forgotten = ours.cli("sessions", "forget", "--all")
    assert forgotten.stdout == "Forgot 1 session.\n"
    (left,) = tmp_path.glob("shared/snapshots/*/*.kv")
    assert forgotten.stderr.endswith(f"run: rm -r {left.parent}\n")
    theirs.start()
    assert theirs.chat("a", prose(1, 1000)).cache == "restored"


def test_both_models_of_a_vision_folder_keep_their_snapshots(serve, release, tmp_path):
    (folder := tmp_path / "models").mkdir()
    shutil.copy(model_file("tiny-a"), folder / "Seeing.gguf")
    shutil.copy(model_file("tiny-mmproj"), folder / "mmproj-Seeing.gguf")
    path = f"{NEW.parent}:{os.environ['PATH']}"
    swapper = serve(
        args=["serve", folder, "--listen", "127.0.0.1:0"], env={**release, "PATH": path}
    )
    chats = {"Seeing": prose(1, 1000), "Seeing:vision": prose(2, 1000)}
    answers = {name: swapper.chat(name, text).text for name, text in chats.items()}
    del swapper.env["PYTHONPATH"]
    swapper.restart()
    assert list(swapper.states()) == ["Seeing"]
    for name, text in chats.items():
        reply = swapper.chat(name, text)
        assert (reply.text, reply.evaluated) == (answers[name], 1)
