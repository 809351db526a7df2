"""What every route needs to know about its request."""

from starlette.requests import HTTPConnection

from swapper.config.types import Model
from swapper.runtime.core import Runtime
from swapper.runtime.errors import Refusal, unknown
from swapper.runtime.reloading import Reloader


def runtime_of(request: HTTPConnection) -> Runtime:
    runtime: Runtime = request.app.state.runtime
    return runtime


def reloader_of(request: HTTPConnection) -> Reloader:
    reloader: Reloader = request.app.state.reloader
    return reloader


def owner_of(request: HTTPConnection) -> str:
    """A digest of the request's API key, or nothing where there are no keys."""
    return str(request.scope.get("swapper.owner", ""))


async def find_model(request: HTTPConnection, name: str | None) -> Model:
    runtime = runtime_of(request)
    if name and not runtime.config.find(name):
        await reloader_of(request).look_for_models()
    config = runtime.config
    if model := config.find(name or config.default_model):
        return model
    known = [model.id for model in config.models.values() if not model.unlisted]
    if not (name or config.default_model):
        raise Refusal(
            "model_not_found",
            f"The request names no model. Set `model` to one of: {', '.join(known)}. "
            "Or set defaultModel in the config.",
        )
    raise unknown("model", name or "", known)
