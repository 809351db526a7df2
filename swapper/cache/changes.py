"""What a client has changed between a cached conversation and its next prompt. Pure.

A cause is logged, so it never holds any of the prompt, not even a tool's name or a role.
"""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import msgspec

from swapper.cache.prompts import ASSISTANT, CALL, MEDIA, shared_length
from swapper.cache.transcripts import Message, Transcript, readable
from swapper.telemetry.status import Difference

SHOWN_BEFORE = 60  # bytes of a difference, up to its place
SHOWN_AFTER = 140
SUMMARY_SAMPLE = 64  # bytes of a reply by which it is known again as a summary
FEWEST_COMPACTED = 3  # messages


@dataclass(frozen=True)
class Change:
    cause: str
    part: Message  # of the prompt; or of the cache, for tool definitions that were dropped
    cached_at: int  # its place in the cache's text
    prompt_at: int
    is_of_reasoning: bool = False  # which the chat template may not show anyway


def changes(cached: Transcript, prompt: Transcript) -> Iterator[Change]:
    """The changes in order. It ends with the first that is not only of a message's reasoning."""
    tools = _change_of_tools(cached, prompt)
    found = _changes_of_messages(cached, prompt)
    if tools is None:
        yield from found
        return
    first = next(found, None)
    if first and first.part.number == 1 and first.cached_at < tools.cached_at:
        cause = f"{first.cause}, and {tools.cause}"
        yield Change(cause, first.part, first.cached_at, first.prompt_at)
    else:
        yield tools


def difference_of(change: Change, cached: bytes, prompt: bytes) -> Difference:
    """Both texts around a change. They start alike, within the message that holds it."""
    lead = max(0, min(SHOWN_BEFORE, change.prompt_at - change.part.start))
    return Difference(
        message=change.part.number,
        role=change.part.role,
        before=_stretch(cached, change.cached_at, lead),
        after=_stretch(prompt, change.prompt_at, lead),
    )


def _stretch(text: bytes, at: int, lead: int) -> str:
    text = text.removesuffix(ASSISTANT)
    shown = readable(text[max(0, at - lead) : at + SHOWN_AFTER])
    return shown[: SHOWN_BEFORE + SHOWN_AFTER]  # the words for its marks are longer than those


def likeness(cached: Transcript, prompt: Transcript) -> int:
    """The bytes of a prompt that a cache holds too, wherever they stand in it."""
    held = {part.identity for part in cached.parts}
    alike = sum(len(part.content) for part in prompt.parts if part.identity in held)
    for old, new in zip(cached.messages, prompt.messages, strict=False):
        if new.identity not in held:
            if _holds_summary(new, cached):
                return alike + len(new.content)
            return alike + _shared_ends(old.content, new.content)
    return alike


def _shared_ends(old: bytes, new: bytes) -> int:
    start = shared_length(old, new)
    return start + shared_length(old[start:][::-1], new[start:][::-1])


# Tool definitions


def _change_of_tools(cached: Transcript, prompt: Transcript) -> Change | None:
    old = cached.tools
    new = prompt.tools
    if old and new and old.content != new.content:
        alike = shared_length(old.content, new.content)
        cause = _how_tools_changed(old.content, new.content)
        return Change(cause, new, old.start + alike, new.start + alike)
    if old and not new:
        at = _head_of(old)
        return Change("the tool definitions were dropped", old, at, at)
    if new and not old:
        at = _head_of(new)
        return Change("tool definitions were added", new, at, at)
    return None


def _how_tools_changed(old_json: bytes, new_json: bytes) -> str:
    old = _decoded(old_json)
    new = _decoded(new_json)
    if not (isinstance(old, list) and isinstance(new, list)):
        return "the tool definitions changed"
    old_names = [_name_of(tool) for tool in old]
    new_names = [_name_of(tool) for tool in new]
    added = len(set(new_names) - set(old_names))
    removed = len(set(old_names) - set(new_names))
    if added and removed:
        return f"{_tools_were(added)} added and {removed} removed"
    if added:
        return f"{_tools_were(added)} added"
    if removed:
        return f"{_tools_were(removed)} removed"
    if old_names != new_names:
        return "the tools were reordered"
    if old == new:
        return "the fields of a tool's definition were reordered"
    return "a tool's definition changed"


def _tools_were(count: int) -> str:
    return "1 tool was" if count == 1 else f"{count} tools were"


def _name_of(tool: Any) -> str:
    """The chat API has it under `function`, and a provider's own tool may have only a type."""
    if isinstance(tool, dict) and isinstance(tool.get("function"), dict):
        tool = tool["function"]
    return str(tool.get("name") or tool.get("type")) if isinstance(tool, dict) else ""


def _decoded(text: bytes) -> Any:
    """The JSON's value, or the text itself if it is no JSON."""
    try:
        return msgspec.json.decode(text)
    except (ValueError, RecursionError):
        return text


# Messages


def _changes_of_messages(cached: Transcript, prompt: Transcript) -> Iterator[Change]:
    for index, (old, new) in enumerate(zip(cached.said, prompt.said, strict=False)):
        if old.role != new.role:
            cause = _how_history_changed(cached, prompt, index)
            yield Change(cause, new, _head_of(old), _head_of(new))
            return
        if old.content == new.content:
            continue
        alike = shared_length(old.content, new.content)
        if _only_ends_elsewhere(cached, prompt, old, new, alike):
            continue
        is_of_reasoning = old.identity == new.identity
        if not cached.is_chat:
            cause = f"prompt changed after {alike} bytes"
        elif is_of_reasoning:
            cause = _how_reasoning_changed(old, new)
        else:
            cause = _how_history_changed(cached, prompt, index)
        yield Change(cause, new, old.start + alike, new.start + alike, is_of_reasoning)
        if not is_of_reasoning:
            return
    yield from _history_cut_short(cached, prompt)


def _only_ends_elsewhere(
    cached: Transcript, prompt: Transcript, old: Message, new: Message, alike: int
) -> bool:
    """Whether one text ends within this message, and the other goes on from there."""
    return old.start + alike == len(cached.text) or new.start + alike == len(prompt.text)


def _history_cut_short(cached: Transcript, prompt: Transcript) -> Iterator[Change]:
    """A prompt may ask for a reply where the cache has another's message, such as a reminder."""
    count = len(prompt.said)
    if count < min(len(cached.said), len(prompt.messages)):
        old = cached.said[count]
        new = prompt.messages[count]
        if old.role != new.role:
            yield Change(_messages_were(old, 1, "removed"), new, _head_of(old), _head_of(new))


def _head_of(message: Message) -> int:
    """Where the marks before a message's content begin."""
    return max(0, message.start - len((message.role or "").encode()) - 2)


def _how_reasoning_changed(old: Message, new: Message) -> str:
    if not new.reasoning:
        return f"the client left out the reasoning of message {new.number}"
    if not old.reasoning:
        return f"the client added reasoning to message {new.number}"
    return f"the client changed the reasoning of message {new.number}"


def _how_history_changed(cached: Transcript, prompt: Transcript, index: int) -> str:
    """The cause, given the index of the first messages that are not the same."""
    old = cached.said[index:]
    new = prompt.said[index:]
    if index == 0 and (old[0].is_system or new[0].is_system):
        return _how_system_prompt_changed(old[0], new[0])
    if _is_compacted(cached, old, new):
        return f"the history was compacted, from message {new[0].number} on"
    goes_on_alike = len(old) > 1 and _find(old[1], new[1:2]) is not None
    if old[0].role == new[0].role and goes_on_alike:
        return _how_message_changed(old[0], new[0])
    now_at = _find(old[0], new)
    was_at = _find(new[0], old)
    if now_at and was_at:
        if was_at == 1:
            return f"message {old[0].number} was moved to {new[now_at].number}"
        return f"message {old[was_at].number} was moved to {new[0].number}"
    if was_at:
        return _messages_were(old[0], was_at, "removed")
    if now_at:
        return _messages_were(new[0], now_at, "inserted")
    if old[0].role != new[0].role:
        return f"prompt changed in message {new[0].number}, which has another role"
    if _opens_conversation(prompt, index) and not _is_edit(old[0], new[0]):
        return f"it is a new conversation, which differs from another in message {new[0].number}"
    return _how_message_changed(old[0], new[0])


def _how_system_prompt_changed(old: Message, new: Message) -> str:
    if not old.is_system:
        return "a system prompt was added"
    if not new.is_system:
        return "the system prompt was removed"
    return "the system prompt changed"


def _how_message_changed(old: Message, new: Message) -> str:
    old_text, *old_calls = old.without_reasoning.split(CALL)
    new_text, *new_calls = new.without_reasoning.split(CALL)
    if old_text == new_text and list(map(_call, old_calls)) == list(map(_call, new_calls)):
        return f"a tool call's arguments were reordered in message {new.number}"
    where = f"prompt changed in message {new.number}"
    if old_text == new_text:
        return f"{where}, whose tool calls were changed"
    alike = shared_length(old_text, new_text)
    if any(MEDIA in text[max(0, alike - 16) : alike + 1] for text in (old_text, new_text)):
        return f"{where}, whose image or other media was changed"
    if new.role == "tool" and 2 * len(new_text) < len(old_text):
        return f"{where}, a tool's result that was shortened"
    return f"{where}, which was edited"


def _call(text: bytes) -> tuple[bytes, Any]:
    """A tool call's name, and its arguments whatever their order."""
    name, brace, arguments = text.partition(b"{")
    return name, _decoded(brace + arguments)


def _find(wanted: Message, among: Sequence[Message]) -> int | None:
    identity = wanted.identity
    return next((at for at, message in enumerate(among) if message.identity == identity), None)


def _messages_were(first: Message, count: int, done: str) -> str:
    if count == 1:
        return f"message {first.number} was {done}"
    return f"{count} messages were {done}, from message {first.number} on"


def _opens_conversation(prompt: Transcript, index: int) -> bool:
    return all(message.role != "assistant" for message in prompt.said[: index + 1])


def _is_edit(old: Message, new: Message) -> bool:
    """Whether most of a message is as it was."""
    return 2 * _shared_ends(old.content, new.content) >= max(len(old.content), len(new.content))


def _is_compacted(cached: Transcript, old: Sequence[Message], new: Sequence[Message]) -> bool:
    """Whether a shorter text, such as a summary, stands where several messages stood."""
    if sum(len(message.content) for message in new) >= len(cached.text) - old[0].start:
        return False
    if len(old) >= FEWEST_COMPACTED and any(_holds_summary(message, cached) for message in new):
        return True
    # Else it is known by the latest messages, which clients keep after the summary.
    were_at = {message.identity: at for at, message in enumerate(old)}
    for now_at, message in enumerate(new):
        was_at = were_at.get(message.identity)
        if was_at is not None:
            return now_at > 0 and was_at >= max(FEWEST_COMPACTED, now_at + 1)
    return False


def _holds_summary(message: Message, cached: Transcript) -> bool:
    """Agents have the model sum a conversation up, and send that reply as a user's message."""
    last = cached.messages[-1]
    if last.role != "assistant" or message.role == "assistant":
        return False
    sample = last.without_reasoning[-2 * SUMMARY_SAMPLE :][:SUMMARY_SAMPLE]
    return len(sample) == SUMMARY_SAMPLE and sample in message.content
