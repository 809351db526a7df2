"""The command line and the dashboard on Windows."""

import contextlib
import json
import os
import shutil
import socket
import struct
import subprocess
import sys
import sysconfig

import httpx
import psutil
import yaml

from swapper import __version__
from tests.support.servers import PATIENCE, free_port, is_running, llama, run_cli, wait_until

NAME = "modèle-模型"  # the ANSI code page has only a part of it


def test_pip_has_installed_the_command():
    program = shutil.which("swapper", path=sysconfig.get_path("scripts"))
    assert __version__ in subprocess.check_output([program, "--version"], input="", text=True)


def test_the_commands_and_the_dashboard_of_a_running_server(serve, threads):
    swapper = serve({NAME: llama(flags="-n 8")})
    assert swapper.cli("run", NAME, "Hello").stdout.strip()
    swapper.wait_for_log(NAME)
    for done in threads.map(swapper.cli, ("list", "status", "logs")):
        assert (done.returncode, done.stderr) == (0, "")
        assert NAME in done.stdout

    doctor = swapper.cli("doctor", "--json")
    findings = json.loads(doctor.stdout)["findings"]
    assert [finding for finding in findings if finding["status"] == "problem"] == []
    assert "/dev/shm" not in doctor.stdout and "dev\\\\shm" not in doctor.stdout

    swapper.write_config({"models": {"renamed": llama(flags="-n 8")}})
    assert swapper.cli("config", "reload").returncode == 0
    wait_until(lambda: list(swapper.states()) == ["renamed"], "the old model to go")

    for path, kind in (("", "text/html"), ("app.js", "text/javascript"), ("style.css", "text/css")):
        assert swapper.http.get(f"/ui/{path}").headers["content-type"].startswith(kind)

    address = swapper.url.removeprefix("http://")
    second = swapper.cli("serve", "--config", swapper.config_path, "--listen", address)
    assert "another program is using it" in second.stderr


def test_clients_that_reset_their_connections_leave_the_port_open(serve):
    swapper = serve({"a": llama(flags="-n 8")})
    for _ in range(50):
        with swapper.connection() as connection:
            connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("HH", 1, 0))
    assert swapper.states() == {"a": "stopped"}


def test_runs_own_server_lasts_until_the_last_run_has_gone(tmp_path):
    config = tmp_path / "swapper.yaml"
    config.write_text(
        yaml.safe_dump({"startPort": free_port(), "models": {"a": llama(flags="-n 8")}})
    )
    port = free_port()
    url = f"http://127.0.0.1:{port}"
    env = os.environ | {"LOCALAPPDATA": str(tmp_path), "SWAPPER_URL": url}
    words = ["run", "--config", str(config), "a"]

    def answers():
        with contextlib.suppress(httpx.TransportError):
            return httpx.get(f"{url}/health", trust_env=False).is_success

    assert run_cli(*words, "Hello", env=env).stdout.strip()
    assert not answers()
    assert list(tmp_path.glob("swapper/cache/snapshots/*/*.kv"))  # it has stopped in order

    command = [sys.executable, "-m", "swapper", *words]
    with subprocess.Popen(command, env=env, stdin=subprocess.PIPE) as waiting:  # for its prompt
        wait_until(answers, "the server")
        assert run_cli(*words, "Hello", env=env).stdout.strip()
        assert answers()
        family = psutil.Process(waiting.pid).children(recursive=True)
        assert any(
            process.cmdline()[0].endswith(("llama-server", "llama-server.exe"))
            for process in family
        )
        waiting.kill()
        waiting.wait(PATIENCE)
    wait_until(lambda: not any(map(is_running, family)), "the server and its model to end")


def test_service_says_what_to_do_instead():
    for action in ("install", "uninstall"):
        done = run_cli("service", action)
        assert done.returncode == 1
        assert "shell:startup" in done.stderr
