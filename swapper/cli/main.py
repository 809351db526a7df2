"""The command line. Each command's module is imported only when it runs, to start quickly."""

import argparse
import difflib
import gc
import importlib
import os
import re
import signal
import sys
from collections.abc import Iterable
from functools import partial
from pathlib import Path
from typing import Any

from swapper import __version__
from swapper.cli import environment
from swapper.cli.recipes import RECIPES
from swapper.errors import CommandError, printable, quote
from swapper.system.storage import explain

CONFIG_DIR = "merge this folder's .yaml files, after --config"
_GO_FLAG = re.compile(r"-(config|config-dir|listen|watch-config|tls-cert-file|tls-key-file)(=.*)?")
_URL = "the running swapper (default: $SWAPPER_URL, else http://127.0.0.1:8080)"
_PLACES = "./swapper.yaml, ./config.yaml, ~/.config/swapper/config.yaml or /etc/swapper/config.yaml"
_PATHS = "a GGUF file, or a folder with such files under it"
# What people type who know Ollama's commands.
_OLLAMAS = {
    "swapper": {
        **dict.fromkeys(("list", "ls", "show"), "models list"),
        **dict.fromkeys(("rm", "remove", "delete"), "models remove"),
        **dict.fromkeys(("stop", "unload"), "models unload"),
        **{"ps": "status", "start": "serve", "chat": "run", "install": "engine install"},
    },
    "swapper models": {"ls": "list", "rm": "remove", "delete": "remove", "stop": "unload"},
}
_SHARED: dict[str, dict[str, Any]] = {
    "url": {"help": f"{_URL}; its key is read from $SWAPPER_API_KEY"},
    "config": {"type": Path, "metavar": "FILE", "help": f"default: $SWAPPER_CONFIG, {_PLACES}"},
    "config-dir": {"type": Path, "metavar": "DIR", "help": CONFIG_DIR},
    "budget": {"metavar": "SIZE", "help": "auto, or a size such as 22GiB"},
    "paths": {"nargs": "*", "type": Path, "metavar": "PATH", "help": _PATHS},
    "json": {"action": "store_true", "help": "print JSON"},
}


class _Parser(argparse.ArgumentParser):
    """A parser that suggests the command that a mistyped word may mean."""

    _commands: Any = None

    def add_subparsers(self, **options: Any) -> Any:
        self._commands = super().add_subparsers(**options)
        return self._commands

    def parse_known_args(self, args: Any = None, namespace: Any = None) -> Any:
        if self._commands and args and not args[0].startswith("-"):
            _suggest_command(self, args[0], self._commands.choices)
        return super().parse_known_args(args, namespace)


def _suggest_command(parser: argparse.ArgumentParser, word: str, choices: Iterable[str]) -> None:
    meanings = {name: name for name in choices}
    if word not in meanings:
        meanings |= _OLLAMAS.get(parser.prog, {})
        _suggest(
            parser, word, {typed: f"{parser.prog} {meant}" for typed, meant in meanings.items()}
        )


def _suggest(parser: argparse.ArgumentParser, word: str, meanings: dict[str, str]) -> None:
    """Exit with a suggestion if the word is like a known one. Otherwise argparse will list them."""
    close = difflib.get_close_matches(word.lower(), meanings, n=1)
    if close:
        meant = meanings[close[0]]
        parser.exit(2, f"{parser.prog}: there is no {quote(word)}. Did you mean `{meant}`?\n")


def _checked_client(parser: argparse.ArgumentParser, word: str) -> str:
    _suggest_command(parser, word.lower(), RECIPES)
    return word.lower()


def _checked_format(parser: argparse.ArgumentParser, formats: tuple[str, ...], word: str) -> str:
    if word not in formats:
        _suggest(parser, word, {name: name for name in formats})
    return word


def _command(parent: Any, name: str, summary: str, runs: str, shared: str = "") -> Any:
    sentence = f"{summary[0].upper()}{summary[1:]}."
    parser = parent.add_parser(name, help=summary, description=sentence)
    parser.set_defaults(runs=runs)
    for option in shared.split():
        parser.add_argument(option if option == "paths" else f"--{option}", **_SHARED[option])
    return parser


def _group(parent: Any, name: str, summary: str) -> Any:
    parser = parent.add_parser(name, help=summary)
    parser.set_defaults(runs=None, help_of=parser)
    return parser.add_subparsers(metavar="COMMAND")


def build_parser() -> argparse.ArgumentParser:
    parser = _Parser(
        prog="swapper",
        description="Serve several local LLMs at one address: swap them within a memory budget, "
        "cut no reply, and keep every conversation's cache.",
        epilog="To begin: `swapper run ggml-org/gemma-3-1b-it-GGUF`, or `swapper serve`. "
        "llama-swap's flags work too, as in `swapper -config config.yaml`.",
    )
    parser.add_argument("--version", action="version", version=f"swapper {__version__}")
    parser.set_defaults(runs=None, help_of=parser)
    commands = parser.add_subparsers(metavar="COMMAND")

    summary = "chat with a model; it is pulled, and a server is started, if need be"
    chat = _command(commands, "run", summary, "chat:run", "url config budget")
    chat.add_argument("name", metavar="NAME", help="a model, or REPO[:QUANT] on Hugging Face")
    chat.add_argument("prompt", nargs="*", metavar="PROMPT", help="it follows any standard input")
    chat.add_argument("--yes", "-y", action="store_true", help="install a missing engine unasked")
    summary = "fetch a model from Hugging Face"
    pull = _command(commands, "pull", summary, "pulling:run", "url config budget")
    pull.add_argument("name", metavar="REPO[:QUANT]", help="default: the best that fits the budget")

    sources = "paths config config-dir budget"
    serve = _command(commands, "serve", "run the proxy", "serve:run", sources)
    serve.set_defaults(as_llama_swap=False)
    serve.add_argument("--listen", metavar="HOST:PORT", help="default: 127.0.0.1:8080")
    serve.add_argument("--watch-config", action="store_true", help="reload when the config changes")
    serve.add_argument("--tls-cert-file", type=Path, metavar="FILE", help="serve HTTPS with this")
    serve.add_argument("--tls-key-file", type=Path, metavar="FILE", help="the certificate's key")
    serve.add_argument("--until-input-ends", action="store_true", help=argparse.SUPPRESS)
    serve.add_argument("--ready-pipe", type=int, help=argparse.SUPPRESS)
    formats = ("text", "json")
    known_format = partial(_checked_format, serve, formats)
    serve.add_argument(
        "--log-format", type=known_format, choices=formats, help="default: the config's"
    )

    summary = "print the settings that connect a client to this swapper; it edits nothing"
    connect = _command(commands, "connect", summary, "connect:run", "url config")
    connect.add_argument("client", type=partial(_checked_client, connect), choices=RECIPES)
    connect.add_argument("paths", **_SHARED["paths"] | {"help": "as for `serve`, if none runs"})
    summary = "default: defaultModel, else the one with the longest context"
    connect.add_argument("--model", "-m", metavar="NAME", help=summary)
    connect.add_argument("--editor", metavar="NAME", help="for Aider's architect mode")

    summary = "show memory, models, who waits for what, and what the cache has saved"
    status = _command(commands, "status", summary, "status:show_status", "url json")
    status.add_argument("--watch", "-w", action="store_true", help="show it again every second")
    logs = _command(commands, "logs", "show swapper's log, or a model's", "status:show_logs", "url")
    logs.add_argument("name", nargs="?", metavar="NAME", help="a model, or `upstream` for all")
    logs.add_argument("--follow", "-f", action="store_true", help="keep showing new lines")

    summary = "show the latest requests, why each missed its cache, and what had changed"
    requests = _command(commands, "requests", summary, "requests:list_requests", "url json")
    requests.add_argument("--last", type=int, default=20, metavar="N", help="default: 20")
    requests.add_argument("--misses", action="store_true", help="only those that have a reason")

    summary = "finish running replies, free all memory, and refuse requests until resumed"
    pause = _command(commands, "pause", summary, "pausing:pause", "url")
    summary = "resume by itself after this long, such as 90m or 2h"
    pause.add_argument("--for", dest="duration", metavar="DURATION", help=summary)
    _command(commands, "resume", "end a pause", "pausing:resume", "url")

    summary = "check the engine, the GPU, the config, ports, folders and limits"
    _command(commands, "doctor", summary, "doctor:run", "paths url config json")
    engine = _group(commands, "engine", "install llama.cpp")
    summary = "fetch llama.cpp's own build for this machine, or bring it up to date"
    fetch = _command(engine, "install", summary, "engine:install")
    fetch.add_argument("--backend", type=str.lower, help="cuda, vulkan, rocm, metal or cpu")

    models = _group(commands, "models", "list, load, unload, remove or plan the models")
    summary = "show each model's state, memory, slots and queue"
    _command(models, "list", summary, "models:list_models", "url config json")
    summary = "load a model, or restart it at another size once its replies have finished"
    load = _command(models, "load", summary, "models:load_model", "url json")
    load.add_argument("name", metavar="NAME")
    load.add_argument("--slots", type=int, metavar="N", help="the number of slots")
    load.add_argument("--context", type=int, metavar="N", help="tokens for all slots together")
    load.add_argument("--gpu-layers", type=int, metavar="N", help="layers on the GPU")
    load.add_argument("--reset", action="store_true", help="go back to the config's size")
    summary = "stop a model once its replies have finished"
    unload = _command(models, "unload", summary, "models:unload_model", "url")
    which = unload.add_mutually_exclusive_group(required=True)
    which.add_argument("name", nargs="?", metavar="NAME")
    which.add_argument("--all", action="store_true", help="stop every model")
    summary = "delete models that swapper has pulled"
    remove = _command(models, "remove", summary, "removing:run", "url")
    which = remove.add_mutually_exclusive_group(required=True)
    which.add_argument("names", nargs="*", default=[], metavar="NAME")
    which.add_argument("--all", action="store_true", help="all that swapper has pulled")
    remove.add_argument("--yes", "-y", action="store_true", help="don't ask first")
    summary = "show what the models need and what fits, without loading any"
    plan = _command(models, "plan", summary, "plan:run", "url config budget json")
    plan.add_argument(
        "name", nargs="?", metavar="NAME", help="a model, or the path of a folder or file"
    )

    config = _group(commands, "config", "check, write or reload a config")
    summary = "check a config, and warn of what will fail when its models start"
    _command(config, "check", summary, "config_commands:check", f"{sources} json")
    _command(config, "schema", "print a JSON Schema for editors", "config_commands:schema")
    summary = "make the server read its config again"
    _command(config, "reload", summary, "config_commands:reload", "url")
    summary = "print a commented config for the GGUF models in folders or files"
    init = _command(config, "init", summary, "config_commands:init", "budget")
    init.add_argument("paths", **_SHARED["paths"] | {"nargs": "+"})
    init.add_argument("--output", "-o", type=Path, metavar="FILE", help="write it to a new file")

    sessions = _group(commands, "sessions", "list, show or forget cached conversations")
    summary = "show the cached conversations"
    listing = _command(sessions, "list", summary, "sessions:list_sessions", "url json")
    summary = "print the text of a cached conversation of your own key"
    show = _command(sessions, "show", summary, "sessions:show_session", "url json")
    show.add_argument("id", metavar="ID", help="an id or a session's name")
    summary = "erase conversations from slots, RAM and the disk"
    forget = _command(sessions, "forget", summary, "sessions:forget_sessions", "url")
    forget.add_argument("ids", nargs="*", metavar="ID", help="an id or a session's name")
    forget.add_argument("--all", action="store_true", help="forget every conversation")
    for command in listing, forget:
        command.add_argument("--key", metavar="NAME", help="those of another key; for admins")

    service = _group(commands, "service", "run swapper under systemd")
    summary = "write a systemd unit for this installation and config"
    install = _command(service, "install", summary, "service:install", "paths config")
    install.add_argument("--user", action="store_true", help="for your systemd, not the system's")
    install.add_argument("--print", action="store_true", help="print the unit, and write nothing")
    install.add_argument("--listen", default="127.0.0.1:8080", metavar="HOST:PORT")
    summary = "stop the service, and remove its unit"
    uninstall = _command(service, "uninstall", summary, "service:uninstall")
    uninstall.add_argument("--user", action="store_true", help="yours, not the system's")
    return parser


def parse(words: list[str]) -> argparse.Namespace:
    """llama-swap's flags work with one dash or two, and with no command they mean `serve`."""
    words = [f"-{word}" if _GO_FLAG.fullmatch(word) else word for word in words]
    words = [re.sub(r"^(--watch-config)=(true|1)$", r"\1", word) for word in words]
    words = [word for word in words if word not in ("--watch-config=false", "--watch-config=0")]
    if "-version" in words:
        print(f"version: {__version__} (unknown), built at unknown")
        sys.exit(0)
    if not words or not words[0].startswith("-") or words[0] in ("-h", "--help", "--version"):
        return _parse(words)
    args = _parse(["serve", *words])
    args.as_llama_swap = True
    return args


def _parse(words: list[str]) -> argparse.Namespace:
    """argparse takes only the paths, or the words of a prompt, that stand together."""
    parser = build_parser()
    args, rest = parser.parse_known_args(words)
    many = "paths" if hasattr(args, "paths") else "prompt"
    if rest and (not hasattr(args, many) or any(word.startswith("-") for word in rest)):
        is_routers = any(word.startswith(("--models-dir", "--models-preset")) for word in rest)
        hint = ". Write `swapper serve FOLDER --config PRESETS.ini`" * is_routers
        parser.error(f"unrecognized arguments: {' '.join(rest)}{hint}")
    if rest:
        setattr(args, many, [*getattr(args, many), *map(Path if many == "paths" else str, rest)])
    return args


def _import(name: str) -> object:
    """Import a command's module, quickly.

    A fifth of the time would go to collecting garbage, and to httpx's own command line, which
    imports rich and click. httpx does without that module when it can't be imported.
    """
    sys.modules.setdefault("httpx._main", None)  # type: ignore[arg-type]
    gc.disable()
    try:
        return importlib.import_module(name)
    finally:
        gc.freeze()
        gc.enable()


def main() -> None:
    # SIGHUP asks `serve` to reload, and may come before that is ready for it.
    hangups: list[int] = []
    on_hangup = signal.signal(signal.SIGHUP, lambda number, frame: hangups.append(number))
    args = parse(sys.argv[1:])
    args.early_signals = hangups
    if args.runs != "serve:run":
        signal.signal(signal.SIGHUP, on_hangup)
    if args.runs is None:
        args.help_of.print_help(sys.stderr)
        sys.exit(2)
    environment.prepare()
    module, _, function = args.runs.partition(":")
    try:
        getattr(_import(f"swapper.cli.{module}"), function)(args)
        sys.stdout.flush()
    except CommandError as error:
        sys.exit(str(error))
    except KeyboardInterrupt:
        sys.exit(130)
    except BrokenPipeError:  # as under `| head`
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    except OSError as error:
        if not isinstance(error.filename, str | os.PathLike):
            raise
        sys.exit(printable(explain(error)))
