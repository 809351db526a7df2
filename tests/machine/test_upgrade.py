"""A service that release 5dd5b13 has installed, and what it has stored."""

import json

from tests.machine.internet import GEMMA, QWEN
from tests.machine.manual import blocks
from tests.machine.system import HOME
from tests.machine.test_faults import TEXT, install
from tests.support.servers import wait_until


def test_its_unit_goes_on_working_and_a_new_one_takes_over_all_that_it_has_stored(system, unit):
    terminal = system.log_in()
    terminal.run(
        "pipx runpip llm-swapper install --force-reinstall --no-deps /opt/released-wheel/*"
    )
    system.write(unit.env_file, system.root("cat /etc/environment"))
    install(terminal, unit, is_release=True)
    pull = json.dumps({"model": f"hf.co/{QWEN}:Q8_0", "stream": False})
    terminal.run(f"curl -fsS http://127.0.0.1:8080/api/pull -d '{pull}'", f"swapper pull {GEMMA}")
    system.chat("architect", TEXT)
    terminal.run("swapper pause")
    stored = f"cd {unit.former_state}; ls learned/*.json pauses/* pulled/* snapshot-dirs/*"
    wait_until(lambda: system.holds(stored), "the release to store its state")

    def has_kept_everything():
        assert system.chat("architect", TEXT).startswith("503")
        assert system.model("architect")["memory_source"] == "measured"
        terminal.run("swapper resume")
        assert system.chat("architect", TEXT) == "200 restored"
        assert system.chat(f"{QWEN}:Q8_0", TEXT).startswith("200")

    (upgrading,) = blocks("docs/getting-started.md", "Upgrading")
    terminal.run("cd swapper", *upgrading, "cd", unit.systemctl("restart swapper"))
    has_kept_everything()
    terminal.run(unit.systemctl("reload swapper"), "swapper pause")

    terminal.run(*unit.installing)
    has_kept_everything()
    assert system.chat(f"{GEMMA}:Q8_0", TEXT).startswith("200")
    assert set(system.root(f"ls {unit.former_state}").split()) <= {"swapper.env"}
    assert system.holds(f"test -s {unit.env_file}")
    terminal.run(f"swapper models remove --yes {QWEN}")
    assert "Qwen" not in system.root(f"find {HOME}/.cache/huggingface -name '*.gguf'")
