"""The shapes of the requests that coding agents send. tests/clients has the agents themselves."""

import json

import pytest

from tests.support.builds import IS_OLD
from tests.support.servers import assistant, fake, llama, stream_events, system, user
from tests.support.texts import prose

_MESSAGE = (
    "<|im_start|>{{ m.role }}\n{{ m.content or '' }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n'
)
_RULES = {
    "takes any order": _MESSAGE,
    "one system message": "{% if m.role == 'system' and not loop.first %}"
    "{{ raise_exception('Only the first may be a system message.') }}{% endif %}" + _MESSAGE,
    "drops later system messages": "{% if m.role != 'system' or loop.first %}"
    + _MESSAGE
    + "{% endif %}",
    "roles alternate": "{% if not loop.first and (m.role in ('system', loop.previtem.role)"
    " or (m.role == 'user' and loop.previtem.role == 'tool')) %}"
    "{{ raise_exception('Roles must alternate.') }}{% endif %}" + _MESSAGE,
}
RULES, SANDBOX, PLACE, NEWS = (prose(name, 200) for name in ("rules", "sandbox", "place", "news"))
SCHEMA = {"type": "object", "properties": {"cmd": {"type": "string"}}}


def with_template(tmp_path, kind):
    (path := tmp_path / "template").write_text(
        "{% if tools %}Tools: {{ tools | tojson }}{% endif %}{% for m in messages %}"
        + _RULES[kind]
        + "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
    )
    return f"--chat-template-file {path} --temp 0 -c 4096"


def item(role, *texts):
    content = [{"type": "input_text", "text": text} for text in texts]
    return {"type": "message", "role": role, "content": content}


def codex(*, has_instructions=True):
    first = [item("developer", SANDBOX, "More."), item("user", PLACE), item("user", "Look.")]
    later = [
        {"type": "function_call", "call_id": "c", "name": "run", "arguments": '{"cmd": "ls"}'},
        {"type": "function_call_output", "call_id": "c", "output": "note.txt"},
        item("developer", NEWS),
    ]
    tools = [{"type": "function", "name": "run", "parameters": SCHEMA}, {"type": "web_search"}]
    fields = {"tools": tools, "tool_choice": "auto", "max_output_tokens": 4, "store": False}
    if has_instructions:
        fields["instructions"] = RULES
    else:
        first.insert(0, item("developer", RULES))
    return "/v1/responses", fields, "input", first, later


def claude_code():
    def blocks(*texts):
        return [{"type": "text", "text": text} for text in texts]

    first = [user(blocks(PLACE, "Look.")), system(blocks(SANDBOX))]
    later = [
        assistant([{"type": "tool_use", "id": "c", "name": "run", "input": {"cmd": "ls"}}]),
        user([{"type": "tool_result", "tool_use_id": "c", "content": "note.txt"}]),
        system(blocks(NEWS)),
    ]
    tools = [{"name": "run", "input_schema": SCHEMA}]
    fields = {"system": blocks("You help.", RULES), "tools": tools, "max_tokens": 4}
    return "/v1/messages", fields, "messages", first, later


def opencode():
    first = [system(RULES), system(SANDBOX), user(PLACE), user("Look.")]
    call = {"id": "c", "type": "function", "function": {"name": "run", "arguments": "{}"}}
    result = {"role": "tool", "tool_call_id": "c", "content": "note.txt"}
    later = [
        assistant("") | {"tool_calls": [call]},
        result,
        system(NEWS),
        user("Stop."),
        assistant("Yes."),
        system("Mind."),
        user("Go on."),
    ]
    tools = [{"type": "function", "function": {"name": "run", "parameters": SCHEMA}}]
    return "/v1/chat/completions", {"tools": tools, "max_tokens": 4}, "messages", first, later


SHAPES = [codex(), codex(has_instructions=False), claude_code(), opencode()]


@pytest.mark.parametrize("kind", _RULES)
def test_an_agents_turns_work_on_any_template_and_keep_their_cache(serve, tmp_path, kind):
    swapper = serve({"a": llama(flags=with_template(tmp_path, kind)), "other": fake()})

    def turn(path, body):
        reply = swapper.http.post(path, json={"model": "a", "stream": True, **body})
        assert (reply.status_code, '"error"' in reply.text) == (200, False), reply.text
        request = swapper.last_request()
        assert request["error"] is None
        return request["tokens_reused"], request["tokens_reused"] + request["tokens_evaluated"]

    lengths = [turn(path, fields | {name: first})[1] for path, fields, name, first, _ in SHAPES]
    assert all(length > len(RULES + SANDBOX + PLACE) for length in lengths)
    swapper.chat("other")
    for (path, fields, name, first, later), length in zip(SHAPES, lengths, strict=True):
        reused, whole = turn(path, fields | {name: first + later})
        assert (reused >= length, whole > length + len(NEWS)) == (True, True), path


def test_messages_are_joined_only_where_the_template_needs_it(serve, bare, tmp_path):
    body = {"model": "a", "messages": [system("A"), system("B"), user("C"), user("D"), system("E")]}
    flags = with_template(tmp_path, "takes any order")
    ours, theirs = (
        server.http.post("/apply-template", json=body).json()
        for server in (serve({"a": llama(flags=flags)}), bare(flags=flags))
    )
    assert ours == theirs
    strict = serve({"a": llama(flags=with_template(tmp_path, "one system message"))})
    assert strict.http.post("/apply-template", json=body).json()["prompt"] == (
        "<|im_start|>system\nA\n\nB<|im_end|>\n<|im_start|>user\nC<|im_end|>\n"
        "<|im_start|>user\nD\n\nE<|im_end|>\n<|im_start|>assistant\n"
    )
    path, fields, name, first, _ = claude_code()
    counted = strict.http.post(f"{path}/count_tokens", json={"model": "a", name: first, **fields})
    assert counted.json()["input_tokens"] > len(RULES + SANDBOX + PLACE)


def test_a_side_request_is_answered_by_the_model_that_is_loaded(serve):
    models = {
        "big": llama(),
        "small": llama("tiny-b", "-c 4096"),
        "embedder": llama(flags="--embeddings", resident=True),
        "speech": fake(resident=True),
    }
    swapper = serve(models, budget="9GiB", groups={"chat": {"members": ["big", "small"]}})

    def served(name, text="A title?"):
        reply = swapper.chat(name, text)
        assert reply.json["model"] == reply.headers["x-swapper-model"]
        return reply.json["model"]

    for name in ("embedder", "speech"):
        swapper.http.post(f"/api/models/load/{name}").raise_for_status()
    assert served("warm:small") == "small"
    swapper.chat("big")
    loads = swapper.loads()
    assert [served("warm:small"), served("warm"), swapper.loads()] == ["big", "big", loads]
    assert swapper.http.get("/v1/models/warm:small").json()["id"] == "big"
    assert swapper.post("warm:small", "x" * 7000).headers["x-swapper-model"] == "small"
    assert swapper.post("warm:big", "x" * 7000).headers["x-swapper-model"] == "small"
    swapper.unload()
    assert served("warm") == "big"
    assert 'no model "smal"' in swapper.post("warm:smal").json()["error"]["message"]


def test_a_model_of_that_name_keeps_it(serve):
    swapper = serve({"warm": fake(), "a": fake(aliases=["*"])}, defaultModel="warm:a")
    swapper.chat("a")
    served = [swapper.chat(name).headers["x-swapper-model"] for name in ("warm", None)]
    assert served == ["warm", "warm"]


CONTEXTS = {
    "-c 1000": 1024,
    "-c 4096 -np 2": 2048,
    "-c 0": 8192,
    "-c 20000": 8192,
    "-c 16384 --override-kv llama.context_length=int:65536": 16384,
    "-c 16384 --rope-scaling yarn --rope-scale 3 --yarn-orig-ctx 4096": 8192 if IS_OLD else 12288,
}


def test_the_listed_context_is_the_servers_own_before_it_is_loaded(serve):
    models = {str(number): llama(flags=flags) for number, flags in enumerate(CONTEXTS)}
    models["vllm"] = fake("--max-model-len 777")
    swapper = serve(models, selectors={"s": {"strategy": "warm", "targets": ["1", "0"]}})

    def listed():
        entries = swapper.http.get("/v1/models").json()["data"]
        assert all(e["context_length"] == e["max_model_len"] == e["meta"]["n_ctx"] for e in entries)
        return [entry["context_length"] for entry in entries]

    assert (listed(), swapper.loads()) == ([*CONTEXTS.values(), 1024, 777], 0)
    for number, context in enumerate(CONTEXTS.values()):
        swapper.chat(str(number))
        props = swapper.http.get(f"/props?model={number}").json()
        assert props["default_generation_settings"]["n_ctx"] == context
    swapper.http.post("/api/models/load/0", json={"context": 512}).raise_for_status()
    assert listed()[0] == 512


TOO_LONG = {
    "/v1/chat/completions": {"messages": [user("x" * 3000)]},
    "/v1/responses": {"input": "x" * 3000},
    "/v1/messages": {"messages": [user("x" * 3000)]},
}


def test_a_prompt_that_is_too_long_says_so_after_keep_alives_too(serve, gate):
    swapper = serve({"blocker": fake(), "a": llama()}, keepAliveAfter="20ms")
    with swapper.stream("blocker", gate=str(gate)) as blocker:
        bodies = ((path, {"model": "a", "stream": True, **f}) for path, f in TOO_LONG.items())
        requests = (swapper.http.build_request("POST", path, json=body) for path, body in bodies)
        replies = [swapper.http.send(request, stream=True) for request in requests]
        body, agent = swapper.body("a", "x" * 3000, stream=True), {"user-agent": "opencode/1.19.5"}
        request = swapper.http.build_request("POST", "/chat/completions", json=body, headers=agent)
        replies.append(swapper.http.send(request, stream=True))
        gate.touch()
        blocker.rest()
    chat, responses, messages, opencode = (
        stream_events(reply.iter_lines())[-1] for reply in replies
    )
    for error in (chat["error"], responses["response"]["error"], messages["error"]):
        assert (error["type"], error["n_ctx"]) == ("exceed_context_size_error", 2048)
        assert error["n_prompt_tokens"] > 3000
    assert (responses["type"], messages["type"]) == ("response.failed", "error")
    assert responses["response"]["error"]["code"] == "context_length_exceeded"
    assert json.loads(opencode["error"]["message"])["error"]["code"] == "context_length_exceeded"


def test_a_replys_model_can_be_asked_for(serve):
    models = {
        'é"': llama(aliases=["gpt-*"]),
        "own": llama(flags="--alias private"),
        "both": llama(flags="--alias known", aliases=["known"]),
        "e": llama(flags="--embeddings --pooling mean", useModelName="inner"),
    }
    swapper, names = serve(models), ['é"', "gpt-5", "own", "both"]
    assert [swapper.chat(name).json["model"] for name in names] == [*names[:3], "known"]
    with swapper.stream('é"') as stream:
        assert {event["model"] for event in stream.rest()[:-1]} == {'é"'}
    embedding = swapper.http.post("/v1/embeddings", json={"model": "e", "input": "Hi"})
    assert embedding.json()["model"] == "e"
