"""What every route needs to know about its request."""

from starlette.requests import HTTPConnection

from swapper.config.types import Config, Model
from swapper.runtime.core import Runtime
from swapper.runtime.errors import Refusal, unknown


def runtime_of(request: HTTPConnection) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def owner_of(request: HTTPConnection) -> str:
    """A digest of the request's API key, or nothing where there are no keys."""
    return str(request.scope.get("swapper.owner", ""))


def find_model(config: Config, name: str | None) -> Model:
    known = [model.id for model in config.models.values() if not model.unlisted]
    if not (name or config.default_model):
        raise Refusal(
            "model_not_found",
            f"The request names no model. Set `model` to one of: {', '.join(known)}. "
            "Or set defaultModel in the config.",
        )
    if model := config.find(name or config.default_model):
        return model
    raise unknown("model", name or "", known)
