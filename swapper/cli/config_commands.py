"""swapper config ..."""

import sys
from argparse import Namespace
from collections import defaultdict
from typing import TYPE_CHECKING, Any, NoReturn

from swapper.cli.client import Client
from swapper.cli.configs import budget_of, places_of, read_source, source_of
from swapper.cli.output import print_json
from swapper.errors import CommandError, printable
from swapper.system import shell
from swapper.system.storage import explain

if TYPE_CHECKING:
    from swapper.config.types import Config, Model


def check(args: Namespace) -> None:
    result, notes = _check(args)
    if args.json:
        print_json(result)
    else:
        for kind in ("error", "warning"):
            for message in result[f"{kind}s"]:
                print(f"{kind}: {printable(message)}")
        for note in notes:
            print(f"note: {printable(note)}")
        if result["valid"]:
            count = len(result["models"])
            print(f"The config is valid, with {count} model{'' if count == 1 else 's'}.")
    sys.exit(0 if result["valid"] else 1)


def _check(args: Namespace) -> tuple[dict[str, Any], list[str]]:
    """The result, and the notes that are printed with it."""
    from swapper.config.problems import ConfigError

    try:
        config, warnings = source_of(args).read()
    except (ConfigError, CommandError) as error:
        errors = error.errors if isinstance(error, ConfigError) else [str(error)]
        return {"valid": False, "errors": errors, "warnings": [], "models": {}}, []
    except OSError as error:
        return {"valid": False, "errors": [explain(error)], "warnings": [], "models": {}}, []
    warnings += fit_warnings(config)
    models = {
        name: {
            "aliases": model.aliases,
            "ttl": model.ttl if (model.ttl or 0) % 1 else int(model.ttl or 0),
            "argv": model.cmd,
            "snapshots": _snapshots(model, config),
        }
        for name, model in config.models.items()
    }
    notes = _notes(models) if config.snapshots else []
    return {"valid": True, "errors": [], "warnings": warnings, "models": models}, notes


def validate(args: Namespace) -> None:
    """llama-swap's -validate, with the words that scripts look for."""
    try:
        config, warnings = read_source(source_of(args))
    except CommandError as error:
        _fail_validation(str(error))
    except OSError as error:
        _fail_validation(printable(explain(error)))
    for warning in warnings:
        print(f"warning: {printable(warning)}", file=sys.stderr)
    print(f"config is valid: {len(config.models)} model(s), {len(config.peers)} peer(s)")


def _fail_validation(reason: str) -> NoReturn:
    print(f"config validation failed: {reason}")
    sys.exit(1)


def _snapshots(model: "Model", config: "Config") -> dict[str, Any]:
    from swapper.engines import engine_for

    reason = config.why_no_snapshots or engine_for(model).why_no_snapshots(with_doubts=True)
    return {"enabled": reason is None, "reason": reason or ""}


def _notes(models: dict[str, Any]) -> list[str]:
    without = defaultdict(list)
    for name, model in models.items():
        if reason := model["snapshots"]["reason"]:
            without[reason].append(name)
    return [f"no snapshots for {', '.join(names)}: {why}." for why, names in without.items()]


def fit_warnings(config: "Config") -> list[str]:
    if config.budget is None:
        return []
    from swapper.cli.offline import books_of
    from swapper.memory import fit_warnings as of_memory

    return list(of_memory.fit_warnings(config.models.values(), books_of(config)))


def schema(args: Namespace) -> None:
    from swapper.config.schema import json_schema

    print_json(json_schema())


def reload(args: Namespace) -> None:
    for warning in Client(args.url).ask("POST", "/api/reload", timeout=None)["warnings"]:
        print(f"warning: {printable(warning)}")
    print("The config was reloaded.")


def init(args: Namespace) -> None:
    from swapper.config.types import Config
    from swapper.models.stores import Stock
    from swapper.models.writing import as_yaml
    from swapper.service.sources import catalog_of

    listing = catalog_of(places_of(args), budget_of(args)).read(Config(), Stock())
    entries = listing.entries
    notes = listing.notes
    found = {entry.model.id: entry.model for entry in entries}
    notes += fit_warnings(Config(models=found, budget=budget_of(args) or "auto"))
    for note in notes:
        print(printable(note), file=sys.stderr)
    if not entries:
        where = ", ".join(map(str, args.paths))
        raise CommandError(f"There is no GGUF model in {where}. Name a folder that has one.")
    text = as_yaml(entries, notes, args.budget or "auto")
    if args.output is None:
        sys.stdout.write(text)
        return
    try:
        with args.output.open("x", encoding="utf-8") as file:
            file.write(text)
    except OSError as error:
        message = f"Can't write {args.output}: {error.strerror}. Name a new file."
        raise CommandError(message) from None
    serve = shell.typed(["swapper", "serve", "--config", str(args.output)])
    print(f"Wrote {args.output}. Serve it with: {serve}")
