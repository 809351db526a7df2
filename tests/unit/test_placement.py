from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from swapper.cache.conversations import Conversation
from swapper.cache.prompts import CALL, read_prompt, shared_length
from swapper.cache.records import PrefixIndex, Record, Scope, Snapshot
from swapper.cache.slots.placement import Blocked, NeedsCount, Placer
from swapper.cache.slots.state import Cached, Reservation, Slot, SlotRequest
from swapper.cache.stats import CacheStats
from swapper.config.units import GIB
from swapper.engines.capabilities import Capabilities
from swapper.telemetry.rate import Rate
from tests.support.servers import assistant, system, user
from tests.support.texts import prose

texts = st.text("ab", max_size=8).map(str.encode)
json_values = st.recursive(
    st.none() | st.booleans() | st.integers(-9, 9) | st.text(max_size=3),
    lambda inner: (
        st.lists(inner, max_size=3)
        | st.dictionaries(
            st.sampled_from(
                ["role", "content", "text", "type", "tool_calls", "function", "arguments"]
            ),
            inner,
        )
    ),
    max_leaves=10,
)


def chat(*messages, **fields):
    return read_prompt("chat", {"messages": list(messages), **fields}.get)


def record(text, tokens=100):
    return Record(Scope(), text, len(text), tokens, "id")


@given(texts, texts)
def test_shared_length(a, b):
    assert shared_length(a, b) == max(n for n in range(len(a) + 1) if b.startswith(a[:n]))


@given(st.lists(texts, min_size=1), texts)
def test_the_index_finds_the_longest_match_and_every_prefix(stored, text):
    index = PrefixIndex()
    for item in stored:
        index.add(Snapshot(record(item), "", Path(), 0, 0))
    best = max(shared_length(found.record.text, text) for found in index.near(text))
    assert best == max(shared_length(item, text) for item in stored)
    prefixes = sorted((item for item in stored if text.startswith(item)), reverse=True)
    assert [found.record.text for found in index.prefixes_of(text)] == prefixes


@given(st.sampled_from(["chat", "responses", "completion", "infill"]), json_values)
def test_any_json_has_a_fingerprint(kind, value):
    prompt = read_prompt(kind, lambda name: value)
    assert 0 < prompt.content_start <= len(prompt.text)


def placed(slots, prompt, max_tokens, **want):
    wanted = SlotRequest(1, Conversation(prompt, max_tokens=max_tokens), Scope(), **want)
    wanted.allowed = frozenset(range(len(slots)))
    return Placer(wanted, slots, Capabilities(len(slots), 1000, 1000), CacheStats(), True).place([])


def test_the_template_alone_is_a_miss():
    slots = [Slot(0, contents=Cached(record(chat(system("Alpha"), user("x")).text))), Slot(1)]
    plan = placed(slots, chat(system("Beta"), user("x")), max_tokens=1)
    assert (plan.cache, plan.slot.id, plan.save) == ("miss", 1, [])


def test_the_pool_is_counted_exactly_before_anything_is_evicted_or_kept_waiting():
    old, new = (
        Slot(n, contents=Cached(record(prose(n, 50).encode(), 300)), used_at=n) for n in (0, 1)
    )
    slots, prompt = (
        [old, new, Slot(2, busy=True, reserved=Reservation(200, 200)), Slot(3)],
        chat(user("x" * 900)),
    )
    assert isinstance(placed(slots, prompt, max_tokens=50), NeedsCount)
    assert placed(slots, prompt, max_tokens=50, exact_tokens=150).erase == []
    plan = placed(slots, prompt, max_tokens=50, exact_tokens=151)
    assert (plan.erase, plan.save, plan.reserved.expected) == ([old], [old], 201)
    assert placed(slots, prompt, max_tokens=50, exact_tokens=751) == Blocked(
        "room in the shared KV pool", by_pool=True
    )


def test_a_huge_limit_reserves_only_a_generous_reply():
    plan = placed([Slot(0)], chat(user("x")), max_tokens=32000, exact_tokens=10)
    assert plan.reserved == Reservation(260, 1000)


SHARING = {  # the running reply survives an overflow, the new request, whether it may run
    "two agents": (True, {"is_streamed": True, "can_continue": True}, True),
    "a whole reply can be run again": (True, {}, True),
    "a grammar would start again": (True, {"is_streamed": True}, False),
    "half a tool call has been sent": (False, {"is_streamed": True, "can_continue": True}, False),
}


@pytest.mark.parametrize(("survives", "asks", "runs"), SHARING.values(), ids=SHARING)
def test_a_blanket_limit_is_ignored_only_if_all_would_survive_an_overflow(survives, asks, runs):
    slots = [Slot(0, busy=True, reserved=Reservation(2600, 32600, survives)), Slot(1)]
    asked = Conversation(chat(user("x")), max_tokens=32000, **asks)
    request = SlotRequest(1, asked, Scope(), allowed=frozenset({0, 1}), exact_tokens=7000)
    limits = Capabilities(2, 65536, 65536, continues_replies=True)
    plan = Placer(request, slots, limits, CacheStats(), True).place([])
    assert isinstance(plan, Blocked) != runs


def test_a_large_save_must_pay_for_itself():
    def stats(**history):  # a 32B model: 16,000 tokens are 4 GiB and 32 s, and a save takes 4 s
        rates = {"evaluating": Rate(500, 1), "saving": Rate(GIB, 1), "restoring": Rate(2 * GIB, 1)}
        return CacheStats(**rates, files={11: (2000, GIB // 2), 12: (4000, GIB)}, **history)

    assert stats().worth_saving(16000, at_stake=16000)
    assert not stats().worth_saving(16000, at_stake=200)  # an earlier snapshot has the rest
    assert not stats(saves=20, restores=0).worth_saving(16000, at_stake=16000)
    assert stats(saves=20, restores=0).worth_saving(200, at_stake=1)  # under 64 MiB
    assert not stats().worth_restoring(4 * GIB, gained=300)


def test_a_short_hybrids_file_is_not_scaled_up():
    hybrid, dense = CacheStats(), CacheStats()
    for tokens in (20, 300):
        hybrid.note_file(tokens, GIB // 8 + tokens * 1000)
        dense.note_file(tokens, tokens * 1000)
    assert hybrid.size_of(30_000) < GIB
    assert dense.size_of(30_000) == 30_000_000


@pytest.mark.parametrize(
    ("owner", "said", "idle", "is_spared"),
    [
        ("", CALL + b"read", 5, True),
        ("", b"Done.", 5, False),
        ("ann", b"Done.", 5, True),
        ("ann", CALL + b"read", 500, False),
    ],
)
def test_a_batch_spares_a_slot_whose_conversation_is_about_to_go_on(owner, said, idle, is_spared):
    asked = chat(user(prose(1, 300)), assistant("Yes."), user("Go on.")).text
    awaited = Record(Scope(owner), asked + said, len(asked), 100, "agent")
    job = record(chat(user(prose(2, 300))).text)
    slots = [
        Slot(0, contents=Cached(awaited), used_at=1000 - idle),
        Slot(1, contents=Cached(job), used_at=1000),
    ]
    request = SlotRequest(1, Conversation(chat(user(prose(3, 300)))), Scope(), allowed={0, 1})
    plan = Placer(request, slots, Capabilities(2, 4096, None), CacheStats(), True).place([])
    assert plan.slot.id == is_spared
