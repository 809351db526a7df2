"""swapper models ..."""

import importlib
import sys
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from swapper.cli.client import Client, NotRunning
from swapper.cli.configs import find_config
from swapper.cli.output import print_json, table
from swapper.cli.progress import showing_progress
from swapper.config.units import format_duration, format_size
from swapper.errors import CommandError, pause_end, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import ModelStatus


def ask_or_work_out(args: Namespace, ask: Callable[[Client], Any], offline: str) -> Any:
    """The server's answer, or with none running the function of `offline.py` by that name."""
    client = Client(args.url)
    try:
        answer = ask(client)
        if args.config:
            print(f"This is from the swapper at {client.url}, not from the file.", file=sys.stderr)
        return answer
    except NotRunning as absent:
        module = importlib.import_module("swapper.cli.offline")
        path = find_config(args.config) or next(iter(getattr(args, "paths", ())), None)
        if not (path or module.has_stored_models()):
            raise CommandError(f"{absent} There is no config and no model here either.") from None
        source = path or "the models on this machine"
        print(f"No swapper answers at {client.url}, so this is from {source}.", file=sys.stderr)
    return getattr(module, offline)(args)


def list_models(args: Namespace) -> None:
    def ask(client: Client) -> list["ModelStatus"]:
        status = client.status()
        if status.paused:
            print(f"swapper is paused {pause_end(status.paused_until)}.", file=sys.stderr)
        for name, reason in status.unusable.items():
            print(printable(f"Skipped {name}: {reason}."), file=sys.stderr if args.json else None)
        return status.models

    models: list[ModelStatus] = ask_or_work_out(args, ask, "list_models")
    if args.json:
        print_json(models)
    else:
        print(models_table(models, with_speeds=True))


def load_model(args: Namespace) -> None:
    from swapper.config.values import SHORTEST_CONTEXT

    if args.context and args.context < SHORTEST_CONTEXT:
        rounded = f"llama.cpp rounds a context of {args.context} tokens up to {SHORTEST_CONTEXT}"
        print(f"{rounded}. For {args.context * 1024:,}, write {args.context}k.", file=sys.stderr)
    options = {name: getattr(args, name) for name in ("slots", "context", "gpu_layers")}
    options = {name: value for name, value in options.items() if value is not None}
    body = options | {"reset": args.reset} if options or args.reset else None
    path = f"/api/models/load/{quote(args.name, safe='')}"
    client = Client(args.url)
    with showing_progress(client, args.name):
        model: ModelStatus = client.ask("POST", path, body, timeout=None)
    if args.json:
        print_json(model)
    else:
        print(models_table([model]))


def unload_model(args: Namespace) -> None:
    which = "" if args.all else f"/{quote(args.name, safe='')}"
    client = Client(args.url)
    with showing_progress(client, args.name):
        client.open("POST", f"/api/models/unload{which}", timeout=None)
    if not args.all:
        print(f"{printable(args.name)} is unloaded.")
    elif any(model.queued or model.in_flight for model in client.status().models):
        print("The models were unloaded, but requests load them again. `swapper pause` stops that.")
    else:
        print("Every model is unloaded.")


def models_table(models: list["ModelStatus"], *, with_speeds: bool = False) -> str:
    heads = ["MODEL", "STATE", "MEMORY", "SLOTS IN USE", "CONTEXT/SLOT", "QUEUED", "SNAPSHOTS"]
    if with_speeds:
        heads += ["PROMPT/S", "REPLY/S", "LOAD"]
    if any(model.nodes for model in models):
        heads.append("NODES")
    rows = ([cells[head] for head in heads] for cells in map(_cells, models))
    lines = [table(heads, list(rows))]
    if notes := _notes(models):
        lines += ["", *map(printable, notes)]
    return "\n".join(lines)


def _notes(models: list["ModelStatus"]) -> list[str]:
    without_snapshots = defaultdict(list)
    for model in models:
        if not model.snapshots.enabled:
            without_snapshots[model.snapshots.reason].append(model.id)
    notes = [f"No snapshots for {', '.join(ids)}: {why}." for why, ids in without_snapshots.items()]
    notes += [f"{model.id} runs degraded: {model.degraded}." for model in models if model.degraded]
    notes += [model.reason for model in models if model.state == "failed"]
    return notes


def memory_text(memory: dict[str, int], source: str) -> str:
    if list(memory) == ["host"]:
        return f"{format_size(memory['host'])} {source}"
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in memory.items())
    return f"{sizes} {source}".strip()


def _cells(model: "ModelStatus") -> dict[str, object]:
    memory = "-"
    snapshots = "-"
    if model.local:
        memory = memory_text(model.memory, model.memory_source)
        snapshots = "on" if model.snapshots.enabled else "off"
    nodes = ", ".join(f"{node} {state}" for node, state in (model.nodes or {}).items())
    return {
        "MODEL": model.id,
        "STATE": model.state,
        "MEMORY": memory,
        "SLOTS IN USE": _slots(model),
        "CONTEXT/SLOT": model.context or "-",
        "QUEUED": model.queued,
        "SNAPSHOTS": snapshots,
        "PROMPT/S": _rate(model.speed.prompt),
        "REPLY/S": _rate(model.speed.generation),
        "LOAD": format_duration(model.load_seconds) if model.load_seconds else "-",
        "NODES": nodes,
    }


def _rate(tokens_a_second: float | None) -> str:
    if tokens_a_second is None:
        return "-"
    return f"{tokens_a_second:,.0f}" if tokens_a_second >= 10 else f"{tokens_a_second:.1f}"


def _slots(model: "ModelStatus") -> str:
    if model.slots:
        return f"{sum(slot.busy for slot in model.slots)} of {len(model.slots)}"
    return str(model.in_flight or "-")
