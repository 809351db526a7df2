"""swapper pull, and swapper models remove"""

import contextlib
import json
import os
import sys
from argparse import Namespace
from functools import partial
from typing import TYPE_CHECKING
from urllib.parse import quote

from swapper.cli.client import Client, NotRunning
from swapper.cli.configs import budget_of, find_config
from swapper.cli.output import ask_yes
from swapper.cli.progress import Bars
from swapper.config.units import format_size
from swapper.errors import CommandError, printable
from swapper.models import pulled
from swapper.system.devices import Memory

if TYPE_CHECKING:
    from swapper.models.mentions import Mention


def run(args: Namespace) -> None:
    client = Client(args.url)
    name = pull(args, client)
    print(f"{name} is ready. Try it with: swapper run {name}")
    with contextlib.suppress(NotRunning):
        client.open("GET", "/health")
        if not client.serves(name):
            cause = f"The swapper at {client.url} does not see it, as it has other folders"
            print(f"{cause}. `swapper run {name}` has that one pull it.", file=sys.stderr)


def pull(args: Namespace, client: Client) -> str:
    """Here, with this user's token, unless the server is elsewhere. Returns the model's name."""
    if not client.is_local:
        return pull_on_server(args.name, client)
    from swapper.models import pulling

    plan = pulling.plan(args.name, _budget(args, client), partial(print, file=sys.stderr))
    if plan.reason:
        print(plan.reason, file=sys.stderr)
    with Bars() as bars:
        notes = plan.run(
            lambda file, done: bars.show(file.name, done, file.download.size),
            lambda: _mentions(args),
            bars.say,
        )
    for note in notes:
        print(printable(note), file=sys.stderr)
    return plan.record.name


def _mentions(args: Namespace) -> list["Mention"]:
    """Those of the config that this command would serve, and of all that have been served."""
    from swapper.models import mentions

    config = find_config(getattr(args, "config", None))
    return mentions.gather([config] if config else [])


def pull_on_server(name: str, client: Client) -> str:
    with Bars() as bars:
        for line in client.open("POST", "/ollama/api/pull", {"model": name}, timeout=None):
            if error := (said := json.loads(line)).get("error"):
                raise CommandError(printable(error))
            if "total" in said:
                bars.show(said["status"], said["completed"], said["total"])
            elif said["status"] == "success":
                return ":".join(filter(None, pulled.split_name(name)))
            elif said["status"] != "pulling manifest":
                print(printable(said["status"]), file=sys.stderr)
    raise CommandError("The server stopped during the pull. Run it again to go on.")


def _budget(args: Namespace, client: Client) -> Memory:
    from swapper.config.problems import ConfigError
    from swapper.config.reader import read_draft
    from swapper.memory.budget import Setting, resolve
    from swapper.memory.meter import read_devices

    setting: Setting = budget_of(args)
    if setting is None and not args.config:
        with contextlib.suppress(CommandError):
            return {name: device.budget or 0 for name, device in client.status().memory.items()}
    if setting is None and (path := find_config(args.config)):
        with contextlib.suppress(ConfigError):  # `serve` will say what is wrong with it
            setting = read_draft(path, os.environ, None).config.budget
    return resolve(setting or "auto", read_devices(), {}) or {}


def remove(args: Namespace) -> None:
    client = Client(args.url)
    if not client.is_local:
        _confirm(args, args.name, f"at {client.url}")
        client.ask("DELETE", f"/models?model={quote(args.name, safe='')}", timeout=None)
        print(f"{printable(args.name)} was deleted.")
        return
    said = _remove_here(args, client)
    with contextlib.suppress(CommandError):  # so that a running server notices
        client.serves(args.name)
    print("\n".join(map(printable, said)))


def _remove_here(args: Namespace, client: Client) -> list[str]:
    """Returns what to tell the user."""
    from swapper.models import removal

    if removal.free_lost_name(args.name):
        return [
            f"{args.name} named a file that is gone. The name is free now; nothing was deleted."
        ]
    if (record := pulled.find(args.name)) is None:
        raise CommandError(pulled.not_pulled(args.name))
    size = removal.size_to_free(record, _mentions(args))
    _confirm(args, record.name, f"({format_size(size)})")
    try:
        notes = removal.remove(record, _mentions(args))
    except removal.InUse:
        with contextlib.suppress(CommandError):  # then another program has it open
            client.open("POST", f"/api/models/unload/{quote(record.name, safe='')}", timeout=None)
        notes = removal.remove(record, _mentions(args))
    if notes:
        return [f"{record.name} was removed, but for files that others need.", *notes]
    return [f"{record.name} was deleted."]


def _confirm(args: Namespace, name: str, detail: str) -> None:
    if not (args.yes or ask_yes(f"Delete {name} {detail}?", default=False)):
        raise CommandError(
            f"{printable(name)} was kept. To delete it without a question, add --yes."
        )
