"""swapper models ..."""

import sys
from argparse import Namespace
from collections import defaultdict
from pathlib import Path
from typing import Any

from swapper.cli.client import Client, NotRunning
from swapper.cli.configs import find_config, read_config
from swapper.cli.errors import CommandError
from swapper.cli.output import print_json, printable, table
from swapper.config.units import format_size


def list_models(args: Namespace) -> None:
    client = Client(args.url)
    try:
        models = client.ask("GET", "/api/status")["models"]
    except NotRunning as absent:
        try:
            path = find_config(args.config)
        except CommandError:
            raise absent from None
        models = _from_config(path)
        print(f"No swapper answers at {client.url}, so this is from {path}.", file=sys.stderr)
    if args.json:
        print_json(models)
    else:
        print(models_table(models))


def _from_config(path: Path) -> list[dict[str, Any]]:
    from swapper.memory.accountant import declared_need
    from swapper.runtime.history import History
    from swapper.runtime.status import describe_stopped

    config = read_config(path).config
    return [
        describe_stopped(m, config, History(), declared_need(m)) for m in config.models.values()
    ]


def models_table(models: list[dict[str, Any]]) -> str:
    heads = ("MODEL", "STATE", "MEMORY", "SLOTS IN USE", "CONTEXT/SLOT", "QUEUED", "SNAPSHOTS")
    rows = [
        (
            model["id"],
            model["state"],
            _memory(model),
            _slots(model),
            model["context"] or "-",
            model["queued"],
            "on" if model["snapshots"]["enabled"] else "off",
        )
        for model in models
    ]
    without_snapshots = defaultdict(list)
    for model in models:
        if not model["snapshots"]["enabled"]:
            without_snapshots[model["snapshots"]["reason"]].append(model["id"])
    notes = [f"No snapshots for {', '.join(ids)}: {why}." for why, ids in without_snapshots.items()]
    notes += [model["reason"] for model in models if model["state"] == "failed"]
    return "\n".join([table(heads, rows), *[""] * bool(notes), *map(printable, notes)])


def _memory(model: dict[str, Any]) -> str:
    memory = model["memory"]
    if list(memory) == ["host"]:
        return f"{format_size(memory['host'])} {model['memory_source']}"
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in memory.items())
    return f"{sizes} {model['memory_source']}".strip()


def _slots(model: dict[str, Any]) -> str:
    if slots := model["slots"]:
        return f"{sum(slot['busy'] for slot in slots)} of {len(slots)}"
    return str(model["in_flight"] or "-")
