"""swapper pause and swapper resume"""

import sys
from argparse import Namespace
from typing import TYPE_CHECKING

from swapper.cli.client import Client
from swapper.cli.progress import showing_progress
from swapper.errors import pause_end, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import PauseStatus


def pause(args: Namespace) -> None:
    body = {} if args.duration is None else {"for": args.duration}
    client = Client(args.url)
    with showing_progress(client, None):
        answer: PauseStatus = client.ask("POST", "/api/pause", body, timeout=None)
    _warn(answer.warning)
    if answer.paused:
        print(f"swapper is paused {pause_end(answer.paused_until)}, and its memory is free.")
    else:
        print("The pause is over already.")


def resume(args: Namespace) -> None:
    answer: PauseStatus = Client(args.url).ask("POST", "/api/resume")
    _warn(answer.warning)
    print("swapper is serving.")


def _warn(warning: str) -> None:
    if warning:
        print(f"warning: {printable(warning)}", file=sys.stderr)
