"""The command line, the log, and systemd."""

import contextlib
import json
import os
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest

from tests.support.servers import PATIENCE, ROOT, fake, llama, run_cli


@contextlib.contextmanager
def running_cli(swapper, *args):
    command = [sys.executable, "-m", "swapper", *args, "--url", swapper.url]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        yield process.stdout
        process.kill()


def test_status_says_who_waits_for_what(serve, threads, gate):
    swapper = serve({"a": fake(), "b": fake()})
    with (
        swapper.stream("a", gate=str(gate)),
        running_cli(swapper, "status", "--watch", "--json") as watch,
    ):
        assert json.loads(next(watch))["queue"] == []
        threads.submit(swapper.post, "b")
        assert (
            next(status for status in map(json.loads, watch) if status["queue"])["queue"][0][
                "model"
            ]
            == "b"
        )
        shown = swapper.cli("status").stdout
    assert '"a" to finish 1 reply' in shown
    assert "\x1b" not in shown


def test_load_shows_progress_and_logs_can_be_followed(serve, gate):
    swapper = serve({"a": fake(f"--load-gate {gate} --say '\x1b[31mhello\x07'")})
    with (
        running_cli(swapper, "logs", "a", "-f") as log,
        running_cli(swapper, "models", "load", "a") as load,
    ):
        assert next(line for line in load if "loading" in line) == "a: loading\n"
        assert next(log) == "hello\n"
        gate.touch()
        assert "ready" in load.read()
    assert "a: loaded" in swapper.cli("logs").stdout


def test_commands_that_ask_the_server_import_none_of_it(serve):
    swapper = serve({"a": fake()})
    for command in (
        "status",
        "models list",
        "sessions list",
        "logs",
        "config reload",
        "models plan",
    ):
        run = swapper.cli(*command.split(), PYTHONPROFILEIMPORTTIME="1")
        imported = {line.rpartition("|")[2].strip() for line in run.stderr.splitlines()}
        assert (run.returncode, "argparse" in imported) == (0, True)
        assert not imported & {"starlette", "httpx", "anyio", "yaml", "psutil", "msgspec"}


def test_what_is_wrong_with_the_address_or_the_key_is_said(serve, bare):
    swapper = serve(apiKeys=["right-key"], key="wrong-key")
    assert "SWAPPER_API_KEY" in swapper.cli("status").stderr
    assert "is not swapper" in swapper.cli("status", "--url", bare().url).stderr
    swapper.stop()
    assert "Start one with `swapper serve`" in swapper.cli("status").stderr


@pytest.mark.parametrize("log_format", ["text", "json"])
def test_the_log_has_a_line_a_request_and_a_swap_and_no_prompt_or_key(serve, log_format):
    models = {"a": llama(env=["MY_TOKEN=token-value"]), "b\nforged": fake("--say token-value")}
    swapper = serve(
        models, apiKeys=["key-value"], key="key-value", logFormat=log_format, logToStdout="both"
    )
    swapper.chat("a", "private words")
    swapper.chat("b\nforged")
    swapper.stop()
    assert not any(
        secret in swapper.log
        for secret in ("private words", "key-value", "token-value", "\nforged")
    )
    lines = swapper.log.splitlines()
    if log_format == "json":
        lines = [json.loads(line).get("message", "") for line in lines]
    assert sum("/v1/chat/completions 200" in line for line in lines) == 2
    assert any(line.endswith('a: stopped, as "b\\nforged" needs its place') for line in lines)


def test_systemd_hears_ready_watchdog_reloading_and_stopping(serve):
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        path = f"/tmp/swapper-test-{systemd.fileno()}-{id(systemd)}"  # such a name must be short
        systemd.bind(path)
        systemd.settimeout(PATIENCE)
        swapper = serve({"a": fake()}, env={"NOTIFY_SOCKET": path, "WATCHDOG_USEC": "100000"})

        def hear(word):
            return next(
                told for told in iter(lambda: systemd.recv(4096).decode(), "") if word in told
            )

        hear("READY=1")
        hear("WATCHDOG=1")
        swapper.chat("a")
        assert "loaded: a" in hear("loaded: a")
        assert "NOTIFY_SOCKET" not in swapper.model_processes()[0].environ()
        swapper.process.send_signal(signal.SIGHUP)
        assert "MONOTONIC_USEC=" in hear("RELOADING=1")
        hear("READY=1")
        swapper.process.send_signal(signal.SIGTERM)
        hear("STOPPING=1")
        Path(path).unlink()


def verify(unit, *options):
    """systemd's own judgement, on machines that have it."""
    if shutil.which("systemd-analyze"):
        env = {"XDG_RUNTIME_DIR": str(unit.parent), "PATH": "/usr/bin:/bin"}
        run = subprocess.run(
            ["systemd-analyze", *options, "verify", unit], capture_output=True, text=True, env=env
        )
        assert (
            run.returncode,
            [line for line in run.stderr.splitlines() if "swapper" in line],
        ) == (0, [])


def test_the_units(tmp_path):
    config = tmp_path / "100% $odd dir/swapper.yaml"
    config.parent.mkdir()
    config.write_text(json.dumps({"shutdownTimeout": "20m", "models": {"a": llama()}}))
    install = ("service", "install", "--config", config, "--listen", "127.0.0.1:9000")
    printed = run_cli(*install, "--print").stdout
    assert (
        f'--listen 127.0.0.1:9000 --config "{tmp_path}/100%% $$odd dir/swapper.yaml"\n' in printed
    )
    assert "TimeoutStopSec=1450\n" in printed
    assert not any(word in printed for word in ("PrivateDevices", "ProtectHome", "ProtectClock"))
    (tmp_path / "swapper.service").write_text(printed)
    verify(tmp_path / "swapper.service")
    verify(ROOT / "configs/swapper.service")

    env = {**os.environ, "XDG_CONFIG_HOME": str(tmp_path)}
    assert "systemctl --user enable" in run_cli(*install, "--user", env=env).stdout
    unit = tmp_path / "systemd/user/swapper.service"
    assert "User=" not in unit.read_text()
    verify(unit, "--user")
    unit.write_text("my own")
    assert (run_cli(*install, "--user", env=env).returncode, unit.read_text()) == (1, "my own")
