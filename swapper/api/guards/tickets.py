"""The replies to the dashboard's slow actions, kept for its next poll.

A load may wait for minutes, and a browser has six connections for all its tabs. So the page sends
a ticket with each action, hangs up if the reply is slow, and asks by that ticket how it has ended.
"""

from collections import defaultdict

import msgspec
from starlette.datastructures import Headers
from starlette.requests import HTTPConnection
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from swapper.api.guards.roles import caller_of

HEADER = "x-swapper-ticket"
LONGEST_TICKET = 32
LONGEST_REPLY = 1 << 16  # bytes
KEPT_FOR_A_KEY = 100
_KEPT = "swapper.tickets"


class _Error(msgspec.Struct):
    code: str
    message: str


class Outcome(msgspec.Struct):
    """The parts of a reply that the page shows. Nothing else of it is kept."""

    error: _Error | None = None
    warning: str = ""
    left: list[str] = []


_Outcomes = dict[str, Outcome | None]  # by ticket; None while the action goes on


def outcomes_of(request: HTTPConnection, tickets: list[str]) -> _Outcomes:
    """For those of the tickets that the caller has sent."""
    kept: _Outcomes = request.scope[_KEPT].get(caller_of(request).owner, {})
    return {ticket: kept[ticket] for ticket in tickets if ticket in kept}


def _outcome_in(reply: bytes) -> Outcome:
    try:
        return msgspec.json.decode(reply, type=Outcome)
    except ValueError:  # such as a plain "OK"
        return Outcome()


class Tickets:
    """The middleware that notes how each request with a ticket ends."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._kept: defaultdict[str, _Outcomes] = defaultdict(dict)  # by owner

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope[_KEPT] = self._kept
        ticket = Headers(scope=scope).get(HEADER, "")[:LONGEST_TICKET]
        if not ticket:
            await self._app(scope, receive, send)
            return
        kept = self._kept[caller_of(HTTPConnection(scope)).owner]
        kept[ticket] = None
        if len(kept) > KEPT_FOR_A_KEY:
            del kept[next(iter(kept))]
        reply = bytearray()

        async def noting(message: Message) -> None:
            reply.extend(message.get("body", b"")[: LONGEST_REPLY - len(reply)])
            await send(message)

        try:
            await self._app(scope, receive, noting)
        except Exception:
            kept.pop(ticket, None)
            raise
        if ticket in kept:
            kept[ticket] = _outcome_in(bytes(reply))
