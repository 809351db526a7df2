"""`docker run` and `podman run` need no edit. With PODMAN set, that command runs them for real."""

import io
import os
import re
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile

import psutil
import pytest

from tests.support.builds import NEW, OLD, script
from tests.support.servers import MODELS, ROOT, is_running, llama, wait_until
from tests.support.texts import prose

PODMAN = shlex.split(os.environ.get("PODMAN", ""))
IMAGE = "localhost/swapper-test/llama.cpp:server-{}".format
CHAT = prose(1, 600)


def import_image(program, name):
    """As llama.cpp's own: the server is its entry point, and listens on 8080."""
    program, archive = program.resolve(), io.BytesIO()
    libraries = re.findall(r"/\S+", subprocess.check_output(["ldd", program], text=True))
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in {*map(os.path.normpath, (program, *libraries))}:
            tar.add(path)
    settings = [f'ENTRYPOINT ["{program}"]', "ENV LLAMA_ARG_HOST=0.0.0.0"]
    settings += ["ENV LLAMA_ARG_PORT=8080"]
    changes = [f"--change={setting}" for setting in settings]
    subprocess.run([*PODMAN, "import", *changes, "-", name], input=archive.getvalue(), check=True)


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker")
    for program, build in ((NEW, "new"), (OLD, "old")):
        (folder / f"server-{build}").symlink_to(program)
        if PODMAN:
            import_image(program, IMAGE(build))
    stand_in = (
        f"env FAKE_DOCKER_STATE={folder} {sys.executable} {ROOT}/tests/support/fake_docker.py"
    )
    yield script(folder / "docker", f'exec {shlex.join(PODMAN) or stand_in} "$@"')
    if PODMAN:
        remove = [*PODMAN, "rmi", "--ignore", IMAGE("new"), IMAGE("old")]
        wait_until(lambda: subprocess.call(remove) == 0, "the last container to be removed")


def run(docker, name="tiny-a", options="", build="new"):
    mounts = f"-p 127.0.0.1:${{PORT}}:8080 -v {MODELS}:/models:ro {options}"
    mounts += f" -v {ROOT}/.local:{ROOT}/.local:ro"  # for libraries that are opened at run time
    return f"{docker} run --rm {mounts} {IMAGE(build)} -t 1 -c 2048 -m /models/{name}.gguf"


def server_of(swapper, name="a"):
    """It is no descendant of swapper, so its slot folder tells it from other tests' servers."""

    def is_it(process):
        words = " ".join(process.info["cmdline"] or ())
        is_server = process.info["name"] == "llama-server" and is_running(process)
        return is_server and ("/swapper-slots" in words or str(swapper.folder) in words)

    (found,) = filter(is_it, psutil.process_iter(["name", "cmdline"]))
    return found


COMMANDS = {
    "plain": run,
    "an old image": lambda docker: run(docker, build="old"),
    "another user": lambda docker: run(docker, options="--user 4321"),
    "in a shell": lambda docker: f"sh -c 'exec {run(docker, 'tiny-hybrid')} 2>&1'",
    "opted in": lambda docker: run(docker, options="-v ${SLOT_DIR}:/s") + " --slot-save-path /s",
}


@pytest.mark.parametrize("command", COMMANDS.values(), ids=COMMANDS)
def test_a_container_keeps_its_cache_through_swaps_and_restarts(serve, docker, command):
    swapper = serve({"a": {"cmd": command(docker)}, "other": llama("tiny-b")})
    answer = swapper.chat("a", CHAT).text
    swapper.chat("other")
    assert swapper.chat("a", CHAT).cache == "restored"
    sees_ram = not (PODMAN and "SLOT_DIR" in command(docker))
    assert (swapper.status()["snapshots"]["bytes_written"] == 0) == sees_ram
    assert ("go to the disk, as its server can't write" in swapper.log) != sees_ram
    swapper.stop()
    swapper.write_config({"models": {"a": {"cmd": command(docker).replace("-t 1", "-t 1 -s 7")}}})
    swapper.start()
    reply = swapper.chat("a", CHAT)
    assert (reply.cache, reply.text, reply.evaluated <= 4) == ("restored", answer, True)
    assert swapper.snapshot_dir.stat().st_mode & 0o077 == 0
    assert swapper.cli("sessions", "forget", "--all").returncode == 0
    assert not [*swapper.snapshot_dir.glob("*/*")]
    swapper.stop()


def test_an_engine_that_refuses_the_folder_in_ram_is_asked_without_it(serve, docker, tmp_path):
    refusal = 'case "$*" in */dev/shm/*) echo "Mounts denied: $*"; exit 125;; esac'
    desktop = script(tmp_path / "docker", f'{refusal}\nexec {docker} "$@"')
    swapper = serve({"a": {"cmd": run(desktop)}})
    swapper.chat("a", CHAT)
    swapper.unload()
    assert swapper.chat("a", CHAT).cache == "restored"
    swapper.stop()


@pytest.mark.skipif(not PODMAN, reason="the stand-in has no mounts by which to be found")
def test_what_a_script_hides_in_a_container_counts(serve, docker, tmp_path):
    (hidden := tmp_path / "flags").write_text("")
    projector = shutil.copy(MODELS / "tiny-mmproj.gguf", tmp_path / "p.gguf")
    command = run(docker, "tiny-windowed", f'-v "$2:/s" -v {tmp_path}:/t').replace("${PORT}", "$1")
    text = f"exec {command} --mmproj /t/p.gguf --slot-save-path /s $(cat {hidden})"
    swapper = serve({"a": {"cmd": f"{script(tmp_path / 'start', text)} ${{PORT}} ${{SLOT_DIR}}"}})
    window = "--override-kv gemma3.attention.sliding_window=int:200"
    causes = []
    for change in (int, int, lambda: hidden.write_text(window), projector.touch):
        change()
        swapper.chat("a", CHAT)
        causes.append(swapper.last_reason().removeprefix("its snapshot can't be used, as "))
        swapper.unload()
    assert causes[1:] == ["", "`--override-kv` has changed", "the file p.gguf has changed"]


def test_a_containers_model_is_sized_through_its_volume(serve, docker):
    swapper = serve({"a": {"cmd": run(docker, "tiny-wide")}, "direct": llama("tiny-wide")})
    ours, direct = swapper.model("a"), swapper.model("direct")
    assert (ours["memory_source"], ours["memory"]) == ("estimated", direct["memory"])


def test_a_key_leaves_the_command_as_it_is(serve, docker):
    swapper = serve({"a": {"cmd": run(docker), "rewriteContainer": False}})
    swapper.chat("a")
    words = [word for process in swapper.descendants() for word in process.cmdline()]
    assert IMAGE("new") in words
    assert not {"-e", "--name", "--slot-save-path"} & set(words)
    assert "`rewriteContainer` is off" in swapper.model("a")["snapshots"]["reason"]
    swapper.stop()


def test_a_slow_stop_is_waited_for(serve, docker, tmp_path, gate, threads):
    name, overdue = tmp_path.name, tmp_path / "overdue"
    wait = f"sleep 0.5; touch {overdue}; until [ -e {gate} ]; do sleep 0.02; done"
    stop = {"cmdStop": f"sh -c '{wait}; {docker} stop {name}'", "unloadTimeout": "100ms"}
    swapper = serve({"a": {"cmd": run(docker, options=f"--name {name}"), **stop}, "b": llama()})
    swapper.chat("a", CHAT)
    server, reply = server_of(swapper), threads.submit(swapper.chat, "b")
    wait_until(overdue.exists)
    assert (swapper.states(), is_running(server)) == ({"a": "stopping", "b": "stopped"}, True)
    gate.touch()
    assert reply.result().text
    assert not is_running(server)
    assert swapper.chat("a", CHAT).evaluated == 1
    swapper.stop()


def test_a_frozen_container_is_killed(serve, docker):
    swapper = serve({"a": {"cmd": run(docker), "unloadTimeout": "200ms"}}, stallTimeout="1s")
    swapper.chat("a")
    (server := server_of(swapper)).suspend()
    wait_until(lambda: swapper.model("a")["state"] == "failed")
    assert not is_running(server)


def test_a_container_does_not_outlive_swapper(serve, docker):
    swapper = serve({"a": {"cmd": run(docker)}})
    swapper.chat("a")
    server = server_of(swapper)
    swapper.stop(signal.SIGKILL)
    wait_until(lambda: not is_running(server))
