"""Finding and reading the config for a command."""

import os
import sys
from argparse import Namespace
from pathlib import Path
from typing import TYPE_CHECKING

from swapper.errors import CommandError, printable
from swapper.models import walking
from swapper.system import presence, shell
from swapper.system.storage import config_home, homes, nearest_visible

if TYPE_CHECKING:
    from swapper.config.types import Config
    from swapper.memory.budget import Size
    from swapper.service.guarded_source import GuardedSource
    from swapper.service.sources import Source


def find_config(given: Path | None) -> Path | None:
    if named := given or os.environ.get("SWAPPER_CONFIG"):
        return Path(named)
    own = config_home() / "swapper/config.yaml"
    for path in (Path("swapper.yaml"), Path("config.yaml"), own, *homes.MACHINE_CONFIGS):
        try:
            if presence.is_file(path):
                return path
        except PermissionError:
            if _had_keys(path) or (path == own and os.path.lexists(own.parent)):
                return path  # reading it says what is wrong
            if path.name == "config.yaml":
                cause = f"{nearest_visible(path.absolute())} can't be entered"
                print(f"{printable(cause)}, so no config was looked for there.", file=sys.stderr)
    return None


def _had_keys(file: Path) -> bool:
    from swapper.service import known_keys

    return known_keys.read(known_keys.path_for(file, None)).has_keys


def _expanded(path: Path) -> Path:
    """An unknown `~name` stays as it is, as in a shell."""
    try:
        return path.expanduser()
    except RuntimeError:
        return path


def places_of(args: Namespace) -> list[Path]:
    """The folders and files of models. One that is missing is skipped, unless all are."""
    from swapper.models.scan import why_no_model

    places = [_expanded(path) for path in getattr(args, "paths", ()) if not _is_config(path)]
    if places and all(map(walking.is_gone, places)):
        fix = "Give a folder of GGUF files, or one such file"
        raise CommandError(f"{places[0]} is not a folder or a file. {fix}.")
    for place in places:
        if (
            walking.exists(place)
            and not walking.is_folder(place)
            and (reason := why_no_model(place))
        ):
            raise CommandError(f"{place} can't be served: {reason}.")
    return places


def _is_config(path: Path) -> bool:
    return path.suffix.lower() in (".yaml", ".yml", ".ini") and not walking.is_folder(path)


def _config_of(args: Namespace) -> Path | None:
    given = [
        *filter(None, [getattr(args, "config", None)]),
        *filter(_is_config, getattr(args, "paths", ())),
    ]
    if len(given) > 1:
        fix = "Give one, or put them in a folder for --config-dir"
        raise CommandError(f"{given[0]} and {given[1]} are both configs. {fix}.")
    return _expanded(given[0]) if given else None


def budget_of(args: Namespace) -> "Size | None":
    from swapper.config.values import parse_budget

    try:
        return parse_budget(args.budget) if getattr(args, "budget", None) else None
    except ValueError as error:
        raise CommandError(f"--budget: {error}.") from None


def source_of(args: Namespace) -> "GuardedSource":
    from swapper.service.guarded_source import GuardedSource

    places = places_of(args)
    config_dir = getattr(args, "config_dir", None)
    file = _config_of(args) if places or config_dir else find_config(_config_of(args))
    if places and not (file or config_dir):
        _tell_of_unread_config()
    if getattr(args, "as_llama_swap", False) and not (file or places or config_dir):
        raise CommandError("There is no config.yaml here. Name one with -config FILE.")
    given = {"budget": budget_of(args), "log_format": getattr(args, "log_format", None)}
    overrides = {name: value for name, value in given.items() if value is not None}
    port = listen_address(address_of(args))[1] if hasattr(args, "listen") else 0
    return GuardedSource(file, places, config_dir, overrides, port=port)


def _tell_of_unread_config() -> None:
    """Whoever has written one expects its keys and settings to hold."""
    if unread := find_config(None):
        fix = f"To use its keys and settings, add --config {shell.quote(str(unread))}"
        print(printable(f"{unread} is not read, as you have named models. {fix}."), file=sys.stderr)


def address_of(args: Namespace) -> str:
    """Where a command that has --listen will serve."""
    if args.listen:
        return str(args.listen)
    if getattr(args, "as_llama_swap", False):
        return ":8443" if args.tls_cert_file else ":8080"
    return "127.0.0.1:8080"


def read_source(source: "Source") -> tuple["Config", list[str]]:
    from swapper.config.problems import ConfigError

    try:
        return source.read()
    except ConfigError as error:
        raise CommandError(str(error)) from None


def listen_address(address: str) -> tuple[str, int]:
    from swapper.config.values import split_address

    try:
        return split_address(address)
    except ValueError as error:
        raise CommandError(f"--listen: {error}.") from None
