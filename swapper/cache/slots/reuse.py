"""Learning from a reply's token counts what the cache was really worth."""

from swapper.cache.slots.placement import Placement
from swapper.cache.stats import CacheStats
from swapper.runtime.calls import Call, Usage

SHORTEST_TIMED_PROMPT = 16  # tokens; shorter ones say more about overhead than about speed


def record_reuse(
    call: Call, placement: Placement, pinned: bool, usage: Usage, stats: CacheStats
) -> None:
    stats.reply_lengths.append(usage.generated)
    if usage.prompt_seconds and usage.evaluated >= SHORTEST_TIMED_PROMPT:
        stats.evaluating.add(usage.evaluated, usage.prompt_seconds)
    spared = stats.evaluating.time_for(usage.reused) or 0.0
    call.saved_seconds = max(0.0, spared - call.restore_seconds)

    match = placement.match
    if not pinned:
        call.cache = "slot" if usage.reused > usage.evaluated else "miss"
        if call.cache == "miss":
            call.reason = "this model has no snapshots, and the server had little to reuse"
        return
    if match is None or call.cache == "miss":
        return
    prompt_tokens = usage.reused + usage.evaluated
    expected = min(match.record.tokens_in(match.shared), prompt_tokens)
    useless = usage.reused < expected // 10
    if useless:
        call.cache = "miss"
        call.reason = call.reason or "the server could not use the cache that it was given"
    if match.source is not placement.slot and match.own:
        stats.note_restore(useless, rewound=match.record.rewound)
