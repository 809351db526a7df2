"""Both builds of llama.cpp: their flags, their config files, and going from one to the other."""

import json
import os
import shutil

import pytest

from tests.support.builds import NEW, OLD, script
from tests.support.servers import MODELS, assistant, llama, llama_command, system, user
from tests.support.texts import prose


def on(build, name="tiny-a", flags=""):
    return llama_command(name, flags).replace("llama-server", str(build), 1)


def checked(swapper):
    return json.loads(swapper.cli("config", "check", "--json").stdout)["warnings"]


def write_ini(swapper, text):
    path = swapper.folder / "config/llama.cpp/config.ini"
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    return {"XDG_CONFIG_HOME": str(path.parents[1])}


REFUSED = {
    "--no-mmap": "--load-mode none",
    "--mlock": "--load-mode mmap+mlock",
    "--draft-max 4": "use --spec-draft-n-max",
    "--ctx-szie 4": "Did you mean --ctx-size?",
    "--temp=0.5": "a space in place of the =",
}


def test_a_refused_flag_is_named_with_its_replacement(serve):
    swapper = serve({"a": {"cmd": on(NEW, flags="--alias -x --load-mode none --no_warmup")}})
    assert checked(swapper) == []
    models = {f"m{n}": {"cmd": on(NEW, flags=flag)} for n, flag in enumerate(REFUSED)}
    models["old"] = {"cmd": on(OLD, flags="--no-mmap --mlock")}
    models["shell"] = {"cmd": f"sh -c '{on(NEW, flags='--mlock')} 2>&1 | grep -v x'"}
    swapper.write_config({"models": models})
    for warnings in (checked(swapper), swapper.http.post("/api/reload").json()["warnings"]):
        for warning, advice in zip(warnings, [*REFUSED.values(), "mmap+mlock"], strict=True):
            assert advice in warning
    assert swapper.chat("old").text


def test_checking_a_config_runs_no_script(serve, tmp_path):
    wrapper = script(tmp_path / "start-llama-server.sh", f"touch {tmp_path / 'ran'}")
    (warning,) = checked(serve({"a": {"cmd": f"{wrapper} --port ${{PORT}} --no-mmap"}}))
    assert ("--load-mode none" in warning, (tmp_path / "ran").exists()) == (True, False)


def test_a_default_port_that_is_not_the_proxys_is_named(serve):
    models = {
        name: {"cmd": on(build).replace("--port ${PORT}", ""), "proxy": "http://127.0.0.1:8080"}
        for name, build in (("old", OLD), ("new", NEW))
    }
    (warning,) = checked(serve(models))
    assert "models.new.cmd: this llama-server listens on 9931" in warning


def test_llama_serve_is_llama_server(serve, tmp_path):
    (tmp_path / "bin").mkdir()
    (tmp_path / "bin/llama").symlink_to(NEW.resolve().with_name("llama"))
    (tmp_path / "models").mkdir()
    (tmp_path / "models/found.gguf").symlink_to(MODELS / "tiny-b.gguf")
    args = ["serve", tmp_path / "models", "--config", "swapper.yaml", "--listen", "127.0.0.1:0"]
    models = {"a": {"cmd": on("llama serve")}}
    swapper = serve(models, args=args, env={"PATH": str(tmp_path / "bin")})
    assert swapper.model("a")["memory_source"] == "estimated"
    for name in ("a", "found"):
        swapper.chat(name, prose(1, 300))
        swapper.unload()
        assert swapper.chat(name, prose(1, 300)).evaluated == 1


def test_a_server_that_logs_nothing_gets_the_same_care(serve):
    # Its file is out of sight too, as in a container, so only trying it shows that it is a hybrid.
    command = llama_command("tiny-hybrid", "--log-disable --slot-save-path ${SLOT_DIR}")
    swapper = serve({"a": {"cmd": f"sh -c 'cd {MODELS}; {command.replace(f'{MODELS}/', '')}'"}})
    chat = [user(prose(1, 600))]
    swapper.chat("a", chat)
    swapper.unload()
    assert swapper.chat("a", [*chat, assistant("Retold."), user("On.")]).evaluated < 40


@pytest.mark.parametrize("setting", ["rope-freq-base = 50", "lora = adapter.gguf"])
def test_a_change_in_config_ini_never_restores(serve, bare, tmp_path, setting):
    shutil.copy(MODELS / "tiny-lora.gguf", adapter := tmp_path / "adapter.gguf")
    text = "[*]\n" + setting.replace("adapter.gguf", str(adapter))
    swapper, chat = serve({"a": {"cmd": on(NEW)}}), [user(prose(1, 400))]
    if "lora" in setting:  # then it is the file that changes
        write_ini(swapper, text)
    chat += [assistant(swapper.chat("a", chat).text), user("On.")]
    swapper.unload()
    os.utime(adapter, (0, 0))
    reference = bare(command=on(NEW), env=write_ini(swapper, text))
    reply = swapper.chat("a", chat)
    assert (reply.reused, reply.text) == (0, reference.chat("a", chat).text)
    swapper.unload()
    assert swapper.chat("a", chat).evaluated == 1


def test_config_ini_counts_only_for_a_build_that_reads_it(serve):
    builds = {"old": OLD, "new": NEW}
    swapper = serve(
        {n: {"cmd": on(b, "tiny-wide").replace("-c 2048", "")} for n, b in builds.items()}
    )
    write_ini(swapper, "; for all\r\n[*]\r\nc = 1024 ; tokens\r\n[other]\r\nc = 64\r\n")
    plan = swapper.http.get("/api/plan").json()["models"]
    assert [model["context"] for model in plan] == [8192, 1024]


@pytest.mark.parametrize("build", [OLD, NEW], ids=["old", "new"])
def test_the_estimate_follows_the_builds_own_context(serve, build):
    command = on(build, "tiny-wide", "-np 2 -ctk q4_0 -ctv q4_0").replace("-c 2048", "")
    swapper = serve({"a": {"cmd": command}}, budget="8GiB")
    quick = swapper.model("a")["memory"]["host"]
    precise = swapper.http.get("/api/plan?model=a").json()["models"][0]["memory"]["host"]
    swapper.chat("a", max_tokens=1)
    resident = swapper.model_processes()[0].memory_info().rss
    assert all(0.9 <= estimate / resident <= 1.2 for estimate in (quick, precise))


def test_a_limit_per_slot_is_not_taken_for_the_pool(serve):
    flags = "--kv-unified-per-slot 4096"
    swapper = serve({"a": {"cmd": on(NEW, flags=flags).replace("-c 2048", "")}})
    assert swapper.http.get("/api/plan").json()["models"][0]["context"] == 4 * 4096
    for number in range(4):
        swapper.chat("a", prose(number, 1500))
    assert [slot["tokens"] > 1500 for slot in swapper.model("a")["slots"]] == [True] * 4


def test_a_pool_that_is_smaller_than_its_slots_limits_fails_nobody(serve, threads):
    swapper = serve({"a": {"cmd": on(NEW, flags="-c 2048 --kv-unified-per-slot 1024")}})

    def ask(number):
        with swapper.stream("a", prose(number, 500), max_tokens=400) as stream:
            return stream.rest()[-1]

    assert list(threads.map(ask, range(6))) == ["[DONE]"] * 6
    assert sum(slot["tokens"] > 900 for slot in swapper.model("a")["slots"]) == 2


def test_snapshots_of_another_build_give_no_wrong_answer_and_no_crash(serve, bare, tmp_path):
    program, names = tmp_path / "llama-server", ["tiny-a", "tiny-hybrid", "tiny-windowed"]
    program.symlink_to(OLD)
    swapper = serve({name: {"cmd": on(program, name)} for name in names})
    chats = {name: [system(prose(name, 500))] for name in names}
    for build in (OLD, NEW, OLD):
        program.unlink()
        program.symlink_to(build)
        for name, chat in chats.items():
            chat.append(user("On."))
            reply = swapper.chat(name, chat)
            assert bare(command=on(build, name)).agrees(name, chat, reply.text)
            chat.append(assistant(reply.text))
        swapper.unload()
    assert (swapper.loads(), swapper.status()["totals"]["errors"]) == (9, 0)


def test_a_comment_in_a_key_file_is_no_key(serve, tmp_path):
    (tmp_path / "keys").write_text("# the family's\n\ninner-key\n")
    swapper = serve({"a": llama(flags=f"--api-key-file {tmp_path / 'keys'}")}, key="inner-key")
    assert swapper.chat("a").slot == "0"
