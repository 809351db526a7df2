"""Work that must not grow with what is merely there. It is counted in calls, and never timed."""

import sys
from pathlib import Path

from swapper.cache.records import Record, Scope, Snapshot
from swapper.cache.snapshots.index import Index
from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Limits, Spec
from swapper.scheduling.scheduler import Scheduler


def calls_in(work):
    calls = []
    sys.setprofile(lambda frame, event, _: event == "call" and calls.append(frame.f_code.co_name))
    try:
        work()
    finally:
        sys.setprofile(None)
    return calls


def test_a_plan_weighs_only_the_first_of_many_waiting_models():
    def weighed(count):
        specs = [Spec(f"m{number}", {"gpu": 6}) for number in range(count)]
        scheduler = Scheduler([*specs, Spec("small", {"gpu": 1})], Limits({"gpu": 8}))

        def arrive(number, spec):
            scheduler.handle(m.Arrived(number, spec.id), 0)
            return scheduler.handle(m.Assessed(spec.id, spec.need, {"gpu": 8}), 0)

        for number, spec in enumerate(specs):
            arrive(number, spec)
        assert m.Start("small") in arrive(count, Spec("small", {"gpu": 1}))
        return calls_in(lambda: scheduler.handle(m.TimePassed(), 0)).count("choose_victims")

    assert weighed(300) == weighed(30)


def test_a_folders_latest_snapshot_is_found_among_any_number():
    def cost(count):
        index = Index()
        for number in range(count):
            record = Record(Scope(), b"%d" % number, 1, 1, "c")
            index.add([Snapshot(record, "i", Path("b" if number else "a", str(number)), 1, number)])
        assert next(index.in_folder(Path("b"))).used_at == count - 1
        return len(calls_in(lambda: next(index.in_folder(Path("a")))))

    assert cost(3000) == cost(300)
