"""swapper config ..."""

import sys
from argparse import Namespace
from collections import defaultdict
from typing import TYPE_CHECKING, Any

from swapper.cli.client import Client
from swapper.cli.configs import budget_of, find_config, folder_of
from swapper.cli.output import print_json
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.config.types import Config, Model

_OFF = "snapshots are turned off in the config"


def check(args: Namespace) -> None:
    result = _check(args)
    if args.json:
        print_json(result)
    else:
        for kind in ("error", "warning"):
            for message in result[f"{kind}s"]:
                print(f"{kind}: {printable(message)}")
        for note in _notes(result["models"]):
            print(f"note: {printable(note)}")
        if result["valid"]:
            count = len(result["models"])
            print(f"The config is valid, with {count} model{'' if count == 1 else 's'}.")
    sys.exit(0 if result["valid"] else 1)


def _check(args: Namespace) -> dict[str, Any]:
    from swapper.config.problems import ConfigError
    from swapper.config.reader import load
    from swapper.service.diagnosis import diagnose

    try:
        path = args.config if args.config_dir else find_config(args.config)
        loaded = load(path, folder=args.config_dir)
    except (ConfigError, CommandError) as error:
        errors = error.errors if isinstance(error, ConfigError) else [str(error)]
        return {"valid": False, "errors": errors, "warnings": [], "models": {}}
    diagnose(loaded.config, loaded.report)
    loaded.report.warnings += _fit_warnings(loaded.config)
    models = {
        name: {
            "aliases": model.aliases,
            "ttl": model.ttl if (model.ttl or 0) % 1 else int(model.ttl or 0),
            "argv": model.cmd,
            "snapshots": _snapshots(model, loaded.config),
        }
        for name, model in loaded.config.models.items()
    }
    return {"valid": True, "errors": [], "warnings": loaded.report.warnings, "models": models}


def _snapshots(model: "Model", config: "Config") -> dict[str, Any]:
    from swapper.engines import engine_for

    reason = engine_for(model).why_no_snapshots(with_doubts=True) if config.snapshots else _OFF
    return {"enabled": reason is None, "reason": reason or ""}


def _notes(models: dict[str, Any]) -> list[str]:
    without = defaultdict(list)
    for name, model in models.items():
        if (reason := model["snapshots"]["reason"]) not in ("", _OFF):
            without[reason].append(name)
    return [f"no snapshots for {', '.join(names)}: {why}." for why, names in without.items()]


def _fit_warnings(config: "Config") -> list[str]:
    if config.budget is None:
        return []
    from swapper.cli.offline import books_of
    from swapper.memory.fit_warnings import fit_warnings

    return list(fit_warnings(config.models.values(), books_of(config)))


def schema(args: Namespace) -> None:
    from swapper.config.schema import json_schema

    print_json(json_schema())


def reload(args: Namespace) -> None:
    for warning in Client(args.url).ask("POST", "/api/reload", timeout=None)["warnings"]:
        print(f"warning: {printable(warning)}")
    print("The config was reloaded.")


def init(args: Namespace) -> None:
    from swapper.config.types import Config
    from swapper.models.writing import as_yaml
    from swapper.service.sources import catalog_of

    folder = folder_of(args)
    assert folder
    entries, notes = catalog_of(folder, budget_of(args)).read()
    found = {entry.model.id: entry.model for entry in entries}
    notes += _fit_warnings(Config(models=found, budget=budget_of(args) or "auto"))
    for note in notes:
        print(printable(note), file=sys.stderr)
    if not entries:
        raise CommandError(f"There is no GGUF model in {folder}. Name a folder that has one.")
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
    print(f"Wrote {args.output}. Serve it with: swapper serve --config {args.output}")
