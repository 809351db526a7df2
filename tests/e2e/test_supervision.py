"""Failed starts, crashes, shutdown and orphans."""

import signal

import httpx
import openai
import pytest

from tests.support.servers import (
    ROOT,
    fake,
    is_running,
    llama,
    llama_command,
    system,
    user,
    wait_until,
)
from tests.support.texts import prose

BAD_STARTS = {
    "missing program": ("no-such-llama-server --port ${PORT}", "was not found. Install it with"),
    "not executable": (f"{ROOT}/README.md ${{PORT}}", "not executable"),
    "unknown flag": (llama_command("tiny-a", "--frobnicate"), "invalid argument: --frobnicate"),
    "clean exit": ("true ${PORT}", "exited with code 0 while loading"),
}


@pytest.mark.parametrize(("command", "cause"), BAD_STARTS.values(), ids=BAD_STARTS)
def test_a_failed_start_answers_with_its_cause(serve, command, cause):
    swapper = serve({"bad": {"cmd": command}, "good": llama()})
    refusal = swapper.post("bad")
    assert (refusal.status_code, refusal.json()["error"]["code"]) == (502, "model_failed")
    assert cause in refusal.json()["error"]["message"]
    assert swapper.states()["bad"] == "failed"
    swapper.chat("good")


def test_a_missing_model_file_is_named(serve):
    swapper = serve({"a": llama("no-such-model")})
    # llama-server sometimes exits before it has written the end of its log.
    messages = (swapper.post("a").json()["error"]["message"] for _ in range(100))
    assert any("no-such-model.gguf" in message for message in messages)


def test_a_crash_in_mid_stream_is_an_error_and_the_next_request_works(serve):
    swapper = serve({"a": llama("tiny-a", "-c 8192")})
    client = openai.OpenAI(base_url=f"{swapper.url}/v1", api_key="none", max_retries=0)
    stream = client.chat.completions.create(model="a", messages=[user("Hi")], stream=True)
    next(stream)
    swapper.model_processes()[0].kill()
    with pytest.raises(openai.APIError, match="killed by signal 9"):
        list(stream)
    assert swapper.chat("a").text


@pytest.mark.parametrize("fault", ["die in mid-event", "end early"])
def test_a_short_stream_ends_in_an_error_event(serve, fault):
    with serve({"a": fake()}).stream("a", fault=fault) as stream:
        events = stream.rest()
    assert events[-1]["error"]["code"] == "model_failed"
    assert "[DONE]" not in events


def test_half_a_body_breaks_the_connection(serve):
    with pytest.raises(httpx.RemoteProtocolError):
        serve({"a": fake()}).post("a", fault="half a body")


def test_requests_that_wait_for_a_slot_survive_a_crash(serve, threads, gate):
    swapper = serve({"a": fake("--slots 1")})
    with swapper.stream("a", gate=str(gate)) as stream:
        waiting = threads.submit(swapper.chat, "a")
        swapper.wait_for("a", queued=1)
        swapper.model_processes()[0].kill()
        assert "error" in stream.rest()[-1]
    assert waiting.result().text


def test_the_next_model_starts_only_after_a_stubborn_one_is_killed(serve):
    swapper = serve({"a": fake("--ignore-sigterm", unloadTimeout="200ms"), "b": fake()})
    swapper.chat("a")
    (stubborn,) = swapper.model_processes()
    swapper.chat("b")
    assert not is_running(stubborn)


def test_sigterm_drains_saves_and_exits_0(serve, threads):
    swapper = serve({"a": llama("tiny-a", "-c 4096"), "b": llama("tiny-b")})
    messages = [system(prose(1, 500)), user("Go on.")]
    with swapper.stream("a", messages, max_tokens=2500) as stream:
        waiting = threads.submit(swapper.post, "b")
        swapper.wait_for("b", queued=1)
        children = swapper.descendants()
        assert children
        swapper.process.send_signal(signal.SIGTERM)
        assert waiting.result().json()["error"]["code"] == "shutting_down"
        assert stream.rest()[-2]["timings"]["predicted_n"] == 2500
    assert swapper.process.wait() == 0
    assert not any(map(is_running, children))
    swapper.start()
    assert swapper.chat("a", messages).evaluated == 1


def test_sigterm_lets_a_peers_reply_finish(serve, bare, gate):
    peers = {"far": {"proxy": bare(command=fake()["cmd"]).url, "models": ["x"]}}
    swapper = serve({"a": fake()}, peers=peers)
    swapper.chat("a")
    (server,) = swapper.model_processes()
    with swapper.stream("x", gate=str(gate)) as stream:
        swapper.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not is_running(server))
        assert swapper.post("a").json()["error"]["code"] == "shutting_down"
        gate.touch()
        assert stream.rest()[-1] == "[DONE]"
    assert swapper.process.wait() == 0


def test_shutdown_timeout_ends_a_stream_with_an_error(serve, gate):
    swapper = serve({"a": fake()}, shutdownTimeout="100ms")
    with swapper.stream("a", gate=str(gate)) as stream:
        assert swapper.stop() == 0
        assert stream.rest()[-1]["error"]["code"] == "shutting_down"


def test_no_orphan_after_sigkill(serve):
    wrapped = {"cmd": f"sh -c '{llama_command('tiny-b')}; echo done'", "resident": True}
    swapper = serve({"a": llama(), "wrapped": wrapped})
    swapper.chat("a")
    swapper.chat("wrapped")
    children = swapper.descendants()
    assert len(children) == 4  # the watchdog, two servers and a shell
    swapper.stop(signal.SIGKILL)
    wait_until(lambda: not any(map(is_running, children)))


def test_no_orphan_even_if_the_watchdog_was_killed_first(serve):
    swapper = serve({"a": llama()})
    (first_watchdog,) = swapper.descendants()
    swapper.chat("a")
    (server,) = swapper.model_processes()
    first_watchdog.kill()
    wait_until(lambda: set(swapper.descendants()) - {first_watchdog, server}, "another watchdog")
    swapper.status()  # it answers only once it has told the new one of the server
    swapper.stop(signal.SIGKILL)
    wait_until(lambda: not is_running(server))
