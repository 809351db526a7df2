"""The LoRA scales of a request. A cache is valid only for those that it was made with."""

from swapper.cache.conversations import Conversation
from swapper.config.types import Model
from swapper.engines.capabilities import Capabilities, Lora
from swapper.errors import Refusal


def lora_for(asks: Conversation, model: Model, capabilities: Capabilities) -> Lora:
    """A scale for every adapter: the tag's, else the request's, else the server's own."""
    scales = asks.lora
    tag = model.slot_tags.get(asks.tag or "")
    if tag and tag.lora is not None:
        scales = {entry.id: entry.scale for entry in tag.lora}
        if max(scales, default=-1) >= len(capabilities.default_lora):
            raise Refusal(
                "model_failed",
                f'The tag "{asks.tag}" scales adapter {max(scales)}, but "{model.id}" has loaded '
                f"{len(capabilities.default_lora)}. Load it in its cmd; ids start at 0.",
            )
    if scales is None:
        return capabilities.default_lora
    return tuple(scales.get(index, 0.0) for index in range(len(capabilities.default_lora)))
