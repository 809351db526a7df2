"""What clients need to know of a model, whether or not it is loaded."""

from swapper.config.types import COMFYUI, Model
from swapper.engines import engine_for
from swapper.engines.base import Kind
from swapper.memory.needs import Figures
from swapper.runtime.history import History


def context_of(model: Model, history: History, figures: Figures | None) -> int | None:
    """The tokens that one request may use, with its reply."""
    if history.capabilities:
        return history.capabilities.context
    if figures and figures.estimator:
        return figures.estimator.context_per_request
    return engine_for(model).size().context


def kind_of(model: Model, history: History) -> Kind | None:
    """None until a server that swapper doesn't know has answered a chat."""
    said = model.capabilities
    if said.reranker:
        return "reranker"
    is_text = all("text" in media for media in (said.inputs, said.outputs) if media)
    if not is_text or model.id == COMFYUI:
        return "other"
    is_chat = history.chatted_at or said.tools or said.outputs
    return engine_for(model).kind() or ("chat" if is_chat else None)


def abilities_of(model: Model, history: History) -> frozenset[str] | None:
    """What it takes in a chat, beside text. None if neither its server nor the config tells."""
    said = {*model.capabilities.inputs, *["tools"] * model.capabilities.tools}
    found = history.capabilities.abilities if history.capabilities else history.abilities
    if found is None and not said:
        return None
    return frozenset({*said, *(found or ())})
