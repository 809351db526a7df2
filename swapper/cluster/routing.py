"""Which node will have a request's first token soonest. Pure."""

from collections.abc import Sequence
from dataclasses import dataclass

import xxhash

from swapper.cache.stats import ALWAYS_WORTH_IT
from swapper.cluster.prefix_hashes import PrefixHash
from swapper.cluster.state import Offer

# Until a model has been measured on some node.
LOAD_SECONDS = 10.0
REPLY_SECONDS = 5.0
SECONDS_PER_TOKEN = 0.002
BYTES_OF_TEXT_PER_TOKEN = 3.5
SNAPSHOT_BYTES_PER_TOKEN = 50_000
NETWORK_RATE = 100e6  # bytes a second
FETCH_OVERHEAD = 0.05  # seconds
SHARING_SLOWDOWN = 0.1  # of a reply's time, when all other slots are busy
# Estimates this close count as equal, so that slightly stale state herds nobody to one node.
TOLERANCE = 1.2
TOLERANCE_SECONDS = 0.05
SMALLEST_GAIN = 32  # bytes of prompt


@dataclass(frozen=True)
class RoutingRequest:
    length: int = 0  # of the prompt, in bytes
    hashes: Sequence[PrefixHash] = ()
    session: int | None = None
    tag: str = ""
    key: int = 0  # the same for each turn of a conversation


@dataclass(frozen=True)
class Candidate:
    node: str
    offer: Offer
    sent: int = 0  # requests that went there since it last reported
    is_doubtful: bool = False  # it has fallen silent, or has just failed a request
    is_leaving: bool = False


def held(ask: RoutingRequest, offer: Offer) -> int:
    """How many bytes of the prompt the node has a cache for."""
    return next((length for length, h in ask.hashes if h in offer.hashes), 0)


def affinity(key: int, node: str) -> int:
    """Every entry node ranks the nodes alike for one key, and differently for another."""
    return xxhash.xxh3_64_intdigest(node.encode(), seed=key)


def can_use(taker: Offer, holder: Offer) -> bool:
    return holder.identity == taker.identity or None in (holder.identity, taker.identity)


def choose(ask: RoutingRequest, candidates: Sequence[Candidate]) -> str | None:
    open_to_it = [c for c in candidates if not c.is_leaving and c.offer.slots.get(ask.tag)]
    if not open_to_it:
        return None
    soundest = min(map(_trouble, open_to_it))
    usable = [candidate for candidate in open_to_it if _trouble(candidate) == soundest]
    lengths = {candidate.node: held(ask, candidate.offer) for candidate in candidates}
    holder = max(candidates, key=lambda c: (not c.is_doubtful, lengths[c.node]))
    typical = _typical(candidates)

    def is_home(candidate: Candidate) -> bool:
        return ask.session in candidate.offer.hashes

    seconds = {}
    for candidate in usable:
        offer = candidate.offer
        own = lengths[candidate.node]
        best = lengths[holder.node]
        prompt = _evaluation(ask.length - own, offer, typical)
        if best > own and can_use(offer, holder.offer):
            rest = _evaluation(ask.length - best, offer, typical)
            prompt = min(prompt, rest + _transfer(best, holder.offer))
        seconds[candidate.node] = _wait(candidate, ask.tag, typical) + prompt
    limit = min(seconds.values()) * TOLERANCE + TOLERANCE_SECONDS
    at_home = [c for c in usable if is_home(c) and c.offer.is_loaded and _backlog(c, ask.tag) < 1]
    tied = at_home or [candidate for candidate in usable if seconds[candidate.node] <= limit]

    def preference(c: Candidate) -> tuple[bool, bool, float, int, int]:
        harm = c.offer.eviction_seconds
        return is_home(c), c.offer.is_loaded, -harm, lengths[c.node], affinity(ask.key, c.node)

    return max(tied, key=preference).node


def source(ask: RoutingRequest, own: Offer, others: Sequence[Candidate]) -> str | None:
    """The node whose snapshot is worth fetching, if any."""
    usable = [other for other in others if can_use(own, other.offer) and not other.is_doubtful]
    holder = max(usable, key=lambda other: held(ask, other.offer), default=None)
    length = held(ask, holder.offer) if holder else 0
    gain = length - held(ask, own)
    if holder is None or gain < SMALLEST_GAIN:
        return None
    is_small = length / BYTES_OF_TEXT_PER_TOKEN * holder.offer.bytes_per_token < ALWAYS_WORTH_IT
    pays = _transfer(length, holder.offer) < _evaluation(gain, own, _typical(others))
    return holder.node if is_small or pays else None


def _trouble(candidate: Candidate) -> tuple[bool, bool, bool]:
    return not candidate.offer.fits, candidate.is_doubtful, candidate.offer.state == "failed"


def _typical(candidates: Sequence[Candidate]) -> Offer:
    """Figures for nodes that have none of their own yet."""

    def known(name: str, default: float) -> float:
        return next((v for c in candidates if (v := getattr(c.offer, name)) is not None), default)

    return Offer(
        load_seconds=known("load_seconds", LOAD_SECONDS),
        reply_seconds=known("reply_seconds", REPLY_SECONDS),
        seconds_per_token=known("seconds_per_token", SECONDS_PER_TOKEN),
    )


def _backlog(candidate: Candidate, tag: str) -> float:
    """Open requests for each slot."""
    return (candidate.offer.open.get(tag, 0) + candidate.sent) / candidate.offer.slots[tag]


def _wait(candidate: Candidate, tag: str, typical: Offer) -> float:
    offer = candidate.offer
    backlog = _backlog(candidate, tag)
    ahead = max(0.0, backlog - 1 + 1 / offer.slots[tag]) + SHARING_SLOWDOWN * min(backlog, 1)
    queue = ahead * (offer.reply_seconds or typical.reply_seconds or 0)
    load = offer.load_seconds or typical.load_seconds or 0
    if offer.state == "ready":
        return queue
    is_at_rest = offer.state in ("stopped", "parked")
    is_about_to_start = is_at_rest and backlog and not offer.eviction_seconds
    if offer.state == "starting" or is_about_to_start:
        return queue + load / 2
    return queue + load * (2 if offer.state == "draining" else 1) + offer.eviction_seconds


def _evaluation(length: int, offer: Offer, typical: Offer) -> float:
    tokens = length / BYTES_OF_TEXT_PER_TOKEN
    return tokens * (offer.seconds_per_token or typical.seconds_per_token or 0)


def _transfer(length: int, holder: Offer) -> float:
    size = length / BYTES_OF_TEXT_PER_TOKEN * (holder.bytes_per_token or SNAPSHOT_BYTES_PER_TOKEN)
    return FETCH_OVERHEAD + size / NETWORK_RATE
