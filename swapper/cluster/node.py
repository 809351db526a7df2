"""This machine as a member of a cluster."""

import contextlib
import random
from collections import Counter
from collections.abc import AsyncIterator, Collection
from fnmatch import fnmatchcase
from urllib.parse import quote

import anyio
import httpx
import msgspec

from swapper.cache.records import Record
from swapper.cluster import node_auth, routing
from swapper.cluster.forgetting import Forgetting
from swapper.cluster.node_auth import NodeAuth, NodeToken
from swapper.cluster.prefix_hashes import PrefixHasher
from swapper.cluster.reporting import Reporter
from swapper.cluster.routing import Candidate, RoutingRequest
from swapper.cluster.state import HEARTBEAT, SILENT_AFTER, Forgotten, Member, SnapshotQuery
from swapper.config.sections import Cluster
from swapper.config.types import is_pattern
from swapper.runtime import Call, Runtime
from swapper.service.callers import Caller
from swapper.telemetry.events import Event

CONNECT_TIMEOUT = 2
READ_TIMEOUT = 30
FORGET_TIMEOUT = 60
HANDOVER_TIMEOUT = 45
HANDED_OVER = 64  # conversations of each model
SNAPSHOT_PATH = "/api/cluster/snapshot"
HANDOVER_PATH = "/api/cluster/handover"
SESSIONS_PATH = "/api/sessions"


class Node:
    def __init__(self, runtime: Runtime, settings: Cluster) -> None:
        # These need the extra `cluster`.
        from swapper.cluster.ledger_bucket import LedgerBucket
        from swapper.cluster.membership import Membership

        self.runtime = runtime
        self.name = settings.name
        self.auth = NodeAuth(settings.secret, settings.name, runtime.clock)
        self._hasher = PrefixHasher(settings.secret)
        self.reporter = Reporter(runtime, settings, self._hasher)
        self.forgetting = Forgetting(runtime, settings, self._hasher)
        self._ledger = LedgerBucket(settings, self.auth, runtime.events, self.forgetting)
        self.membership = Membership(
            settings=settings,
            boot=runtime.boot,
            auth=self.auth,
            events=runtime.events,
            clock=runtime.clock,
            reporter=self.reporter,
            ledger=self._ledger,
        )
        runtime.events.listen(self._report_change)

    def _report_change(self, event: Event) -> None:
        if event.kind not in ("output", "http"):
            self.membership.report_soon()

    @property
    def members(self) -> dict[str, Member]:
        return {member.state.name: member for member in self.membership.members.values()}

    def model_named(self, name: str) -> str | None:
        """The id of another node's model with this id or alias."""
        offers = [pair for member in self.members.values() for pair in member.state.models.items()]
        names = {alias: id for id, offer in reversed(offers) for alias in offer.aliases}
        names |= {id: id for id, _ in offers}
        patterns = (alias for alias in names if is_pattern(alias) and fnmatchcase(name, alias))
        return names.get(name) or names.get(max(patterns, key=len, default=name))

    # Routing

    def routing_request(self, call: Call) -> RoutingRequest:
        if (asks := call.conversation) is None:
            return RoutingRequest(key=random.getrandbits(48))
        text = asks.prompt.text
        owner = call.owner
        session = self._hasher.name(owner, asks.session) if asks.session else None
        key = session or self._hasher.name(owner, text[: asks.prompt.opening_end])
        hashes = self._hasher.asked(owner, text) if asks.use_cache else ()
        return RoutingRequest(len(text), hashes, session, asks.tag or "", key)

    def others(self, model: str, tag: str = "") -> list[Candidate]:
        now = self.runtime.clock.now()
        # A report that crossed a request on its way has reset `sent`, and doesn't count it either.
        calls = self.runtime.view.calls
        forwarded = Counter(c.progress.node for c in calls if (c.model, c.tag) == (model, tag))
        found = []
        for name, member in self.members.items():
            if (offer := member.state.models.get(model)) is not None:
                sent = max(member.sent.get(model, 0), forwarded[name] - offer.open.get(tag, 0))
                doubt = self.membership.is_silent(member) or now - member.failed_at < SILENT_AFTER
                found.append(Candidate(name, offer, sent, doubt, member.state.leaving))
        return found

    def candidates(self, call: Call) -> list[Candidate]:
        found = self.others(call.model, call.tag)
        if call.model in self.runtime.config.models:
            own = self.reporter.offer(call.model, without=call)
            found.append(Candidate(self.name, own, is_leaving=self.runtime.view.is_closing))
        return sorted(found, key=lambda candidate: candidate.node)

    def choose(self, call: Call, ask: RoutingRequest, tried: Collection[str]) -> str | None:
        chosen = routing.choose(ask, [c for c in self.candidates(call) if c.node not in tried])
        if member := self.members.get(chosen or ""):
            member.sent[call.model] = member.sent.get(call.model, 0) + 1
        return chosen

    async def wait_until_lost(self, member: Member) -> None:
        """A node that is cut off or frozen closes no connection."""
        misses = 0
        while misses < 2:
            await anyio.sleep(HEARTBEAT)
            is_heard = self.runtime.clock.now() - member.heard_at < 2 * HEARTBEAT
            is_there = is_heard or await self.runtime.machine.status_of(
                f"{member.state.url}/health", CONNECT_TIMEOUT
            )
            misses = 0 if is_there else misses + 1

    # Caches

    async def bring_cache(self, model: str, ask: RoutingRequest) -> None:
        """Fetch the conversation's snapshot from another node, if that beats evaluating."""
        if not ask.hashes or not self._can_take(model):
            return
        own = self.reporter.offer(model)
        if holder := routing.source(ask, own, self.others(model)):
            at_hand = routing.held(ask, own)
            hashes = [h for length, h in ask.hashes if length > at_hand]
            await self.fetch(SnapshotQuery(model, hashes, holder=holder))

    def _can_take(self, model: str) -> bool:
        runtime = self.runtime
        return model in runtime.config.models and runtime.view.model(model).may_have_snapshots()

    async def give(self, query: SnapshotQuery) -> AsyncIterator[bytes] | None:
        ranks = {h: len(query.hashes) - index for index, h in enumerate(query.hashes)}

        def rank(record: Record) -> int:
            return max((ranks.get(h, 0) for h in self.reporter.hashes_of(record)), default=0)

        return await self.runtime.sessions.export_snapshot(query.model, query.identity, rank)

    async def fetch(self, query: SnapshotQuery) -> bool:
        if not self._can_take(query.model):
            return False
        sessions = self.runtime.sessions
        query.identity = self.runtime.view.model(query.model).identity
        with contextlib.suppress(httpx.HTTPError, OSError, ValueError, KeyError):
            token = self.auth.token(query.holder, SNAPSHOT_PATH, Caller())
            async with self._asking(token, "POST", msgspec.json.encode(query)) as answer:
                if answer.status_code == 200:
                    return await sessions.import_snapshot(
                        query.model, answer.aiter_raw(), self.forgetting.is_forgotten
                    )
        return False

    async def forget(self, key: Caller, name: str | None) -> list[Forgotten]:
        """Have each other node forget one conversation of the key, or all of them."""
        path = SESSIONS_PATH if name is None else f"{SESSIONS_PATH}/{name}"
        replies = []

        async def ask(node: str) -> None:
            try:
                token = self.auth.token(node, path, Caller(owner=key.owner, role=key.role))
                async with self._asking(token, "DELETE", b"", FORGET_TIMEOUT) as answer:
                    data = await answer.aread()
                if answer.status_code == 200:
                    replies.append(msgspec.json.decode(data, type=Forgotten))
                elif answer.status_code != 404:
                    raise ValueError(f"it answered {answer.status_code}; see its log")
            except (httpx.HTTPError, ValueError, KeyError) as error:
                failure = f'"{node}" ({str(error) or "no answer"})'
                replies.append(Forgotten(ids=frozenset(), failure=failure))

        async with anyio.create_task_group() as tasks:
            for node in self.members:
                tasks.start_soon(ask, node)
        return replies

    async def note_forgetting(self, owners: set[str], name: str | None, at: float) -> None:
        """Leave a note for the nodes that are away, and for those that didn't answer."""
        await self.forgetting.note(owners, name, at)
        await self._ledger.share()

    @contextlib.asynccontextmanager
    async def _asking(
        self, given: NodeToken, method: str, body: bytes, timeout: float = READ_TIMEOUT
    ) -> AsyncIterator[httpx.Response]:
        member = self.members[given.to]
        path = quote(given.path).replace(".", "%2E")
        request = httpx.Request(
            method,
            member.state.url + path,
            headers={node_auth.HEADER: self.auth.sign(given, method, b"", [body])},
            content=body,
            extensions={"timeout": {"connect": CONNECT_TIMEOUT, "read": timeout}},
        )
        try:
            answer = await self.runtime.machine.send(request)
        except httpx.HTTPError:
            member.failed_at = self.runtime.clock.now()
            raise
        async with contextlib.aclosing(answer):
            if answer.headers.get(node_auth.HEADER) != self.auth.receipt(given):
                raise ValueError(f"{member.state.url} is not that node")
            yield answer

    async def leave(self) -> None:
        """Once the models have saved and stopped: hand the recent conversations over, and go."""
        count = 0
        with anyio.move_on_after(HANDOVER_TIMEOUT):
            for model in self.runtime.config.models:
                for record, identity in self.runtime.view.model(model).in_snapshots()[:HANDED_OVER]:
                    hashes = self._hasher.asked(
                        record.scope.owner, record.text[: record.prompt_end]
                    )
                    count += await self._hand_over(model, [h for _, h in hashes[:1]], identity)
        if count:
            self.runtime.events.tell(f"Snapshots handed over to other nodes: {count}.")
        await self.membership.leave()

    async def _hand_over(self, model: str, hashes: list[int], identity: str) -> bool:
        staying = (c for c in self.others(model) if not (c.is_leaving or c.is_doubtful))
        heirs = [other for other in staying if other.offer.identity in (None, identity)]
        if not hashes or not heirs or any(hashes[0] in heir.offer.hashes for heir in heirs):
            return False
        heir = max(heirs, key=lambda c: (c.offer.is_loaded, routing.affinity(hashes[0], c.node)))
        with contextlib.suppress(httpx.HTTPError, ValueError, KeyError):
            query = SnapshotQuery(model, hashes, holder=self.name)
            token = self.auth.token(heir.node, HANDOVER_PATH, Caller())
            async with self._asking(token, "POST", msgspec.json.encode(query)) as answer:
                return answer.status_code == 200
        return False
