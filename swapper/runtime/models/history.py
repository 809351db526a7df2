"""What is remembered of a model from one process to the next. Only `ManagedModel` writes it."""

from dataclasses import dataclass, field, fields, replace

from swapper.cache.model_cache import ModelCache
from swapper.config.sections import Advertised, Input
from swapper.config.types import COMFYUI, Model
from swapper.engines import engine_for
from swapper.engines.base import Kind
from swapper.engines.capabilities import Ability, Capabilities
from swapper.memory.needs import Figures
from swapper.runtime.models.handshake import Standing
from swapper.runtime.models.sizing import Sizing

_MEDIA: tuple[Input, ...] = ("text", "image", "audio", "video")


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
    drops_translation: bool = False  # of Ollama's TEMPLATE, as its server has refused that
    chatted_at: float = 0.0  # when it last answered a request with messages


def context_of(model: Model, found: Capabilities | None, figures: Figures | None) -> int | None:
    """The tokens that one request may use, with its reply."""
    estimator = figures.estimator if figures else None
    if found and estimator and estimator.longest_text:
        return min(found.context, estimator.longest_text)
    if found:
        return found.context
    if estimator:
        return estimator.context_per_request
    return engine_for(model).size().context


def kind_of(model: Model, *, has_chatted: bool) -> Kind | None:
    """None until a server that swapper doesn't know has answered a chat."""
    said = model.capabilities
    if said.reranker:
        return "reranker"
    if said.embeddings and not said.outputs:
        return "embedding"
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


def listed_by_server(model: Model, history: History) -> Advertised:
    """What a server that no engine knows has said of the model, or else of its first."""
    rows = [] if model.capabilities.disable_auto else history.standing.listed
    own = [row for row in rows if row.id == (model.use_model_name or model.id)]
    return next((row.capabilities for row in own + rows), Advertised())


def advertised(model: Model, history: History) -> Advertised:
    """What listings show: the config's words, and where it has none, the server's or the files'."""
    said = model.capabilities
    if said.disable_auto:
        return said
    found = _found(model, history)
    unsaid = (spec.name for spec in fields(said) if not getattr(said, spec.name))
    return replace(said, **{name: getattr(found, name) for name in unsaid})


def _found(model: Model, history: History) -> Advertised:
    kind = engine_for(model).kind()
    if kind in ("embedding", "reranker"):
        return Advertised(embeddings=kind == "embedding", reranker=kind == "reranker")
    abilities = history.capabilities.abilities if history.capabilities else history.abilities
    if abilities is None:
        return listed_by_server(model, history)
    inputs = tuple(medium for medium in _MEDIA if medium == "text" or medium in abilities)
    return Advertised(inputs=inputs, outputs=("text",), tools="tools" in abilities)
