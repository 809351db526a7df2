"""Removes the models and the snapshots in RAM that swapper leaves when it dies without warning.

It runs as a script in its own session, with the standard library only. Each line of its input is
JSON that adds or drops a process group, or names a folder. The input ends when swapper does,
however that happens. Given a folder as its argument, it only sweeps that.
"""

import contextlib
import fcntl
import json
import os
import re
import signal
import subprocess
import sys
import time
from pathlib import Path

FOLDER_PREFIX = "swapper-snapshots-"


def main() -> None:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda *_: None)  # handled, as children would inherit SIG_IGN
    groups = {}
    folders = []
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # swapper may have died in mid-line
            entry = json.loads(line)
            if "folder" in entry:
                folders.append(Path(entry["folder"]))
                continue
            groups[entry["group"]] = entry
            if entry.get("gone"):
                del groups[entry["group"]]

    for folder in folders:
        remove(folder)
    stopping = []
    for group, entry in groups.items():
        if not entry["stop"]:
            kill(group)
            continue
        with contextlib.suppress(OSError):
            env = {**os.environ, **entry["env"]}
            command = subprocess.Popen(entry["stop"], env=env, start_new_session=True)
            stopping.append((command, time.monotonic() + entry["grace"]))
    for command, deadline in stopping:
        try:
            command.wait(max(0, deadline - time.monotonic()))
        except subprocess.TimeoutExpired:
            kill(command.pid)
    for group, entry in groups.items():
        if entry["stop"]:
            kill(group)
    for folder in folders:  # a server may have been saving
        remove(folder)


def remove(folder: Path) -> None:
    with contextlib.suppress(OSError):
        if folder.is_symlink() or folder.stat().st_uid != os.geteuid():
            return
        for part in folder.iterdir():
            for file in part.glob("[0-9a-f]" * 16 + ".kv"):
                file.unlink(missing_ok=True)
            with contextlib.suppress(OSError):
                part.rmdir()
        folder.rmdir()


def sweep(base: Path) -> None:
    """Remove the folders of swappers that were killed together with their watchdogs."""
    for folder in base.glob(f"{FOLDER_PREFIX}*"):
        with contextlib.suppress(OSError):
            if re.fullmatch(f"{FOLDER_PREFIX}[0-9a-f]{{8}}", folder.name):
                descriptor = os.open(folder, os.O_RDONLY | os.O_DIRECTORY)
                try:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    remove(folder)
                finally:
                    os.close(descriptor)


def kill(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    sweep(Path(sys.argv[1])) if sys.argv[1:] else main()
