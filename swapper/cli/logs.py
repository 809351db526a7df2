"""swapper logs"""

import codecs
import http.client
from argparse import Namespace
from urllib.parse import quote

from swapper.cli.client import Client
from swapper.cli.output import without_controls
from swapper.errors import CommandError


def run(args: Namespace) -> None:
    route = "/logs/stream" if args.follow else "/api/logs"
    path = f"{route}/{quote(args.name or 'proxy', safe='')}"
    if args.lines is not None:
        path += f"?lines={args.lines}"
    response = Client(args.url).open("GET", path, timeout=None)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    try:
        while data := response.read1():
            print(without_controls(decoder.decode(data)), end="", flush=True)
    except (ConnectionResetError, http.client.HTTPException):
        raise CommandError("The connection to swapper was lost.") from None
