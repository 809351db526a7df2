"""Slot tags, and the LoRA scales that come with them."""

from collections.abc import Mapping

from swapper.cache.conversations import Conversation
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, Lora
from swapper.errors import Refusal


def tags_of_slot(model: Model, changed: Mapping[int, frozenset[str]], slot: int) -> frozenset[str]:
    """`changed` has the tags that were set at run time."""
    if slot in changed:
        return changed[slot]
    tags = model.slot_tags.items()
    return frozenset(name for name, tag in tags if tag.slots is None or slot in tag.slots)


def known_tags(model: Model, changed: Mapping[int, frozenset[str]]) -> list[str]:
    return sorted(set(model.slot_tags).union(*changed.values()))


def lora_for(asks: Conversation, model: Model, capabilities: Capabilities) -> Lora:
    """A scale for every adapter: the tag's, else the request's, else the server's own."""
    scales = asks.lora
    tag = model.slot_tags.get(asks.tag or "")
    if tag and tag.lora is not None:
        scales = {entry.id: entry.scale for entry in tag.lora}
        if any(index >= len(capabilities.default_lora) for index in scales):
            raise Refusal(
                "model_failed",
                f'The tag "{asks.tag}" scales adapter {max(scales)}, but "{model.id}" has loaded '
                f"{len(capabilities.default_lora)}. Load it in its cmd; ids start at 0.",
            )
    if scales is None:
        return capabilities.default_lora
    return tuple(scales.get(index, 0.0) for index in range(len(capabilities.default_lora)))
