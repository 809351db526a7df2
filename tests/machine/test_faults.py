"""What release 5dd5b13 got wrong under a live systemd, and what must hold after a crash."""

import os
import re

import pytest

from tests.machine.internet import GEMMA
from tests.machine.manual import CONFIG, OWN, SYSTEMS
from tests.machine.system import HOME, USER
from tests.support.servers import wait_until
from tests.support.texts import prose

TEXT = prose(1, 500)
IS_RELEASE = bool(os.environ.get("SWAPPER_RELEASE"))
# The only way in which a release's unit for the system gets the user's PATH.
WITH_SUDO = 'sudo env PATH="$PATH" '


def install(terminal, unit, more="", is_release=IS_RELEASE):
    """Install the service, and start it with the commands that this prints."""
    command = f"{unit.installing[0]} {more}"
    if is_release and not unit.is_users:
        command = WITH_SUDO + command
    terminal.run(re.search(r"^  (.*daemon-reload.*)", terminal.run(command), re.M)[1])


def value(terminal, unit, name):
    return terminal.run(unit.systemctl(f"show swapper --value --property={name}")).strip()


def variables_of(system, pattern):
    environ = system.root(f"cat /proc/$(pgrep -of '{pattern}')/environ")
    return dict(entry.split("=", 1) for entry in environ.split("\0") if entry)


def add_to_config(system, text):
    system.root(f"cat >>{CONFIG}", text)


@pytest.mark.parametrize("program", ["swapper", 'sudo "$(command -v swapper)"'])
def test_the_systems_service_gets_the_users_path_and_gpu_variables(system, program):
    terminal = system.log_in()
    own = {"CUDA_VISIBLE_DEVICES": "1", "GGML_VK_VISIBLE_DEVICES": "1", "HF_HOME": f"{HOME}/hub"}
    terminal.run(*(f"export {name}={text}" for name, text in own.items()))
    installing, starting = SYSTEMS.installing
    assert "warning" not in terminal.run(installing.replace("swapper", program, 1))
    terminal.run(starting)
    assert system.chat("architect", TEXT) == "200 miss"
    variables = variables_of(system, "^llama-server")
    assert variables.items() >= (own | {"USER": USER, "HOME": HOME}).items()
    assert "/root" not in variables["PATH"]
    assert system.root(f"find {HOME} -user root") == ""


def test_a_key_can_come_from_the_environment_file(system, unit):
    add_to_config(system, 'apiKeys: ["${env.OWN_KEY}"]\n')
    system.write(unit.env_file, '# for the service\nOWN_KEY="a-long-and-secret-key"\n')
    system.root(f"chmod 600 {unit.env_file}")
    terminal = system.log_in()
    install(terminal, unit)
    assert system.chat("architect", TEXT, key="a-long-and-secret-key") == "200 miss"
    assert system.chat("architect", TEXT, key="another").startswith("401")
    terminal.run(unit.systemctl("reload swapper"))  # which needs no key
    assert "secret" not in terminal.run(unit.systemctl("cat swapper"))


def test_a_logout_leaves_the_systems_service_its_snapshots_in_ram(system):
    install(system.log_in(), SYSTEMS)
    system.chat("architect", TEXT)
    system.chat("editor", TEXT)
    assert system.root("find /var/cache/swapper -name '*.kv'") == ""
    system.log_out()
    assert system.chat("architect", TEXT) == "200 restored"
    # A container engine looks from outside the service's namespace.
    assert system.root("find /run/swapper -name '*.kv'")
    assert system.root("findmnt -no FSTYPE /run/swapper") == "tmpfs\n"


def test_a_broken_config_is_tried_once_and_logged_as_an_error(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    add_to_config(system, "budget: [\n")
    assert terminal.attempt(unit.systemctl("restart swapper"))[0] != 0
    wait_until(lambda: value(terminal, unit, "ActiveState") == "failed", "systemd to give up")
    assert value(terminal, unit, "NRestarts") == "0"
    assert "swapper.yaml" in system.root("journalctl --identifier=swapper --priority=err")
    assert "swapper.yaml" in value(terminal, unit, "StatusText")


def test_a_reload_is_over_when_it_returns_and_fails_for_a_broken_config(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    pid = value(terminal, unit, "MainPID")
    system.root(f"sed -i s/editor:/writer:/\\;s/editor]/writer]/ {CONFIG}")
    listing = "curl -s http://127.0.0.1:8080/v1/models"
    assert '"writer"' in terminal.run(f"{unit.systemctl('reload swapper')} && {listing}")
    add_to_config(system, "budget: [\n")
    assert terminal.attempt(unit.systemctl("reload swapper"))[0] != 0
    assert system.chat("writer", TEXT) == "200 miss"
    assert value(terminal, unit, "MainPID") == pid


def test_the_service_and_its_users_commands_share_measured_sizes(system, unit):
    terminal = system.log_in()
    with terminal.serving("swapper serve"):
        system.chat("editor", TEXT)
    install(terminal, unit)
    assert system.model("editor")["memory_source"] == "measured"
    assert system.model("architect")["memory_source"] != "measured"
    system.chat("architect", TEXT)
    terminal.run(unit.systemctl("stop swapper"))
    assert re.search("architect.*measured", terminal.run("swapper models plan"))


def test_the_service_offers_what_its_user_pulls(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    terminal.run(f"swapper pull {GEMMA}")
    assert system.chat(f"{GEMMA}:Q8_0", TEXT) == "200 miss"


def test_the_folder_in_which_it_was_installed_may_go(system, unit):
    terminal = system.log_in()
    terminal.run("mkdir brief", "cd brief")
    install(terminal, unit, "--config ../swapper.yaml")
    terminal.run("cd", "rmdir brief", unit.systemctl("restart swapper"))
    assert system.chat("architect", TEXT) == "200 miss"


def test_the_commands_of_a_second_installation_replace_the_process(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    install(terminal, unit, "--listen 127.0.0.1:9000")
    assert (system.is_serving(8080), system.is_serving(9000)) == (False, True)


def test_a_killed_service_comes_back_and_leaves_nothing_in_ram(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    system.chat("architect", TEXT)
    system.chat("editor", TEXT)
    in_ram = "find /run /dev/shm -name '*.kv'"
    assert system.root(in_ram)
    system.root(f"kill -KILL {value(terminal, unit, 'MainPID')}")
    wait_until(lambda: value(terminal, unit, "NRestarts") == "1", "a restart")
    terminal.run(unit.systemctl("start swapper"), unit.systemctl("reload swapper"))
    assert (system.root(in_ram), system.holds("pgrep -x llama-server")) == ("", False)
    assert system.root("cat /proc/mounts").count("/run/swapper") == (unit is SYSTEMS)


def test_a_service_that_has_failed_can_be_uninstalled(system, unit):
    terminal = system.log_in()
    install(terminal, unit)
    add_to_config(system, "budget: [\n")
    terminal.attempt(unit.systemctl("restart swapper"))
    terminal.run(unit.removing[0])
    assert "swapper" not in terminal.run(unit.systemctl("list-units --all --type=service"))
    assert "There is no such service" in terminal.run(unit.removing[0])
    other = SYSTEMS if unit.is_users else OWN
    assert "There is no such service" in terminal.run(other.removing[0])
