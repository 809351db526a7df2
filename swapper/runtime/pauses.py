"""A pause, in which no model runs. It is kept in a file, so that it outlasts a restart."""

import contextlib
import os
from pathlib import Path

import anyio
import msgspec
from anyio.to_thread import run_sync

from swapper.errors import pause_end
from swapper.runtime.turns import Turns
from swapper.scheduling import messages
from swapper.system.clock import Clock
from swapper.system.file_system import make_private_folder
from swapper.system.hashing import digest
from swapper.system.storage import state_home, write_atomically
from swapper.telemetry.events import Events

VERSION = 1


class Pause(msgspec.Struct, frozen=True):
    version: int
    until: float | None  # wall-clock time; None until it is resumed

    def is_over(self, now: float) -> bool:
        return self.until is not None and now >= self.until


class Pauses:
    def __init__(self, events: Events, clock: Clock, turns: Turns) -> None:
        self._events = events
        self._clock = clock
        self._turns = turns
        self.current: Pause | None = None
        self._path = Path()
        self._writing = anyio.Lock()

    async def open(self, config_name: str) -> None:
        self._path = state_home() / "pauses" / f"{digest(config_name)}.json"
        with contextlib.suppress(OSError):
            try:
                stored = msgspec.json.decode(await anyio.Path(self._path).read_bytes(), type=Pause)
            except ValueError:
                self._events.warn(f"{self._path} is damaged, so swapper is not paused.")
                return
            if not stored.is_over(self._clock.wall()):
                self._set(stored)

    def in_force(self) -> Pause | None:
        """As `current`, but None from the very moment at which it is over."""
        if self.current and not self.current.is_over(self._clock.wall()):
            return self.current
        return None

    def begin(self, seconds: float | None) -> None:
        self._set(Pause(VERSION, seconds and self._clock.wall() + seconds))

    def end(self) -> None:
        if self.current:
            self._set(None)

    def end_if_due(self) -> None:
        if self.current and self.current.is_over(self._clock.wall()):
            self._set(None)

    def _set(self, pause: Pause | None) -> None:
        self.current = pause
        if pause:
            self._turns.pause(pause.until)
        else:
            self._turns.dispatch(messages.Resumed())
        self._events.tell(f"Paused {pause_end(pause.until)}." if pause else "The pause is over.")
        self._events.publish("pause", paused=pause is not None, until=pause and pause.until)

    async def store(self) -> str:
        """Returns a warning if a restart would not find it as it is."""
        async with self._writing:
            try:
                await run_sync(self._write, self.current)
            except OSError as error:
                cause = f"{self._path} can't be written ({error.strerror})"
                warning = f"A restart will undo this, as {cause}. Set XDG_STATE_HOME."
                self._events.warn(warning)
                return warning
        return ""

    def _write(self, pause: Pause | None) -> None:
        if pause:
            make_private_folder(self._path.parent)
            write_atomically(self._path, msgspec.json.encode(pause))
        elif os.path.lexists(self._path):
            self._path.unlink()
