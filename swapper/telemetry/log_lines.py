"""The log: a line for each request and each change of a model, made from the event stream."""

import json
import re
from typing import Any, NamedTuple

from swapper.config.units import format_duration, format_size
from swapper.telemetry.activity import STOPPED_ON_PURPOSE
from swapper.telemetry.events import Event


class Line(NamedTuple):
    level: str
    message: str


def line_for(event: Event) -> Line | None:
    """The event's line in the log, if it has one."""
    data = event.data
    match event.kind:
        case "request":
            has_failed = data["error"] not in (None, *STOPPED_ON_PURPOSE)
            return Line("warn" if has_failed else "info", _request(data))
        case "refusal":
            what = f"{data['route']} {data['status']} {data['code']}"
            return Line("info", f"{what}{_for_key(data)}: {data['error_message']}")
        case "http":
            return Line("info", _access(data))
        case "model":
            return _model(data)
        case "snapshot":
            return _snapshot(data)
        case "ahead":
            return _ahead(data)
        case "warning":
            return Line("warn", data["message"])
        case "fault":
            return Line("error", data["message"])
        case "notice":
            return Line("info", data["message"])
    return None


def _model(data: dict[str, Any]) -> Line:
    name = data["model"]
    state = data["state"]
    if data["load_seconds"] is not None:
        return Line("info", f"{name}: loaded in {format_duration(data['load_seconds'])}")
    if state == "failed":
        return Line("error", data["reason"])
    level = "info" if state in ("stopped", "parked") else "debug"
    why = f", as {data['reason']}" if data["reason"] else ""
    return Line(level, f"{name}: {state}{why}")


def _snapshot(data: dict[str, Any]) -> Line:
    level = "warn" if data["action"] in ("damaged", "refused") else "debug"
    size = format_size(data["bytes"])
    took = format_duration(data["seconds"])
    what = f"{data['tokens']} tokens, {size}, {took}, {data['tier']}"
    return Line(level, f"{data['model']}: snapshot {data['action']} ({what})")


def _ahead(data: dict[str, Any]) -> Line:
    match data["action"]:
        case "evaluated":
            took = format_duration(data["seconds"])
            what = f"evaluated {data['tokens']} tokens of a next turn ahead, in {took}"
        case "tokens_used":
            what = f"a request used {data['tokens']} tokens that were evaluated ahead"
        case "load":
            what = "loading ahead, as its caller usually asks for it next"
        case _:
            what = "a request found it loaded ahead"
    return Line("info", f"{data['model']}: {what}")


def _access(data: dict[str, Any]) -> str:
    """In llama-swap's order. What the client has chosen can't pass for another field."""
    client = re.sub(r"[^\w.:-]", "_", data["client"])
    asked = json.dumps(f"{data['method']} {data['path']} {data['protocol']}")
    answered = f"{data['status']} {data['bytes']}"
    took = f"{data['seconds'] * 1000:.3f}ms"
    return f"Request {client} {asked} {answered} {json.dumps(data['agent'])} {took}"


def _for_key(data: dict[str, Any]) -> str:
    return f" for {data['key']}" if data["key"] else ""


def _request(data: dict[str, Any]) -> str:
    seconds = data["seconds"]
    status = f"{data['status'] or '-'} {data['error'] or ''}".strip()
    took = format_duration(seconds["total"])
    parts = [f"{data['model']}: {data['route']} {status} in {took}{_for_key(data)}"]
    if data["node"]:
        parts.append(f"sent to {data['node']}")
    if data["error_message"]:
        parts.append(f"the model said: {data['error_message']}")
    stages = ["queue", "load", "restore"]
    if data["tokens_evaluated"] is not None or data["error"] in ("client_left", "stream_stalled"):
        stages += ["prompt", "generation"]
    times = {name: format_duration(seconds[name]) for name in stages if seconds[name] >= 0.005}
    if "prompt" in times and "generation" not in times and (data["tokens_generated"] or 0) > 1:
        times["prompt and generation"] = times.pop("prompt")  # the server gave no times
    if "queue" in times and data["waited_for"]:
        times["queue"] += f" (waiting for {data['waited_for']})"
    if times:
        parts.append(", ".join(f"{name} {took}" for name, took in times.items()))
    if data["tokens_evaluated"] is not None:
        counts = ("reused", "evaluated", "generated")
        parts.append(", ".join(f"{data[f'tokens_{name}']} {name}" for name in counts))
    if data["cache"]:
        parts.append(f"cache {data['cache']}" + (f" ({data['reason']})" if data["reason"] else ""))
    return "; ".join(parts)
