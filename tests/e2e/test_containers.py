"""`docker run` and `podman run` need no edit. With PODMAN set, that command runs them for real."""

import io
import json
import os
import re
import secrets
import shlex
import shutil
import signal
import subprocess
import sys
import tarfile
from pathlib import Path

import httpx
import psutil
import pytest

from tests.support.builds import NEW, OLD, script
from tests.support.disks import UNPRIVILEGED
from tests.support.servers import MODELS, ROOT, is_running, llama, wait_until
from tests.support.texts import prose

PODMAN = shlex.split(os.environ.get("PODMAN", ""))
# With a daemon between them, swapper can be kept from seeing into containers, as under Docker.
AS_ANOTHER_USER = UNPRIVILEGED if "--remote" in PODMAN else []
IMAGE = "localhost/swapper-test/llama.cpp:server-{}".format
CHAT = prose(1, 600)


def make_image(folder, build, program=NEW, env=(), *, has_tools=True):
    """As llama.cpp's own: the server is its entry point, and listens on 8080."""
    program = program.resolve()
    if not PODMAN:
        image = {"program": str(program), "env": env, "has_tools": has_tools}
        (folder / f"server-{build}.image").write_text(json.dumps(image))
        return
    programs = [program, *(shutil.which(tool) for tool in ("sh", "cat", "stat") if has_tools)]
    libraries = re.findall(r"/[^\s:]+", subprocess.check_output(["ldd", *programs], text=True))
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", dereference=True) as tar:
        for path in {*map(os.path.normpath, (*programs, *libraries))}:
            tar.add(path)
    variables = ["LLAMA_ARG_HOST=0.0.0.0", "LLAMA_ARG_PORT=8080", *env]
    settings = [f'ENTRYPOINT ["{program}"]', *(f"ENV {variable}" for variable in variables)]
    changes = [f"--change={setting}" for setting in settings]
    command = [*PODMAN, "import", *changes, "-", IMAGE(build)]
    subprocess.run(command, input=archive.getvalue(), check=True)


@pytest.fixture(scope="module")
def docker(tmp_path_factory):
    folder = tmp_path_factory.mktemp("docker")
    make_image(folder, "new")
    make_image(folder, "old", OLD)
    stand_in = (
        f"env FAKE_DOCKER_STATE={folder} {sys.executable} -S {ROOT}/tests/support/fake_docker.py"
    )
    yield script(folder / "docker", f'exec {shlex.join(PODMAN) or stand_in} "$@"')
    if PODMAN:
        listing = [*PODMAN, "images", "--quiet", "--filter", f"reference={IMAGE('*')}"]
        remove = [*PODMAN, "rmi", "--force", *subprocess.check_output(listing, text=True).split()]
        wait_until(lambda: subprocess.call(remove) == 0, "the last container to be removed")


@pytest.fixture
def volume(docker, tmp_path):
    """A named volume, and the folder behind it, which only the containers' user may enter."""
    name = f"swapper-test-{secrets.token_hex(4)}"
    subprocess.run([docker, "volume", "create", name], check=True)
    where = [docker, "volume", "inspect", "--format", "{{.Mountpoint}}", name]
    folder = Path(subprocess.check_output(where, text=True).strip())
    if AS_ANOTHER_USER:
        os.chown(folder, 4321, 4321)
        folder.chmod(0o700)
    yield name, folder
    if PODMAN:
        subprocess.run([docker, "volume", "rm", "--force", name], check=True)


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


def causes_after(swapper, changes):
    """Why the next request was evaluated after each change. Empty if its cache was restored."""
    swapper.chat("a", CHAT)
    causes = []
    for change in changes:
        swapper.unload()
        change()
        swapper.chat("a", CHAT)
        causes.append(swapper.last_reason().removeprefix("its snapshot can't be used, as "))
    swapper.stop()
    return causes


WINDOW = "gemma3.attention.sliding_window=int:200"


def test_what_a_script_hides_in_a_container_counts(serve, docker, tmp_path):
    (hidden := tmp_path / "flags").write_text("")
    projector = shutil.copy(MODELS / "tiny-mmproj.gguf", tmp_path / "p.gguf")
    command = run(docker, "tiny-windowed", f'-v "$2:/s" -v {tmp_path}:/t').replace("${PORT}", "$1")
    text = f"exec {command} --mmproj /t/p.gguf --slot-save-path /s $(cat {hidden})"
    swapper = serve({"a": {"cmd": f"{script(tmp_path / 'start', text)} ${{PORT}} ${{SLOT_DIR}}"}})
    changes = (int, lambda: hidden.write_text(f"--override-kv {WINDOW}"), projector.touch)
    causes = causes_after(swapper, changes)
    assert causes == ["", "`--override-kv` has changed", "the file p.gguf has changed"]
    assert '"a" answers anyone on its own port' in swapper.log


def test_what_another_users_container_hides_counts(serve, docker, volume):
    name, folder = volume
    projector = shutil.copy(MODELS / "tiny-mmproj.gguf", folder / "p.gguf")
    make_image(docker.parent, "moving")
    command = run(docker, options=f"--user 4321 -v {name}:/v", build="moving")
    swapper = serve({"a": {"cmd": f"{command} --mmproj /v/p.gguf"}}, prefix=AS_ANOTHER_USER)

    def rebuild(*env):
        return lambda: make_image(docker.parent, "moving", env=env)

    changes = (int, projector.touch, rebuild("BUILT=2"), rebuild("LLAMA_ARG_KEEP=1"))
    same, *causes = causes_after(swapper, changes)
    assert (same, causes[:2]) == (
        "",
        ["the file p.gguf has changed", "the container's image has changed"],
    )
    assert "`LLAMA_ARG_KEEP`" in causes[2]


@pytest.mark.skipif(bool(PODMAN) and not AS_ANOTHER_USER, reason="swapper sees into the container")
def test_a_container_with_a_file_out_of_sight_has_no_snapshots(serve, docker, volume):
    name, folder = volume
    shutil.copy(MODELS / "tiny-mmproj.gguf", folder / "p.gguf")
    make_image(docker.parent, "bare", has_tools=False)
    command = run(docker, options=f"--user 4321 -v {name}:/v", build="bare")
    swapper = serve({"a": {"cmd": f"{command} --mmproj /v/p.gguf"}}, prefix=AS_ANOTHER_USER)
    swapper.chat("a", CHAT)
    swapper.unload()
    assert swapper.chat("a", CHAT).evaluated > 600
    assert "can't see its file p.gguf" in swapper.model("a")["snapshots"]["reason"]
    swapper.stop()


@pytest.mark.parametrize("release", ["5dd5b13"], indirect=True)  # the first that gave them any
def test_a_containers_snapshots_from_a_release_are_reused(serve, docker, release):
    swapper = serve({"a": {"cmd": run(docker)}}, env=release)
    swapper.chat("a", CHAT)
    del swapper.env["PYTHONPATH"]
    swapper.restart()
    assert swapper.chat("a", CHAT).evaluated == 1
    swapper.stop()


@pytest.mark.parametrize("tool", ["docker", "sudo docker"])
def test_a_containers_port_is_closed_and_its_key_is_in_no_command(serve, docker, tmp_path, tool):
    kept = " ".join(f'${{{name}+{name}="${name}"}}' for name in ("PATH", "HOME", "CONTAINERS_CONF"))
    sudo = script(tmp_path / "sudo", f'exec env -i {kept} "$@"')
    swapper = serve({"a": {"cmd": run(f"{sudo} {docker}" if "sudo" in tool else docker)}})
    swapper.chat("a")
    assert httpx.get(f"http://127.0.0.1:{swapper.start_port}/props").status_code == 401
    key = server_of(swapper).environ()["LLAMA_API_KEY"]
    assert not any(key in str(p.info["cmdline"]) for p in psutil.process_iter(["cmdline"]))
    swapper.stop()


def test_the_key_of_an_image_is_not_replaced(serve, docker):
    make_image(docker.parent, "keyed", env=["LLAMA_API_KEY=in-the-image"])
    swapper = serve({"a": {"cmd": run(docker, build="keyed")}})
    assert swapper.post("a").status_code == 401
    assert swapper.chat("a", headers={"authorization": "Bearer in-the-image"}).slot == "0"
    swapper.stop()


def test_a_container_that_is_run_in_the_background_is_not_left_there(serve, docker, tmp_path):
    swapper = serve({"a": {"cmd": run(docker, options=f"-d --name {tmp_path.name}")}})
    assert "remove the `&`, `nohup` or `-d`" in swapper.post("a").text
    inspect = [docker, "container", "inspect", tmp_path.name]
    wait_until(lambda: subprocess.run(inspect, capture_output=True).returncode)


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
