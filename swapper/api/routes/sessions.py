"""Listing, showing and forgetting cached conversations."""

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from swapper.api.context import context_of, count_in_query, runtime_of
from swapper.api.dialects import json_response
from swapper.api.guards.access import may_read_text
from swapper.api.guards.roles import caller_of, check_is_admin, open_to, token_of
from swapper.cache.records import Left, ToForget
from swapper.cluster.node import SESSIONS_PATH
from swapper.cluster.state import Forgotten
from swapper.errors import Refusal, quote
from swapper.service.callers import Caller
from swapper.system import shell
from swapper.system.hashing import owner_for


def _meant(request: Request) -> list[Caller]:
    """The caller, or the keys of the name in ?key=."""
    caller = caller_of(request)
    name = request.query_params.get("key")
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
    sessions = runtime_of(request).sessions
    own = caller_of(request).owner
    limit = count_in_query(request, "limit") or None
    search = request.query_params.get("search", "")
    found = []
    for key in _meant(request):
        found += sessions.of(key.owner, with_text=key.owner == own, limit=limit, search=search)
    return json_response({"sessions": found})


@open_to("user")
async def show_session(request: Request) -> Response:
    caller = caller_of(request)
    if not may_read_text(request):
        cause = "Without apiKeys, only programs on swapper's own machine may read a conversation"
        raise Refusal("not_allowed", f"{cause}. Run `swapper sessions show` there, or set apiKeys.")
    if request.query_params.get("key", caller.name) != caller.name:
        raise Refusal("not_allowed", "Only a conversation's own key may read it. Leave out `key`.")
    name = request.path_params["name"]
    found = runtime_of(request).sessions.show(caller.owner, name)
    if found is None:
        message = f"There is no session {quote(name)}. `swapper sessions list` shows them."
        if context_of(request).node:
            message += " Each node shows only those that it holds."
        raise Refusal("not_found", message)
    response = json_response(found)
    response.headers["cache-control"] = "no-store"
    return response


@open_to("user", "node")
async def forget_sessions(request: Request) -> Response:
    """An admin also forgets what is left from before there were keys, or from one that has gone.

    In a cluster the latter can't be told, as other nodes may have more keys.
    """
    await request.body()  # which checks a node's token
    context = context_of(request)
    name = request.path_params.get("name")
    meant = _meant(request)
    own = {key.owner for key in meant}
    known = set(map(owner_for, context.runtime.config.api_keys))

    def is_meant(owner: str) -> bool:
        is_left = not owner or not (context.node or owner in known)
        return owner in own or (meant[0].is_admin and is_left)

    replies = []
    if context.node and not token_of(request):
        asked_at = context.runtime.clock.wall()
        for key in meant:
            replies += await context.node.forget(key, name)
        await context.node.note_forgetting(set(filter(is_meant, {*own, ""})), name, asked_at)
    replies.append(await _forget_here(request, ToForget(is_meant, name)))
    ids = frozenset[str]().union(*(reply.ids for reply in replies))
    left = [sentence for reply in replies for sentence in reply.left]
    if failures := ", ".join(sorted(reply.failure for reply in replies if reply.failure)):
        cause = f"It was forgotten here, but may still be on these nodes: {failures}"
        raise Refusal("not_forgotten", f"{cause}. Each forgets it when it is back in the cluster.")
    if name is not None and not ids and not left:
        message = f"There is no session {quote(name)}. `swapper sessions list` shows them."
        if context.node:
            message += " If it is on a node that is away, that forgets it when it returns."
        raise Refusal("not_found", message)
    if token_of(request):
        return json_response(Forgotten(ids=ids, left=left))
    answer: dict[str, object] = {"forgotten": len(ids)}
    if left:
        answer["left"] = left
    return json_response(answer)


async def _forget_here(request: Request, to_forget: ToForget) -> Forgotten:
    """Raises Refusal. Only an admin is told any path; for a user, it goes to the log."""
    context = context_of(request)
    runtime = context.runtime
    is_admin = caller_of(request).is_admin
    context.streams.forget(to_forget)
    try:
        ids, left = await runtime.sessions.forget(to_forget)
    except OSError as error:
        cause = f"{error.filename} is still there ({error.strerror})"
        message = f"Not everything was forgotten: {cause}. Mend that, and try again."
        runtime.events.warn(message)
        if not is_admin:
            message = "Not everything was forgotten, as a file can't be deleted. Tell an admin."
        raise Refusal("not_forgotten", message) from None
    where = f' on node "{context.node.name}"' if context.node else ""
    sentences = []
    for found in left:
        what = f"{found.count} session{' was' if found.count == 1 else 's were'} left{where}"
        in_full = f"{what}, {_how_to_erase(found)}"
        runtime.events.warn(in_full)
        sentences.append(in_full if is_admin else f"{what}, with another swapper. Tell an admin.")
    return Forgotten(ids=frozenset(ids), left=sentences)


def _how_to_erase(left: Left) -> str:
    whose = f"the swapper of {left.config}" if left.config else "another or an earlier swapper"
    if left.is_running:
        return f"with {whose}, which is running. Forget there too."
    command = shell.remove_folders(left.folders)
    return f"with {whose}. Forget there too. Or, to erase those folders whole, run: {command}"


routes = [
    Route(SESSIONS_PATH, list_sessions),
    Route(SESSIONS_PATH, forget_sessions, methods=["DELETE"]),
    Route(SESSIONS_PATH + "/{name:path}", show_session),
    Route(SESSIONS_PATH + "/{name:path}", forget_sessions, methods=["DELETE"]),
]
