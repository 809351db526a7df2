"""A shell or a script needs no edit: swapper finds the llama-server that it starts."""

import json
import shutil

import pytest

from tests.support.builds import NEW, OLD, script
from tests.support.servers import llama, model_file, run_cli
from tests.support.texts import prose

OTHER = {"other": llama("tiny-b")}
SERVER = f"{NEW} -t 1 -c 2048 -m {model_file('tiny-a')}"
# A command, and the script `start` if it needs one.
WRAPPERS = {
    "a pipe": (f"bash -c '{SERVER} --port ${{PORT}} 2>&1 | tee -a a.log'", ""),
    "a redirection": (f"bash -c '{SERVER} --port ${{PORT}} > a.log 2>&1'", ""),
    "opted in": (f"sh -c '{SERVER} --port ${{PORT}} --slot-save-path ${{SLOT_DIR}} 2> a.log'", ""),
    "passing arguments on": (
        f"START --port ${{PORT}} -m {model_file('tiny-a')}",
        f'{NEW} -t 1 "$@"',
    ),
    "taking the port and a log": ("START ${PORT} a.log", f'exec {SERVER} --port "$1" >> "$2" 2>&1'),
    "writing its template": (
        "START ${PORT}",
        f"echo '{{{{ messages[0].content }}}}' > t; {SERVER} --port $1 --chat-template-file t",
    ),
    "a key and another folder": (
        "START ${PORT}",
        f'cd {model_file("tiny-a").parent} && {NEW} -t 1 -m tiny-a.gguf --port "$1" --api-key k3y',
    ),
}


def wrapped(tmp_path, command, text):
    return {"cmd": command.replace("START", str(script(tmp_path / "start", text)))}


@pytest.mark.parametrize(("command", "text"), WRAPPERS.values(), ids=WRAPPERS)
def test_a_wrapper_keeps_its_cache_through_swaps_and_restarts(serve, tmp_path, command, text):
    swapper = serve({"a": wrapped(tmp_path, command, text), **OTHER}, key="k3y")
    answer = swapper.chat("a", prose(1, 600)).text
    for interrupt in (swapper.unload, swapper.unload, swapper.restart):
        interrupt()
        reply = swapper.chat("a", prose(1, 600))
        assert (reply.cache, reply.evaluated, reply.text) == ("restored", 1, answer)
    assert swapper.model("a")["snapshots"] == {"enabled": True, "reason": ""}
    stored = list(swapper.folder.glob("**/*.json"))
    assert stored
    assert not any(b"k3y" in path.read_bytes() for path in stored)


@pytest.mark.parametrize("name", ["llama-server", "renamed"])
def test_a_scripts_real_files_and_flags_count(serve, tmp_path, name):
    (program := tmp_path / name).symlink_to(NEW.resolve())
    weights, hidden = shutil.copy(model_file("tiny-a"), tmp_path / "w.gguf"), tmp_path / "flags"
    hidden.write_text("")
    text = f'exec {program} -c 2048 -m {weights} --port "$1" $(cat {hidden})'
    swapper = serve({"a": wrapped(tmp_path, "START ${PORT}", text)})

    def after(change):
        swapper.chat("a", prose(1, 600))
        swapper.unload()
        change()
        reply = swapper.chat("a", prose(1, 600))
        return reply.reused, swapper.last_reason()

    assert after(lambda: hidden.write_text("--temp 0.1 -t 1"))[0] > 600
    assert after(lambda: script(tmp_path / "start", f"# A comment.\n{text}"))[0] > 600
    cause = "its snapshot can't be used, as {} has changed".format
    assert after(lambda: hidden.write_text("--rope-freq-base 50")) == (
        0,
        cause("`--rope-freq-base`"),
    )
    assert after(lambda: shutil.copy(model_file("tiny-b"), weights)) == (
        0,
        cause("the file w.gguf"),
    )


def test_a_scripts_model_is_sized_by_its_real_arguments(serve, tmp_path):
    weights = shutil.copy(model_file("tiny-a"), tmp_path / "w.gguf")
    server = f"{NEW} -t 1 -c 8192 -m {weights} --port"
    models = {"a": wrapped(tmp_path, "START ${PORT}", f'exec {server} "$1"')}
    swapper = serve(models | {"direct": {"cmd": f"{server} ${{PORT}}"}}, budget="8GiB")
    assert swapper.model("a")["memory_source"] == "unknown"
    swapper.chat("a")
    swapper.restart()
    assert swapper.model("a")["memory_source"] == "measured"
    shutil.copy(model_file("tiny-wide"), weights)
    swapper.restart()
    ours, direct = swapper.model("a"), swapper.model("direct")
    assert (ours["memory_source"], ours["memory"]) == ("estimated", direct["memory"])


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        (SERVER.replace(str(NEW), str(OLD)), "has no folder to save slots in"),
        (f"{SERVER} --slot-save-path .", "not in swapper's folder"),
        (f"env -i {SERVER}", "has no folder to save slots in"),
    ],
    ids=["an old build", "its own folder", "no environment"],
)
def test_a_script_that_cannot_work_is_told_what_to_change(serve, tmp_path, text, cause):
    swapper = serve({"a": wrapped(tmp_path, "START ${PORT}", f'{text} --port "$1"')})
    swapper.chat("a")
    reason = swapper.model("a")["snapshots"]["reason"]
    assert cause in reason
    assert '--slot-save-path "${SLOT_DIR}"' in reason
    swapper.unload()
    swapper.chat("a")
    swapper.restart()
    assert "${SLOT_DIR}" in swapper.model("a")["snapshots"]["reason"]

    mended = wrapped(tmp_path, "START ${PORT} ${SLOT_DIR}", f"{text} --port $1 --slot-save-path $2")
    swapper.write_config({"models": {"a": mended}})
    swapper.restart()
    swapper.chat("a", prose(1, 600))
    swapper.unload()
    assert swapper.chat("a", prose(1, 600)).evaluated == 1


def test_config_check_says_who_gets_no_snapshots(tmp_path):
    hidden = script(tmp_path / "hidden", "docker run --rm image")
    expected = {
        f"sh -c '{SERVER} --port ${{PORT}} | tee log'": "",
        "docker run -p ${PORT}:8080 ghcr.io/ggml-org/llama.cpp:server -m /m.gguf": "",
        f"sh -c '{OLD} --port ${{PORT}}'": "takes its slot folder only as a flag",
        f"sh -c '{SERVER} --port ${{PORT}} --slot-save-path /x'": "Remove that",
        f"{OLD} --port ${{PORT}} --mmproj p.gguf": "version 1.0.0 or later",
        "sh -c 'PORT=${PORT} docker compose up llama'": "mount $SLOT_DIR at /slots",
        f"{hidden} ${{PORT}}": "mount $SLOT_DIR at /slots",
        "docker -H ssh://box run -p ${PORT}:8080 llama.cpp:server": "another machine",
    }
    models = {f"m{at}": {"cmd": command} for at, command in enumerate(expected)}
    (tmp_path / "c.yaml").write_text(json.dumps({"models": models}))
    found = json.loads(run_cli("config", "check", "--json", "--config", tmp_path / "c.yaml").stdout)
    for cause, model in zip(expected.values(), found["models"].values(), strict=True):
        assert model["snapshots"]["enabled"] == (not cause)
        assert cause in model["snapshots"]["reason"]
    printed = run_cli("config", "check", "--config", tmp_path / "c.yaml").stdout
    assert "note: no snapshots for m5, m6: swapper can't add its slot folder" in printed
