"""swapper models ..."""

import importlib
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import Any
from urllib.parse import quote

from swapper.cli.client import Client, NotRunning
from swapper.cli.configs import find_config
from swapper.cli.output import print_json, table
from swapper.cli.progress import showing_progress
from swapper.config.units import format_size
from swapper.errors import CommandError, pause_end, printable


def ask_or_work_out(args: Namespace, ask: Callable[[Client], Any], offline: str) -> Any:
    """The server's answer, or with none running the function of `offline.py` by that name."""
    client = Client(args.url)
    try:
        answer = ask(client)
        if args.config:
            print(f"This is from the swapper at {client.url}, not from the file.", file=sys.stderr)
        return answer
    except NotRunning as absent:
        module, path = importlib.import_module("swapper.cli.offline"), find_config(args.config)
        path = path or next(iter(getattr(args, "paths", ())), None)
        if not (path or module.has_stored_models()):
            raise CommandError(f"{absent} There is no config and no model here either.") from None
        source = path or "the models on this machine"
        print(f"No swapper answers at {client.url}, so this is from {source}.", file=sys.stderr)
    return getattr(module, offline)(args)


def list_models(args: Namespace) -> None:
    def ask(client: Client) -> Any:
        if (status := client.ask("GET", "/api/status")).get("paused"):
            print(f"swapper is paused {pause_end(status['paused_until'])}.", file=sys.stderr)
        for name, reason in status.get("unusable", {}).items():
            print(printable(f"Skipped {name}: {reason}."), file=sys.stderr if args.json else None)
        return status["models"]

    models = ask_or_work_out(args, ask, "list_models")
    if args.json:
        print_json(models)
    else:
        print(models_table(models))


def load_model(args: Namespace) -> None:
    options = {name: getattr(args, name) for name in ("slots", "context", "gpu_layers")}
    options = {name: value for name, value in options.items() if value is not None}
    body = options | {"reset": args.reset} if options or args.reset else None
    path = f"/api/models/load/{quote(args.name, safe='')}"
    with showing_progress(client := Client(args.url), args.name):
        model = client.ask("POST", path, body, timeout=None)
    if args.json:
        print_json(model)
    else:
        print(models_table([model]))


def unload_model(args: Namespace) -> None:
    which = "" if args.all else f"/{quote(args.name, safe='')}"
    with showing_progress(client := Client(args.url), args.name):
        client.open("POST", f"/api/models/unload{which}", timeout=None)
    if not args.all:
        print(f"{printable(args.name)} is unloaded.")
    elif any(m["queued"] or m["in_flight"] for m in client.ask("GET", "/api/status")["models"]):
        print("The models were unloaded, but requests load them again. `swapper pause` stops that.")
    else:
        print("Every model is unloaded.")


def models_table(models: list[dict[str, Any]]) -> str:
    heads = ["MODEL", "STATE", "MEMORY", "SLOTS IN USE", "CONTEXT/SLOT", "QUEUED", "SNAPSHOTS"]
    heads += ["NODES"] if any("nodes" in model for model in models) else []
    rows = [_row(model)[: len(heads)] for model in models]
    without_snapshots = defaultdict(list)
    for model in models:
        if not model["snapshots"]["enabled"]:
            without_snapshots[model["snapshots"]["reason"]].append(model["id"])
    notes = [f"No snapshots for {', '.join(ids)}: {why}." for why, ids in without_snapshots.items()]
    notes += [f"{m['id']} runs degraded: {m['degraded']}." for m in models if m["degraded"]]
    notes += [model["reason"] for model in models if model["state"] == "failed"]
    return "\n".join([table(heads, rows), *[""] * bool(notes), *map(printable, notes)])


def memory_text(model: dict[str, Any]) -> str:
    memory = model["memory"]
    if not model.get("local", True):
        return "-"
    if list(memory) == ["host"]:
        return f"{format_size(memory['host'])} {model['memory_source']}"
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in memory.items())
    return f"{sizes} {model['memory_source']}".strip()


def _row(model: dict[str, Any]) -> list[object]:
    snapshots = ("on" if model["snapshots"]["enabled"] else "off") if model["local"] else "-"
    nodes = ", ".join(f"{node} {state}" for node, state in model.get("nodes", {}).items())
    use = memory_text(model), _slots(model), model["context"] or "-", model["queued"]
    return [model["id"], model["state"], *use, snapshots, nodes]


def _slots(model: dict[str, Any]) -> str:
    if slots := model["slots"]:
        return f"{sum(slot['busy'] for slot in slots)} of {len(slots)}"
    return str(model["in_flight"] or "-")
