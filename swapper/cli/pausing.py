"""swapper pause and swapper resume"""

import sys
from argparse import Namespace

from swapper.cli.client import Client
from swapper.cli.progress import showing_progress
from swapper.errors import pause_end, printable


def pause(args: Namespace) -> None:
    body = {} if args.duration is None else {"for": args.duration}
    with showing_progress(client := Client(args.url), None):
        answer = client.ask("POST", "/api/pause", body, timeout=None)
    _warn(answer["warning"])
    if answer["paused"]:
        print(f"swapper is paused {pause_end(answer['paused_until'])}, and its memory is free.")
    else:
        print("The pause is over already.")


def resume(args: Namespace) -> None:
    _warn(Client(args.url).ask("POST", "/api/resume")["warning"])
    print("swapper is serving.")


def _warn(warning: str) -> None:
    if warning:
        print(f"warning: {printable(warning)}", file=sys.stderr)
