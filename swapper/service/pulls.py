"""Pulling and removing models for clients, who may come and go meanwhile."""

import importlib
from dataclasses import dataclass, field
from functools import partial
from typing import TYPE_CHECKING

import anyio
from anyio import from_thread
from anyio.to_thread import run_sync

from swapper.errors import CommandError, Refusal
from swapper.models import mentions, pulled, removal
from swapper.runtime import Runtime
from swapper.service.reloading import Reloader
from swapper.telemetry.status import PullState, PullStatus

if TYPE_CHECKING:
    from swapper.models.pulling import File, Plan

KEPT_OUTCOMES = 20


@dataclass(eq=False)
class Pull:
    asked: str
    plan: "Plan"
    done: dict[str, int] = field(default_factory=dict)  # bytes, by file
    is_stopped: bool = False
    wait: str = ""  # why nothing comes, if the hub has asked for a wait
    error: str = ""
    ended: anyio.Event = field(default_factory=anyio.Event)
    followers: int = 0

    def note(self, file: "File", done: int) -> None:
        if self.is_stopped:
            raise CommandError("The pull was stopped. What was fetched is kept for the next try.")
        if done != self.done.get(file.name):
            self.wait = ""
        self.done[file.name] = done

    @property
    def state(self) -> PullState:
        if not self.ended.is_set():
            return "running"
        if self.is_stopped:
            return "stopped"
        return "failed" if self.error else "done"

    @property
    def message(self) -> str:
        if self.ended.is_set():
            return self.error or self.plan.reason
        if self.is_stopped:
            return "Stopping, as soon as the hub answers."
        return self.wait or self.plan.reason

    def describe(self) -> PullStatus:
        return PullStatus(
            name=self.plan.record.name,
            state=self.state,
            bytes=sum(self.done.values()),
            total_bytes=sum(file.download.size for file in self.plan.files),
            message=self.message,
        )


class Pulls:
    def __init__(self, runtime: Runtime, reloader: Reloader) -> None:
        self._runtime = runtime
        self._reloader = reloader
        self.running: dict[str, Pull] = {}  # by the model's name
        self._ended: dict[str, PullStatus] = {}  # by the model's name, the oldest first
        self.listeners: list[list[Pull]] = []  # each is given every pull that begins

    async def start(self, name: str) -> Pull:
        """Start a pull of the model, or join the one that is under way. Raises Refusal."""
        budget = {name: device.budget for name, device in self._runtime.view.memory().items()}

        def tell(sentence: str) -> None:
            from_thread.run_sync(self._runtime.events.tell, sentence)

        def make_plan() -> "Plan":  # its imports would cost every server some memory
            made: Plan = importlib.import_module("swapper.models.pulling").plan(name, budget, tell)
            return made

        try:
            plan = await run_sync(make_plan, abandon_on_cancel=True)
        except CommandError as error:
            raise Refusal("invalid_request", self._runtime.config.redact(str(error))) from None
        while (pull := self.running.get(plan.record.name)) and pull.is_stopped:
            await pull.ended.wait()
        if pull is None:
            pull = self.running[plan.record.name] = Pull(name, plan)
            self._ended.pop(plan.record.name, None)
            for listener in self.listeners:
                listener.append(pull)
            self._runtime.jobs.start("pulling a model", self._run, pull)
        return pull

    async def _run(self, pull: Pull) -> None:
        events = self._runtime.events
        name = pull.plan.record.name
        events.tell(f"Pulling {name}. {pull.plan.reason}".strip())
        try:
            pull.error = "The pull failed. See swapper's log."
            on_wait = partial(self._note_wait, pull)
            run = partial(pull.plan.run, pull.note, mentions.gather, on_wait)
            for note in await run_sync(run, abandon_on_cancel=True):
                events.tell(note)
            await self._reloader.look_for_models()
            self._check_is_served(name)
            pull.error = ""
        except CommandError as error:
            pull.error = str(error)
            events.warn(f"{name} was not pulled. {error}")
        except anyio.get_cancelled_exc_class():
            pull.is_stopped = True
            raise
        finally:
            del self.running[name]
            pull.ended.set()
            self._ended[name] = pull.describe()
            if len(self._ended) > KEPT_OUTCOMES:
                del self._ended[next(iter(self._ended))]

    def _note_wait(self, pull: Pull, sentence: str) -> None:
        """It is called in the download's thread."""
        pull.wait = sentence
        from_thread.run_sync(self._runtime.events.tell, sentence)

    def _check_is_served(self, name: str) -> None:
        """Raises CommandError if what was fetched has not become a model."""
        config = self._runtime.config
        if not config.destination(name, patterns=False):
            reason = config.unusable.get(name, "the log says why")
            fix = f"`swapper models remove {name}` deletes it"
            raise CommandError(f"It was fetched, but can't be served: {reason}. {fix}.")

    def describe(self) -> list[PullStatus]:
        """The pulls that are running, and then those that have ended, the latest first."""
        running = [pull.describe() for pull in self.running.values()]
        return [*running, *reversed(self._ended.values())]

    def find(self, name: str) -> Pull | None:
        return next((p for n, p in self.running.items() if name in (n, p.asked)), None)

    async def remove(self, name: str) -> str:
        """Delete a pulled model, and return its whole name. Raises Refusal."""
        config = self._runtime.config
        if pull := self.find(name):
            pull.is_stopped = True
            await pull.ended.wait()
        model = config.destination(name, patterns=False) and config.find(name)
        try:
            if not model and await run_sync(removal.free_lost_name, name):
                await self._reloader.look_for_models()
                return name
            names = (name, *((model.id, *model.aliases) if model else ()))
            record = await run_sync(lambda: next(filter(None, map(pulled.find, names)), None))
            if record is None:
                is_known = model or name in config.unusable
                code = "not_allowed" if is_known else "model_not_found"
                raise Refusal(code, await run_sync(pulled.not_pulled, name))
            named = await run_sync(mentions.gather)
            try:  # A server that runs keeps its open files, where the system lets them be deleted.
                notes = await run_sync(removal.remove, record, named)
            except removal.InUse:
                await self._runtime.commands.unload(model.id if model else record.name)
                notes = await run_sync(removal.remove, record, named)
        except CommandError as error:
            raise Refusal("invalid_request", str(error)) from None
        self._ended.pop(record.name, None)
        await self._reloader.look_for_models()
        self._runtime.events.tell(" ".join([f"{record.name} was removed.", *notes]))
        return record.name
