"""An ordinary user follows the README, the first steps and the page on the service."""

import re

from tests.machine.internet import GEMMA
from tests.machine.manual import CONFIG, OWN, blocks, quoted
from tests.machine.system import HOME, USER
from tests.support.servers import wait_until
from tests.support.texts import prose

START = "docs/getting-started.md"
TEXT = prose(1, 500)
# What the test has given the user, and what pipx, uv and the shell keep for themselves.
NOT_SWAPPERS = re.compile(
    rf"{HOME}/(swapper/|swapper\.yaml$|models/|\.(bash\w+|profile|sudo_as_admin_successful)$"
    r"|\.local/pipx/(logs|shared|\.cache)/|\.cache/(pip|uv)/|\.local/share/uv/tools/\.\w+$)"
)
EMPTY_LOCK = re.compile(rf"{HOME}/\.cache/huggingface/hub/\.locks/.*\.lock$")


def leftovers(system):
    """The user's files anywhere, and whatever else has swapper's name."""
    places = "/home /root /etc /var /run /tmp /dev/shm /usr/local"
    found = system.root(f"find {places} -path /run/user -prune -o -iname '*swapper*' -print")
    named = [path for path in found.splitlines() if not path.startswith(f"{HOME}/swapper")]
    found = system.root(f"find {places} -path /run/user -prune -o -user {USER} ! -type d -print")
    paths = (path for path in [*named, *found.splitlines()] if not NOT_SWAPPERS.match(path))
    return [path for path in paths if not EMPTY_LOCK.match(path) and "until-logout" not in path]


def test_the_readme(fresh_system):
    system = fresh_system
    install, (run,) = blocks("README.md", "swapper")
    system.log_in().run("cd swapper", *install)
    terminal = system.log_in()
    terminal.type(run)
    shown = terminal.read_until(">>> ")
    assert ("is not installed" in shown, "Chose Q8_0" in shown) == (True, True)
    terminal.type("Hello")
    terminal.read_until(">>> ")
    assert system.get("/api/requests")["requests"][-1]["status"] == 200
    terminal.run("/bye")
    other = system.log_in()
    with terminal.serving(quoted("README.md", "swapper", "swapper serve")[0]):
        assert system.chat(GEMMA, TEXT).startswith("200")

    # `make test` is left out, as it would build llama.cpp. The demo's downloads are done for it.
    (make_run, make_test), asking = blocks("README.md", "See it swap")
    assert make_test.startswith("make test")
    terminal.run("cd ~/swapper", "mkdir -p .local/models")
    terminal.run("cp ~/models/architect.gguf .local/models/smollm2-360m.gguf")
    terminal.run("cp ~/models/editor.gguf .local/models/smollm2-135m.gguf")
    with terminal.serving(make_run):
        shown = other.run("cd ~/swapper", *asking)
        assert ('"choices"' in shown, bool(re.search("architect +ready", shown))) == (True, True)

    (serve, init), config, connect = blocks("README.md", "Use it with your models")
    terminal.run("cd")
    with terminal.serving(serve):
        assert system.chat("editor", TEXT).startswith("200")
    assert "Wrote swapper.yaml" in terminal.run(init)
    system.root(f"ln -s {HOME}/models /models")
    system.write(CONFIG, "\n".join(config))
    with terminal.serving("swapper serve"):
        assert system.chat("architect", TEXT).startswith("200")
        assert "http://127.0.0.1:8080/v1" in other.run(*connect)


def test_the_first_steps_an_upgrade_and_the_removal(fresh_system):
    system = fresh_system
    install, engine = blocks(START, "1. Install it")
    system.log_in().run("cd swapper", *install)
    terminal = system.log_in()
    (pulls,) = blocks(START, "2. Get two models")
    terminal.run(*engine, *pulls)
    config, (serve,) = blocks(START, "3. Start the server")
    system.write(CONFIG, "\n".join(config))
    (swapping,) = blocks(START, "4. Swap, and come back")
    other = system.log_in()
    with terminal.serving(serve):
        assert other.run(*swapping).rstrip().endswith("cache restored")
        for block in blocks(START, "5. Connect your client"):
            other.run(*block)
        system.chat("architect", TEXT)

    (upgrading,) = blocks(START, "Upgrading")
    terminal.run("cd swapper", *upgrading, "cd")
    with terminal.serving(serve):
        assert system.chat("architect", TEXT) == "200 restored"
    assert leftovers(system)
    (removing,) = blocks(START, "Removing it")
    terminal.run(*removing)
    assert leftovers(system) == []


def test_installing_upgrading_and_removing_with_uv(fresh_system):
    system = fresh_system
    system.root("python3 -m zipfile -e /opt/index/uv-*.whl /opt/uv")
    system.root("install /opt/uv/uv-*.data/scripts/uv /usr/local/bin")
    system.log_in().run("cd swapper", *quoted(START, "1. Install it", "uv tool"))
    terminal = system.log_in()
    terminal.run(f"swapper run --yes {GEMMA} Hello")
    system.write(CONFIG, "")
    terminal.run(*OWN.installing)
    system.chat(GEMMA, TEXT)

    terminal.run("cd swapper", *quoted(START, "Upgrading", "uv tool"), "cd", *OWN.installing)
    assert system.chat(GEMMA, TEXT) == "200 restored"
    (removing,) = blocks(START, "Removing it")
    terminal.run(*OWN.removing, *removing[:-1], *quoted(START, "Removing it", "uv tool"))
    assert leftovers(system) == []


def test_the_service_from_its_installation_to_its_removal(system, unit):
    terminal = system.log_in()
    terminal.run(*unit.installing)
    assert system.chat("architect", TEXT) == "200 miss"
    system.chat("editor", TEXT)
    assert system.model("architect")["state"] == "stopped"
    assert system.chat("architect", TEXT) == "200 restored"
    (looking,) = blocks("docs/service.md", "Looking after it")
    shown = terminal.run(*map(unit.adapted, looking))
    for line in ("active (running)", "cache restored", "The config was reloaded."):
        assert line in shown

    system.log_out()
    if unit.is_users:
        assert not system.is_serving()
        terminal = system.log_in()
        terminal.run("systemctl --user is-system-running --wait")
        assert system.chat("architect", TEXT) == "200 restored"
        terminal.run(*blocks("docs/service.md", "Your own service")[1])
        system.log_out()
    assert system.chat("editor", TEXT) == "200 restored"

    system.reboot()
    wait_until(system.is_serving, "the service to start, with nobody logged in")
    assert system.chat("editor", TEXT) == "200 restored"
    assert system.chat("architect", TEXT) == "200 restored"

    terminal = system.log_in()
    terminal.run(*unit.removing)
    assert not system.holds("pgrep -f '[-]m swapper|[l]lama-server'")
    assert "/run/swapper" not in system.root("cat /proc/mounts")
    assert "swapper" not in terminal.run(unit.systemctl("list-units --all"))
    (removing,) = blocks(START, "Removing it")
    terminal.run(*removing)
    assert leftovers(system) == []


def test_the_example_unit_serves_from_an_account_with_no_home(system):
    system.root(
        f"""useradd --system swapper; chmod 755 {HOME}
        ln -s {HOME}/.local/pipx/venvs/llm-swapper /opt/swapper
        ln -s /opt/llama.cpp/llama-server /usr/local/bin
        install -D -m 644 {CONFIG} /etc/swapper/config.yaml
        cp {HOME}/swapper/configs/swapper.service /etc/systemd/system
        systemctl enable --now swapper"""
    )
    system.chat("architect", TEXT)
    system.root("systemctl reload swapper; systemctl restart swapper")
    assert system.model("architect")["memory_source"] == "measured"
    assert system.chat("architect", TEXT) == "200 restored"
