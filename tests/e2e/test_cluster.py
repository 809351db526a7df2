"""Three real nodes and a real NATS server."""

import asyncio
import itertools
import random
import shutil
import signal
import threading

import nats
import pytest

from swapper.cluster import state
from swapper.cluster.node_auth import HEADER, NodeAuth
from swapper.system.clock import Clock
from swapper.system.hashing import digest
from tests.support.clusters import SECRET, Line, Nats, node_of, signed
from tests.support.servers import (
    MODELS,
    assistant,
    fake,
    llama,
    self_signed,
    system,
    user,
    wait_until,
)
from tests.support.texts import prose

ONE = {"a": llama("tiny-a")}
AUTH = NodeAuth(SECRET, "", Clock())


def test_every_node_is_a_door_to_every_model(cluster, bare):
    door, _, _ = cluster.start(
        {}, {"a": llama(aliases=["gpt-*"])}, {"b": fake(filters={"setParams": {"top_k": 3}})}
    )
    assert [model["id"] for model in door.http.get("/v1/models").json()["data"]] == ["a", "b"]
    reply = door.chat("gpt-9")
    assert (node_of(reply), reply.headers["x-swapper-model"], reply.text) == (
        "n1",
        "a",
        bare().chat("a").text,
    )
    sent = door.chat("b").json["seen"]
    assert (sent["body"]["top_k"], HEADER in sent["headers"]) == (3, False)
    with door.http.stream("POST", "/v1/messages", json=door.body("a", stream=True)) as stream:
        assert b"message_stop" in stream.read()
    assert "Use one of: a, b" in door.post("nope").text
    wait_until(lambda: "n1 ready" in door.cli("models", "list").stdout)
    assert all(f"n{number}    up" in door.cli("status").stdout for number in range(3))


def test_a_stream_is_resumed_at_the_node_that_took_it(cluster, gate):
    door, _ = cluster.start({}, {"a": fake()})
    with door.stream("a", headers={"x-conversation-id": "c"}, gate=str(gate)):
        pass
    with door.http.stream("GET", "/v1/stream?conv_id=c") as resumed:
        gate.touch()
        assert resumed.read().endswith(b"data: [DONE]\n\n")


def test_a_node_forwards_and_hands_over(cluster):
    holder = cluster.add(ONE)
    cluster.wait_until_all_see(1)
    holder.chat("a", prose(1, 500))
    heir = cluster.add(ONE)
    cluster.wait_until_all_see(2)
    assert node_of(heir.chat("a", prose(1, 500))) == holder.name
    assert holder.stop() == 0
    assert heir.chat("a", prose(1, 500)).cache == "restored"


def test_nodes_of_different_releases_say_so_and_serve_their_own_models(cluster, release):
    old = cluster.add({"theirs": fake()}, env=release)
    new = cluster.add({"ours": fake()})
    new.wait_for_log("it speaks version 1, and this node 2. Upgrade all nodes.")
    old.wait_for_log("it speaks version 2, and this node 1")
    assert (new.post("ours").status_code, new.post("theirs").status_code) == (200, 404)
    assert (old.post("ours").status_code, old.post("theirs").status_code) == (404, 200)


def test_architect_and_editor_settle_on_two_machines(cluster):
    both = {"architect": llama("tiny-a"), "editor": llama("tiny-b")}
    nodes = cluster.start(both, both, {})
    rng, homes = random.Random(1), set()
    for turn, name in itertools.product(range(6), both):
        reply = rng.choice(nodes).chat(name, [system(prose(name, 300)), user(f"Turn {turn}.")])
        homes.add((name, node_of(reply)))
        wait_until(lambda name=name: all("ready" in n.model(name)["nodes"].values() for n in nodes))
    assert (len(homes), len({node for _, node in homes})) == (2, 2)


def test_a_busy_model_spreads_and_a_tag_is_balanced_over_all_nodes(cluster, gate):
    tagged = {"a": fake("--slots 2", slotTags={"batch": {"slots": [1]}})}
    door, *_ = cluster.start({"a": fake("--slots 1")}, tagged, tagged)
    batch = {"x-swapper-tag": "batch"}
    with door.stream("a", prose(1, 99), batch, gate=str(gate)) as first:
        # Until the door has heard how short a load is, it may rather wait than cause another.
        wait_until(lambda: "ready" in door.model("a")["nodes"].values())
        with door.stream("a", prose(2, 99), batch, gate=str(gate)) as second:
            places = {(node_of(s), s.headers["x-swapper-slot"]) for s in (first, second)}
    assert places == {("n1", "1"), ("n2", "1")}
    assert (
        door.post("a", headers={"x-swapper-tag": "nope"}).json()["error"]["code"] == "tag_not_found"
    )
    with (
        door.stream("a", prose(3, 99), gate=str(gate)) as first,
        door.stream("a", prose(4, 99), gate=str(gate)) as second,
        door.stream("a", prose(5, 99), gate=str(gate)) as third,
    ):
        assert len({node_of(stream) for stream in (first, second, third)}) == 3


def test_a_session_or_cookie_returns_to_its_slot_from_any_door(cluster):
    nodes = cluster.start(ONE, ONE, ONE, sessionCookie=True)
    for node in nodes:
        node.http.post("/api/models/load/a")
    first = nodes[0].chat("a", prose(0, 100))
    cookie = {"cookie": first.headers["set-cookie"].partition(";")[0]}
    replies = [
        node.chat("a", prose(number, 100), cookie) for number, node in enumerate(nodes * 2, start=1)
    ]
    assert {(node_of(reply), reply.slot) for reply in replies} == {(node_of(first), first.slot)}


def converse(ask, chats, turns):
    evaluated, replies = 0, []
    for turn in turns:
        for number, chat in enumerate(chats):
            chat.append(user(prose(f"{number} {turn}", 60)))
            replies.append((list(chat), reply := ask(chat)))
            evaluated += reply.evaluated
            chat.append(assistant("As you say."))
    return evaluated, replies


def twelve():
    return [[system(prose(number, 500))] for number in range(12)]


def test_conversations_through_random_doors_are_evaluated_once_and_outlast_a_node(
    cluster, bare, tmp_path
):
    # The same weights at another path must still match.
    elsewhere = shutil.copy(MODELS / "tiny-a.gguf", tmp_path / "renamed.gguf")
    nodes = cluster.start(ONE, ONE, {"a": llama(elsewhere)})
    for node in nodes:
        node.http.post("/api/models/load/a")
    rng, chats, single = random.Random(1), twelve(), bare(flags="-c 16384")
    ours, replies = converse(lambda chat: rng.choice(nodes).chat("a", chat), chats, range(4))
    never_swapped, _ = converse(lambda chat: single.chat("a", chat), twelve(), range(4))
    three, order = [bare(flags="-c 16384") for _ in range(3)], itertools.count()
    # The next server each time, and one more after each round, or 12 would stay in step with 3.
    round_robin, _ = converse(
        lambda chat: three[(next(order) + len(chat) // 2) % 3].chat("a", chat), twelve(), range(4)
    )
    print(f"evaluated: {ours}; one server {never_swapped}; round robin {round_robin}")
    assert ours <= 1.1 * never_swapped < round_robin

    leaver = cluster.named(node_of(replies[-1][1]))
    assert leaver.stop() == 0
    nodes.remove(leaver)
    for chat, before in replies[-12:]:
        reply = rng.choice(nodes).chat("a", [*chat, assistant(before.text), user("And?")])
        assert reply.reused / (reply.reused + reply.evaluated) > 0.9
        assert single.agrees("a", [*chat, assistant(before.text), user("And?")], reply.text)


@pytest.mark.parametrize(("weights", "follows"), [("tiny-a", True), ("tiny-b", False)])
def test_the_cache_follows_only_to_the_same_weights(cluster, bare, weights, follows):
    tags = {name: {"slotTags": {name: {}}} for name in ("here", "there")}
    door, _, _ = cluster.start(
        {}, {"a": llama("tiny-a", **tags["here"])}, {"a": llama(weights, **tags["there"])}
    )
    door.chat("a", prose(1, 900), {"x-swapper-tag": "here"})
    wait_until(lambda: cluster.named("n2").model("a")["nodes"]["n1"] == "ready")
    wait_until(
        lambda: (
            not any(
                m["in_flight"] for n in cluster.named("n2").status()["nodes"] for m in n["models"]
            )
        )
    )
    reply = door.chat("a", prose(1, 900), {"x-swapper-tag": "there"})
    assert (node_of(reply), reply.evaluated == 1) == ("n2", follows)
    assert bare(weights).agrees("a", prose(1, 900), reply.text)


@pytest.mark.parametrize("harm", [signal.SIGKILL, signal.SIGSTOP], ids=["killed", "frozen"])
def test_a_dead_node_loses_no_request_that_had_not_begun(cluster, threads, gate, harm):
    door, *workers = cluster.start({}, {"a": fake("--slots 2")}, {"a": fake("--slots 2")})
    with door.stream("a", gate=str(gate)) as begun:
        victim = cluster.named(node_of(begun))
        waiting = [
            threads.submit(door.chat, "a", prose(n, 99), prompt_gate=str(gate)) for n in range(12)
        ]
        wait_until(
            lambda: sum(w.model("a")["queued"] + w.model("a")["in_flight"] for w in workers) == 13
        )
        assert victim.model("a")["in_flight"] == 2
        victim.process.send_signal(harm)
        assert begun.rest()[-1]["error"]["code"] == "node_failed"
    gate.touch()
    assert victim.name not in {node_of(reply.result()) for reply in waiting}
    wait_until(
        lambda: {n["name"]: n["state"] for n in door.status()["nodes"]}[victim.name] == "silent"
    )


def test_with_nats_down_nodes_serve_on_and_rejoin(cluster, threads):
    door, *_ = cluster.start({}, ONE, ONE)
    stop = threading.Event()

    def keep_asking(number):
        return sum(bool(door.chat("a", prose(number, 99)).text) for _ in iter(stop.is_set, True))

    clients = [threads.submit(keep_asking, number) for number in range(3)]
    cluster.nats.close()
    wait_until(lambda: not any(node.status()["nats_connected"] for node in cluster.nodes))
    door.chat("a")
    cluster.nats.start()
    cluster.add({"late": fake()})
    cluster.wait_until_all_see(4)
    stop.set()
    assert all(client.result() for client in clients)
    door.chat("late")


def test_keys_stay_apart_and_a_client_cannot_pose_as_a_node(cluster):
    door, worker, _ = cluster.start({}, ONE, ONE, apiKeys=["alice", "bobby"], key="alice")
    door.chat("a", prose(1, 500))
    assert door.chat("a", prose(1, 500), {"authorization": "Bearer bobby"}).reused < 20
    assert door.chat("a", prose(1, 500)).evaluated == 1

    def request(**headers):
        wanted = {"model": "a", "hashes": [1]}
        path = "/api/cluster/snapshot"
        return worker.http.build_request("POST", path, json=wanted, headers=headers)

    good = signed(request(), "n1")
    requests = [
        request(),
        request(**{HEADER: "nonsense"}),
        signed(request(), "n1", secret="a-wrong-secret"),
        signed(request(), "n2"),
        signed(request(), "n1", at=0),
        good,
        good,
    ]
    answers = [worker.http.send(request).status_code for request in requests]
    assert answers == [403, 403, 403, 403, 403, 204, 403]

    stranger = cluster.add({"theirs": fake()}, settings={"secret": "another-secret"})
    door.wait_for_log("its cluster.secret differs")
    assert (door.post("theirs").status_code, stranger.post("a").status_code) == (404, 404)


def test_what_is_published_has_a_version_and_no_prompt(cluster):
    (node,) = cluster.start(ONE)
    node.chat("a", "confidential " * 30, {"x-swapper-session": "confidential"})

    async def published():
        async with await nats.connect(cluster.nats.url) as client:
            bucket = await client.jetstream().key_value("swapper")
            (key,) = set(await bucket.keys())  # one that is rewritten meanwhile comes twice
            return AUTH.unseal(b"state", (await bucket.get(key)).value)

    data = wait_until(
        lambda: state.decode(data := asyncio.run(published())).models["a"].hashes and data
    )
    assert b"confidential" not in data
    with pytest.raises(ValueError, match="version 3"):
        state.decode(state.encode(state.NodeState("n", "u", version=3)))


def test_nats_with_a_password_and_tls(cluster, tmp_path):
    certificate, key = self_signed(tmp_path)
    cluster.nats.close()
    flags = (
        "--user",
        "swapper",
        "--pass",
        "nats-password",
        "--tls",
        "--tlscert",
        certificate,
        "--tlskey",
        key,
    )
    cluster.nats = Nats(tmp_path / "nats", *flags)
    url = cluster.nats.url.replace("nats://", "tls://swapper:nats-password@")
    door, _ = cluster.start({}, ONE, settings={"nats": url, "tlsCa": str(certificate)})
    assert node_of(door.chat("a")) == "n1"
    refused = cluster.add(
        ONE, settings={"nats": url.replace("nats-pass", "bad-pass"), "tlsCa": str(certificate)}
    )
    refused.wait_for_log("NATS can't be used")
    assert (node_of(refused.chat("a")), "bad-password" in refused.log) == ("n2", False)


@pytest.mark.parametrize("obstacle", [{"cmd": "false ${PORT}"}, fake(vram="2GiB")])
def test_a_model_that_cannot_load_on_one_node_is_served_by_another(cluster, threads, obstacle):
    nodes = cluster.start({"a": obstacle}, {"a": obstacle}, {"a": fake()}, budget="1GiB")
    replies = threads.map(lambda n: nodes[n % 3].chat("a", f"Question {n}"), range(24))
    assert set(map(node_of, replies)) == {"n2"}


def test_a_model_that_loads_nowhere_fails_with_its_cause(cluster):
    door, _ = cluster.start({}, {"a": {"cmd": "false ${PORT}"}})
    error = door.post("a").json()["error"]
    assert (error["code"], error["message"][:23]) == ("model_failed", 'On node "n1": Model "a"')


def test_a_paused_nodes_refusal_keeps_its_code_in_an_api_that_has_none(cluster):
    door, worker = cluster.start({}, {"a": fake()})
    worker.http.post("/api/pause", json={"for": "1h"}).raise_for_status()
    reply = door.http.post("/api/chat", json={"model": "a", "messages": [user("Hi")]})
    assert reply.json()["error"].startswith('On node "n1": swapper is paused')
    assert (reply.status_code, int(reply.headers["retry-after"]) > 3000) == (503, True)
    assert door.http.get("/api/requests").json()["requests"][-1]["error"] == "paused"


def test_forgetting_reaches_every_node(cluster):
    door = cluster.add({})
    holders = {"a": cluster.add(ONE), "b": cluster.add({"b": llama("tiny-b")})}
    cluster.wait_until_all_see(3)
    for (name, holder), session in itertools.product(holders.items(), ("a/b .. é", "other")):
        door.chat(name, prose(session, 300), {"x-swapper-session": session.encode()})
        holder.unload()

    def sessions():
        found = (h.http.get("/api/sessions").json()["sessions"] for h in holders.values())
        return [session["session"] for sessions in found for session in sessions]

    assert len(sessions()) == 4
    assert door.cli("sessions", "forget", "a/b .. é").returncode == 0
    assert sessions() == ["other", "other"]
    holders["b"].stop(signal.SIGKILL)
    refusal = door.http.delete("/api/sessions").json()["error"]
    assert (refusal["code"], '"n2"' in refusal["message"]) == ("not_forgotten", True)
    assert holders["a"].http.get("/api/sessions").json() == {"sessions": []}


def session_names(node):
    return sorted(s["session"] or "" for s in node.http.get("/api/sessions").json()["sessions"])


def begin(node, model, *sessions):
    for session in sessions:
        reply = node.chat(model, prose(session, 300), {"x-swapper-session": session})
    return reply


def test_a_node_that_was_off_forgets_when_it_returns(cluster):
    door, holder = cluster.start({}, ONE)
    begin(holder, "a", "confidential", "other")
    holder.stop()
    cluster.wait_until_all_see(1, [door])
    door.http.delete("/api/sessions/confidential")
    door.stop(signal.SIGKILL)  # so that only NATS can tell, after a restart of its own
    cluster.nats.close()

    holder.start()
    assert (session_names(holder), len(holder.snapshots())) == ([], 2)
    cluster.nats.start()
    cluster.wait_until_all_see(1, [holder])
    assert (session_names(holder), len(holder.snapshots())) == (["other"], 1)
    assert begin(holder, "a", "confidential").reused < 20
    holder.restart()
    assert begin(holder, "a", "confidential").cache == "restored"
    (note,) = door.folder.glob("state/swapper/forgotten/*")
    assert (note.read_text()[:12], "confidential" in note.read_text()) == ('{"version":1', False)


def test_a_node_that_was_cut_off_forgets_only_what_had_begun(cluster):
    with Line(cluster.nats.url) as line:
        door = cluster.add({})
        holder = cluster.add(ONE, settings={"nats": line.url})
        begin(holder, "a", "continued", "saved")
        holder.unload()
        with holder.stream("a", prose(1, 300), {"x-conversation-id": "c"}) as stream:
            stream.rest()
        line.cut()
        cluster.nats.close()  # with the door's restart, this spares waiting a minute
        cluster.nats.start()
        door.restart()
        assert door.http.delete("/api/sessions").json() == {"forgotten": 0}
        assert begin(holder, "a", "later", "continued").cache == "restored"
        line.mend()
        cluster.wait_until_all_see(2)
        assert (session_names(holder), holder.snapshots()) == (["later"], [])
        assert holder.http.get("/v1/stream?conv_id=c").status_code == 404
        assert begin(holder, "a", "later").cache == "slot"


def test_forgetting_by_id_reaches_the_stream_at_the_entry_node(cluster):
    door, worker = cluster.start({}, ONE)
    for name in "cd":
        with door.stream("a", prose(name, 300), {"x-conversation-id": name}) as stream:
            stream.rest()
    assert "x-swapper-conversation" not in stream.headers
    latest, _ = worker.http.get("/api/sessions").json()["sessions"]
    door.http.delete(f"/api/sessions/{latest['id']}").raise_for_status()
    assert [door.http.get(f"/v1/stream?conv_id={name}").status_code for name in "cd"] == [200, 404]


def test_a_state_that_only_a_later_release_knows(cluster):
    (node,) = cluster.start({"a": fake()})
    offers = {name: state.Offer(state="hibernating", slots={"": 1}) for name in "ab"}
    report = state.encode(state.NodeState("later", "http://127.0.0.1:1", models=offers))

    async def join():
        async with await nats.connect(cluster.nats.url) as client:
            bucket = await client.jetstream().key_value("swapper")
            await bucket.put(digest("later"), AUTH.seal(b"state", report))

    asyncio.run(join())
    node.wait_for_log('"later" has joined')
    assert [model["id"] for model in node.http.get("/v1/models").json()["data"]] == ["a", "b"]
    assert node.model("b")["nodes"] == {"later": "hibernating"}
    assert node_of(node.chat("a")) == "n0"


def test_a_token_covers_the_body_and_the_query(cluster):
    door, node = cluster.start({}, {"a": fake()})

    def status(body, query=""):
        meant = node.http.build_request("POST", "/v1/embeddings", content=b'{"input": "yes"}')
        headers = {HEADER: signed(meant, "n1", model="a").headers[HEADER]}
        return node.http.post("/v1/embeddings" + query, content=body, headers=headers).status_code

    assert status(b'{"input": "yes"}') == 200
    assert status(b'{"input": "no!"}') == status(b'{"input": "yes"}', "?x=1") == 403
    sound = random.randbytes(3 << 20)
    for upload in (
        {"files": {"file": sound}},
        {"content": sound, "headers": {"content-type": "audio/wav"}},
    ):
        assert door.http.post("/v1/audio/transcriptions?model=a&x=é", **upload).status_code == 200
