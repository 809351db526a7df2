"""swapper status"""

import sys
import time
from argparse import Namespace
from typing import TYPE_CHECKING, TextIO

from swapper.cli.client import Client, NotRunning
from swapper.cli.models import models_table
from swapper.cli.output import print_json, table
from swapper.config.units import format_duration, format_size
from swapper.errors import pause_end, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import (
        DeviceStatus,
        NodeStatus,
        SnapshotsStatus,
        Status,
        Totals,
        WaitingRequest,
    )

SHOWN_WAITING = 15
BAR_WIDTH = 20


def show_status(args: Namespace) -> None:
    client = Client(args.url)
    if args.watch:
        _watch(client, as_json=args.json)
    elif args.json:
        print_json(client.status())
    else:
        print(describe(client.status(), client.url))


def _watch(client: Client, *, as_json: bool) -> None:
    while True:
        try:
            if as_json:
                print_json(client.status(), one_line=True)
            else:
                _redraw(describe(client.status(), client.url), sys.stdout)
        except NotRunning as absent:
            _redraw(str(absent), sys.stderr)
        sys.stdout.flush()
        time.sleep(1)


def _redraw(text: str, without_terminal: TextIO) -> None:
    if sys.stdout.isatty():
        print(f"\x1b[H\x1b[J{text}")
    else:
        print(text, end="\n\n", file=without_terminal)


def describe(status: "Status", url: str) -> str:
    devices = [_device_row(name, device) for name, device in status.memory.items()]
    parts = [
        _heading(status, url),
        table(("DEVICE", "", "USED", "BUDGET"), devices),
        _models(status),
    ]
    if status.nodes:
        parts.append(_nodes(status.nodes, is_connected=bool(status.nats_connected)))
    if status.queue:
        parts.append(_queue(status))
    lines = _totals(status.totals) + _ahead(status.totals) + _snapshots(status.snapshots)
    problem = status.snapshots.problem
    if problem and not any(problem in said for said in parts + lines):
        lines.append(f"Something is wrong with the snapshots: {printable(problem)}.")
    if faults := status.totals.faults:
        lines.append(f"Faults in swapper itself: {faults}. `swapper logs` shows them.")
    return "\n\n".join([*parts, "\n".join(lines)])


def _heading(status: "Status", url: str) -> str:
    text = f"swapper {status.version} on {printable(status.node)}. Dashboard: {url}/ui/"
    if status.paused:
        end = pause_end(status.paused_until)
        text += f"\nIt is paused {end}, and refuses requests. `swapper resume` ends the pause."
    return text


def _device_row(name: str, device: "DeviceStatus") -> list[str]:
    used = device.used + device.snapshots
    budget = device.budget or 0
    filled = min(BAR_WIDTH, round(BAR_WIDTH * used / budget)) if budget else 0
    bar = "[" + "#" * filled + "." * (BAR_WIDTH - filled) + "]"
    return [name, bar, format_size(used), format_size(budget) if device.limited else "none"]


def _models(status: "Status") -> str:
    text = models_table(status.models)
    if open_ports := [model.id for model in status.models if model.open_port]:
        text += f"\nThese answer anyone on their own port: {printable(', '.join(open_ports))}."
    return text


def _nodes(nodes: list["NodeStatus"], *, is_connected: bool) -> str:
    text = table(("NODE", "STATE", "ADDRESS", "LOADED", "OPEN"), list(map(_node_row, nodes)))
    if not is_connected:
        text += "\nNATS is not connected; this is the last that was heard."
    return text


def _node_row(node: "NodeStatus") -> list[object]:
    loaded = [model.id for model in node.models if model.state not in ("stopped", "failed")]
    requests = sum(model.queued + model.in_flight for model in node.models)
    return [node.name, node.state, node.url, ", ".join(loaded) or "-", requests]


def _queue(status: "Status") -> str:
    """Each caller's oldest request is among those that it shows."""
    firsts = {(request.key, request.priority): request for request in reversed(status.queue)}
    shown = {request.id: request for request in [*firsts.values(), *status.queue]}
    rows = sorted(
        (
            request.id,
            request.model,
            _caller_of(request),
            format_duration(request.seconds),
            _wait_of(request),
        )
        for request in list(shown.values())[:SHOWN_WAITING]
    )
    text = table(("REQUEST", "MODEL", "CALLER", "WAITED", "WAITING FOR"), rows)
    more = sum(model.queued for model in status.models) - len(rows)
    if more > 0:
        text += f"\n... and {more} more"
    return text


def _caller_of(request: "WaitingRequest") -> str:
    name = request.key or "-"
    return name if request.priority == "normal" else f"{name} ({request.priority})"


def _wait_of(request: "WaitingRequest") -> str:
    if not request.turn_of:
        return request.waiting_for
    return f"{request.waiting_for}; it is the turn of {' and '.join(request.turn_of)}"


def _totals(totals: "Totals") -> list[str]:
    tokens = f"{totals.tokens_reused} reused, {totals.tokens_evaluated} evaluated"
    return [
        f"Requests: {totals.requests}, of which {totals.errors} failed. Loads: {totals.loads}.",
        f"Prompt tokens: {tokens}. The cache has saved {format_duration(totals.seconds_saved)}.",
    ]


def _ahead(totals: "Totals") -> list[str]:
    lines = []
    if totals.tokens_ahead:
        done = f"{totals.tokens_ahead} tokens in {format_duration(totals.seconds_ahead)}"
        lines.append(f"Evaluated ahead: {done}, of which requests used {totals.tokens_ahead_used}.")
    if totals.loads_ahead:
        used = totals.loads_ahead_used
        lines.append(f"Loads ahead: {totals.loads_ahead}, of which requests used {used}.")
    return lines


def _snapshots(snapshots: "SnapshotsStatus") -> list[str]:
    in_ram = snapshots.memory
    taken = f"{format_size(snapshots.bytes)} of {format_size(snapshots.max_bytes)} on the disk"
    if in_ram.max_bytes:
        taken += f" and {format_size(in_ram.bytes)} of {format_size(in_ram.max_bytes)} in RAM"
    written = format_size(snapshots.bytes_written)
    lines = [f"Snapshots: {snapshots.count}, taking {taken}. Written to the disk: {written}."]
    if in_ram.problem:
        outcome = "Fewer snapshots fit in RAM" if in_ram.max_bytes else "None is kept in RAM"
        lines.append(f"{outcome}, as {printable(in_ram.problem)}.")
    if count := snapshots.unusable_count:
        size = format_size(snapshots.unusable_bytes)
        lines.append(f"Unusable snapshots: {count}, taking {size}. They are deleted first.")
    return lines
