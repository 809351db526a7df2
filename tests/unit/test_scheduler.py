from swapper.scheduling import messages as m
from swapper.scheduling.eviction import Spec
from swapper.scheduling.hold_turns import STRICT, HoldPolicy
from tests.support.scheduling import Bench

HOLDING = HoldPolicy()


def sized(budget, holding=HOLDING, **needs):
    return Bench(
        *(Spec(name, {"gpu": need}) for name, need in needs.items()),
        budget={"gpu": budget},
        holding=holding,
    )


def test_a_turn_takes_what_came_during_its_load_and_nothing_later():
    bench = sized(10, a=6, b=6)
    assert [bench.ask(name) for name in "abab"] == [["start a"], [], [], []]
    assert bench.loaded("a") == ["admit 1", "admit 3"]
    assert bench.ask("a") == []
    assert bench.done(1) + bench.done(3) == ["stop a"]
    assert bench.exited("a") == ["start b"]
    assert bench.loaded("b") == ["admit 2", "admit 4"]


def test_the_oldest_request_goes_next():
    bench = sized(10, a=6, b=6, c=6)
    bench.run("a", busy=True)
    assert bench.ask("c") + bench.ask("b") + bench.ask("a") + bench.done(1) == ["stop a"]
    assert bench.exited("a") == ["start c"]


def test_idle_goes_before_busy_and_only_as_many_as_needed():
    bench = sized(10, a=3, b=3, c=3, d=4)
    bench.run("a", busy=True)
    bench.run("b")
    bench.run("c")
    assert bench.ask("d") == ["stop b"]


def test_what_is_much_dearer_to_load_stays_even_if_older():
    bench = sized(10, slow=4, quick=4, c=4)
    bench.run("slow", load=60)
    bench.run("quick", load=2)
    assert bench.ask("c") == ["stop quick"]


def test_a_claim_moves_to_a_model_that_falls_idle():
    bench = sized(10, a=4, b=4, c=4)
    bench.run("a", busy=True)
    bench.run("b", busy=True)
    assert bench.ask("c") + bench.ask("a") == []
    assert sorted(bench.done(2)) == ["admit 4", "stop b"]


def test_a_swap_on_one_device_does_not_delay_another():
    specs = [Spec(name, {device: 6}) for name, device in (("a", "0"), ("b", "0"), ("c", "1"))]
    bench = Bench(*specs, budget={"0": 10, "1": 10})
    bench.run("a", busy=True)
    assert bench.ask("b") + bench.ask("c") == ["start c"]


def test_a_model_of_unknown_size_runs_alone_residents_aside():
    specs = Spec("keep", {"gpu": 1}, resident=True), Spec("a", {"gpu": 1}), Spec("unknown")
    bench = Bench(*specs, budget={"gpu": 10})
    bench.run("keep")
    bench.run("a")
    assert bench.ask("unknown") + bench.exited("a") == ["stop a", "start unknown"]


def test_what_cannot_fit_beside_a_resident_is_refused():
    bench = Bench(
        Spec("keep", {"gpu": 5}, resident=True), Spec("a", {"gpu": 6}), budget={"gpu": 10}
    )
    bench.run("keep")
    assert bench.ask("a") == ["reject 2"]


def test_a_load_that_nobody_wants_any_more_gives_way():
    bench = sized(10, a=6, b=6)
    assert bench.ask("a") + bench.ask("b") == ["start a"]
    assert bench.tell(m.Left(1)) == ["stop a"]


def test_failures_back_off_and_then_recover():
    bench = sized(10, a=6)
    for request in (1, 2, 3):
        assert bench.ask("a") + bench.exited("a", failed=True) == ["start a", f"reject {request}"]
    assert bench.ask("a") == ["reject 4"]
    assert bench.after(1) + bench.ask("a") == ["start a"]


def test_ttl_counts_from_the_last_reply():
    bench = Bench(Spec("a", ttl=60))
    bench.run("a")
    assert bench.scheduler.next_deadline() == bench.now + 60
    assert (bench.after(59), bench.after(1)) == ([], ["stop a"])


def agents(holding=HOLDING):
    """a has loaded in 10 s and answered once, while b waits."""
    bench = sized(10, holding, a=6, b=6)
    bench.ask("a")
    bench.ask("b")
    bench.now += 10
    bench.loaded("a")
    bench.now += 1
    return bench, bench.done(1)


def test_a_turn_earns_its_swap_and_then_gives_way():
    bench, actions = agents()
    assert actions == []
    for request in range(3, 16):  # each takes 1.5 s, until 20 s after the load
        assert bench.after(0.5) + bench.ask("a") == [f"admit {request}"]
        actions = bench.after(1) + bench.done(request)
    assert actions == ["stop a"]


def test_an_idle_model_is_held_for_a_tenth_of_a_swap():
    bench, _ = agents()
    assert bench.scheduler.next_deadline() == bench.now + 1
    assert (bench.after(0.9), bench.after(0.11)) == ([], ["stop a"])


def test_strict_holds_nothing():
    assert agents(STRICT)[1] == ["stop a"]


def test_a_client_that_paused_for_longer_is_not_waited_for():
    bench = sized(10, a=6, b=6)
    bench.ask("a")
    bench.now += 10
    bench.loaded("a")
    bench.done(1)
    assert bench.after(2) + bench.ask("a") + bench.ask("b") == ["admit 2"]
    assert bench.after(1) + bench.done(2) == ["stop a"]


def test_an_architect_that_hands_over_never_pays():
    bench = sized(10, a=6, b=6)
    bench.ask("a")
    bench.now += 10
    assert bench.loaded("a") + bench.after(1) + bench.done(1) == ["admit 1"]
    assert bench.ask("b") == ["stop a"]


def test_a_changed_model_finishes_its_replies_and_its_waiters_get_the_new_command():
    bench = sized(10, a=4, b=4)
    bench.run("a", busy=True)
    bench.run("b")
    specs = [model.spec for model in bench.scheduler.models.values()]
    assert bench.tell(m.Reconfigured(specs, bench.scheduler.limits, frozenset("a"))) == []
    assert bench.ask("a") + bench.ask("b") == ["admit 4"]
    assert bench.done(1) + bench.exited("a") + bench.loaded("a") == ["stop a", "start a", "admit 3"]


def test_a_removed_model_turns_its_waiters_away_and_ends_its_drain():
    bench = sized(10, a=6, b=6)
    bench.run("a", busy=True)
    assert bench.ask("b") + bench.ask("a") == []
    only_a = m.Reconfigured([Spec("a", {"gpu": 6})], bench.scheduler.limits, frozenset("b"))
    assert bench.tell(only_a) + bench.ask("b") == ["reject 2", "admit 3", "reject 4"]


def test_when_models_outgrow_the_budget_an_idle_one_goes_and_never_a_busy_one():
    bench = sized(10, a=4, b=4)
    bench.run("a", busy=True)
    bench.run("b", busy=True)
    assert bench.tell(m.Measured("a", {"gpu": 7}, {"gpu": 10})) == []
    assert bench.done(2) + bench.exited("b") + bench.done(1) == ["stop b"]


def test_a_shutdown_turns_waiters_away_and_lets_replies_finish():
    bench = sized(10, a=6, b=6)
    bench.run("a", busy=True)
    assert bench.ask("b") + bench.tell(m.ShutdownBegan()) == ["reject 2"]
    assert bench.ask("a") + bench.done(1) + bench.exited("a") == ["reject 3", "stop a"]


def test_a_default_that_was_sent_away_stays_away_until_another_has_had_a_turn():
    bench = Bench(Spec("chat", {"gpu": 6}, ttl=5), Spec("other", {"gpu": 6}), budget={"gpu": 10})
    assert bench.tell(m.PreloadAsked("chat")) + bench.loaded("chat") == ["start chat"]
    assert bench.after(6) + bench.exited("chat") == ["stop chat"]
    assert bench.tell(m.PreloadAsked("chat")) == []
    bench.run("other")
    assert bench.tell(m.PreloadAsked("chat")) == []  # it evicts nobody
    bench.tell(m.UnloadAsked("other", "asked"))
    assert bench.exited("other") + bench.tell(m.PreloadAsked("chat")) == ["start chat"]


def test_an_unload_also_keeps_a_default_away_that_is_not_loaded():
    bench = Bench(Spec("chat"))
    assert bench.tell(m.UnloadAsked("chat", "asked")) + bench.tell(m.PreloadAsked("chat")) == []


def test_a_default_that_fails_to_load_is_not_tried_again_unasked():
    bench = Bench(Spec("chat"))
    bench.tell(m.PreloadAsked("chat"))
    assert bench.exited("chat", failed=True) + bench.tell(m.PreloadAsked("chat")) == []


def test_a_waiting_model_is_sized_again_when_a_resident_grows():
    specs = Spec("stays", {"gpu": 2}, resident=True), Spec("a", {"gpu": 8}), Spec("b", {"gpu": 8})
    bench = Bench(*specs, budget={"gpu": 10})
    bench.run("stays")
    bench.run("a", busy=True)
    bench.ask("b")
    grown = m.Measured("stays", {"gpu": 3}, {"gpu": 10})
    assert bench.scheduler.handle(grown, bench.now) == [m.Assess("b")]
