"""A process group. It outlives swapper, unless the watchdog kills it."""

import contextlib
import os
import signal
import subprocess
import sys
from collections.abc import AsyncIterator, Mapping, Sequence

import anyio
import psutil
from anyio.abc import Process

assert sys.platform != "win32"

ENDS_WITH_SWAPPER = False


def start_outside(argv: Sequence[str]) -> subprocess.Popen[bytes]:
    """Start a program that outlives swapper and its terminal. Its input is a pipe."""
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        start_new_session=True,
    )


class Group:
    def __init__(self, leader: Process) -> None:
        self._leader = leader
        self.pid = leader.pid

    @classmethod
    async def start(cls, argv: Sequence[str], variables: Mapping[str, str], stdin: int) -> "Group":
        """The variables are added to swapper's own. Raises OSError."""
        env = {**os.environ, **variables}
        for name in ("NOTIFY_SOCKET", "WATCHDOG_USEC", "WATCHDOG_PID"):  # systemd's, for swapper
            env.pop(name, None)
        leader = await anyio.open_process(
            argv, env=env, stdin=stdin, stderr=subprocess.STDOUT, start_new_session=True
        )
        return cls(leader)

    @property
    def exit_code(self) -> int | None:
        return self._leader.returncode

    async def wait(self) -> int:
        """Wait for the leader alone."""
        return await self._leader.wait()

    def output(self) -> AsyncIterator[bytes]:
        assert self._leader.stdout
        return self._leader.stdout

    def ask_to_end(self) -> bool:
        """Returns whether that can be asked."""
        self._signal(signal.SIGTERM)
        return True

    def kill(self) -> None:
        self._signal(signal.SIGKILL)

    def has_members(self) -> bool:
        """Raises OSError if it has none, or if that can't be told."""
        os.killpg(self.pid, 0)
        return any(map(self._is_member, psutil.pids()))

    async def close(self) -> None:
        await self._leader.aclose()

    def _signal(self, number: int) -> None:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.killpg(self.pid, number)

    def _is_member(self, pid: int) -> bool:
        """Zombies don't count: they hold no memory, and in a container nobody may reap them."""
        with contextlib.suppress(OSError, psutil.Error):
            if os.getpgid(pid) == self.pid:
                process = psutil.Process(pid)
                return process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1
        return False
