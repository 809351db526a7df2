"""swapper models show"""

import json
from argparse import Namespace
from typing import TYPE_CHECKING, Any
from urllib.parse import quote

from swapper.cli.client import Client
from swapper.cli.models import ask_or_work_out, memory_text
from swapper.cli.output import print_json
from swapper.config.units import format_duration, format_size
from swapper.errors import printable
from swapper.system import shell

if TYPE_CHECKING:
    from swapper.service.details import ModelDetails
    from swapper.telemetry.status import ModelStatus, Speed

_UNKNOWN = "not measured yet"


def run(args: Namespace) -> None:
    def ask(client: Client) -> Any:
        return client.ask("GET", f"/api/models/show/{quote(args.name, safe='')}", timeout=None)

    details: ModelDetails = ask_or_work_out(args, ask, "show_model")
    if args.json:
        print_json(details)
    else:
        print(describe(details))


def describe(details: "ModelDetails") -> str:
    """A heading with nothing under it is left out."""
    model = details.status
    parts = {
        "Model": [model.id],
        "Aliases": [", ".join(model.aliases)],
        "Kind": [model.kind or ""],
        "State": [model.state, model.reason, model.degraded],
        "Weights": [_weights(details)],
        "Memory": [memory_text(model.memory, model.memory_source)],
        "Context": [_context(details)],
        "Speed": [_speed(model.speed)],
        "Load time": [format_duration(model.load_seconds) if model.load_seconds else _UNKNOWN],
        "Snapshots": [_snapshots(model)],
        "Files": [f"{file.path} ({format_size(file.bytes)})" for file in details.files or ()],
        "Command": [shell.typed(details.command or ())],
        "Settings": [_setting(key, value) for key, value in (details.settings or {}).items()],
    }
    width = max(map(len, parts)) + 2
    lines = []
    for heading, texts in parts.items():
        for number, text in enumerate(filter(None, texts)):
            lines.append(("" if number else heading).ljust(width) + printable(text))
    return "\n".join(lines)


def _weights(details: "ModelDetails") -> str:
    facts = [details.architecture]
    if details.parameters:
        facts.append(f"{_rounded(details.parameters)} parameters")
    facts.append(details.quantisation)
    if details.weights_bytes:
        facts.append(format_size(details.weights_bytes))
    return ", ".join(filter(None, facts))


def _rounded(count: int) -> str:
    if count >= 10**9:
        return f"{count / 10**9:.1f} billion"
    if count >= 10**6:
        return f"{count / 10**6:.0f} million"
    return str(count)


def _context(details: "ModelDetails") -> str:
    facts = []
    if details.status.context:
        facts.append(f"{details.status.context} tokens for a request")
    if slots := len(details.status.slots):
        facts.append(f"{slots} slot{'s' * (slots > 1)}")
    if details.trained_context:
        facts.append(f"trained on {details.trained_context}")
    return ", ".join(facts)


def _speed(speed: "Speed") -> str:
    rates = {"prompt": speed.prompt, "generation": speed.generation}
    known = [f"{stage} {rate:.1f} tokens/s" for stage, rate in rates.items() if rate]
    return ", ".join(known) or _UNKNOWN


def _snapshots(model: "ModelStatus") -> str:
    if model.snapshots.enabled:
        return "on"
    return f"off: {model.snapshots.reason}"


def _setting(key: str, value: object) -> str:
    return f"{key}: {json.dumps(value, ensure_ascii=False)}"
