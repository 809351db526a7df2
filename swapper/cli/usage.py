"""swapper usage"""

import sys
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING, Any
from urllib.parse import urlencode, urlsplit

from swapper.cli.client import Client, NotRunning
from swapper.cli.models import ask_or_work_out
from swapper.cli.output import print_json, table
from swapper.config.units import format_duration
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.service.usage.figures import Erased, UsageReport, UsageRow

_HEADS = ("REQUESTS", "ERRORS", "REUSED", "EVALUATED", "GENERATED", "MEAN WAIT", "TIME SAVED")


def run(args: Namespace) -> None:
    if args.erase is not None or args.erase_all:
        _erase(args)
        return
    args.since = args.since or "7d"
    args.by = args.by or "model"
    report: UsageReport = ask_or_work_out(args, partial(_ask, args), "usage")
    if args.json:
        print_json(report)
    elif report.rows:
        rows = [[_label(row, args.by), *_cells([row])] for row in report.rows]
        if len(rows) > 1:
            rows.append(["total", *_cells(report.rows)])
        print(table([args.by.upper(), *_HEADS], rows))
    elif not report.problem:
        print("No request has ended in that time.")
    if report.problem:
        print(printable(report.problem), file=sys.stderr)
        sys.exit(0 if report.rows else 1)


def _ask(args: Namespace, client: Client) -> Any:
    """The report of the swapper at this address, or of the last one that was there."""
    query = urlencode({"since": args.since, "by": args.by}, errors="replace")
    try:
        return client.ask("GET", f"/api/usage?{query}", timeout=None)
    except NotRunning:
        from swapper.cli import offline

        port = urlsplit(client.url).port
        if args.config or not (client.is_local and port):
            raise
        report = offline.usage_of_last_server(args, port)
        if report is None:
            raise
    source = "the last one that did"
    print(f"No swapper answers at {client.url}, so this is from {source}.", file=sys.stderr)
    return report


def _label(row: "UsageRow", by: str) -> object:
    if by != "key":
        return getattr(row, by)
    if not row.key_id:
        return "(no key)"
    return f"{row.key or 'unnamed'} ({row.key_id})"


def _cells(rows: list["UsageRow"]) -> list[str]:
    """The figures of these rows together. A wait lasts until the reply's first token."""
    requests = sum(row.requests for row in rows)
    counts = [
        requests,
        sum(row.errors for row in rows),
        sum(row.tokens_reused for row in rows),
        sum(row.tokens_evaluated for row in rows),
        sum(row.tokens_generated for row in rows),
    ]
    waited = sum(row.seconds.total - row.seconds.generation for row in rows)
    saved = sum(row.seconds_saved + row.saved.loaded_ahead for row in rows)
    times = [format_duration(waited / requests), format_duration(saved)]
    return [*(f"{count:,}" for count in counts), *times]


def _erase(args: Namespace) -> None:
    if args.since or args.by:
        raise CommandError("A key's figures are erased as a whole. Leave out --since and --by.")
    which = {"all": "true"} if args.erase_all else {"key": args.erase}
    path = f"/api/usage?{urlencode(which, errors='replace')}"
    reply: Erased = Client(args.url).ask("DELETE", path, timeout=None)
    if args.json:
        print_json(reply)
        return
    print(f"Erased the figures of {reply.erased:,} request{'s' * (reply.erased != 1)}.")
    for file in reply.left:
        print(printable(f"The damaged history {file} may still hold some. You may delete it."))
