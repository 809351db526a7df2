"""Where the routes under Ollama's own /v1 differ from OpenAI's, as llama-server has them."""

import re

from swapper.api.dialects import ollama_prompts
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.api.dialects.openai import Chat
from swapper.config.sections import PromptDefaults

# Inside a text the quotes would be escaped, so only the field itself can match.
_REASONING = re.compile(rb'"reasoning_content": ?("(?:[^"\\]++|\\.)*+")')


class _Chat(Chat):
    def shown(self, data: bytes) -> bytes:
        """Ollama's clients read the thinking in `reasoning`."""
        return _REASONING.sub(rb'\g<0>,"reasoning":\1', data)


class _Completions(Dialect):
    def with_defaults(self, body: Body, defaults: PromptDefaults) -> Body:
        """llama-server takes no `suffix`, so the model's template makes the prompt of it."""
        body = super().with_defaults(body, defaults)
        before = body.get("prompt")
        after = body.get("suffix")
        is_gap = isinstance(before, str) and isinstance(after, str) and after
        if not (is_gap and ollama_prompts.fills_gaps(defaults.template)):
            return body
        fields = {name: value for name, value in body.fields.items() if name != "suffix"}
        return Body(fields | ollama_prompts.for_gap(defaults.template, before, after))


DIALECTS = {
    dialect.paths[0]: dialect
    for dialect in (
        _Chat(("/v1/chat/completions",)),
        _Completions(("/v1/completions",), "completion"),
    )
}


def as_openai(body: Body) -> Body:
    """A chat request, with the thinking and its level under the names that llama-server reads."""
    changes = {}
    reasoning = body.get("reasoning")
    effort = (
        reasoning.get("effort") if isinstance(reasoning, dict) else body.get("reasoning_effort")
    )
    if effort:
        changes["reasoning_effort"] = effort
    if effort == "none" and "chat_template_kwargs" not in body.fields:
        changes["chat_template_kwargs"] = {"enable_thinking": False}
    if "assistant" in body.roles("messages"):
        messages = body.get("messages")
        for message in messages:
            if isinstance(message.get("reasoning"), str):
                message.setdefault("reasoning_content", message["reasoning"])
                changes["messages"] = messages
    return Body(body.fields | changes) if changes else body
