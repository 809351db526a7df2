"""The real OpenAI and Anthropic SDKs."""

import openai
import pytest

from tests.support.builds import response_events
from tests.support.servers import fake, llama, llama_command, user, wait_until

SCHEMA = {"type": "object", "properties": {"city": {"type": "string"}}}
READ_TIMEOUT = 1.5


def clients(swapper, **options):
    import anthropic  # which takes seconds, so a worker that runs no such test does without

    options = {"api_key": "a-key", "max_retries": 0, **options}
    return openai.OpenAI(base_url=f"{swapper.url}/v1", **options), anthropic.Anthropic(
        base_url=swapper.url, **options
    )


def streams(swapper, model, **options):
    """A function for each API, which streams a short reply and gives its text."""
    ours, theirs = clients(swapper, **options)
    ask = {"model": model, "messages": [user("Hi")], "max_tokens": 5}

    def chat():
        with ours.chat.completions.stream(**ask) as stream:
            return "".join(event.delta for event in stream if event.type == "content.delta")

    def responses():
        events = response_events(ours, model=model, input="Hi", max_output_tokens=5)
        return events[-1].response.output_text

    def messages():
        with theirs.messages.stream(**ask) as stream:
            return stream.get_final_text()

    return chat, responses, messages


def test_the_calls_that_clients_make(serve):
    import anthropic

    models = {"a": llama(flags="--temp 0"), "e": llama(flags="--embeddings --pooling mean")}
    swapper = serve(models, apiKeys=["a-key"], key="a-key")
    ours, theirs = clients(swapper)
    ask = {"model": "a", "messages": [user("Hi")], "max_tokens": 5}
    text = ours.chat.completions.create(**ask).choices[0].message.content
    assert len(text) == 5
    assert ours.responses.create(model="a", input="Hi", max_output_tokens=5).output_text == text
    assert theirs.messages.create(**ask).content[0].text == text
    assert [stream() for stream in streams(swapper, "a")] == [text] * 3

    tool = {"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}
    assert ours.chat.completions.create(**ask, tools=[tool]).usage.completion_tokens == 5
    tool = {"name": "weather", "input_schema": SCHEMA}
    assert theirs.messages.create(**ask, tools=[tool]).usage.output_tokens == 5
    assert theirs.messages.count_tokens(model="a", messages=[user("Hi")]).input_tokens == 22
    assert len(ours.embeddings.create(model="e", input=["a", "b"]).data[1].embedding) == 128
    assert [model.id for model in ours.models.list()] == ["a", "e"]
    for client, error in ((ours.chat.completions, openai), (theirs.messages, anthropic)):
        with pytest.raises(error.NotFoundError, match="Use one of: a, e"):
            client.create(**ask | {"model": "nope"})


def wait_past_the_read_timeout(swapper, model, threads, gate):
    """Start a stream of each API behind a reply that ends once they have waited that long."""
    with swapper.stream("blocker", gate=str(gate)) as blocker:
        waiting = [
            threads.submit(stream) for stream in streams(swapper, model, timeout=READ_TIMEOUT)
        ]
        swapper.wait_for(model, queued=3)
        wait_until(
            lambda: min(r["seconds"] for r in swapper.status()["queue"]) > 1.5 * READ_TIMEOUT
        )
        gate.touch()
        blocker.rest()
    return waiting


def test_a_wait_longer_than_the_read_timeout(serve, threads, gate):
    swapper = serve({"blocker": fake(), "a": llama(flags="--temp 0")}, keepAliveAfter="200ms")
    texts = [reply.result() for reply in wait_past_the_read_timeout(swapper, "a", threads, gate)]
    assert texts == [swapper.chat("a", "Hi", max_tokens=5).text] * 3


def test_a_failure_after_a_long_wait_is_raised_by_each_sdk(serve, threads, gate):
    import anthropic

    # A fault that only a start shows. One that is known sooner is refused without a wait.
    failing = fake(f"--fail-while {gate} --say 'error: out of luck'")
    swapper = serve({"blocker": fake(), "a": failing}, keepAliveAfter="200ms")
    for reply in wait_past_the_read_timeout(swapper, "a", threads, gate):
        with pytest.raises((openai.APIError, anthropic.APIError), match="out of luck"):
            reply.result()


def test_after_keep_alives_headers_come_in_a_comment_and_refusals_as_events(serve, gate):
    command = f"sh -c 'until [ -e {gate} ]; do sleep 0.01; done; exec {llama_command('tiny-a')}'"
    swapper = serve({"a": {"cmd": command}}, keepAliveAfter="50ms")
    body = swapper.body("a", stream=True)
    with (
        swapper.http.stream("POST", "/v1/chat/completions", json=body) as good,
        swapper.stream("a", "x" * 3000) as too_long,
    ):
        gate.touch()
        lines = list(good.iter_lines())
        assert (lines[0], ": x-swapper-model: a" in lines) == (": keep-alive", True)
        assert "exceeds the available context" in too_long.rest()[0]["error"]["message"]


def test_loading_state_is_shown_as_reasoning(serve, gate):
    swapper = serve({"a": fake(f"--load-gate {gate}")}, sendLoadingState=True)
    stream = clients(swapper)[0].chat.completions.create(model="a", messages=[], stream=True)
    assert next(stream).choices[0].delta.reasoning_content.startswith("Waiting for")
    gate.touch()
    assert "".join(chunk.choices[0].delta.content or "" for chunk in stream) == "xxx"
    with swapper.stream("a") as warm:
        assert "reasoning_content" not in str(warm.rest())
