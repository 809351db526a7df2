"""What the slot scheduler does, step by step."""

import pytest

from swapper.cache.conversations import Outcome
from swapper.cache.records import ToForget
from swapper.cache.slots import messages as m
from swapper.cache.slots.scheduler import ServerGone
from tests.support.slots import REPLY, Bench, opening

A, B, C = map(opening, "abc")
A_AGAIN = f"{A}{REPLY.decode()} and then"
SYSTEM = "s" * 100
HYBRID = {"rewind_limit": 0}
FORGET_ALL = m.ForgetAsked(ToForget(lambda owner: True, None))


def by(owner, text):
    return {"text": text, "owner": owner}


CASES = {  # the server, earlier requests, the request, what is done for it
    "an empty slot": ({}, [], A, ["1 in 0: miss"]),
    "the next turn stays": ({"slots": 2}, [A], A_AGAIN, ["2 in 0: slot"]),
    "another takes the empty slot": ({"slots": 2}, [A], B, ["2 in 1: miss"]),
    "the least recently used is saved": (
        {"slots": 2},
        [A, B, A_AGAIN],
        C,
        ["save 1", "4 in 1: miss"],
    ),
    "it comes back": ({}, [A, B], A_AGAIN, ["save 0", "restore 0", "3 in 0: restored"]),
    "nothing is saved twice": ({}, [A, B, A], B, ["restore 0", "4 in 0: restored"]),
    "a sibling gets a copy": (
        {"slots": 2},
        [SYSTEM + A],
        SYSTEM + B,
        ["save 0", "restore 1", "2 in 1: seeded"],
    ),
    "another key finds it empty": ({}, [A], by("bob", A), ["save 0", "erase 0", "2 in 0: miss"]),
    "and never a snapshot": ({}, [A, by("bob", B)], by("bob", A), ["save 0", "3 in 0: miss"]),
    "other scales are another cache": (
        {"default_lora": (1.0,)},
        [{"text": A, "lora": (1.0,)}],
        {"text": A, "lora": (0.5,)},
        ["save 0", "erase 0", "2 in 0: miss"],
    ),
    "a session keeps its slot": (
        {"slots": 2},
        [{"text": A, "session": "s"}],
        {"text": B, "session": "s"},
        ["save 0", "2 in 0: miss"],
    ),
    "an editor's completion is not worth saving": (
        {},
        [{"text": A, "transient": True}],
        {"text": B, "transient": True},
        ["2 in 0: miss"],
    ),
    "a full pool is counted, and then room is made": (
        {"slots": 2, "pool": 600},
        [A],
        B,
        ["count", "save 0", "erase 0", "2 in 1: miss"],
    ),
    "several choices overwrite every slot": (
        {"slots": 2},
        [A],
        {"text": B, "choices": 2},
        ["save 0", "2 in 1: miss", "erase 0"],
    ),
    "a hybrid is saved whole, and cut back to its prompt": (
        HYBRID,
        [A],
        B,
        ["tokenize", "save 0", "rewind 0", "save 0", "2 in 0: miss"],
    ),
    "without snapshots nothing is moved": ({"snapshots": False}, [A, B], A, ["3 in 0: miss"]),
}


@pytest.mark.parametrize(("server", "earlier", "asked", "expected"), CASES.values(), ids=CASES)
def test_what_is_done_for_a_request(server, earlier, asked, expected):
    bench = Bench(**server)
    for request in [*earlier, asked]:
        bench.now += 1
        said = bench.run(**request) if isinstance(request, dict) else bench.run(request)
    assert said == expected


def test_waiters_get_a_slot_in_order_and_a_tag_does_not_wait_for_the_others():
    bench = Bench(2)
    bench.tell(m.Retagged([frozenset(), frozenset({"t"})]))
    assert bench.ask(A) + bench.ask(B) + bench.ask(C) == ["1 in 0: miss"]
    assert bench.ask(C, tag="t") + bench.ask(C, tag="none") == ["4 in 1: miss", "refused"]
    assert bench.done(1) == ["save 0", "2 in 0: miss"]


def test_nobody_overtakes_a_request_that_waits_for_the_pool():
    bench = Bench(3, pool=1600)
    bench.tell(m.Retagged([frozenset(), frozenset(), frozenset({"t"})]))
    assert bench.ask(A * 2) + bench.ask(B * 4) == ["1 in 0: miss", "count"]
    assert bench.ask("c", tag="t") == []
    assert [word for word in bench.done(1) if " in " in word] == ["2 in 1: miss", "3 in 2: miss"]


def test_a_slot_stays_taken_while_the_server_works_for_a_client_that_has_left():
    bench = Bench()
    assert bench.ask(A) + bench.ask(B) + bench.done(1, "abandoned") == ["1 in 0: miss", "poll"]
    assert bench.settle(m.Polled(1, {0})) == ["poll"]
    assert bench.settle(m.Polled(1, set())) == ["save 0", "2 in 0: miss"]


def test_a_request_that_is_sent_again_waits_for_the_slot_that_its_client_left():
    bench = Bench(2)
    assert bench.ask(A) + bench.done(1, "abandoned") + bench.ask(A) == ["1 in 0: miss", "poll"]
    assert bench.settle(m.Polled(1, set())) == ["2 in 0: slot"]


@pytest.mark.parametrize(("tokens_a_second", "polls"), [(1, 5), (100, 4), (100_000, 0)])
def test_it_waits_only_while_that_is_quicker_than_evaluating(tokens_a_second, polls):
    bench = Bench(3)
    bench.stats.evaluating.add(tokens_a_second, 1)
    bench.ask(A)
    assert bench.done(1, "abandoned") + bench.ask(B) == ["poll", "2 in 1: miss"]
    said = bench.ask(A) + [word for _ in range(polls) for word in bench.settle(m.Polled(1, {0}))]
    assert said == ["poll"] * polls + ["3 in 2: miss"]


def test_a_client_that_leaves_during_its_restore_frees_the_slot_afterwards():
    bench = Bench()
    bench.run(A)
    bench.run(B)
    assert bench.tell(bench.arrival(A_AGAIN)) + bench.finish() == ["save 0", "restore 0"]
    assert bench.tell(m.Left(3, Outcome())) + bench.tell(bench.arrival(A_AGAIN)) == []
    assert bench.finish() == ["4 in 0: slot"]


def test_a_failed_restore_is_erased_and_explained():
    bench = Bench()
    bench.run(A)
    bench.run(B)
    assert bench.tell(bench.arrival(A_AGAIN)) + bench.finish() == ["save 0", "restore 0"]
    assert bench.finish(fails=True) + bench.finish() == ["erase 0", "3 in 0: miss"]
    assert "damaged" in bench.grants[3].reason.cause


def test_where_another_keys_cache_cannot_be_erased_none_is_used():
    bench = Bench()
    bench.run(A)
    assert bench.tell(bench.arrival(A, "bob")) + bench.finish() == ["save 0", "erase 0"]
    assert (bench.finish(fails=True), bench.grants[2].use_cache) == (["2 in 0: miss"], False)


def test_a_disk_that_cannot_be_written_is_not_tried():
    bench = Bench()
    bench.run(A)
    bench.is_writable = False
    assert bench.run(B) == ["2 in 0: miss"]


def test_idle_slots_are_saved_during_a_drain_and_the_rest_at_its_end():
    bench = Bench(2)
    bench.run(A)
    bench.ask(B)
    assert bench.settle(m.DrainChanged(True)) + bench.done(2) == ["save 0"]
    assert bench.settle(m.SaveAsked()) == ["save 1", "answer"]


def idle(bench):
    """Leaves any work unfinished."""
    seconds = bench.scheduler.next_deadline() - bench.now
    bench.now += seconds
    return seconds, bench.tell(m.TimePassed())


def test_idle_slots_are_saved_ahead_only_where_a_swap_can_come():
    bench = Bench(2)
    bench.run(A)
    assert idle(bench) == (0.5, [])
    bench.meet_rival()
    bench.now += 1
    bench.run(B)
    assert idle(bench)[1] + bench.finish() + bench.finish() == ["save 1", "save 0"]
    assert bench.settle(m.SaveAsked()) == ["answer"]


def test_a_request_waits_for_one_save_ahead_at_most_and_makes_the_next_later():
    bench = Bench(2)
    bench.meet_rival()
    bench.run(B)
    bench.now += 1
    bench.run(A)
    assert idle(bench) == (0.5, ["save 1"])
    assert bench.tell(bench.arrival(A_AGAIN)) + bench.finish() == ["3 in 1: slot"]
    bench.done(3)
    assert idle(bench)[0] == 1


def test_a_slot_that_a_save_would_cut_back_is_not_saved_ahead():
    bench = Bench(rewind_limit=0)
    bench.meet_rival()
    bench.run(A)
    assert bench.scheduler.next_deadline() == float("inf")


def test_slots_are_saved_before_the_server_sleeps_and_restored_after():
    bench = Bench(sleeps_after=8)
    bench.run(A)
    bench.now += 1
    assert (bench.settle(m.TimePassed()), bench.scheduler.next_deadline()) == ([], bench.now + 1)
    bench.now += 1
    assert bench.settle(m.TimePassed()) == ["save 0", "answer"]
    bench.now += 8
    assert bench.ask(A_AGAIN) == ["erase 0", "restore 0", "2 in 0: restored"]


def test_a_forgotten_conversation_is_overwritten_and_never_saved():
    bench = Bench(2)
    bench.run(A)
    bench.ask(B)
    assert bench.settle(FORGET_ALL) == ["reset 0", "erase 0", "answer"]
    assert bench.done(2) + bench.settle(m.SaveAsked()) == ["reset 1", "erase 1", "answer"]


def test_when_the_server_goes_its_waiters_are_sent_back_and_no_work_is_begun():
    bench = Bench()
    bench.run(A)
    assert bench.tell(bench.arrival(B)) + bench.tell(bench.arrival(C)) == ["save 0"]
    assert bench.tell(m.Closed(ServerGone())) == ["refused", "refused"]
    assert bench.tell(m.SaveAsked()) + bench.tell(bench.arrival(A)) == ["answer", "refused"]


def test_with_only_its_ram_cache_the_server_chooses_until_a_second_key_comes():
    bench = Bench(2, snapshots=False, ram_cache="on")
    bench.ask(A)
    assert not bench.grants[1].pinned
    bench.done(1)
    bench.ask(A, owner="bob")
    assert (bench.grants[2].pinned, bench.grants[2].use_cache) == (True, False)
