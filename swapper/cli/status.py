"""swapper status and swapper logs"""

import codecs
import http.client
import sys
import time
from argparse import Namespace
from typing import Any
from urllib.parse import quote

from swapper.cli.client import Client, NotRunning
from swapper.cli.models import models_table
from swapper.cli.output import print_json, table, without_controls
from swapper.config.units import format_duration, format_size
from swapper.errors import CommandError, pause_end, printable

SHOWN_WAITING = 15


def show_status(args: Namespace) -> None:
    client = Client(args.url)
    while True:
        try:
            status = client.ask("GET", "/api/status")
        except NotRunning as absent:
            if not args.watch:
                raise
            status, text = None, str(absent)
        else:
            text = describe(status, client.url)
        if args.json and status:
            print_json(status, one_line=args.watch)
        elif args.watch and sys.stdout.isatty():
            print(f"\x1b[H\x1b[J{text}")
        else:
            print(text, file=sys.stdout if status else sys.stderr, end="\n" * (1 + args.watch))
        if not args.watch:
            return
        sys.stdout.flush()
        time.sleep(1)


def describe(status: dict[str, Any], url: str) -> str:
    totals, snapshots = status["totals"], status["snapshots"]
    memory = [(device, *_memory(figures)) for device, figures in status["memory"].items()]
    parts = [
        f"swapper {status['version']} on {printable(status['node'])}. Dashboard: {url}/ui/",
        table(("DEVICE", "", "USED", "BUDGET"), memory),
        models_table(status["models"]),
    ]
    if status.get("paused"):
        end = pause_end(status["paused_until"])
        parts[0] += f"\nIt is paused {end}, and refuses requests. `swapper resume` ends the pause."
    if open_ports := [model["id"] for model in status["models"] if model["open_port"]]:
        parts[-1] += f"\nThese answer anyone on their own port: {printable(', '.join(open_ports))}."
    if "nodes" in status:
        nodes = list(map(_node, status["nodes"]))
        parts.append(table(("NODE", "STATE", "ADDRESS", "LOADED", "OPEN"), nodes))
        if not status["nats_connected"]:
            parts[-1] += "\nNATS is not connected; this is the last that was heard."
    if waiting := status["queue"][:SHOWN_WAITING]:
        rows = [
            (r["id"], r["model"], format_duration(r["seconds"]), r["waiting_for"]) for r in waiting
        ]
        more = sum(model["queued"] for model in status["models"]) - len(rows)
        heads = ("REQUEST", "MODEL", "WAITED", "WAITING FOR")
        parts.append(table(heads, rows) + (f"\n... and {more} more" if more > 0 else ""))
    parts.append(
        f"Requests: {totals['requests']}, of which {totals['errors']} failed. "
        f"Loads: {totals['loads']}.\n"
        f"Prompt tokens: {totals['tokens_reused']} reused, {totals['tokens_evaluated']} evaluated. "
        f"The cache has saved {format_duration(totals['seconds_saved'])}.\n"
        f"Snapshots: {snapshots['count']}, taking {_share(snapshots)} on the disk"
    )
    in_ram = snapshots.get("memory", {})
    parts[-1] += f" and {_share(in_ram)} in RAM." if in_ram.get("max_bytes") else "."
    parts[-1] += f" Written to the disk: {format_size(snapshots['bytes_written'])}."
    if problem := in_ram.get("problem"):
        outcome = "Fewer snapshots fit in RAM" if in_ram["max_bytes"] else "None is kept in RAM"
        parts[-1] += f"\n{outcome}, as {printable(problem)}."
    if count := snapshots.get("unusable_count"):
        size = format_size(snapshots["unusable_bytes"])
        parts[-1] += f"\nUnusable snapshots: {count}, taking {size}. They are deleted first."
    if (problem := snapshots.get("problem")) and not any(problem in part for part in parts):
        parts[-1] += f"\nSomething is wrong with the snapshots: {printable(problem)}."
    if faults := totals.get("faults"):
        parts[-1] += f"\nFaults in swapper itself: {faults}. `swapper logs` shows them."
    return "\n\n".join(parts)


def _share(tier: dict[str, Any]) -> str:
    return f"{format_size(tier['bytes'])} of {format_size(tier['max_bytes'])}"


def _node(node: dict[str, Any]) -> tuple[object, ...]:
    loaded = ", ".join(m["id"] for m in node["models"] if m["state"] not in ("stopped", "failed"))
    requests = sum(model["queued"] + model["in_flight"] for model in node["models"])
    return node["name"], node["state"], node["url"], loaded or "-", requests


def _memory(figures: dict[str, Any], width: int = 20) -> tuple[str, str, str]:
    used, budget = figures["used"] + figures.get("snapshots", 0), figures["budget"]
    filled = min(width, round(width * used / budget)) if budget else 0
    bar = "[" + "#" * filled + "." * (width - filled) + "]"
    return bar, format_size(used), format_size(budget) if figures["limited"] else "none"


def show_logs(args: Namespace) -> None:
    route = "/logs/stream" if args.follow else "/api/logs"
    path = f"{route}/{quote(args.name or 'proxy', safe='')}"
    response = Client(args.url).open("GET", path, timeout=None)
    decoder = codecs.getincrementaldecoder("utf-8")(errors="replace")
    try:
        while data := response.read1():
            print(without_controls(decoder.decode(data)), end="", flush=True)
    except (ConnectionResetError, http.client.HTTPException):
        raise CommandError("The connection to swapper was lost.") from None
