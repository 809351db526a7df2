"""Keeping track of a slot's checkpoints from one request to the next. Pure."""

from dataclasses import replace

import msgspec

from swapper.cache import checkpoints, next_turn
from swapper.cache.checkpoints import Checkpoint, Checkpoints
from swapper.cache.conversations import Usage
from swapper.cache.records import Record
from swapper.cache.slots.state import Cached, Contents


def with_checkpoints(contents: Contents, before: Record | None, usage: Usage | None) -> Contents:
    """A slot's contents after a request, with the checkpoints that the server now has of them."""
    if not (usage and isinstance(contents, Cached)):
        return contents
    if before and before.checkpoints is None and usage.reused:
        return contents
    record = contents.record
    prompt = record.text[: record.prompt_end]
    found = checkpoints.after_prompt(
        _as_placed_in(prompt, before) if before else (),
        prompt,
        reused=usage.reused,
        tokens=usage.reused + usage.evaluated,
    )
    return replace(contents, record=msgspec.structs.replace(record, checkpoints=found))


def _as_placed_in(prompt: bytes, before: Record) -> Checkpoints:
    """Work ahead ends with a checkpoint at the next question, whose place is known only now."""
    found = before.checkpoints or ()
    question = next_turn.start_of_next_turn(before.text, prompt) if before.is_all_ahead else None
    if not (found and question):
        return found
    return *found[:-1], Checkpoint(found[-1].tokens, question)
