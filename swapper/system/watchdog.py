"""Removes the models and the snapshots in RAM that swapper leaves when it dies without warning.

It runs as a script in its own session, with the standard library only. Each line of its input is
JSON that adds or drops a process group, or names a folder. The input ends when swapper does,
however that happens. Given a folder as its argument, it only sweeps that.

On Windows the Job Object has ended the processes, and there is no RAM tier. All that is left to do
there is to run the stop commands, for servers in containers or in WSL.

It starts beside every swapper. Importing pathlib and subprocess would be a third of its work, so
it does without the first, and imports the second only for a stop command.
"""

# ruff: noqa: PTH106, PTH108, PTH114, PTH116, PTH118, PTH208

import contextlib
import json
import os
import re
import signal
import sys
import time

FOLDER_PREFIX = "swapper-snapshots-"


def main() -> None:
    if sys.platform != "win32":
        for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
            signal.signal(name, lambda *_: None)  # handled, as children would inherit SIG_IGN
    groups = {}
    folders = []
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # swapper may have died in mid-line
            entry = json.loads(line)
            if "folder" in entry:
                folders.append(entry["folder"])
                continue
            groups[entry["group"]] = entry
            if entry.get("gone"):
                del groups[entry["group"]]
            elif entry["stop"]:
                import subprocess  # noqa: F401  # by the end, an upgrade may have removed it

    for folder in folders:
        remove(folder)
    stop_commands = []
    for group, entry in groups.items():
        if entry["stop"]:
            stop_commands.append((entry["stop"], entry["env"], entry["grace"]))
        else:
            kill(group)
    if stop_commands:
        run_together(stop_commands)
    for group, entry in groups.items():
        if entry["stop"]:
            kill(group)
    for folder in folders:  # a server may have been saving
        remove(folder)


def run_together(commands: list[tuple[list[str], dict[str, str], float]]) -> None:
    """Each command has its words, its variables, and the seconds after which it is killed."""
    import subprocess

    running = []
    for argv, variables, grace in commands:
        with contextlib.suppress(OSError):
            process = subprocess.Popen(argv, env=os.environ | variables, start_new_session=True)
            running.append((process, time.monotonic() + grace))
    for process, deadline in running:
        try:
            process.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            kill(process.pid)
            process.kill()  # where there are no groups


def remove(folder: str | os.PathLike[str]) -> None:
    if sys.platform == "win32":
        return
    with contextlib.suppress(OSError):
        if os.path.islink(folder) or os.stat(folder).st_uid != os.geteuid():
            return
        for part in paths_in(folder, ".*"):
            for file in paths_in(part, r"[0-9a-f]{16}\.kv"):
                with contextlib.suppress(FileNotFoundError):
                    os.unlink(file)
            with contextlib.suppress(OSError):
                os.rmdir(part)
        os.rmdir(folder)


def sweep(base: str | os.PathLike[str]) -> None:
    """Remove the folders of swappers that were killed together with their watchdogs."""
    if sys.platform == "win32":
        return
    import fcntl

    for folder in paths_in(base, f"{FOLDER_PREFIX}[0-9a-f]{{8}}"):
        with contextlib.suppress(OSError):
            descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
            try:
                fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                remove(folder)
            finally:
                os.close(descriptor)


def paths_in(folder: str | os.PathLike[str], pattern: str) -> list[str]:
    """Those whose names match. What can't be listed has none."""
    try:
        names = os.listdir(folder)
    except OSError:
        return []
    return [os.path.join(folder, name) for name in names if re.fullmatch(pattern, name)]


def kill(group: int) -> None:
    if sys.platform != "win32":
        with contextlib.suppress(OSError):
            os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    sweep(sys.argv[1]) if sys.argv[1:] else main()
    os._exit(0)  # swapper waits for this, and nothing is left to tidy
