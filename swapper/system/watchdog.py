"""Kills the models that swapper leaves behind when it dies without warning.

It runs as a script in its own session, with the standard library only. Each line of its input is
JSON that adds or drops a process group. The input ends when swapper does, however that happens.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import time


def main() -> None:
    for name in (signal.SIGINT, signal.SIGTERM, signal.SIGHUP):
        signal.signal(name, lambda *_: None)  # handled, as children would inherit SIG_IGN
    groups = {}
    for line in sys.stdin:
        with contextlib.suppress(ValueError):  # swapper may have died in mid-line
            entry = json.loads(line)
            groups[entry["group"]] = entry
            if entry.get("gone"):
                del groups[entry["group"]]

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


def kill(group: int) -> None:
    with contextlib.suppress(OSError):
        os.killpg(group, signal.SIGKILL)


if __name__ == "__main__":
    main()
