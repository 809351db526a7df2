"""What every route needs to know about its request."""

from dataclasses import dataclass
from typing import Any

from starlette.requests import HTTPConnection

from swapper.api.metrics import Metrics
from swapper.config.types import Model
from swapper.runtime import status
from swapper.runtime.core import Runtime
from swapper.runtime.logbook import LogBook
from swapper.runtime.names import Names
from swapper.runtime.reloading import Reloader


@dataclass(frozen=True)
class Context:
    runtime: Runtime
    names: Names
    reloader: Reloader
    logbook: LogBook
    metrics: Metrics

    def status(self) -> dict[str, Any]:
        return status.describe(self.runtime)


def context_of(request: HTTPConnection) -> Context:
    context: Context = request.app.state.context
    return context


def runtime_of(request: HTTPConnection) -> Runtime:
    return context_of(request).runtime


def owner_of(request: HTTPConnection) -> str:
    """A digest of the request's API key, or nothing where there are no keys."""
    return str(request.scope.get("swapper.owner", ""))


async def find_model(request: HTTPConnection, name: str) -> Model:
    """One of this machine's own models, by id or alias."""
    context = context_of(request)
    if not context.runtime.config.find(name):
        await context.reloader.look_for_models()
    if model := context.runtime.config.find(name):
        return model
    raise context.names.unknown(name)
