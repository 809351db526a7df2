"""Promises 1 to 3 against the real llama-server."""

import re

import openai
import pytest

from tests.support.servers import fake, free_port, llama, streamed_text, user, wait_until

TWO = {"a": llama("tiny-a"), "b": llama("tiny-b")}


def test_a_swap_waits_for_a_running_stream(serve, bare, threads):
    swapper = serve({"a": llama("tiny-a", "-c 4096"), "b": llama("tiny-b")})
    with swapper.stream("a", max_tokens=2500) as stream:
        other = threads.submit(swapper.chat, "b")
        swapper.wait_for("a", state="draining")
        events = stream.rest()
    assert events[-1] == "[DONE]"
    assert events[-2]["timings"]["predicted_n"] == 2500
    assert streamed_text(events).startswith(bare("tiny-a").chat("a").text)
    assert other.result().text == bare("tiny-b").chat("b").text


def test_a_burst_for_two_models_costs_two_loads(serve, bare, threads, gate):
    # The gate keeps the first load open until the burst is in, as any real model's would be.
    def slow(name):
        return {
            "cmd": f"sh -c 'until [ -e {gate} ]; do sleep 0.01; done; exec {llama(name)['cmd']}'"
        }

    swapper = serve({"a": slow("tiny-a"), "b": slow("tiny-b")})
    replies = [threads.submit(swapper.chat, name) for name in "ab" * 12]
    wait_until(lambda: len(swapper.status()["queue"]) == 24)
    gate.touch()
    expected = [bare("tiny-a").chat("a").text, bare("tiny-b").chat("b").text]
    assert [reply.result().text for reply in replies] == expected * 12
    assert swapper.loads() == 2


@pytest.mark.parametrize("holds_turns", [True, False])
def test_steady_traffic_delays_another_model_by_one_turn(serve, threads, holds_turns):
    """There is always a request for a in flight or waiting, so only a closed turn lets b in."""
    swapper = serve({"a": llama("tiny-a", "-c 65536"), "b": llama("tiny-b")}, holdTurns=holds_turns)
    with swapper.stream("a", max_tokens=60_000, ignore_eos=True):
        other, overtaking = threads.submit(swapper.chat, "b"), 0
        swapper.wait_for("a", state="draining")
        while True:
            late = threads.submit(swapper.chat, "a")
            wait_until(lambda late=late: late.done() or waits_for_the_next_turn(swapper))
            if not late.done():
                break
            overtaking += 1
            assert holds_turns and overtaking < 500, "the turn never closes"
    assert other.result().text and late.result().text
    swapper.wait_for_log(r"(?s)b: loaded.*a: loaded")
    assert re.findall(r"(\w): loaded", swapper.log) == ["a", "b", "a"]


def waits_for_the_next_turn(swapper):
    return any("next turn" in request["waiting_for"] for request in swapper.status()["queue"])


def test_the_least_recently_used_makes_way(serve):
    swapper = serve({name: llama(vram="600MiB") for name in "abc"}, budget="1300MiB")
    for name in "aba":
        swapper.chat(name)
    assert swapper.states() == {"a": "ready", "b": "ready", "c": "stopped"}
    swapper.chat("c")
    assert swapper.states() == {"a": "ready", "b": "stopped", "c": "ready"}
    assert (
        swapper.status()["memory"]["host"].items()
        >= {"budget": 1300 << 20, "used": 1200 << 20}.items()
    )
    assert len(swapper.model_processes()) == 2


def test_a_model_that_can_never_fit_is_refused_without_an_eviction(serve):
    swapper = serve({"a": llama(vram="600MiB"), "big": llama(vram="2GiB")}, budget="1GiB")
    swapper.chat("a")
    refusal = swapper.post("big")
    assert refusal.status_code == 507
    assert "2.0 GiB" in refusal.json()["error"]["message"]
    assert "1.0 GiB" in refusal.json()["error"]["message"]
    assert swapper.states()["a"] == "ready"


def test_a_resident_model_stays(serve):
    swapper = serve({"keep": llama(resident=True), **TWO})
    for name in ("keep", "a", "b"):
        swapper.chat(name)
    assert swapper.states() == {"keep": "ready", "a": "stopped", "b": "ready"}


def test_models_on_one_fixed_port_never_run_together(serve, bare):
    port = free_port()

    def fixed(name, host):
        command = llama(name)["cmd"].replace("${PORT}", str(port))
        return {"cmd": command, "proxy": f"http://{host}:{port}", "vram": "100MiB"}

    swapper = serve(
        {"a": fixed("tiny-a", "localhost"), "b": fixed("tiny-b", "127.0.0.1")}, budget="9GiB"
    )
    swapper.chat("a")
    assert swapper.chat("b").text == bare("tiny-b").chat("b").text
    assert swapper.states() == {"a": "stopped", "b": "ready"}


def test_ttl_unloads_an_idle_model_and_never_a_busy_one(serve, gate):
    swapper = serve({"a": fake(ttl="50ms"), "clock": fake(ttl="200ms", resident=True)})
    with swapper.stream("a", gate=str(gate)) as stream:
        swapper.chat("clock")
        swapper.wait_for("clock", state="stopped")
        assert swapper.states()["a"] == "ready"
        gate.touch()
        assert stream.rest()[-1] == "[DONE]"
    swapper.wait_for("a", state="stopped")


def test_requests_for_one_slot_are_served_in_order(serve, threads, gate, tmp_path):
    record = tmp_path / "record"
    swapper = serve({"a": fake(f"--slots 1 --record {record}")})
    with swapper.stream("a", gate=str(gate), label=0) as stream:
        replies = []
        for number in range(1, 8):
            replies.append(threads.submit(swapper.chat, "a", label=number))
            swapper.wait_for("a", queued=number)
        assert swapper.status()["queue"][0]["waiting_for"] == "a free slot"
        gate.touch()
        stream.rest()
    for reply in replies:
        reply.result()
    assert re.findall(r"request (\S+)$", record.read_text(), re.M) == [*map(str, range(8))]


def test_a_client_that_leaves_the_queue_causes_no_load(serve, gate):
    swapper = serve({"a": fake(), "b": fake()})
    with swapper.stream("a", gate=str(gate)) as stream:
        with swapper.send_only("b"):
            swapper.wait_for("a", state="draining")
            assert swapper.status()["queue"][0]["waiting_for"] == '"a" to finish 1 reply'
        swapper.wait_for("a", state="ready")
        gate.touch()
        stream.rest()
    swapper.chat("a")
    assert swapper.loads() == 1


def test_a_client_that_leaves_in_mid_reply_frees_its_slot(serve):
    swapper = serve({"a": llama("tiny-a", "-np 1 -c 8192")})
    with swapper.stream("a", "A prompt that is worth keeping.", max_tokens=8000):
        pass
    assert swapper.chat("a", "A prompt that is worth keeping.").evaluated == 1
    swapper.wait_for_log("client_left")


def test_smollm2_answers_the_openai_sdk_and_keeps_its_cache_over_a_swap(serve):
    swapper = serve({"smol": llama("smollm2-135m"), "b": llama("tiny-b")})
    client = openai.OpenAI(base_url=f"{swapper.url}/v1", api_key="none", max_retries=0)
    ask = {"model": "smol", "temperature": 0, "max_tokens": 12}
    messages = [user("What is the capital of France?")]
    first = client.chat.completions.create(messages=messages, **ask)
    assert "Paris" in first.choices[0].message.content
    swapper.chat("b")
    messages += [first.choices[0].message, user("What is the capital of Italy?")]
    second = client.chat.completions.create(messages=messages, **ask)
    assert "Rome" in second.choices[0].message.content
    assert second.usage.prompt_tokens_details.cached_tokens >= first.usage.total_tokens - 1
