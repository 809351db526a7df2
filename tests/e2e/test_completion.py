"""Pressing Tab in the real shells, set up as the manual says."""

import os
import pty
import re
import select
import shutil
import subprocess
import sys

import pytest

from tests.support.hub import REPOSITORY
from tests.support.servers import PATIENCE, ROOT, fake

SHELLS = {
    "bash": ["bash", "--norc", "--noprofile", "-i"],
    "zsh": ["zsh", "--no-rcs", "-i"],
    "fish": ["fish", "--no-config", "-i"],
}
LOG_IN = "import os, sys; os.login_tty(0); os.execvp(sys.argv[1], sys.argv[1:])"
AWKWARD = "it's $(touch made) & more"
# What is typed, with a Tab for each tab, and the words that the command then gets.
TYPED = {
    "models sho\tqwen3:8\t--js\t": ["models", "show", "qwen3:8b", "--json"],
    "run it\t": ["run", AWKWARD],
    "serve --config bin/sw\t": ["serve", "--config", "bin/swapper"],
    "help sessions for\t": ["help", "sessions", "forget"],
    "rm ac\t": ["rm", f"{REPOSITORY}:Q8_0"],
}
# It completes as swapper does, and otherwise shows its arguments.
STAND_IN = """#!/bin/sh
if [ -n "$_ARGCOMPLETE" ] || [ "$1" = completion ]; then exec "{python}" -m swapper "$@"; fi
printf 'got'; printf '<%s>' "$@"; echo ' end'
"""


def set_up_line(shell):
    manual = (ROOT / "docs/cli.md").read_text()
    return re.search(rf"^\| {shell} \|.*`(.*)` \|$", manual, re.M)[1].replace("\\|", "|")


def arguments_shown(screen):
    """Of the next command that runs."""
    seen = b""
    while not (found := re.search(rb"got<(.*)> end", seen)):
        assert select.select([screen], [], [], PATIENCE)[0], seen
        seen += os.read(screen, 65536)
    return found[1].decode().split("><")


@pytest.mark.parametrize("shell", SHELLS)
def test_tab_completes_commands_flags_and_models(shell, serve, newcomer):
    newcomer.cli("pull", f"{REPOSITORY}:Q8_0").check_returncode()
    newcomer.serve(serve, {name: fake() for name in ("qwen3:8b", "qwen3:4b", AWKWARD)})
    program = newcomer.put("bin/swapper", STAND_IN.format(python=sys.executable).encode())
    program.chmod(0o755)
    # Without this folder, fish would begin to read every manual page in the background.
    newcomer.put(".local/share/fish/generated_completions/none", b"")
    env = os.environ | newcomer.env | {"TERM": "dumb", "PYTHONPATH": str(ROOT)}
    env["PATH"] = f"{program.parent}{os.pathsep}{env['PATH']}"
    assert shutil.which(shell), f"{shell} is missing. Run `make test`."
    screen, terminal = pty.openpty()
    command = [sys.executable, "-S", "-c", LOG_IN, *SHELLS[shell]]
    process = subprocess.Popen(command, env=env, cwd=newcomer.home, stdin=terminal)
    try:
        os.write(screen, f"{set_up_line(shell)}; swapper ready\n".encode())
        assert arguments_shown(screen) == ["ready"]
        for keys, words in TYPED.items():
            os.write(screen, f"swapper {keys}\n".encode())
            assert arguments_shown(screen) == words
    finally:
        process.kill()
        process.wait()
        os.close(screen)
        os.close(terminal)
    assert not (newcomer.home / "made").exists()
