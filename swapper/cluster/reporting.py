"""This node's state, from its runtime."""

import itertools
from collections import Counter
from collections.abc import Iterator
from functools import lru_cache

from swapper.cache.records import Record, Snapshot
from swapper.cache.slots.tags import tags_of_slot
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.cluster.routing import LOAD_SECONDS, REPLY_SECONDS
from swapper.cluster.state import BOOT, Memory, NodeState, Offer
from swapper.config.sections import Cluster
from swapper.config.types import Model
from swapper.engines import engine_for
from swapper.engines.launch import command_key
from swapper.runtime.calls import Call
from swapper.runtime.core import Runtime

OFFERED_CONVERSATIONS = 256  # of each model


def recent_snapshots(runtime: Runtime, name: str) -> Iterator[Snapshot]:
    folder = runtime.store.folder_if_open(command_key(runtime.as_run(name)))
    found = (s for s in reversed(runtime.store) if s.path.parent == folder and not s.superseded)
    return itertools.islice(found, OFFERED_CONVERSATIONS if folder else 0)


class Reporter:
    def __init__(self, runtime: Runtime, settings: Cluster, hasher: PrefixHasher) -> None:
        self._runtime, self._settings, self._hasher = runtime, settings, hasher
        self.hashes_of = lru_cache(maxsize=16 * OFFERED_CONVERSATIONS)(hasher.of_record)

    def state(self) -> NodeState:
        runtime = self._runtime
        used, budget = (
            runtime.scheduler.used(),
            runtime.accountant.budget or runtime.accountant.capacity,
        )
        return NodeState(
            name=self._settings.name,
            url=self._settings.advertise,
            boot=BOOT,
            leaving=runtime.scheduler.closing,
            memory={device: Memory(size, used.get(device, 0)) for device, size in budget.items()},
            models={name: self.offer(name) for name in runtime.config.models},
        )

    def offer(self, name: str) -> Offer:
        runtime = self._runtime
        model, history, known = (
            runtime.as_run(name),
            runtime.histories[name],
            runtime.scheduler.models[name],
        )
        calls = self._calls(name)
        need = runtime.accountant.need(model).memory
        victims = runtime.scheduler.would_evict(name, need)
        tags = Counter(call.tag for call in calls)
        return Offer(
            aliases=model.aliases,
            unlisted=model.unlisted,
            state=known.state,
            queued=sum(call.phase != "running" for call in calls),
            in_flight=sum(call.phase == "running" for call in calls),
            slots=self._slots(model),
            open=dict(tags),
            memory=need or {},
            fits=victims is not None,
            eviction_seconds=sum(map(self._eviction_seconds, victims or ())),
            load_seconds=known.load_seconds,
            reply_seconds=runtime.activity.average_reply_seconds(name),
            seconds_per_token=history.stats.evaluating.time_for(1),
            bytes_per_token=history.stats.bytes_per_token,
            identity=history.identity,
            marks=frozenset(self._marks(name, calls)),
        )

    def _calls(self, name: str) -> list[Call]:
        calls = self._runtime.calls.values() if self._runtime.load[name] else ()
        return [call for call in calls if call.model == name and call.node is None]

    def _slots(self, model: Model) -> dict[str, int]:
        history = self._runtime.histories[model.id]
        count = (
            history.capabilities.slots
            if history.capabilities
            else engine_for(model).size().slots or 1
        )
        tags = [tags_of_slot(model, history.slot_tags, slot) for slot in range(count)]
        return {"": sum(not found for found in tags) or count, **Counter(itertools.chain(*tags))}

    def _eviction_seconds(self, name: str) -> float:
        reply = self._runtime.activity.average_reply_seconds(name) or REPLY_SECONDS
        reload = self._runtime.scheduler.models[name].load_seconds or LOAD_SECONDS
        return reload + reply * bool(self._runtime.load[name])

    def _records(self, name: str) -> Iterator[Record]:
        instance = self._runtime.instances.get(name)
        slots = instance.pool.scheduler.slots if instance and instance.pool else ()
        yield from (slot.record for slot in slots if slot.record)
        yield from (snapshot.record for snapshot in recent_snapshots(self._runtime, name))

    def _marks(self, name: str, calls: list[Call]) -> Iterator[int]:
        for record in self._records(name):
            yield from self.hashes_of(record)
        # A running request's too, so that they have got around by the time of its next turn.
        for call in calls:
            if call.phase == "running" and (asks := call.conversation):
                yield from self._hasher.offered(call.owner, asks.prompt.text, asks.session)
