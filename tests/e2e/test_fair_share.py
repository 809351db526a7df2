"""Callers take turns, through the real routes. tests/unit/test_taking_turns.py has the rules."""

import re

import pytest

from tests.support.servers import fake, llama, wait_until
from tests.support.texts import prose

JOB, CHAT = ({"authorization": f"Bearer key-of-{name}"} for name in ("job", "chat"))
BATCH = 100


def keys(**job):
    users = [{"key": "key-of-job", "name": "job", **job}, {"key": "key-of-chat", "name": "chat"}]
    return {"apiKeys": [*users, {"key": "the-owners", "role": "admin"}], "key": "the-owners"}


def queue_up(swapper, threads, requests):
    """Each is a model and headers, and perhaps fields. They arrive in this order."""
    replies = []
    for model, headers, *fields in requests:
        before = open_requests(swapper)
        replies.append(threads.submit(swapper.post, model, "Hi", headers, **dict(*fields)))
        wait_until(lambda before=before: open_requests(swapper) > before)
        wait_until(lambda: swapper.status()["running"])
    return replies


def open_requests(swapper):
    return sum(model["queued"] + model["in_flight"] for model in swapper.status()["models"])


def finished(swapper):
    """The requests' records, in the order in which they ended."""
    wait_until(lambda: not open_requests(swapper))
    records = swapper.http.get("/api/requests").json()["requests"]
    return sorted(records, key=lambda record: record["started"] + record["seconds"]["total"])


def batch_of(swapper, gate, size=BATCH):
    connections = [swapper.send_only("a", headers=JOB, gate=str(gate)) for _ in range(size)]
    wait_until(lambda: open_requests(swapper) == size and swapper.model("a")["in_flight"])
    return connections


@pytest.mark.parametrize("model", ["a", "b"])
def test_a_chat_waits_for_the_running_replies_and_every_job_is_answered(
    serve, threads, gate, model
):
    swapper = serve({"a": fake("--slots 2"), "b": fake()}, holdTurns=False, **keys())
    jobs = batch_of(swapper, gate)
    swapper.wait_for("a", in_flight=2)
    (chat,) = queue_up(swapper, threads, [(model, CHAT)])
    if model == "b":
        swapper.wait_for("a", state="draining")
    assert re.search(rf"{model} +chat +.*it is the turn of job", swapper.cli("status").stdout)
    (for_user,) = swapper.http.get("/api/status", headers=CHAT).json()["queue"]
    assert for_user["turn_of"] == ["another caller"]
    assert swapper.status()["queue"][-1]["turn_of"] == ["job"]

    gate.touch()
    assert chat.result().status_code == 200
    records = finished(swapper)
    began = sorted(
        records, key=lambda r: r["started"] + r["seconds"]["queue"] + r["seconds"]["load"]
    )
    assert [record["key"] for record in began].index("chat") <= 3
    assert [record["status"] for record in records] == [200] * (BATCH + 1)
    for job in jobs:
        job.close()


def test_without_fair_share_there_is_one_queue(serve, threads, gate):
    swapper = serve({"a": fake("--slots 1")}, fairShare=False, **keys(priority="low"))
    queue_up(swapper, threads, [("a", JOB, {"gate": str(gate)}), ("a", JOB), ("a", CHAT)])
    gate.touch()
    assert [record["key"] for record in finished(swapper)] == ["job", "job", "chat"]


def priority(name):
    return {"x-swapper-priority": name}


def test_a_request_may_lower_its_keys_priority_and_never_raise_it(serve, threads, gate):
    swapper = serve({"a": fake("--slots 1")}, **keys(priority="low"))
    requests = [
        ("a", JOB, {"gate": str(gate)}),
        ("a", JOB | priority("high")),
        ("a", CHAT | priority("Low")),
        ("a", CHAT, {"service_tier": "flex"}),
        ("a", CHAT | priority("high")),
    ]
    queue_up(swapper, threads, requests)
    queue = swapper.status()["queue"]
    assert [request["priority"] for request in queue] == ["low", "low", "low", "normal"]
    assert "a free slot; it is the turn of job" in swapper.cli("status").stdout
    refusal = swapper.post("a", headers=priority("urgent"))
    assert (refusal.status_code, "low, normal or high" in refusal.text) == (400, True)
    gate.touch()
    assert finished(swapper)[1]["id"] == queue[-1]["id"]


def test_with_no_keys_the_header_may_say_high(serve, threads, gate):
    swapper = serve({"a": fake("--slots 1")})
    queue_up(swapper, threads, [("a", {}, {"gate": str(gate)}), ("a", {}), ("a", priority("high"))])
    assert swapper.status()["queue"][-1]["turn_of"] == ["requests of normal priority"]
    gate.touch()
    assert [record["id"] for record in finished(swapper)] == [1, 3, 2]


def test_a_keys_concurrency_makes_its_requests_wait_and_refuses_none(serve, gate):
    swapper = serve({"a": fake()}, **keys(concurrency=2))
    jobs = batch_of(swapper, gate, 10)
    swapper.wait_for("a", in_flight=2, queued=8)
    assert "used up its concurrency" in swapper.status()["queue"][0]["waiting_for"]
    swapper.chat("a", headers=CHAT)
    jobs.pop().close()
    swapper.wait_for("a", in_flight=2, queued=7)
    swapper.write_config(swapper.config | {"apiKeys": keys(concurrency=5)["apiKeys"]})
    assert swapper.cli("config", "reload").returncode == 0
    swapper.wait_for("a", in_flight=5, queued=4)
    gate.touch()
    assert sorted(record["status"] for record in finished(swapper))[-10:] == [200] * 10
    for job in jobs:
        job.close()


def test_a_drain_waits_for_no_request_that_lacks_room_in_the_pool(serve, threads):
    """The first job reserves nearly all of the pool, and three more are admitted beside it."""
    swapper = serve({"a": llama(flags="-c 8192"), "b": fake()}, holdTurns=False, **keys())
    long = {"max_tokens": 8100, "ignore_eos": True, "seed": 1, "temperature": 1}
    with swapper.stream("a", headers=JOB, **long):
        jobs = queue_up(swapper, threads, [("a", JOB, {"max_tokens": 200})] * 3)
        wait_until(lambda: "pool" in swapper.status()["queue"][0]["waiting_for"])
        (server,) = swapper.model_processes()
        server.suspend()
        queue_up(swapper, threads, [("b", CHAT)])
        wait_until(lambda: "next turn" in swapper.status()["queue"][0]["waiting_for"])
        server.resume()
    assert [job.result().status_code for job in jobs] == [200] * 3
    assert [record["key"] for record in finished(swapper)] == ["job", "chat", "job", "job", "job"]


def test_priority_and_concurrency_hold_on_the_node_that_serves(cluster, threads, gate):
    config = keys(priority="low", concurrency=2)
    door, worker = cluster.start({}, {"a": fake("--slots 1")}, **config)
    jobs = [door.send_only("a", headers=JOB, gate=str(gate)) for _ in range(4)]
    worker.wait_for("a", in_flight=1, queued=3)
    chat = threads.submit(door.chat, "a", headers=CHAT)
    worker.wait_for("a", queued=4)
    queue = worker.status()["queue"]
    assert sum("concurrency" in request["waiting_for"] for request in queue) == 2
    assert [request["priority"] for request in queue] == ["low"] * 3 + ["normal"]
    gate.touch()
    chat.result()
    assert finished(worker)[1]["key"] == "chat"
    for job in jobs:
        job.close()


@pytest.mark.parametrize("tier", ["ram", "disk"])
def test_a_batch_of_one_offs_pushes_no_conversation_out(serve, tier):
    snapshots = {"memory": "2MiB"} if tier == "ram" else {"memory": 0, "maxSize": "2MiB"}
    swapper = serve({"a": llama(flags="-np 1")}, snapshots=snapshots, logLevel="debug", **keys())
    question = {"role": "user", "content": prose("chat", 400)}
    swapper.chat("a", [question], CHAT)
    for number in range(16):
        swapper.chat("a", prose(number, 400), JOB)
    assert swapper.status()["snapshots"]["bytes_written"] > 1 << 20
    assert swapper.chat("a", [question], CHAT).cache == "restored"
    swapper.wait_for_log(rf"snapshot restored \(.*, {tier}\)")
