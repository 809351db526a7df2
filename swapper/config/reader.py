"""From files to a Config: parse, expand macros, decode, then settle what keys mean together."""

import functools
import itertools
import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from swapper.config import document
from swapper.config.checks import check_references
from swapper.config.coexistence import settle_coexistence
from swapper.config.decoding import decode, keys_of
from swapper.config.document import Entries, is_empty
from swapper.config.macros import PORT, Expander, fill_environment
from swapper.config.merging import merge
from swapper.config.problems import ConfigError, Place, Report
from swapper.config.secrets import find_secrets
from swapper.config.sections import Discovered, Snapshots
from swapper.config.text import as_utf8
from swapper.config.types import Config, Model
from swapper.config.units import MIB, parse_size

DEFAULT_MAX_SIZE = 16 * MIB
MIN_HEALTH_CHECK_TIMEOUT = 15  # as in llama-swap


@dataclass(frozen=True)
class Loaded:
    config: Config
    report: Report
    texts: Mapping[Path, bytes] = field(default_factory=dict)  # of its files


def load(
    path: Path | None, environ: Mapping[str, str] = os.environ, folder: Path | None = None
) -> Loaded:
    """The file, then those of the folder. Raises ConfigError, with every error that was found."""
    return finish(read_draft(path, environ, folder), environ)


def read_draft(path: Path | None, environ: Mapping[str, str], folder: Path | None) -> Loaded:
    """Each key by itself. Models may still be added before `finish`."""
    max_size = _max_size(environ)
    try:
        files = _files(path, folder)
    except OSError as error:  # it may hold the keys
        cause = f"can't read this folder ({error.strerror})"
        raise ConfigError(f"{folder}: {cause}. Check --config-dir.") from None
    texts = {file: _read(file, max_size) for file in files}
    roots = [document.parse(text, str(file), max_size) for file, text in texts.items()]
    if not roots:
        raise ConfigError(f"{folder}: there is no .yaml or .yml file here. Check --config-dir.")
    return replace(_interpret(functools.reduce(merge, roots), environ, max_size), texts=texts)


def finish(draft: Loaded, environ: Mapping[str, str]) -> Loaded:
    report = draft.report.copy()
    config = replace(settle(draft.config), secrets=find_secrets(draft.config, environ))
    check_references(config, report)
    config = settle_coexistence(config, report)
    report.raise_errors()
    return Loaded(config, report)


def config_files(path: Path | None, folder: Path | None) -> list[Path]:
    """Those to watch. A folder that can't be read has none."""
    try:
        return _files(path, folder)
    except OSError:
        return _files(path, None)


def _files(path: Path | None, folder: Path | None) -> list[Path]:
    found = sorted(p for p in folder.iterdir() if p.suffix in (".yaml", ".yml")) if folder else []
    return list({os.path.realpath(p): p for p in ([path] if path else []) + found}.values())


def _max_size(environ: Mapping[str, str]) -> int:
    try:
        return parse_size(environ.get("SWAPPER_MAX_CONFIG_SIZE", str(DEFAULT_MAX_SIZE)))
    except ValueError as error:
        raise ConfigError(f"SWAPPER_MAX_CONFIG_SIZE: {error}.") from None


def _read(path: Path, max_size: int) -> bytes:
    place = Place(str(path))
    try:
        with path.open("rb") as file:
            data = file.read(max_size + 1)
    except OSError as error:
        fix = "Check the path given to --config"
        if isinstance(error, PermissionError):
            fix = "Correct its permissions and its folder's, or name another with --config"
        if os.path.isdir(path):  # noqa: PTH112 (Path.is_dir raises for a closed folder)
            fix = "It is a folder: leave --config out for models, or use --config-dir for configs"
        message = f"can't read this file ({error.strerror}). {fix}"
        raise ConfigError.at(place, "", message) from None
    if len(data) > max_size:
        raise ConfigError.at(place, "", document.too_large(max_size, "text"))
    return as_utf8(data)


def _interpret(root: Entries, environ: Mapping[str, str], max_size: int) -> Loaded:
    report = Report(places={"": root.place})
    root = fill_environment(root, environ)
    try:
        root = Expander(report, keys_of(Config), max_size).document(root)
    except RecursionError:
        message = "macros use each other too many levels deep. Write some of them out"
        raise ConfigError.at(root.place, "macros", message) from None
    report.raise_errors()
    config = decode(_without_idle_settings(root, report), Config, "", report)
    report.raise_errors()
    return Loaded(config, report)


def _without_idle_settings(root: Entries, report: Report) -> Entries:
    """Beside a `cmd`, `context` and `args` are ignored like unknown keys, whatever they hold."""
    if not isinstance(models := root.entries.get("models"), Entries):
        return root
    entries = dict(models.entries)
    for name, model in models.entries.items():
        if isinstance(model, Entries) and (cmd := model.entries.get("cmd")) and not is_empty(cmd):
            for idle in sorted(model.entries.keys() & keys_of(Discovered)):
                key = f"models.{name}.{idle}"
                report.places[key] = model.key_places[idle]
                fix = "Put the flags in the command"
                report.warn(key, f"this has no effect beside `cmd`. {fix}", "note")
            kept = {k: v for k, v in model.entries.items() if k not in keys_of(Discovered)}
            entries[name] = replace(model, entries=kept)
    return replace(root, entries=root.entries | {"models": replace(models, entries=entries)})


def settle(config: Config) -> Config:
    """Fill in what one key inherits from another, so that no reader of the config has to."""
    needing = (name for name, model in config.models.items() if PORT in " ".join(model.cmd))
    ports = dict(zip(sorted(needing, key=str.encode), itertools.count(config.start_port)))

    def settle_model(name: str, model: Model) -> Model:
        def fill_port(value: Any) -> Any:
            if isinstance(value, dict):
                return {name: fill_port(item) for name, item in value.items()}
            if isinstance(value, list):
                return [fill_port(item) for item in value]
            return value.replace(PORT, str(ports.get(name))) if isinstance(value, str) else value

        by_id = (alias for alias in model.filters.set_params_by_id if alias != name)
        own = model.send_loading_state
        return replace(
            model,
            id=name,
            port=ports.get(name, 0),
            macros={},
            aliases=tuple(dict.fromkeys([*model.aliases, *by_id])),
            name=fill_port(model.name),
            description=fill_port(model.description),
            metadata=fill_port(model.metadata),
            send_loading_state=config.send_loading_state if own is None else own,
            ttl=config.global_ttl if model.ttl is None else model.ttl,
            unload_timeout=model.unload_timeout or config.unload_timeout or Config.unload_timeout,
        )

    return replace(
        config,
        models={name: settle_model(name, model) for name, model in config.models.items()},
        macros={},
        health_check_timeout=max(config.health_check_timeout, MIN_HEALTH_CHECK_TIMEOUT),
        snapshots=Snapshots() if config.snapshots is True else config.snapshots,
    )
