"""Whether the installed llama-server runs, and sees the GPUs that their drivers see. It blocks."""

import os
import re
from collections.abc import Iterator, Sequence
from pathlib import Path

from swapper.engines.llama.command import program
from swapper.engines.llama.install import builds, sight
from swapper.errors import Finding, printable
from swapper.system import programs
from swapper.system.hardware import Hardware
from swapper.system.storage import engine_folder, nearest_visible


def findings(hardware: Hardware) -> Iterator[Finding]:
    name, *subcommand = program.installed_server()
    if (path := programs.find(name, os.environ)) is None:
        yield _missing()
        return
    server = [path, *subcommand]
    answer = sight.ask([*server, "--version"], os.environ)
    if answer.failure:
        yield Finding("engine", "problem", f"{path} does not run: {answer.failure}.", remedy(path))
        return
    said = re.search(r"version: .*", answer.output)
    yield Finding("engine", "ok", f"{path}, {printable(said[0]) if said else 'version unknown'}.")
    yield _gpus(server, hardware)


def _missing() -> Finding:
    folder = nearest_visible(engine_folder().parent)
    if os.access(folder, os.X_OK):
        fix = "Run `swapper engine install`."
        return Finding("engine", "problem", "llama-server is not installed.", fix)
    cause = f"llama-server is not on PATH, and {engine_folder().parent} can't be entered."
    fix = f"Correct {folder} or set XDG_DATA_HOME, and run `swapper engine install`."
    return Finding("engine", "problem", cause, fix)


def remedy(path: str) -> str:
    if Path(path).parent == engine_folder():
        return "Mend that, or run `swapper engine install`, which tries the other builds."
    return f"Mend that, or run `swapper engine install` and use its build in place of {path}."


def _gpus(server: Sequence[str], hardware: Hardware) -> Finding:
    path = server[0]
    if obstacle := builds.why_it_would_fail(Path(path).resolve().parent.name, hardware):
        return Finding("gpu", "problem", f"This build can't run a model: {obstacle}.", remedy(path))
    seen = sight.gpus_seen(server, os.environ)
    driven = ", ".join(hardware.gpus)
    if sight.has_best_gpu(seen, hardware):
        message = f"llama-server sees {sight.describe(seen)}."
        if len(seen) >= len(hardware.gpus):
            return Finding("gpu", "ok", message)
        hint = f"The drivers see {driven}; a variable or its backend may hide some."
        return Finding("gpu", "note", f"{message} {hint}")
    if not hardware.gpus:
        return Finding("gpu", "ok", "No driver sees a GPU, so models run on the CPU.")
    effect = f"only {sight.describe(seen)}" if seen else "no GPU, so models run on the CPU"
    why = sight.why_unseen(server, os.environ)
    cause = f"The driver sees {driven}, but llama-server sees {effect}: {why}."
    return Finding("gpu", "problem" if hardware.has_fast_gpu else "note", cause, remedy(path))
