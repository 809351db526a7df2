"""swapper requests"""

import time
from argparse import Namespace
from typing import TYPE_CHECKING

from swapper.cli.client import Client
from swapper.cli.output import print_json, table
from swapper.config.units import format_duration
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import Difference, FinishedRequest


def list_requests(args: Namespace) -> None:
    if args.last < 1:
        raise CommandError("--last must be 1 or more.")
    requests: list[FinishedRequest] = Client(args.url).ask("GET", "/api/requests").requests
    if args.misses:
        requests = [request for request in requests if request.reason]
    requests = requests[-args.last :]
    if args.json:
        print_json(requests)
        return
    if not requests:
        print("No recent request has missed its cache." if args.misses else "No request has ended.")
        return
    heads = ("ID", "TIME", "MODEL", "KEY", "TOOK", "REUSED", "EVALUATED", "CACHE")
    head, *rows = table(heads, list(map(_row, requests))).split("\n")
    print(head)
    for row, request in zip(rows, requests, strict=True):
        print(row)
        for note in _notes(request):
            print(f"    {printable(note)}")


def _row(request: "FinishedRequest") -> list[object]:
    counts = [request.tokens_reused, request.tokens_evaluated]
    return [
        request.id,
        time.strftime("%H:%M:%S", time.localtime(request.started)),
        request.model,
        request.key or "-",
        format_duration(request.seconds.total),
        *("-" if count is None else count for count in counts),
        request.cache or "-",
    ]


def _notes(request: "FinishedRequest") -> list[str]:
    notes = []
    if request.node:
        notes.append(f'sent to node "{request.node}", which has its reason')
    if request.error:
        notes.append(f"ended with {request.error}: {request.error_message}".removesuffix(": "))
    if request.reason:
        notes.append(request.reason)
    if request.difference:
        notes += _texts(request.difference)
    return notes


def _texts(difference: "Difference") -> list[str]:
    if difference.before == difference.after:
        return [f"at:     {difference.before}"]
    return [f"before: {difference.before}", f"after:  {difference.after}"]
