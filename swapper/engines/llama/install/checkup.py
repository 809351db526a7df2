"""Whether the installed llama-server runs, and sees the GPUs that their drivers see. It blocks."""

import os
import re
import shutil
import subprocess
from collections.abc import Iterator

from swapper.engines.llama.command import program
from swapper.errors import Finding, printable
from swapper.system.hardware import Hardware
from swapper.system.storage import engine_folder, nearest_visible

_DEVICE = re.compile(r"^\s+(\w+): (.*) \(([1-9]\d*) MiB", re.MULTILINE)
_SOFTWARE = re.compile(r"llvmpipe|lavapipe|swiftshader", re.IGNORECASE)


def findings(hardware: Hardware) -> Iterator[Finding]:
    name, *subcommand = program.installed_server()
    if (path := shutil.which(name)) is None:
        yield _missing()
        return
    version, failure = _ask(path, *subcommand, "--version")
    if failure:
        fix = f"Repair it, or remove {path} and run `swapper engine install`."
        yield Finding("engine", "problem", f"{path} does not run: {failure}.", fix)
        return
    said = re.search(r"version: .*", version)
    yield Finding("engine", "ok", f"{path}, {printable(said[0]) if said else 'version unknown'}.")
    listed = _DEVICE.findall(_ask(path, *subcommand, "--list-devices")[0])
    seen = [description for _, description, _ in listed if not _SOFTWARE.search(description)]
    yield _gpus(path, seen, hardware)


def _missing() -> Finding:
    folder = nearest_visible(engine_folder().parent)
    if os.access(folder, os.X_OK):
        fix = "Run `swapper engine install`."
        return Finding("engine", "problem", "llama-server is not installed.", fix)
    cause = f"llama-server is not on PATH, and {engine_folder().parent} can't be entered."
    fix = f"Correct {folder} or set XDG_DATA_HOME, and run `swapper engine install`."
    return Finding("engine", "problem", cause, fix)


def _gpus(path: str, seen: list[str], hardware: Hardware) -> Finding:
    driven = ", ".join(hardware.gpus)
    if seen:
        message = f"llama-server sees {', '.join(seen)}."
        if len(seen) >= len(hardware.gpus):
            return Finding("gpu", "ok", message)
        hint = f"The drivers see {driven}; a variable or its backend may hide some."
        return Finding("gpu", "note", f"{message} {hint}")
    if not hardware.gpus:
        return Finding("gpu", "ok", "No driver sees a GPU, so models run on the CPU.")
    cause = f"The driver sees {driven}, but llama-server sees no GPU, so models run on the CPU."
    fix = (
        f"Run `swapper engine install`, and take {path} off PATH if it is another build. If it is "
        "a GPU build, check CUDA_VISIBLE_DEVICES and that you may use the GPU's files in /dev."
    )
    # An integrated Intel GPU is often no faster than the CPU.
    return Finding("gpu", "note" if set(hardware.gpus) == {"intel"} else "problem", cause, fix)


def _ask(*argv: str) -> tuple[str, str]:
    """A program's output, and why it failed if it did."""
    try:
        run = subprocess.run(argv, input=b"", capture_output=True, timeout=program.TIMEOUT)
    except (OSError, subprocess.SubprocessError) as error:
        return "", str(error)
    said = (run.stdout + run.stderr).decode(errors="replace")
    if run.returncode == 0:
        return said, ""
    return said, printable(said.strip()[-200:] or f"exit code {run.returncode}")
