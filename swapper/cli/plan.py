"""swapper models plan"""

from argparse import Namespace
from pathlib import Path
from typing import Any
from urllib.parse import urlencode

from swapper.cli.models import ask_or_work_out, memory_text
from swapper.cli.output import print_json, table
from swapper.config.units import format_size
from swapper.errors import printable
from swapper.models.walking import is_gone


def run(args: Namespace) -> None:
    may_be_a_path = args.name and (Path(args.name).name != args.name or args.name.endswith(".gguf"))
    if may_be_a_path and not is_gone(Path(args.name)):
        args.paths = [Path(args.name)]
        args.name = None
    if getattr(args, "paths", None) or (args.config and not args.url):
        from swapper.cli import offline

        plan = offline.plan(args)
    else:
        path = "/api/plan?" + urlencode({"model": args.name or "", "budget": args.budget or ""})
        plan = ask_or_work_out(args, lambda client: client.ask("GET", path, timeout=None), "plan")
    if args.json:
        print_json(plan)
        return
    sizes = ", ".join(f"{device} {format_size(size)}" for device, size in plan["budget"].items())
    print(f"Budget: {sizes}" if plan["budget_is_set"] else f"No budget is set. There is: {sizes}")
    for model in plan["models"]:
        print("", *_describe(model), sep="\n")
    if plan["all_fit_together"] and not args.name:
        print("\nAll of them fit together.")
    if not plan["budget_is_set"]:
        print("\nThis goes by memory alone. Without `budget`, groups, a matrix or pools decide.")


def _describe(model: dict[str, Any]) -> list[str]:
    name = printable(model["id"])
    if model["fits"] is None:
        return [f"{name}: unknown until it has run once, which it will do alone."]
    lines = [f"{name}: {memory_text(model['memory'], model['memory_source'])}"]
    if model["estimate"]:
        heads = ("DEVICE", "WEIGHTS", f"KV ({model['context']} TOKENS)", "BUFFERS", "ESTIMATE")
        rows = [
            (device, *map(format_size, (*parts.values(), sum(parts.values()))))
            for device, parts in model["estimate"].items()
        ]
        lines += table(heads, rows).splitlines()
    if model["fits"] and model.get("degraded"):
        lines.append(f"Runs degraded: {model['degraded']}.")
    if model["fits"]:
        beside = printable(", ".join(model["fits_beside"]))
        lines.append(f"Fits beside each of: {beside}" if beside else "Fits beside no other model.")
    else:
        lines.append(f"Does not fit. {model['advice']}".strip())
    if sizes := [f"{s['slots']} x {s['context']}" for s in model["slots"] if s["context"]]:
        lines.append(f"Slots x context that fit alone: {', '.join(sizes)}")
    return [lines[0], *(f"  {line}" for line in lines[1:])]
