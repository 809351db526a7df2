"""Learning from a reply's token counts what the cache was really worth."""

from swapper.runtime.calls import Call, Usage
from swapper.sessions.payoff import Payoff
from swapper.sessions.placement import Placement

SHORTEST_TIMED_PROMPT = 16  # tokens; shorter ones say more about overhead than about speed


def judge(call: Call, placement: Placement, pinned: bool, usage: Usage, payoff: Payoff) -> None:
    payoff.reply_lengths.append(usage.generated)
    if usage.prompt_seconds and usage.evaluated >= SHORTEST_TIMED_PROMPT:
        payoff.evaluating.add(usage.evaluated, usage.prompt_seconds)
    spared = payoff.evaluating.time_for(usage.reused) or 0.0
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
        payoff.judge_restore(useless, rewound=match.record.rewound)
