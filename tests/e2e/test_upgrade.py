"""What an earlier release has stored is used after an upgrade."""

import pytest

from tests.support.servers import assistant, llama, llama_command, user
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
    assert "faults" not in swapper.status()["totals"]  # so it is the release that runs
    chat = [user(prose(1, 1000))]
    chat += [assistant(swapper.chat(name, chat).text), user("And then?")]
    sessions = swapper.http.get("/api/sessions").json()["sessions"]

    del swapper.env["PYTHONPATH"]
    swapper.restart()
    assert "faults" in swapper.status()["totals"]
    assert swapper.model(name).items() >= {"memory_source": "measured", "loads": 0}.items()
    reply = swapper.chat(name, chat)
    assert (reply.cache, reply.reused >= 1000) == ("restored", True)
    assert bare("tiny-hybrid" if name == "hybrid" else "tiny-a").agrees(name, chat, reply.text)
    (session,) = swapper.http.get("/api/sessions").json()["sessions"]
    assert session["id"] == sessions[0]["id"]
