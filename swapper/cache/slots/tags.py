"""Slot tags, and the LoRA scales that come with them."""

from collections.abc import Sequence

from swapper.cache.slots.placement import Slot
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, Lora
from swapper.errors import Refusal, quote
from swapper.runtime.calls import Conversation
from swapper.runtime.history import History


def tags_of_slot(model: Model, history: History, slot: int) -> frozenset[str]:
    if slot in history.slot_tags:
        return history.slot_tags[slot]
    tags = model.slot_tags.items()
    return frozenset(name for name, tag in tags if tag.slots is None or slot in tag.slots)


def known_tags(model: Model, history: History) -> list[str]:
    return sorted(set(model.slot_tags).union(*history.slot_tags.values()))


def no_slot_with(tag: str, model: Model, slots: Sequence[Slot]) -> Refusal:
    carried = ", ".join(sorted(set().union(*(slot.tags for slot in slots)))) or "none"
    return Refusal(
        "tag_not_found",
        f'None of the {len(slots)} slots of "{model.id}" has the tag {quote(tag)}. '
        f"Their tags: {carried}. Check the slot numbers in slotTags; they start at 0.",
    )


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
