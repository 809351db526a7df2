"""swapper engine install"""

import contextlib
import shutil
import subprocess
import sys
from argparse import Namespace
from pathlib import Path

from swapper.cli.output import ask_yes
from swapper.cli.progress import Bars
from swapper.config.units import format_size
from swapper.engines.llama.command.program import INSTALL_HINT
from swapper.engines.llama.install import releases
from swapper.errors import CommandError
from swapper.models.catalog import missing_server
from swapper.system import hardware
from swapper.system.storage import engine_folder


def install(args: Namespace) -> None:
    machine = hardware.read()
    build = releases.choose(releases.latest_assets(), machine, getattr(args, "backend", None))
    if releases.installed() == build.name and _runs():
        _say(f"{build.name} is the latest, and is installed already.")
    else:
        size = format_size(sum(a.size for a in build.assets))
        gpus = ", ".join(machine.gpus)
        _say(f"Fetching {build.name} ({size}), for {build.backend}. GPUs: {gpus or 'none'}.")
        with Bars() as bars:
            releases.install(build, lambda asset, done: bars.show(asset.name, done, asset.size))
        _say(f"Its digest is right, and it is installed in {engine_folder()}.")
    used = Path(shutil.which("llama-server") or "")
    if used.parent != engine_folder():
        _say(f"{used} is on PATH, and so is used in its place. Remove it to use this one.")


def _runs() -> bool:
    with contextlib.suppress(OSError, subprocess.SubprocessError):
        command = [str(engine_folder() / "llama-server"), "--version"]
        return subprocess.run(command, capture_output=True, timeout=60, check=False).returncode == 0
    return False


def offer(args: Namespace) -> None:
    """Offer to install llama-server if it is missing. Raises CommandError if it stays so."""
    if missing_server():
        question = "llama-server is not installed. Fetch llama.cpp's own build for this machine?"
        if not (args.yes or ask_yes(question, default=True)):
            raise CommandError(f"llama-server is not installed. {INSTALL_HINT}. Or add --yes.")
        install(args)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
