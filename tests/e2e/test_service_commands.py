"""Installing and uninstalling the service, as far as that shows with no systemd running.

tests/machine has the same under a live one.
"""

import json
import os
import re
import shlex
import socket
import subprocess

import pytest

from tests.support.servers import PATIENCE, ROOT, fake, llama

# It answers `show` as systemd does, with the text of a file, and fails while that is missing.
SYSTEMCTL = """#!/bin/sh
echo "$*" >>"$HOME/calls"
case "$*" in *show*) cat "$HOME/shown";; *disable*) [ ! -e "$HOME/stuck" ];; esac
"""


@pytest.fixture
def owner(newcomer):
    """A user with a config, and with a stand-in for systemctl."""
    newcomer.put("bin/systemctl", SYSTEMCTL.encode()).chmod(0o755)
    newcomer.put("swapper.yaml", json.dumps({"models": {"a": fake()}}).encode())
    newcomer.env |= {"PATH": f"{newcomer.home}/bin:{os.environ['PATH']}", "SUDO_USER": "root"}
    newcomer.unit = newcomer.home / ".config/systemd/user/swapper.service"
    return newcomer


def settings(unit_text, name):
    return re.findall(rf"^{name}=(.*)", unit_text, re.M)


def test_the_config_is_checked_with_the_variables_that_the_service_will_have(owner):
    config = {"apiKeys": ["${env.OWN_KEY}"], "models": {"a": fake("--say ${env.HOME}")}}
    owner.put("swapper.yaml", json.dumps(config).encode())
    fix = f"Add a line OWN_KEY=VALUE to {owner.home}/.config/swapper/swapper.env"
    refused = owner.cli("service", "install", "--user")
    assert (refused.returncode, fix in refused.stderr, owner.unit.exists()) == (1, True, False)
    warned = owner.cli("service", "install", "--user", OWN_KEY="only-in-the-shell")
    assert (warned.returncode, fix in warned.stderr) == (0, True)
    for encoding in ("utf-16", "latin-1"):
        owner.put(".config/swapper/swapper.env", "OWN_KEY=clé\n".encode(encoding))
        assert "Save it as UTF-8" in owner.cli("service", "install", "--user").stderr
    owner.put(".config/swapper/swapper.env", b"OWN_KEY='in-the-file'\n")
    done = owner.cli("service", "install", "--user")
    assert (done.returncode, done.stderr) == (0, "")
    assert "in-the-file" not in owner.unit.read_text()
    assert "systemctl --user restart swapper" in done.stdout


def test_the_unit_has_the_users_folders_and_can_do_without_the_present_one(owner):
    (owner.home / "brief").mkdir()
    own = {"GGML_VK_VISIBLE_DEVICES": "1", "OLLAMA_MODELS": "/models", "HF_TOKEN": "secret"}
    config = "brief/../swapper.yaml"
    text = owner.cli("service", "install", "--user", "--print", "--config", config, **own).stdout
    variables = dict(shlex.split(entry)[0].split("=", 1) for entry in settings(text, "Environment"))
    assert variables.keys() & {*own, "XDG_CACHE_HOME"} == own.keys() - {"HF_TOKEN"}
    assert variables["HF_HOME"] == str(owner.cache.parent)
    assert variables["XDG_STATE_HOME"] == owner.env["XDG_STATE_HOME"]
    assert settings(text, "WorkingDirectory") == [f"-{owner.home}"]
    assert settings(text, "ExecStart")[0].endswith(f"--config {owner.home}/swapper.yaml")


def test_a_broken_config_ends_swapper_with_the_status_that_no_unit_retries(owner):
    text = owner.cli("service", "install", "--user", "--print").stdout
    with socket.create_server(("127.0.0.1", 0)) as taken:
        no_port = owner.cli("serve", "--listen", f"127.0.0.1:{taken.getsockname()[1]}")
    owner.put("swapper.yaml", b"models: [")
    broken = owner.cli("serve")
    assert (no_port.returncode, broken.stderr.startswith("swapper.yaml")) == (1, True)
    for unit in (text, (ROOT / "configs/swapper.service").read_text()):
        assert settings(unit, "RestartPreventExitStatus") == [str(broken.returncode)]


def test_the_units_reload_command_tells_the_outcome(owner, serve, tmp_path_factory):
    (command,) = settings(owner.cli("service", "install", "--user", "--print").stdout, "ExecReload")
    (folder := tmp_path_factory.mktemp("r") / "swapper").mkdir()  # a socket's path must be short
    env = {"RUNTIME_DIRECTORY": str(folder), "NOTIFY_SOCKET": os.devnull}
    swapper = serve({"a": fake()}, apiKeys=["a-key"], key="a-key", env=env)

    def reload():
        unit_env = {**os.environ, **env, "MAINPID": str(swapper.process.pid)}
        options = {"env": unit_env, "capture_output": True, "timeout": PATIENCE}
        return subprocess.run(command, shell=True, **options).returncode

    swapper.write_config({"apiKeys": ["a-key"], "models": {"a": fake(), "b": fake()}})
    assert (reload(), swapper.model("b")["state"]) == (0, "stopped")
    swapper.write_config({"apiKeys": ["a-key"], "models": {"c": {"ttl": "soon"}}})
    assert (reload(), swapper.model("b")["state"]) == (1, "stopped")
    swapper.stop()
    assert reload() == 1


def test_the_ram_tier_lies_in_the_folder_that_the_systems_unit_names(serve, tmp_path):
    (tmp_path / "ram").mkdir()
    models = {"a": llama("tiny-a"), "b": fake()}
    env = {"SWAPPER_RAM_DIR": str(tmp_path / "ram")}
    swapper = serve(models, snapshots={"memoryDir": "/dev/shm"}, env=env)
    swapper.chat("a", "Some words. " * 40)
    swapper.chat("b")
    assert len(list(tmp_path.glob("ram/*/*/*.kv"))) == 1


def test_uninstalling_stops_the_service_first_and_deletes_only_its_own_unit(owner):
    def uninstall():
        (calls := owner.home / "calls").write_text("")
        done = owner.cli("service", "uninstall", "--user")
        changes = [call for call in calls.read_text().splitlines() if "show" not in call]
        return done.returncode, changes, owner.unit.exists()

    assert uninstall() == (0, [], False)
    owner.put(owner.unit, b"[Service]\n")
    assert uninstall() == (1, [], True)

    owner.unit.unlink()
    owner.cli("service", "install", "--user")
    text = owner.unit.read_bytes()
    shown = owner.put("shown", f"ActiveState=active\nFragmentPath={owner.unit}\n".encode())
    stopping = "--user disable --quiet --now swapper"
    stuck = owner.put("stuck", b"")
    assert uninstall() == (1, [stopping], True)
    stuck.unlink()
    assert uninstall() == (0, [stopping, "--user daemon-reload"], False)

    shown.unlink()  # as where systemd does not run
    owner.put(owner.unit, text)
    (wanted := owner.unit.with_name("default.target.wants")).mkdir()
    (wanted / "swapper.service").symlink_to(owner.unit)
    assert (uninstall(), list(wanted.iterdir())) == ((0, [], False), [])
