"""swapper models remove, for several models or for all that swapper has pulled."""

import sys
from argparse import Namespace

from swapper.cli import pulling
from swapper.cli.client import Client
from swapper.errors import CommandError, printable
from swapper.models import pulled


def run(args: Namespace) -> None:
    """A model that must stay doesn't keep the others from going."""
    problems: list[str] = []
    names = args.names or _all_pulled(Client(args.url), problems)
    if not names and not problems:
        print("There is no model that swapper has pulled.")
    for problem in problems:
        print(printable(problem), file=sys.stderr)
    has_failed = bool(problems)
    for name in names:
        try:
            pulling.remove(Namespace(**vars(args), name=name))
        except CommandError as error:
            print(error, file=sys.stderr)
            has_failed = True
    if has_failed:
        sys.exit(1)


def _all_pulled(client: Client, problems: list[str]) -> list[str]:
    """Without those whose files another program had fetched before."""
    if not client.is_local:
        fix = "Name the models, or run this on that machine"
        raise CommandError(f"--all can't tell what {client.url} has pulled. {fix}.")
    return sorted(record.name for record in pulled.read_all(problems) if record.blobs)
