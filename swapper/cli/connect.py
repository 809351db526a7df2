"""swapper connect CLIENT. The settings go to standard output, and all advice to standard error."""

import sys
from argparse import Namespace
from typing import Any

from swapper.cli.client import Client
from swapper.cli.models import ask_or_work_out
from swapper.cli.recipes import KEY_VARIABLE, RECIPES, Served, Setup
from swapper.errors import CommandError, printable, quote


def run(args: Namespace) -> None:
    if args.editor and args.client != "aider":
        raise CommandError("Only Aider has an editor model. Leave out --editor.")
    client = Client(args.url)
    recipe = RECIPES[args.client]
    models: list[Served] = ask_or_work_out(args, _served_models, "served_models")
    main = _named(args.model, models) if args.model else _usual(models)
    editor = _named(args.editor, models) if args.editor else None
    sys.stdout.write(recipe.settings(Setup(client.url, models, main, bool(client.key), editor)))
    notes = [recipe.how_to_use]
    if not args.model and sum(model.may_chat for model in models) > 1:
        notes.append(f'It uses "{main.name}". Choose another with --model NAME.')
    if client.key:
        where = " in ~/.continue/.env" if args.client == "continue" else ""
        notes.append(f"The client reads its key from {KEY_VARIABLE}{where}.")
    if main.context is None:
        fix = "Give it `capabilities: {context: N}`, so that the client compacts in time"
        notes.append(f'warning: the context of "{main.name}" is not known. {fix}.')
    elif main.context < recipe.least_context:
        cause = f'"{main.name}" has a context of {main.context}, which this client soon fills'
        fix = f"Give it {recipe.least_context} or more, with `context` or in its command"
        notes.append(f"warning: {cause}. {fix}.")
    print("", *map(printable, notes), sep="\n", file=sys.stderr)


def _served_models(client: Client) -> list[Served]:
    def served(entry: dict[str, Any]) -> Served:
        return Served(
            name=entry["id"],
            context=entry["meta"].get("n_ctx"),
            kind=entry["swapper"]["kind"],
            aliases=entry["meta"]["llamaswap"].get("aliases", ()),
            is_default=entry["swapper"]["default"],
        )

    return list(map(served, client.ask("GET", "/v1/models")["data"]))


def _usual(models: list[Served]) -> Served:
    if not (able := [model for model in models if model.may_chat]):
        raise CommandError("This swapper has no chat model. Add one, and run this again.")
    return max(able, key=lambda m: (m.is_default, m.kind == "chat", m.context or 0))


def _named(name: str, models: list[Served]) -> Served:
    """An alias is kept, as it may bring filters of its own."""
    found = [m for m in models if name == m.name] or [m for m in models if name in m.aliases]
    if not (found and found[0].may_chat):
        known = printable(", ".join(model.name for model in models if model.may_chat))
        raise CommandError(f"There is no chat model {quote(name)}. Use one of: {known}.")
    return found[0]._replace(name=name)
