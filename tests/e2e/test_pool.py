"""Requests with a blanket max_tokens, in a KV pool that they share."""

import json

import openai
import pytest

from tests.support.builds import response_events
from tests.support.servers import fake, follows_steps, llama, streamed_text, user, wait_until
from tests.support.texts import prose

LENGTH = 2100  # two such replies overflow 4,096 tokens, and half as much is reserved for each
THINKS = (
    "{% for m in messages %}[{{ m.role }}]"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content }}\n{% endfor %}{% if add_generation_prompt %}[assistant]<think>{% endif %}"
)


def test_a_turn_does_not_wait_behind_a_title(serve):
    flags = "-c 65536 --override-kv llama.context_length=int:65536"
    swapper, blanket = serve({"a": llama(flags=flags)}), {"max_tokens": 32000}
    with (
        swapper.stream("a", prose("title", 600), **blanket),
        swapper.stream("a", prose("turn", 3000), **blanket),
    ):
        assert swapper.model("a")["in_flight"] == 2


def chat(url, prompt):
    ask = {"model": "a", "messages": [user(prompt)], "max_tokens": LENGTH}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    events = [
        *client.chat.completions.create(**ask, stream=True, stream_options={"include_usage": True})
    ]
    deltas = [event.choices[0].delta for event in events if event.choices]
    assert len({event.id for event in events}) == 1
    text = "".join(d.content or getattr(d, "reasoning_content", "") for d in deltas)
    return text, events[-1].usage.completion_tokens


def responses(url, prompt):
    ask = {"model": "a", "input": prompt, "max_output_tokens": LENGTH}
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    events = response_events(client, **ask)
    kinds, whole = [event.type for event in events], events[-1].response
    assert kinds.count("response.created") == kinds.count("response.output_item.added") == 1
    deltas = [event for event in events if event.type.endswith("text.delta")]
    assert ({d.item_id for d in deltas}, whole.id) == ({whole.output[0].id}, events[0].response.id)
    assert "".join(event.delta for event in deltas) == whole.output[0].content[0].text
    return whole.output[0].content[0].text, whole.usage.output_tokens


def messages(url, prompt):
    import anthropic  # which takes seconds, so a worker that runs no such test does without

    client = anthropic.Anthropic(base_url=url, api_key="none", max_retries=0)
    with client.messages.stream(model="a", messages=[user(prompt)], max_tokens=LENGTH) as stream:
        (block,) = (whole := stream.get_final_message()).content
    return getattr(block, block.type), whole.usage.output_tokens


def completion(url, prompt):
    client = openai.OpenAI(base_url=f"{url}/v1", api_key="none", max_retries=0)
    ask = {"model": "a", "prompt": f"[user]{prompt}\n[assistant]", "max_tokens": LENGTH}
    events = [*client.completions.create(**ask, stream=True)]
    return "".join(event.choices[0].text for event in events), events[-1].usage.completion_tokens


@pytest.mark.parametrize(
    ("clients", "thinks"),
    [((chat, responses, messages), True), ((completion, responses, messages), False)],
    ids=["reasoning", "text"],
)
def test_replies_that_overflow_the_pool_go_on(serve, bare, threads, gate, clients, thinks):
    (template := gate.with_name("template")).write_text(THINKS)
    flags = "-c 4096 --temp 0" + f" --chat-template-file {template}" * thinks
    swapper = serve({"a": llama(flags=flags), "blocker": fake()}, keepAliveAfter="100ms")
    reference = bare(flags=flags)
    prompts = [prose(number, 100) for number in range(3)]
    with swapper.stream("blocker", gate=str(gate)) as blocker:  # so that they start together
        asking = zip(clients, prompts, strict=True)
        replies = [threads.submit(ask, swapper.url, prompt) for ask, prompt in asking]
        swapper.wait_for("a", queued=3)
        gate.touch()
        blocker.rest()
    for prompt, (text, tokens) in zip(prompts, (reply.result() for reply in replies), strict=True):
        assert (len(text), tokens) == (LENGTH, LENGTH)
        # The end is right only if the server had exactly the text that the client got.
        start = f"[user]{prompt}\n[assistant]{'<think>' * thinks}{text[:-30]}"
        body = {"prompt": start, "n_predict": 30, "n_probs": 4}
        steps = reference.http.post("/completion", json=body).json()["completion_probabilities"]
        assert follows_steps(text[-30:], steps)
    assert swapper.log.count("overflowed its shared KV pool") == 3
    wait_until(lambda: swapper.status()["totals"]["requests"] == 4)
    assert swapper.status()["totals"]["errors"] == 0
    assert swapper.last_request()["tokens_generated"] == LENGTH


def test_a_tool_call_is_held_back_and_a_pause_does_not_cut_what_goes_on(
    serve, gate, tmp_path, threads
):
    swapper = serve({"a": fake("--slots 2")}, keepAliveAfter="20ms")
    mark, call_gate = tmp_path / "mark", tmp_path / "call gate"
    fault = {"fault": "overflow in a call", "mark": str(mark), "call_gate": str(call_gate)}
    with (
        swapper.stream("a", "One", gate=str(gate), max_tokens=None, tokens=2) as other,
        swapper.stream("a", "Two", max_tokens=None, tokens=2, **fault) as calling,
    ):
        wait_until(mark.exists)
        call_gate.touch()
        swapper.wait_for("a", queued=1)
        threads.submit(swapper.http.post, "/api/pause")
        wait_until(lambda: swapper.status()["paused"])
        gate.touch()
        other.rest()
        events = calling.rest()
    assert ("half" not in str(events), "error" not in str(events), events[-1]) == (
        True,
        True,
        "[DONE]",
    )


def test_half_a_tool_call_is_not_continued(serve, tmp_path):
    swapper = serve({"a": fake("--slots 2")})
    mark, call_gate = tmp_path / "mark", tmp_path / "call gate"
    fault = {"fault": "overflow in a call", "mark": str(mark), "call_gate": str(call_gate)}
    with swapper.http.stream(
        "POST", "/v1/chat/completions", json=swapper.body("a", stream=True, **fault)
    ) as reply:
        lines = reply.iter_lines()
        assert any("half" in line for line in lines)
        call_gate.touch()
        rest = "".join(lines)
    assert ("Context size has been exceeded" in rest, "[DONE]" in rest) == (True, False)


def test_choices_that_overflow_the_pool_end_in_an_error_and_are_not_mixed(serve):
    swapper = serve({"a": llama(flags="-c 1024")})
    with swapper.stream("a", n=2, max_tokens=560) as reply:
        events = reply.rest()
    assert "Context size has been exceeded" in events[-1]["error"]["message"]
    assert "goes on alone" not in swapper.log


def test_streams_that_cannot_be_continued_never_cut_each_other(serve, threads, gate):
    swapper = serve({"a": llama(flags="-c 1024"), "blocker": fake()})
    schema = {"type": "string", "minLength": 700, "maxLength": 700}

    def ask(prompt):
        with swapper.stream("a", prompt, max_tokens=None, json_schema=schema) as reply:
            return reply.rest()

    with swapper.stream("blocker", gate=str(gate)) as blocker:  # so that they start together
        replies = [threads.submit(ask, prompt) for prompt in ("One", "Two")]
        swapper.wait_for("a", queued=2)
        gate.touch()
        blocker.rest()
    for events in (reply.result() for reply in replies):
        assert events[-1] == "[DONE]"
        assert len(json.loads(streamed_text(events))) == 700
