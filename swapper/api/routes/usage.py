"""/api/usage: the sums of past requests, and erasing a key's."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import context_of
from swapper.api.dialects import json_response
from swapper.api.guards.roles import caller_of, open_to
from swapper.errors import Refusal
from swapper.service.usage.reports import parse_grouping, parse_period


@open_to("user")
async def get_usage(request: Request) -> Response:
    by = parse_grouping(request.query_params.get("by"))
    seconds = parse_period(request.query_params.get("since"))
    return json_response(await context_of(request).usage.report(by, seconds, caller_of(request)))


async def erase_usage(request: Request) -> Response:
    """Any other parameter is refused, as it might be meant to narrow what is erased."""
    match request.query_params.multi_items():
        case [("key", name)] if name:
            erased = await context_of(request).usage.erase(name)
        case [("all", "true")]:
            erased = await context_of(request).usage.erase(None)
        case _:
            raise Refusal("invalid_request", "Give only ?key=NAME, ?key=ID or ?all=true.")
    return json_response(erased)


routes = [Route("/api/usage", get_usage), Route("/api/usage", erase_usage, methods=["DELETE"])]
