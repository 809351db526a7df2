"""/v1/messages must come out as a bare server's, also where swapper has to translate it."""

from tests.e2e.test_routes import comparable
from tests.support.builds import IS_OLD
from tests.support.servers import llama, user

# It prints every field, so that any difference in the prompt changes the greedy answer.
TEMPLATE = (
    "{% if reasoning_effort %}Effort: {{ reasoning_effort }}{% endif %}{{ mood or '' }}"
    "{% if tools %}<|im_start|>system\nTools: {{ tools | tojson }}<|im_end|>\n{% endif %}"
    "{% for m in messages %}<|im_start|>{{ m.role }}{{ m.tool_call_id or '' }}\n"
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}"
    "{{ m.content or '' }}"
    '{% for c in m.tool_calls or [] %}<tool_call>\n{"name": "{{ c.function.name }}", '
    '"arguments": {{ c.function.arguments | tojson }}}\n</tool_call>{% endfor %}<|im_end|>\n'
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
TOOL = {
    "name": "weather",
    "description": "Today's",
    "input_schema": {"type": "object", "properties": {"city": {"type": "string"}}},
}


def text(words):
    return {"type": "text", "text": words}


REQUESTS = {
    "system blocks": {
        "system": [text("x-anthropic-billing-header: v=2; cch=a5145;"), text("Be brief.")],
        "messages": [
            user([text("One."), text("Two é.") | {"cache_control": {"type": "ephemeral"}}])
        ],
    },
    "a tool loop": {
        "tools": [TOOL],
        "messages": [
            user("Weather?"),
            {
                "role": "assistant",
                "content": [
                    {"type": "thinking", "thinking": "Hm.", "signature": ""},
                    text("Looking."),
                    {"type": "tool_use", "id": "t1", "name": "weather", "input": {"city": "Oslo"}},
                ],
            },
            user(
                [
                    {"type": "tool_result", "tool_use_id": "t1", "content": [text("Cold")]},
                    text("So?"),
                ]
            ),
        ],
    },
    "a prefilled reply": {"messages": [user("Hi"), {"role": "assistant", "content": "Well,"}]},
    "effort": {"output_config": {"effort": "high"}},
    "thinking": {"thinking": {"type": "enabled", "budget_tokens": 4}},
    "template arguments": {"chat_template_kwargs": {"mood": "calm"}},
    "sampling": {"temperature": 1, "top_k": 1, "top_p": 0.5, "metadata": {"user_id": "u"}},
    "stop sequences": {"stop_sequences": [chr(code) for code in range(33, 80)]},
    "a deferred tool": {"tools": [TOOL, TOOL | {"name": "rain", "defer_loading": True}]},
    "no tool": {"tools": [TOOL], "tool_choice": {"type": "auto"}},
    "extra_params": {} if IS_OLD else {"extra_params": {"logit_bias": [[300, 100]], "id_slot": 1}},
}


def test_the_prompt_and_the_reply_are_the_servers_own(serve, bare, tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    flags = f"--chat-template-file {tmp_path / 'template'} --no-cache-prompt"  # or ties may differ
    servers = serve({"a": llama(flags=flags)}), bare(flags=f"{flags} --alias a")

    def outcome(reply):
        fields = comparable(reply.raise_for_status().json())
        return fields | {"stop_sequence": None} if IS_OLD else fields

    for name, fields in REQUESTS.items():
        body = {
            "model": "a",
            "max_tokens": 12,
            "temperature": 0,
            "messages": [user(name)],
            **fields,
        }
        ours, theirs = (server.http.post("/v1/messages", json=body) for server in servers)
        assert "x-swapper-slot" in ours.headers
        assert outcome(ours) == outcome(theirs), name


def test_the_anthropic_sdk_reads_a_streamed_tool_call(serve, bare, tmp_path):
    import anthropic  # which takes seconds, so a worker that runs no such test does without

    (tmp_path / "template").write_text(TEMPLATE)
    flags = f"--chat-template-file {tmp_path / 'template'} --temp 0"
    example = [
        user("Weather in Rome?"),
        {
            "role": "assistant",
            "content": [
                {"type": "tool_use", "id": "t", "name": "weather", "input": {"city": "Rome"}}
            ],
        },
        user("Weather in Oslo?"),
    ]
    messages = []
    for server in (serve({"a": llama("smollm2-135m", flags)}), bare("smollm2-135m", flags)):
        client = anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0)
        ask = {"model": "a", "max_tokens": 60, "tools": [TOOL], "tool_choice": {"type": "any"}}
        with client.messages.stream(messages=example, **ask) as stream:
            messages.append(stream.get_final_message())
    ours, theirs = ([(b.type, b.name, b.input) for b in m.content] for m in messages)
    assert ours == theirs == [("tool_use", "weather", {"city": "Oslo"})]
    assert messages[0].stop_reason == messages[1].stop_reason
    assert messages[0].usage == messages[1].usage
