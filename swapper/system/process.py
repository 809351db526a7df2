"""Started commands: each in its own group, stopped with escalation, and never orphaned."""

import contextlib
import json
import os
import subprocess
import sys
from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import anyio
import psutil

from swapper.config.macros import PID
from swapper.system import descriptors, groups, presence, watchdog

LONGEST_LINE = 16384
KILL_PATIENCE = 30
_LISTS_CHILDREN = presence.exists(Path("/proc/thread-self/children"))  # most kernels of Linux do


@dataclass(frozen=True)
class Command:
    argv: Sequence[str]
    env: Mapping[str, str]  # added to swapper's own
    stop_argv: Sequence[str] = ()
    grace: float = 10
    kill_argv: Sequence[str] = ()  # for a server that no signal to the group would reach
    input: str = ""  # short enough to fit in a pipe


@contextlib.contextmanager
def _input_of(command: Command) -> Iterator[int]:
    """A real pipe. The event loop would make a socket, which can't be opened as /dev/stdin."""
    if not command.input:
        yield subprocess.DEVNULL
        return
    reader, writer = os.pipe()
    try:
        with os.fdopen(writer, "wb") as pipe:
            pipe.write(command.input.encode())
        yield reader
    finally:
        os.close(reader)


class Watchdog:
    def __init__(self) -> None:
        self._entries: dict[int | Path, dict[str, Any]] = {}
        self._process = self._spawn()

    @staticmethod
    def _spawn() -> subprocess.Popen[bytes]:
        return groups.start_outside([sys.executable, "-I", "-S", watchdog.__file__])

    def watch(self, group: int, stop_argv: Sequence[str], command: Command) -> None:
        entry = {"group": group, "stop": stop_argv, "env": command.env, "grace": command.grace}
        self._entries[group] = entry
        self._tell(entry)

    def watch_folder(self, folder: Path) -> None:
        self._entries[folder] = {"folder": str(folder)}
        self._tell(self._entries[folder])

    def drop(self, group: int) -> None:
        """Needed as soon as a group is gone, since its number will be used again."""
        del self._entries[group]
        self._tell({"group": group, "gone": True})

    def revive(self) -> None:
        if self._process.poll() is not None:
            self.close()
            self._process = self._spawn()
            for entry in self._entries.values():
                self._tell(entry)

    def close(self) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError):
            self._process.stdin.close()
        self._process.wait()

    def _tell(self, entry: dict[str, Any]) -> None:
        assert self._process.stdin
        with contextlib.suppress(OSError, ValueError):  # `revive` tells its successor
            self._process.stdin.write(json.dumps(entry).encode() + b"\n")
            self._process.stdin.flush()


class ProcessGroup:
    def __init__(self, group: groups.Group, command: Command, guard: Watchdog) -> None:
        self._group = group
        self._command = command
        self._guard = guard
        self.pid = group.pid
        self._stop_argv = [word.replace(PID, str(self.pid)) for word in command.stop_argv]
        last_resort = self._stop_argv or command.kill_argv
        if groups.ENDS_WITH_SWAPPER and any(PID in word for word in command.stop_argv):
            last_resort = command.kill_argv  # by then that number may be another process's
        guard.watch(self.pid, last_resort, command)

    @classmethod
    async def spawn(cls, command: Command, guard: Watchdog) -> "ProcessGroup":
        """Raises OSError if the program can't be run."""
        with anyio.CancelScope(shield=True), _input_of(command) as stdin:
            group = await groups.Group.start(command.argv, command.env, stdin)
        return cls(group, command, guard)

    @property
    def exit_code(self) -> int | None:
        return self._group.exit_code

    async def wait(self) -> int:
        return await self._group.wait()

    async def output(self) -> AsyncIterator[str]:
        """Whole lines, until the output ends."""
        unfinished = b""
        with contextlib.suppress(anyio.ClosedResourceError):
            async for chunk in self._group.output():
                lines, newline, unfinished = (unfinished + chunk).rpartition(b"\n")
                if len(unfinished) > LONGEST_LINE:
                    lines = lines + newline + unfinished
                    newline = b"\n"
                    unfinished = b""
                if newline:
                    yield lines.decode(errors="replace") + "\n"
                await anyio.lowlevel.checkpoint()  # a flood must not hold the loop
        if unfinished:
            yield unfinished.decode(errors="replace") + "\n"

    async def discard_output(self) -> None:
        async for _ in self.output():
            pass

    async def stop(self, grace: float | None = None, *, patience: float = 0) -> None:
        """Return once every process of the group has exited.

        A stop command that is still at work gets `patience`, if that is longer.
        """
        if self.exit_code == 0:  # it has left its server in the background, as with `run -d`
            with anyio.move_on_after(KILL_PATIENCE):
                await self._run(self._command.kill_argv)
        grace = self._command.grace if grace is None else grace
        deadline = anyio.current_time() + grace
        was_asked = True  # also by a stop command that takes too long
        with anyio.move_on_after(max(grace, patience)):
            was_asked = await self._run(self._stop_argv) or self._group.ask_to_end()
        if was_asked:
            deadline = max(deadline, anyio.current_time() + min(patience, 1))
            with anyio.CancelScope(deadline=deadline):
                await self._wait_for_group()
        await self.kill()

    async def kill(self) -> None:
        with anyio.CancelScope(shield=True):
            if self.exit_code is None:  # else a container of that name may be somebody else's
                with anyio.move_on_after(KILL_PATIENCE):
                    if await self._run(self._command.kill_argv):
                        await self._group.wait()
            if self.exit_code is None or self._has_members():
                self._group.kill()
                await self._wait_for_group()

    async def close(self) -> None:
        with anyio.CancelScope(shield=True):
            await self.kill()
            self._guard.drop(self.pid)
            await self._group.close()

    async def _run(self, argv: Sequence[str]) -> bool:
        if not argv:
            return False
        try:
            helper = await ProcessGroup.spawn(Command(argv, self._command.env), self._guard)
        except OSError:
            return False
        try:
            async with anyio.create_task_group() as tasks:
                tasks.start_soon(helper.discard_output)
                code = await helper.wait()
                tasks.cancel_scope.cancel()
            return code == 0
        finally:
            await helper.close()

    async def _wait_for_group(self) -> None:
        await self._group.wait()
        while self._has_members():  # there is no event for the exit of a grandchild
            await anyio.sleep(0.005)

    def _has_members(self) -> bool:
        try:
            return self._group.has_members()
        except OSError as error:
            return descriptors.ran_out(error)  # then it can't be told yet


def family_of(leader: int) -> list[psutil.Process]:
    """A process, and then all its descendants."""
    try:
        process = psutil.Process(leader)
        if not _LISTS_CHILDREN:
            return [process, *process.children(recursive=True)]
    except psutil.Error:
        return []
    # psutil would read every process of the machine.
    return [process, *(found for child in _children_of(leader) for found in family_of(child))]


def _children_of(pid: int) -> list[int]:
    """Linux lists each child under the thread that has started it."""
    children: list[int] = []
    with contextlib.suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with contextlib.suppress(OSError), open(f"{thread}/children", "rb", 0) as listed:  # noqa: PTH123
                children += map(int, listed.read().split())
    return children
