"""A Job Object, whose processes Windows ends when swapper does, however that happens.

swapper itself is in such a job, so a child belongs to one from its first moment. Each command gets
another inside that, which it joins before it runs, and which nothing that it starts can leave.
"""

import asyncio
import contextlib
import functools
import os
import subprocess
import sys
import threading
from collections.abc import AsyncIterator, Mapping, Sequence
from typing import Any

import psutil
import win32api
import win32con
import win32job

from swapper.system.windows.errors import as_os_error
from swapper.system.windows.programs import startable

assert sys.platform == "win32"

from asyncio import windows_utils  # noqa: E402

ENDS_WITH_SWAPPER = True
_KILLED = 1  # the exit code that `taskkill /f` gives too


def _new_job(flags: int) -> Any:
    """A handle. When it is closed, or collected as garbage, the job's processes are killed."""
    job: Any = win32job.CreateJobObject(None, "")  # type: ignore[func-returns-value]
    limits = win32job.QueryInformationJobObject(job, win32job.JobObjectExtendedLimitInformation)
    flags |= win32job.JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE
    limits["BasicLimitInformation"]["LimitFlags"] = flags
    win32job.SetInformationJobObject(job, win32job.JobObjectExtendedLimitInformation, limits)
    return job


@functools.cache
def _enter_own_job() -> None:
    job = _new_job(win32job.JOB_OBJECT_LIMIT_BREAKAWAY_OK)  # for `start_outside`
    win32job.AssignProcessToJobObject(job.Detach(), win32api.GetCurrentProcess())


def start_outside(argv: Sequence[str]) -> subprocess.Popen[bytes]:
    """Start a program that outlives swapper and its console. Its input is a pipe."""
    with as_os_error():
        _enter_own_job()
    return subprocess.Popen(
        argv,
        stdin=subprocess.PIPE,
        stdout=subprocess.DEVNULL,
        stderr=subprocess.DEVNULL,
        creationflags=subprocess.CREATE_BREAKAWAY_FROM_JOB | subprocess.CREATE_NO_WINDOW,
    )


def _start_in(job: Any, argv: Sequence[str], env: Mapping[str, str], stdin: int) -> Any:
    """The program gets a hidden console of its own, which Ctrl-C in swapper's doesn't reach."""
    leader = windows_utils.Popen(
        argv,
        env=env,
        stdin=stdin,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        creationflags=win32con.CREATE_SUSPENDED | subprocess.CREATE_NO_WINDOW,
    )
    try:
        rights = win32con.PROCESS_SET_QUOTA | win32con.PROCESS_TERMINATE
        win32job.AssignProcessToJobObject(job, win32api.OpenProcess(rights, False, leader.pid))
        psutil.Process(leader.pid).resume()
    except BaseException:
        leader.kill()
        raise
    return leader


class Group:
    _pipe: asyncio.BaseTransport

    def __init__(self, job: Any, leader: subprocess.Popen[bytes]) -> None:
        self._job = job
        self._leader = leader
        self._output = asyncio.StreamReader()
        self._exited = asyncio.Event()
        self._loop = asyncio.get_running_loop()
        self.pid = leader.pid
        threading.Thread(target=self._await_exit, daemon=True).start()

    @classmethod
    async def start(cls, argv: Sequence[str], variables: Mapping[str, str], stdin: int) -> "Group":
        """The variables are added to swapper's own. Raises OSError.

        asyncio doesn't start it, as that sees no exit while a grandchild has the output open.
        """
        argv, env = startable(argv, {**os.environ, **variables})
        with as_os_error():
            _enter_own_job()
            # Without this flag, a program that has crashed waits for a click in a dialog.
            job = _new_job(win32job.JOB_OBJECT_LIMIT_DIE_ON_UNHANDLED_EXCEPTION)
            leader = _start_in(job, argv, env, stdin)
        group = cls(job, leader)
        protocol = asyncio.StreamReaderProtocol(group._output)
        group._pipe, _ = await group._loop.connect_read_pipe(lambda: protocol, leader.stdout)
        return group

    def _await_exit(self) -> None:
        self._leader.wait()
        with contextlib.suppress(RuntimeError):  # the loop has closed
            self._loop.call_soon_threadsafe(self._exited.set)

    @property
    def exit_code(self) -> int | None:
        return self._leader.returncode

    async def wait(self) -> int:
        """Wait for the leader alone."""
        await self._exited.wait()
        return self._leader.returncode

    async def output(self) -> AsyncIterator[bytes]:
        """Each line ends as on other systems, even if two chunks share its end."""
        held = b""
        while chunk := await self._output.read(1 << 16):
            chunk = held + chunk
            whole = chunk.removesuffix(b"\r")
            held = chunk[len(whole) :]
            yield whole.replace(b"\r\n", b"\n")

    def ask_to_end(self) -> bool:
        """That can't be asked: Windows has no SIGTERM. llama-swap too kills its servers here."""
        return False

    def kill(self) -> None:
        win32job.TerminateJobObject(self._job, _KILLED)

    def has_members(self) -> bool:
        kind = win32job.JobObjectBasicAccountingInformation
        return bool(win32job.QueryInformationJobObject(self._job, kind)["ActiveProcesses"])

    async def close(self) -> None:
        """The job's handle stays open until this object goes, so a later `kill` does no harm."""
        self._pipe.close()
        await self.wait()
