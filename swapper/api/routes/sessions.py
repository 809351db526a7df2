"""Listing and forgetting cached conversations."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import context_of, count_in_query, runtime_of
from swapper.api.dialects import json_response
from swapper.api.guards.roles import caller_of, check_is_admin, open_to, token_of
from swapper.cache.records import ToForget
from swapper.cluster.node import SESSIONS_PATH
from swapper.errors import Refusal, quote
from swapper.service.callers import Caller
from swapper.system.hashing import owner_for


def _meant(request: Request) -> list[Caller]:
    """The caller, or the keys of the name in ?key=."""
    caller, name = caller_of(request), request.query_params.get("key")
    if name is None or token_of(request) or (name == caller.name and not caller.is_admin):
        return [caller]
    check_is_admin(request, "Reaching another key's conversations")
    named = [key for key in runtime_of(request).config.api_keys.values() if key.name]
    if found := [Caller(owner_for(key.secret), name, "user") for key in named if key.name == name]:
        return found
    names = ", ".join(dict.fromkeys(key.name for key in named))
    fix = f"Use one of: {names}" if names else "Give it a `name` under apiKeys"
    raise Refusal("not_found", f"No key is called {quote(name)}. {fix}.")


@open_to("user")
async def list_sessions(request: Request) -> Response:
    view, own = runtime_of(request).view, caller_of(request).owner
    limit = count_in_query(request, "limit") or None
    owners = (key.owner for key in _meant(request))
    found = [s for o in owners for s in view.sessions(o, with_text=o == own, limit=limit)]
    return json_response({"sessions": found})


@open_to("user", "node")
async def forget_sessions(request: Request) -> Response:
    """An admin also forgets what is left from before there were keys, or from one that has gone.

    In a cluster the latter can't be told, as other nodes may have more keys.
    """
    await request.body()  # which checks a node's token
    context, name, meant = context_of(request), request.path_params.get("name"), _meant(request)
    own, known = {key.owner for key in meant}, set(map(owner_for, context.runtime.config.api_keys))

    def is_meant(owner: str) -> bool:
        is_left = not owner or not (context.node or owner in known)
        return owner in own or (meant[0].is_admin and is_left)

    replies = []
    for key in meant if context.node and not token_of(request) else ():
        assert context.node
        replies += await context.node.forget(key.owner, key.role, name)
    context.streams.forget(to_forget := ToForget(is_meant, name))
    ids = (await context.runtime.commands.forget(to_forget)).union(*(r.ids for r in replies))
    if failures := ", ".join(sorted(reply.failure for reply in replies if reply.failure)):
        cause = f"It was forgotten here, but may still be on these nodes: {failures}"
        raise Refusal("not_forgotten", f"{cause}. Try again once they answer.")
    count = max([len(ids), *(reply.forgotten for reply in replies)])
    if name is not None and not count:
        message = f"There is no session {quote(name)}. `swapper sessions list` shows them."
        raise Refusal("not_found", message)
    return json_response({"forgotten": count} | ({"ids": ids} if token_of(request) else {}))


routes = [
    Route(SESSIONS_PATH, list_sessions),
    Route(SESSIONS_PATH, forget_sessions, methods=["DELETE"]),
    Route(SESSIONS_PATH + "/{name:path}", forget_sessions, methods=["DELETE"]),
]
