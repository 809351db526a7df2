"""This node's state, from its runtime."""

import itertools
from collections import Counter
from collections.abc import Iterator
from weakref import WeakKeyDictionary

from swapper.cache.records import Record
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.cluster.routing import LOAD_SECONDS, REPLY_SECONDS
from swapper.cluster.state import NodeState, Offer
from swapper.config.sections import Cluster
from swapper.runtime import Call, ModelView, Runtime


class Reporter:
    def __init__(self, runtime: Runtime, settings: Cluster, hasher: PrefixHasher) -> None:
        self._runtime = runtime
        self._settings = settings
        self._hasher = hasher
        self._hashes_by_record = WeakKeyDictionary[Record, list[int]]()  # so it keeps no text

    def hashes_of(self, record: Record) -> list[int]:
        hashes = self._hashes_by_record.get(record)
        if hashes is None:
            hashes = self._hasher.of_record(record)
            self._hashes_by_record[record] = hashes
        return hashes

    def state(self) -> NodeState:
        view = self._runtime.view
        return NodeState(
            name=self._settings.name,
            url=self._settings.advertise,
            boot=self._runtime.boot,
            leaving=view.is_closing,
            memory=view.memory(),
            models={name: self.offer(name) for name in self._runtime.config.models},
        )

    def offer(self, name: str, without: Call | None = None) -> Offer:
        """`without` is a request whose node is still to be chosen."""
        runtime = self._runtime
        model = runtime.view.model(name)
        calls = [c for c in runtime.view.calls if c.model == name] if model.open_calls else []
        calls = [call for call in calls if not call.progress.node and call is not without]
        victims = model.would_evict()
        tags = model.tags_by_slot()
        return Offer(
            aliases=runtime.config.models[name].aliases,
            unlisted=runtime.config.models[name].unlisted,
            state=model.state,
            queued=sum(not call.is_running for call in calls),
            in_flight=sum(call.is_running for call in calls),
            slots={"": tags.count(frozenset()) or len(tags), **Counter(itertools.chain(*tags))},
            open=dict(Counter(call.tag for call in calls)),
            memory=dict(model.need() or {}),
            context=model.context(),
            kind=model.kind(),
            fits=victims is not None and not runtime.view.is_paused,
            eviction_seconds=sum(map(self._eviction_seconds, victims or ())),
            load_seconds=model.load_seconds,
            reply_seconds=runtime.activity.average_reply_seconds(name),
            seconds_per_token=model.seconds_per_token,
            bytes_per_token=model.bytes_per_token,
            identity=model.identity,
            hashes=frozenset(self._hashes(model, calls)),
        )

    def _eviction_seconds(self, name: str) -> float:
        reply = self._runtime.activity.average_reply_seconds(name) or REPLY_SECONDS
        model = self._runtime.view.model(name)
        return (model.load_seconds or LOAD_SECONDS) + reply * bool(model.open_calls)

    def _hashes(self, model: ModelView, calls: list[Call]) -> Iterator[int]:
        for record in (*model.in_slots(), *(record for record, _ in model.in_snapshots())):
            yield from self.hashes_of(record)
        # A running request's too, so that they have got around by the time of its next turn.
        for call in calls:
            if call.is_running and (asks := call.conversation):
                yield from self._hasher.offered(call.owner, asks.prompt.text, asks.session)
