"""The one owner of a model's history, size and process."""

from collections.abc import Collection
from dataclasses import asdict, replace

import anyio
from anyio.to_thread import run_sync

from swapper.config.types import Model
from swapper.engines import engine_for, failures
from swapper.engines.base import Server, Size
from swapper.errors import Refusal
from swapper.memory.fit_warnings import describe_overflow
from swapper.runtime.models import sizing
from swapper.runtime.models.handshake import Standing
from swapper.runtime.models.history import History
from swapper.runtime.models.life import Failure, Purpose
from swapper.runtime.models.process import Order, Process
from swapper.runtime.models.sizing import Sizing
from swapper.runtime.models.use import Report
from swapper.runtime.services import Services
from swapper.scheduling import messages
from swapper.system.devices import Memory
from swapper.telemetry.log import Tail

MOST_PORTS_LOST = 2  # in a row, after which another port is unlikely to help


class ManagedModel:
    """It outlasts changes of the model's config, and even its removal."""

    def __init__(self, configured: Model, services: Services) -> None:
        self.name = configured.id
        self.configured = configured  # as the config last had it
        self.process: Process | None = None
        self.stop_reason = ""  # why its latest process was stopped or parked, or has failed
        self.loads = 0
        self.output = Tail()
        self._services = services
        self._slot_tags: dict[int, frozenset[str]] = {}  # set at run time
        self._assessing = anyio.Lock()
        self.history = self._new_history()

    def _new_history(self) -> History:
        return History(self._services.caches.for_a_model(), Standing(self._services.events))

    @property
    def as_run(self) -> Model:
        """The model with the size that it has been given at run time."""
        return self.history.sizing.applied_to(self.configured)

    @property
    def need(self) -> Memory | None:
        """What its next start counts for. None if that is not known."""
        return self.history.sizing.need(self.configured, self._services.accountant)

    # Its config

    def reconfigure(self, configured: Model | None) -> bool:
        """None removes it. Returns whether a running process of it would be outdated."""
        is_outdated = configured is None or configured.launch != self.configured.launch
        self.configured = configured or self.configured
        if is_outdated:
            self.history = self._new_history()
            self._services.accountant.figures.pop(self.name, None)
        return is_outdated

    def update_process(self) -> None:
        """Have it take on the settings that need no restart."""
        if self.process:
            self.process.model = self.as_run
            self._tag_slots(self.process)

    async def survey(self) -> None:
        """Look at its files, for what can be told without a start."""
        history = self.history
        model = self.as_run
        await history.cache.survey(model)
        history.abilities = await run_sync(engine_for(model).abilities)

    def note_chat(self) -> None:
        self.history.chatted_at = self._services.clock.now()

    # The tags of its slots

    def tags_of(self, slot: int) -> frozenset[str]:
        tags = self.configured.slot_tags.items()
        given = (name for name, tag in tags if tag.slots is None or slot in tag.slots)
        return self._slot_tags.get(slot, frozenset(given))

    def known_tags(self) -> list[str]:
        return sorted(set(self.configured.slot_tags).union(*self._slot_tags.values()))

    def set_slot_tags(self, slot: int, tags: list[str] | None) -> None:
        """None goes back to the config's. Raises Refusal."""
        found = self.history.capabilities
        if found and slot >= found.slots:
            message = f'"{self.name}" has slots 0 to {found.slots - 1}, and no slot {slot}.'
            raise Refusal("not_found", message)
        self._slot_tags.pop(slot, None)
        if tags is not None:
            self._slot_tags[slot] = frozenset(tags)
        if self.process:
            self._tag_slots(self.process)

    def _tag_slots(self, process: Process) -> None:
        if cache := process.cache:
            cache.update(process.model, [self.tags_of(slot) for slot in range(cache.slot_count)])

    # Its size

    async def try_size(self, size: Size, *, reset: bool) -> bool:
        """Have its next start use this size. Returns whether that is a change. Raises Refusal."""
        history = self.history
        before = history.sizing
        given = {name: value for name, value in asdict(size).items() if value is not None}
        asked = size if reset else replace(before.asked, **given)
        after = Sizing(await run_sync(engine_for(self.configured).completed, asked))
        resized = after.applied_to(self.configured)
        if resized == self.as_run:
            return False
        await sizing.check_fit(resized, self.configured, self._services.accountant)
        history.sizing = after
        history.previous_sizing = before
        history.resize_failure = ""
        return True

    async def assess(self, running: Collection["ManagedModel"]) -> messages.Assessed | None:
        """Before a start: what it needs, and whether it is sure to fail.

        None if it has been changed meanwhile, as a newer assessment then follows.
        """
        services = self._services
        async with self._assessing:  # so that an older result never replaces a newer one
            if self.name not in services.config.models:
                return None
            assessed = self.history.sizing
            load_seconds = None
            obstacle = None
            # An odd file or driver must not leave its requests waiting.
            with services.events.containing_faults("sizing a model"):
                figures = await assessed.assess(self.configured, services.accountant)
                load_seconds = figures.learned.load_seconds if figures.learned else None
                obstacle = await self._obstacle([m.process for m in running if m.process])
            if self.history.sizing is not assessed:
                return None
            if obstacle:
                failure = services.config.redact(f'Model "{self.name}" could not start: {obstacle}')
                self.history.failure = self.stop_reason = failure
            budget = services.accountant.budget
            return messages.Assessed(self.name, self.need, budget, load_seconds, bool(obstacle))

    async def _obstacle(self, running: list[Process]) -> str | None:
        """With nothing running, nobody loses by a start, and the server's own words are best."""
        if not running or self.process:
            return None
        engine = engine_for(self.configured)
        address = self.configured.fixed_address
        shares_address = any(other.model.fixed_address == address for other in running)
        port = None if shares_address else engine.own_port()
        is_ours = any(other.port == port for other in running)
        if port and not is_ours and await run_sync(self._services.machine.is_listening, port):
            return failures.port_taken(port)
        return await run_sync(engine.obstacle)

    # Its process

    def start(self, taken_ports: Collection[int], purpose: Purpose, report: Report) -> Process:
        """`run` must follow."""
        services = self._services
        model = self.as_run
        if degraded := self.history.sizing.degraded:
            services.events.warn(f'"{self.name}" runs degraded: {degraded}.')
        port = model.port
        if port:
            port = services.machine.choose_port(port, taken_ports, services.config.ports)
        self.process = Process(model, port, purpose, self.history, services, report)
        self.stop_reason = ""
        return self.process

    def order(self, order: Order, reason: str = "") -> None:
        assert self.process
        self.stop_reason = reason or self.stop_reason
        self.process.order(order)

    async def run(self, process: Process, beside: Memory) -> None:
        """Until the process has ended and its memory is free. `conclude` must follow.

        `beside` is what other models hold that could be unloaded for it.
        """
        with self._services.events.containing_faults("stopping a model"):
            async with process.living() as surroundings:
                if loaded := await process.load(self.output, surroundings):
                    self._note_load(process, loaded.server)
                    await process.measure_load(loaded)
                    if not self._fail_for_overflow(process, beside):
                        await process.serve(loaded)

    def _fail_for_overflow(self, process: Process, beside: Memory) -> bool:
        """Windows' driver reports no shortage, so a load that fills a GPU counts as having run out.

        If another try could do no better, the model runs as it is, since it may have just fitted.
        """
        accountant = self._services.accountant
        overflow = describe_overflow(accountant.overflow_of(self.name))
        if not overflow:
            return False
        cause = failures.OutOfMemory(on_host=False)
        if process.history.sizing.possible_retry(self.configured, accountant, beside, cause):
            process.life.fail("has filled the GPU while loading.", cause)
            return True
        self._services.events.warn(f'"{self.name}" runs degraded: {overflow}.')
        return False

    def _note_load(self, process: Process, server: Server) -> None:
        history = process.history
        history.capabilities = server.capabilities
        history.previous_sizing = None
        history.ports_lost = 0
        history.sizing.note_load(process.model, self._services.accountant)
        self._tag_slots(process)
        if process.cache and not self.loads:
            self._warn_of_server(server, process.cache.slot_count)
        self.loads += 1

    def _warn_of_server(self, server: Server, slots: int) -> None:
        events = self._services.events
        if server.warning:
            events.warn(f'"{self.name}" {server.warning}')
        for name, tag in self.configured.slot_tags.items():
            highest = max(tag.slots or [0])
            if highest >= slots:
                events.warn(
                    f'The tag "{name}" of "{self.name}" names slot {highest}, '
                    f"but its slots are 0 to {slots - 1}. Change slotTags, or add slots."
                )

    def conclude(self, process: Process, beside: Memory) -> bool:
        """Account for the process's end. Returns whether that counts as a failure of the model.

        `beside` is what other models held that could have been unloaded for it.
        """
        self.process = None
        process.life.gone.set()
        failure = process.failure()
        if failure is None:
            self.stop_reason = process.life.stop_reason or self.stop_reason
            return False
        if failure.stage == "waking":  # its requests get a new process
            self._services.events.warn(failure.message)
            self.stop_reason = "it could not be woken"
            return False
        self.stop_reason = failure.message
        if process.history is not self.history:  # it says nothing of the new command
            return False
        self.history.failure = failure.message
        if failure.stage == "loading":
            with self._services.events.containing_faults("sizing a model"):
                return not self._try_otherwise(failure, process.model, beside)
        return True

    def _try_otherwise(self, failure: Failure, started: Model, beside: Memory) -> bool:
        """After a failed load: whether its requests should wait for another try."""
        history = self.history
        accountant = self._services.accountant
        cause = failure.cause
        if isinstance(cause, failures.PortTaken):
            history.ports_lost += 1
            if started.port and history.ports_lost <= MOST_PORTS_LOST:
                return True
        elif isinstance(cause, failures.MountRefused):
            if history.cache.stop_mounting_ram():
                return True
        elif isinstance(cause, failures.TranslationRefused):
            if not history.drops_translation:
                history.drops_translation = True
                self._services.events.warn(
                    f"{self.name} has its file's chat template, and not its TEMPLATE: llama-server "
                    f"refuses the translation. {cause.fix}."
                )
                return True
        elif cause and (
            retry := history.sizing.plan_retry(self.configured, accountant, beside, cause)
        ):
            what = "was killed" if isinstance(cause, failures.Killed) else "ran out of memory"
            history.failure = self.stop_reason = f"it {what}"
            again = f"Trying again {retry.change}."
            self._services.events.warn(f'"{self.name}" {what} while loading. {again}')
            return True

        history.sizing.give_up()
        if isinstance(cause, failures.OutOfMemory):
            history.failure = f"{failure.message} {sizing.shortage(started, accountant)}".rstrip()
            self.stop_reason = history.failure
        if history.previous_sizing is None:
            return False
        history.sizing = history.previous_sizing
        history.previous_sizing = None
        history.resize_failure = history.failure
        return True


class Models:
    """Every model that a config has had."""

    def __init__(self, services: Services) -> None:
        self._services = services
        self._all = {name: ManagedModel(m, services) for name, m in services.config.models.items()}
        self._in_config = set(self._all)

    def __getitem__(self, name: str) -> ManagedModel:
        """For a name that has never been a model here, such as a peer's, it gives a blank one."""
        return self._all.get(name) or ManagedModel(Model(id=name), self._services)

    def all(self) -> Collection[ManagedModel]:
        return self._all.values()

    def configured(self) -> list[ManagedModel]:
        return [self._all[name] for name in self._services.config.models]

    def reconfigure(self) -> frozenset[str]:
        """Take on the present config. Returns those whose commands have changed or gone."""
        models = self._services.config.models
        outdated = frozenset(n for n in self._in_config if self._all[n].reconfigure(models.get(n)))
        for name in models.keys() - self._in_config:
            if name in self._all:
                self._all[name].reconfigure(models[name])
            else:
                self._all[name] = ManagedModel(models[name], self._services)
        self._in_config = set(models)
        return outdated
