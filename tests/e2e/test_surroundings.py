"""Commands where a user's machine differs from a developer's: its rights, Python and network."""

import json
import os
import platform
import subprocess
import sys

import pytest

from tests.support import forking
from tests.support.disks import UNPRIVILEGED, WITHOUT_ACCOUNT, closed
from tests.support.hub import REPOSITORY
from tests.support.newcomer import archive, engine_script
from tests.support.servers import FAULT, ROOT, fake, free_port, llama
from tests.support.socks import Socks

SYSTEM = "macos" if platform.system() == "Darwin" else "ubuntu"
ARCH = "x64" if platform.machine() == "x86_64" else "arm64"
CPU_BUILD = f"llama-b100-bin-{SYSTEM}-{ARCH}.tar.gz"
SYSTEMS_PYTHON = "/usr/bin/python3"
SERVE = "serve --listen 127.0.0.1:0"


def run(command, env, folder, prefix=UNPRIVILEGED, python=sys.executable):
    """Its exit code and its output, which is no traceback. A server stops once it is up."""
    if python == sys.executable and forking.is_allowed(prefix, env):
        process = forking.Forked(command.split(), env, folder, prefix)
        process.stdin.close()
    else:
        process = subprocess.Popen(
            [*prefix, python, "-P", "-m", "swapper", *command.split()],
            env=env,
            cwd=folder,
            text=True,
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
        )
    said = ""
    with process.stdout:
        for line in process.stdout:
            said += line
            if "is listening" in line:
                process.terminate()
    assert FAULT.search(said) is None, said
    return process.wait(), said


@pytest.fixture
def env(newcomer):
    newcomer.hub.assets[CPU_BUILD] = archive("llama-b100", {"llama-server": engine_script()})
    return os.environ | newcomer.env


def test_a_server_works_with_none_of_its_folders(serve, tmp_path):
    names = ("STATE", "CACHE", "CONFIG", "DATA")
    env = {f"XDG_{name}_HOME": str(tmp_path / "closed" / name) for name in names}
    with closed(tmp_path / "closed"):
        settings = {"budget": "2GiB", "apiKeys": ["the-key"], "key": "the-key"}
        swapper = serve({"a": llama()}, env=env, prefix=UNPRIVILEGED, **settings)
        assert swapper.chat("a").text
        for action in ("reload", "pause", "resume"):
            swapper.http.post(f"/api/{action}").raise_for_status()
        answered = run("run a Hi", swapper.env | ask(swapper), tmp_path)
        assert answered[0] == 0, answered
        assert swapper.stop() == 0
    assert "Set XDG_STATE_HOME" in swapper.log


def ask(swapper):
    return {"SWAPPER_URL": swapper.url, "SWAPPER_API_KEY": swapper.key or ""}


def test_a_command_names_the_folder_that_it_cannot_enter(newcomer, env, tmp_path):
    (tmp_path / "c.yaml").write_text(json.dumps({"models": {"a": fake()}}))
    with closed(newcomer.home):
        assert run("config check --config c.yaml", env, tmp_path)[0] == 0
        for command, variable in {
            "doctor --config c.yaml": "XDG_STATE_HOME",
            "engine install": "XDG_DATA_HOME",
            "run a Hi --config c.yaml": "XDG_STATE_HOME",
        }.items():
            code, said = run(command, env, tmp_path)
            assert (code, f"Correct {newcomer.home}, or set {variable}" in said) == (1, True), said
        without_engine = [*UNPRIVILEGED, "env", "PATH=/nowhere"]
        assert "or set XDG_DATA_HOME" in run("doctor .", env, tmp_path, without_engine)[1]


def test_a_config_that_cannot_be_reached_is_not_taken_for_none(newcomer, env, tmp_path):
    config = {"models": {"a": fake()}, "apiKeys": ["the-key"]}
    path = newcomer.put(".config/swapper/config.yaml", json.dumps(config).encode())
    refusal = f"{path}: can't read this file (Permission denied)"
    with closed(path.parent):
        assert refusal in run(SERVE, env, tmp_path)[1]
    with closed(path.parents[1]):  # nothing shows that there is one
        code, said = run("config check", env, tmp_path)
        assert (code, "so no config was looked for there" in said) == (0, True), said
    assert "is listening" in run(SERVE, env, tmp_path)[1]
    with closed(path.parents[1]):
        assert refusal in run(SERVE, env, tmp_path)[1]


def test_a_user_with_no_home_and_no_name(env, tmp_path):
    if subprocess.run([*WITHOUT_ACCOUNT, "true"], capture_output=True).returncode:
        pytest.skip("there are no user namespaces")
    unset = ("XDG_", "HOME", "USER", "LOGNAME", "SUDO_USER", "OLLAMA_MODELS")
    env = {name: value for name, value in env.items() if not name.startswith(unset)}
    (tmp_path / "models").mkdir()
    for command, words in {
        f"{SERVE} models": "is listening",
        "doctor models": "This user has no home folder",
        "engine install": "This user has no home folder",
        "service install --print models": "User=54321",
    }.items():
        assert words in run(command, env, tmp_path, WITHOUT_ACCOUNT)[1]


def test_the_engine_is_installed_by_a_python_without_tar_filters(env, tmp_path):
    """Debian 12 has such a one. It can use this Python's packages if only their patches differ."""
    check = f"import sys, tarfile; assert sys.version_info[:2] == {sys.version_info[:2]}"
    check += "; assert not hasattr(tarfile, 'data_filter')"
    if subprocess.run(["env", SYSTEMS_PYTHON, "-c", check], capture_output=True).returncode:
        pytest.skip("the system has no such Python")
    packages = [path for path in sys.path if path.endswith("site-packages")]
    env["PYTHONPATH"] = os.pathsep.join([str(ROOT), *packages])
    code, said = run("engine install", env, tmp_path, [], SYSTEMS_PYTHON)
    assert (code, "it is installed in" in said) == (0, True), said


def test_downloads_go_through_a_socks_proxy_and_questions_to_swapper_do_not(
    serve, newcomer, env, tmp_path
):
    env = {name: value for name, value in env.items() if not name.lower().endswith("_proxy")}
    behind = newcomer.hub.url = f"http://127.0.0.1:{free_port()}/"  # nothing listens there
    env |= {"HF_ENDPOINT": behind.rstrip("/"), "SWAPPER_RELEASES_URL": f"{behind}releases"}
    with Socks(newcomer.hub.server_port) as proxy:

        def through(scheme, command):
            return run(command, env | {"ALL_PROXY": f"{scheme}://{proxy.address}"}, tmp_path, [])

        assert "it is installed in" in through("socks5", "engine install")[1]
        assert "is ready" in through("socks", f"pull {REPOSITORY}")[1]  # as GNOME writes it
        env |= ask(serve({"a": fake()}))
        before = proxy.connections
        assert (through("socks5h", "status")[0], proxy.connections) == (0, before)
        assert "The proxy in ALL_PROXY can't be used" in through("socks4", "engine install")[1]
        proxy.hangs_up = True
        assert "check the proxy in ALL_PROXY" in through("socks5", "engine install")[1]
