"""No process outlives its model or swapper on Windows, and a failure has a cause."""

import socket
import sys

import psutil
import pytest

from swapper.system import ports
from tests.support.servers import (
    fake,
    free_port,
    is_running,
    join_command,
    llama,
    llama_command,
    wait_until,
)

# It starts a stray process through one that ends at once, so that no line of parents leads to it.
WRAPPER = """
import subprocess, sys
stray = [sys._base_executable, "-c", "import time; time.sleep(600)"]
start = f"import subprocess as s; print(s.Popen({stray}, creationflags=s.DETACHED_PROCESS).pid)"
with open(sys.argv[1], "w") as note:
    between = subprocess.Popen([sys._base_executable, "-c", start], stdout=subprocess.PIPE)
    note.write(between.stdout.readline().decode())
    between.wait()
sys.exit(subprocess.call(sys.argv[2:]))
"""


def python(*words):
    return join_command([sys.executable, *map(str, words)])


def start_family(swapper, note):
    """The wrapper's processes, the real server and the stray."""
    swapper.chat("wrapped")
    family = [*swapper.model_processes(), psutil.Process(int(note.read_text()))]
    assert any(
        process.cmdline()[0].endswith(("llama-server", "llama-server.exe")) for process in family
    )
    assert all(map(is_running, family))
    return family


def test_no_child_outlives_its_model_or_a_killed_swapper(serve, tmp_path):
    script = tmp_path / "wrapper.py"
    script.write_text(WRAPPER)
    note = tmp_path / "stray"
    stopped = tmp_path / "stopped"
    swapper = serve(
        {
            "wrapped": {"cmd": f"{python(script, note)} {llama_command('tiny-a')}"},
            "elsewhere": fake(
                cmdStop=python("-c", "import os, sys; os.mkdir(sys.argv[1])", stopped)
            ),
        },
        groups={"both": {"swap": False, "members": ["wrapped", "elsewhere"]}},
    )
    family = start_family(swapper, note)
    swapper.unload()
    assert [process for process in family if is_running(process)] == []

    family = start_family(swapper, note)
    swapper.chat("elsewhere")
    family += swapper.descendants()
    swapper.interpreter().kill()
    wait_until(lambda: not any(map(is_running, family)), "the children to end")
    assert stopped.exists()  # as a container needs


def test_a_failed_start_has_its_cause(serve):
    def exiting(code):
        leave = f"import ctypes; ctypes.windll.kernel32.ExitProcess({code})"
        return {"cmd": f"{python('-c', leave)} ${{PORT}}"}

    causes = {
        "absent": ({"cmd": "no-such-server.exe --port ${PORT}"}, "was not found"),
        "damaged": (llama("no-such-file"), "no-such-file.gguf"),
        "crashing": (exiting(0xC0000005), "access violation"),
        "incomplete": (exiting(0xC0000135), "DLL"),
    }
    swapper = serve({name: model for name, (model, _) in causes.items()})
    for name, (_, cause) in causes.items():
        message = swapper.post(name).json()["error"]["message"]
        assert cause in message
        assert "\r" not in message


@pytest.mark.parametrize("host", ["127.0.0.1", ""])
def test_a_port_with_a_listener_is_not_chosen(host):
    port = free_port()
    assert ports.choose_port(port, (), ()) == port
    with socket.create_server((host, port)):
        assert ports.choose_port(port, (), ()) == port + 1
        assert ports.is_listening_in([psutil.Process()], port)
    assert not ports.is_listening_in([psutil.Process()], port)
