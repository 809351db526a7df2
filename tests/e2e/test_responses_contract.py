"""The chat request that swapper foresees for a Responses request must give the server's prompt."""

import msgspec

from swapper.api.dialects.body import Body
from swapper.api.dialects.responses_as_chat import chat_request
from tests.e2e.test_messages_contract import TEMPLATE
from tests.support.agents import FUNCTION
from tests.support.servers import user


def parts(kind, *texts):
    return [{"type": kind, "text": text} for text in texts]


def call(name):
    return {"type": "function_call", "call_id": name, "name": "read", "arguments": '{"path": "a"}'}


REQUESTS = {
    "a text": {"input": "Hello"},
    "options": {
        "instructions": "Be brief.",
        "input": [{"role": "developer", "content": "Or not."}, user("Hello")],
        "reasoning": {"effort": "low"},
        "chat_template_kwargs": {"mood": "Glad."},
    },
    "a tool loop": {
        "tools": [{"type": "function", **FUNCTION}, {"type": "web_search"}],
        "input": [
            {"type": "message", "role": "user", "content": parts("input_text", "One.", "Two é.")},
            {"type": "reasoning", "summary": [], "content": parts("reasoning_text", "Hm.")},
            {"type": "message", "role": "assistant", "content": parts("output_text", "Looking.")},
            call("c1"),
            call("c2"),
            {"type": "function_call_output", "call_id": "c1", "output": "Rain."},
            {
                "type": "function_call_output",
                "call_id": "c2",
                "output": parts("input_text", "Sun."),
            },
            {"type": "message", "role": "assistant", "content": parts("output_text", "Both.")},
            user("Thanks."),
        ],
    },
}


def test_the_server_has_every_token_of_the_one_when_it_gets_the_other(bare, tmp_path):
    (tmp_path / "template").write_text(TEMPLATE)
    server = bare(flags=f"-np 1 --chat-template-file {tmp_path}/template")
    for name, request in REQUESTS.items():
        answered = server.http.post("/v1/responses", json=request | {"max_output_tokens": 1})
        tokens = answered.raise_for_status().json()["usage"]["input_tokens"]
        chat = chat_request(Body.parse(msgspec.json.encode(request)))
        foreseen = server.chat("a", **msgspec.json.decode(msgspec.json.encode(chat)))
        assert (name, foreseen.reused, foreseen.evaluated) == (name, tokens - 1, 1)
