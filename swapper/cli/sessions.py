"""swapper sessions ..."""

import sys
import time
from argparse import Namespace
from collections import defaultdict
from typing import TYPE_CHECKING
from urllib.parse import quote

from swapper.cli.client import Client
from swapper.cli.output import print_json, table
from swapper.config.units import format_duration, format_size
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import Session, ShownMessage, ShownSession


def _query(args: Namespace) -> str:
    return "" if args.key is None else f"?key={quote(args.key, safe='')}"


def list_sessions(args: Namespace) -> None:
    sessions: list[Session] = Client(args.url).ask("GET", "/api/sessions" + _query(args)).sessions
    if args.json:
        print_json(sessions)
        return
    if not sessions:
        print("No conversation is cached.")
        return
    heads = ("ID", "SESSION", "MODEL", "TOKENS", "SLOT", "SAVED", "LAST USED", "BEGINS")
    print(table(heads, list(map(_row, sessions))))
    unusable = defaultdict(list)
    for session in sessions:
        if session.unusable:
            unusable[session.unusable].append(session.id)
    for why, ids in unusable.items():
        print(printable(f"Unusable, and first to be deleted, as {why}: {', '.join(ids)}."))


def _row(session: "Session") -> list[object]:
    return [
        session.id,
        session.session or "-",
        session.model or "(an earlier command)",
        session.tokens,
        "-" if session.slot is None else session.slot,
        format_size(session.bytes) if session.snapshots else "-",
        f"{format_duration(max(1, time.time() - session.last_used))} ago",
        (session.opening or "")[:40],
    ]


def show_session(args: Namespace) -> None:
    path = f"/api/sessions/{quote(args.id, safe='')}"
    session: ShownSession = Client(args.url).ask("GET", path)
    if args.json:
        print_json(session)
        return
    model = session.model or "an earlier command"
    print(printable(f"Conversation {session.id} of {model}, {session.tokens} tokens"))
    for message in session.messages:
        print(f"\n{printable(_heading(message))}")
        if message.reasoning:
            print(_indented(f"[reasoning] {message.reasoning}"))
        if message.text:
            print(_indented(message.text))
        for call in message.tool_calls:
            print(_indented(f"[call] {call}"))


def _heading(message: "ShownMessage") -> str:
    if message.message is None:
        return message.role or "prompt"
    return f"{message.message}. {message.role}"


def _indented(text: str) -> str:
    """The text with its lines and tabs, and other control characters spelled out.

    It is indented, so that none of its lines passes for a heading.
    """
    lines = ("\t".join(map(printable, line.split("\t"))) for line in text.split("\n"))
    return "\n".join(f"    {line}" for line in lines)


def forget_sessions(args: Namespace) -> None:
    if bool(args.ids) == args.all:
        raise CommandError("Name the sessions to forget, or give --all.")
    paths = [f"/api/sessions/{quote(name, safe='')}" for name in args.ids] or ["/api/sessions"]
    replies = [Client(args.url).ask("DELETE", path + _query(args), timeout=None) for path in paths]
    count = sum(reply["forgotten"] for reply in replies)
    print(f"Forgot {count} session{'' if count == 1 else 's'}.")
    for reply in replies:
        for sentence in reply.get("left", ()):
            print(printable(sentence), file=sys.stderr)
