"""swapper config ..."""

import sys
from argparse import Namespace

from swapper.cli.configs import budget_of, folder_of
from swapper.cli.errors import CommandError
from swapper.cli.output import printable
from swapper.discovery.writing import as_yaml
from swapper.runtime.sources import catalog_of


def init(args: Namespace) -> None:
    folder = folder_of(args)
    assert folder
    entries, notes = catalog_of(folder, budget_of(args)).read()
    for note in notes:
        print(printable(note), file=sys.stderr)
    if not entries:
        raise CommandError(f"There is no GGUF model in {folder}. Name a folder that has one.")
    text = as_yaml(entries, notes, args.budget or "auto")
    if args.output is None:
        sys.stdout.write(text)
        return
    try:
        with args.output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        raise CommandError(
            f"Can't write {args.output}: {error.strerror}. Name a new file."
        ) from None
    print(f"Wrote {args.output}. Serve it with: swapper serve --config {args.output}")
