"""The owner of the usage history. No request ever waits for its file."""

import time
from collections import deque
from collections.abc import Callable
from typing import TypeVar

import anyio
from anyio.to_thread import run_sync

from swapper.errors import ASK_AN_ADMIN, Refusal, quote
from swapper.runtime import Runtime
from swapper.service.callers import Caller
from swapper.service.usage import places
from swapper.service.usage.database import Damaged, Database, HistoryError, Keeper, Key
from swapper.service.usage.figures import Entry, Erased, Grouping, UsageReport, figures_of
from swapper.service.usage.reports import IS_OFF, key_names, keys_called, start_of
from swapper.service.usage.speeds import Timings
from swapper.telemetry.events import Event
from swapper.telemetry.status import Speed

WRITE_DELAY = 1.0  # seconds for which requests are gathered, and so what a SIGKILL may lose
TRIM_INTERVAL = 3600
MOST_UNWRITTEN = 20_000  # while the file can't be written; beyond that, the oldest are dropped

Result = TypeVar("Result")


class UsageHistory:
    def __init__(self, runtime: Runtime, config_name: str, port: int) -> None:
        self._runtime = runtime
        self._config_name = config_name
        self._port = port
        self._database = Database(places.path_for(config_name))
        self._using = anyio.Lock()
        self._is_open = False
        self._unwritten: deque[Entry] = deque(maxlen=MOST_UNWRITTEN)
        self._news = anyio.Event()
        self._timings: dict[str, Timings] = {}
        self._newly_timed: set[str] = set()
        self._problem = ""  # why the last write has failed
        runtime.events.listen(self._record)

    def speed_of(self, model: str) -> Speed:
        return self._timings.get(model, Timings()).speed()

    # Recording

    def _record(self, event: Event) -> None:
        if event.kind != "request":
            return
        record = event.data
        model = record["model"]
        before = self._timings.get(model, Timings())
        after = before.after(record)
        if after != before:
            self._timings[model] = after
            self._newly_timed.add(model)
        if self._keeper():
            day = time.strftime("%Y-%m-%d", time.localtime(event.at))
            figures = figures_of(record, event.at, day)
            self._unwritten.append(Entry(event.owner, record["key"], figures))
            self._news.set()

    def _keeper(self) -> Keeper | None:
        """None if the history is off."""
        settings = self._runtime.config.history_settings
        return Keeper(self._config_name, self._port, settings.keep) if settings else None

    async def run(self) -> None:
        """Keep the file up to date. When this is cancelled, it writes what is left."""
        try:
            while True:
                self._news = anyio.Event()
                async with self._using:
                    await self._write()
                if not self._unwritten:
                    with anyio.move_on_after(TRIM_INTERVAL):
                        await self._news.wait()
                await anyio.sleep(WRITE_DELAY)
        finally:
            with anyio.CancelScope(shield=True):
                async with self._using:
                    if self._unwritten:
                        await self._write()

    async def _write(self) -> None:
        """What can't be written is kept for the next try. The caller holds the lock."""
        keeper = self._keeper()
        if keeper is None:
            self._unwritten.clear()
            return
        entries = list(self._unwritten)
        self._unwritten.clear()
        try:
            with anyio.CancelScope(shield=True):
                await self._open(keeper)
                await self._add(entries, keeper)
        except HistoryError as error:
            self._unwritten = deque([*entries, *self._unwritten], maxlen=MOST_UNWRITTEN)
            self._note_problem(f"{self._database.path} {error}")
        else:
            self._problem = ""

    async def _open(self, keeper: Keeper) -> None:
        if not self._is_open:
            await run_sync(places.look_after_others, keeper, self._runtime.clock.wall())
            self._timings = await self._use(self._database.timings) | self._timings
            self._is_open = True

    async def _add(self, entries: list[Entry], keeper: Keeper) -> None:
        timings = {model: self._timings[model] for model in self._newly_timed}
        now = self._runtime.clock.wall()
        await self._use(lambda: self._database.add(entries, timings, keeper, now))
        self._newly_timed -= {model for model in timings if timings[model] is self._timings[model]}

    def _note_problem(self, problem: str) -> None:
        if problem != self._problem:
            self._runtime.events.warn(f"Usage is not saved for now, as {problem}.")
        self._problem = problem

    async def _use(self, work: Callable[[], Result]) -> Result:
        """Do something with the file, or if that is damaged with a new one. Raises HistoryError."""
        try:
            return await run_sync(work)
        except Damaged as error:
            aside = await run_sync(self._database.set_aside)
            self._runtime.events.warn(
                f"The usage history {error}, so a new one begins. The old one is now {aside}."
            )
            return await run_sync(work)

    # Asking

    async def report(self, by: Grouping, seconds: float, caller: Caller) -> UsageReport:
        """The sums of the last so many seconds, as far as the caller may see them."""
        keeper = self._keeper()
        if keeper is None:
            return UsageReport(rows=[], problem=IS_OFF)
        since = start_of(seconds, keeper.keep, self._runtime.clock.wall())
        names = key_names(self._runtime.config)
        async with self._using:
            await self._write()
            try:
                rows = await self._use(
                    lambda: self._database.sums(by, since, caller.only_owner, names)
                )
            except HistoryError as error:
                cause = f"{self._database.path} {error}"
                return UsageReport(
                    rows=[], problem=_told("The history can't be read", cause, caller)
                )
        problem = self._problem and _told("The latest requests are missing", self._problem, caller)
        return UsageReport(rows=rows, problem=problem)

    async def erase(self, name: str | None) -> Erased:
        """Erase the rows of the key with this name or id, or for None all. Raises Refusal."""
        names = key_names(self._runtime.config)
        async with self._using:
            await self._write()
            try:
                keys = await self._use(self._database.keys)
                keys += {Key(entry.owner, "", entry.key_name) for entry in self._unwritten}
                digests = keys_called(name, keys, names)
                if name is not None and not digests:
                    fix = "`swapper usage --by key --since all` shows their names and ids"
                    raise Refusal("not_found", f"No key is called {quote(name)}. {fix}.")
                erased = await self._use(lambda: self._database.erase(digests))
            except HistoryError as error:
                message = f"Nothing was erased, as {self._database.path} {error}."
                raise Refusal("not_forgotten", message) from None
            erased += self._drop_unwritten(digests)
        left = await run_sync(self._database.damaged_copies)
        return Erased(erased=erased, left=list(map(str, left)))

    def _drop_unwritten(self, digests: set[str]) -> int:
        kept = [entry for entry in self._unwritten if entry.owner not in digests]
        dropped = len(self._unwritten) - len(kept)
        self._unwritten = deque(kept, maxlen=MOST_UNWRITTEN)
        return dropped


def _told(what: str, cause: str, caller: Caller) -> str:
    """Only an admin is told a path."""
    return f"{what}, as {cause}." if caller.is_admin else f"{what}. {ASK_AN_ADMIN}"
