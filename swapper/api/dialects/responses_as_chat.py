"""The chat request that llama-server makes of a Responses request, as far as its prompt goes.

A contract test holds it to the server. It is never sent for a client, so a mistake costs only time.
"""

from typing import Any

from swapper.api.dialects.base import Json
from swapper.api.dialects.body import Body

_PASSED_ON = ("chat_template_kwargs", "tool_choice", "parallel_tool_calls", "reasoning_effort")


def chat_request(body: Body) -> Json:
    """For a request that the server has answered, with its `extra_params` merged in."""
    given = body.get("input")
    items = [{"role": "user", "content": given}] if isinstance(given, str) else given
    messages: list[Json] = []
    if "instructions" in body.fields:
        messages.append({"role": "system", "content": body.get("instructions") or ""})
    for item in items:
        _add(messages, item)

    chat = {name: body.fields[name] for name in _PASSED_ON if name in body.fields}
    chat["messages"] = messages
    functions = [tool for tool in body.get("tools") or () if tool.get("type") == "function"]
    if functions:
        chat["tools"] = [_tool(function) for function in functions]
    reasoning = body.get("reasoning")
    if isinstance(reasoning, dict) and "effort" in reasoning:
        chat["reasoning_effort"] = reasoning["effort"]
    return chat


def _add(messages: list[Json], item: Json) -> None:
    kind = item.get("type")
    if kind == "function_call_output":
        output = item["output"]
        content = output if isinstance(output, str) else _parts(output)
        messages.append({"role": "tool", "content": content, "tool_call_id": item["call_id"]})
    elif kind == "function_call":
        function = {"name": item["name"], "arguments": item["arguments"]}
        call = {"type": "function", "id": item["call_id"], "function": function}
        _reply(messages).setdefault("tool_calls", []).append(call)
    elif kind == "reasoning":
        _reply(messages)["reasoning_content"] = item["content"][0]["text"]
    elif item.get("role") == "assistant":
        _reply(messages)["content"] += _parts(item.get("content"))
    else:
        messages.append({"role": item.get("role"), "content": _parts(item.get("content"))})


def _reply(messages: list[Json]) -> Json:
    """The assistant's message that the next item belongs to."""
    if not messages or messages[-1]["role"] != "assistant":
        messages.append({"role": "assistant", "content": []})
    return messages[-1]


def _parts(content: Any) -> list[Json]:
    if isinstance(content, str):
        return [{"type": "text", "text": content}]
    return [{"type": "text", "text": part.get("text", "")} for part in content or ()]


def _tool(function: Json) -> Json:
    described = {name: value for name, value in function.items() if name != "type"}
    described.setdefault("strict", True)
    return {"type": "function", "function": described}
