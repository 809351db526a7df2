"""What is remembered of a model from one process to the next. Only `ManagedModel` writes it."""

from dataclasses import dataclass, field

from swapper.cache.model_cache import ModelCache
from swapper.config.types import COMFYUI, Model
from swapper.engines import engine_for
from swapper.engines.base import Kind
from swapper.engines.capabilities import Ability, Capabilities
from swapper.memory.needs import Figures
from swapper.runtime.models.handshake import Standing
from swapper.runtime.models.sizing import Sizing


@dataclass
class History:
    """It holds for as long as the model's command stays the same."""

    cache: ModelCache
    standing: Standing
    sizing: Sizing = field(default_factory=Sizing)
    previous_sizing: Sizing | None = None  # to go back to, until a new size has loaded
    resize_failure: str = ""
    capabilities: Capabilities | None = None  # of its latest process
    abilities: frozenset[Ability] | None = None  # by its files, if they can be read
    failure: str = ""
    ports_lost: int = 0  # to other programs, since its last load
    chatted_at: float = 0.0  # when it last answered a request with messages


def context_of(model: Model, found: Capabilities | None, figures: Figures | None) -> int | None:
    """The tokens that one request may use, with its reply."""
    if found:
        return found.context
    if figures and figures.estimator:
        return figures.estimator.context_per_request
    return engine_for(model).size().context


def kind_of(model: Model, *, has_chatted: bool) -> Kind | None:
    """None until a server that swapper doesn't know has answered a chat."""
    said = model.capabilities
    if said.reranker:
        return "reranker"
    is_text = all("text" in media for media in (said.inputs, said.outputs) if media)
    if not is_text or model.id == COMFYUI:
        return "other"
    is_chat = has_chatted or said.tools or said.outputs
    return engine_for(model).kind() or ("chat" if is_chat else None)


def abilities_of(model: Model, history: History) -> frozenset[str] | None:
    """What it takes in a chat, beside text. None if neither its server nor the config tells."""
    said: set[str] = {*model.capabilities.inputs}
    if model.capabilities.tools:
        said.add("tools")
    found = history.capabilities.abilities if history.capabilities else history.abilities
    if found is None and not said:
        return None
    return frozenset({*said, *(found or ())})
