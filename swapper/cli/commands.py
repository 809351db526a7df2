"""The commands and their arguments. Each names the function that runs it, as `module:function`."""

import argparse
from pathlib import Path
from typing import Any

from swapper import __version__
from swapper.cli import completion, flag_values
from swapper.cli.parser import Parser
from swapper.cli.recipes import RECIPES
from swapper.system.storage import homes

_URL = "the running swapper (default: $SWAPPER_URL, else http://127.0.0.1:8080)"
_PLACES = f"./swapper.yaml, ./config.yaml, {homes.SHOWN_CONFIGS}"
_PATHS = "a GGUF file, or a folder with such files under it"
_CONFIG_DIR = "merge this folder's .yaml files, after --config"
_SHARED: dict[str, dict[str, Any]] = {
    "url": {"help": f"{_URL}; its key is read from $SWAPPER_API_KEY"},
    "config": {"type": Path, "metavar": "FILE", "help": f"default: $SWAPPER_CONFIG, {_PLACES}"},
    "config-dir": {"type": Path, "metavar": "DIR", "help": _CONFIG_DIR},
    "budget": {"metavar": "SIZE", "help": "auto, or a size such as 22GiB"},
    "paths": {"nargs": "*", "type": Path, "metavar": "PATH", "help": _PATHS},
    "json": {"action": "store_true", "help": "print JSON"},
}
_SOURCES = "paths config config-dir budget"


def build_parser() -> Parser:
    parser = Parser(
        prog="swapper",
        description="Serve several local LLMs at one address: swap them within a memory budget, "
        "cut no reply, and keep every conversation's cache.",
        epilog="To begin: `swapper run ggml-org/gemma-3-1b-it-GGUF`, or `swapper serve`. "
        "llama-swap's flags work too, as in `swapper -config config.yaml`.",
    )
    parser.add_argument("--version", "-v", "-V", action="version", version=f"swapper {__version__}")
    parser.set_defaults(runs=None, help_of=parser)
    commands = parser.add_subparsers(metavar="COMMAND")
    _add_run_and_pull(commands)
    _add_serve(commands)
    _add_connect(commands)
    _add_list(commands)
    _add_status(commands, "status")
    _add_logs_and_requests(commands)
    _add_usage(commands)
    _add_unload(commands, "stop")
    _add_remove(commands, "rm")
    _add_pausing(commands)
    _add_doctor_and_engine(commands)
    _add_models(commands)
    _add_config(commands)
    _add_sessions(commands)
    _add_service(commands)
    _add_status(commands, "ps", listed_as="the same as `status`")
    _add_about(commands, parser)
    return parser


def _command(
    parent: Any, name: str, summary: str, runs: str, shared: str = "", listed_as: str = ""
) -> Parser:
    sentence = f"{summary[0].upper()}{summary[1:]}."
    parser: Parser = parent.add_parser(name, help=listed_as or summary, description=sentence)
    parser.set_defaults(runs=runs)
    for option in shared.split():
        parser.add_argument(option if option == "paths" else f"--{option}", **_SHARED[option])
    return parser


def _group(parent: Any, name: str, summary: str) -> Any:
    parser = parent.add_parser(name, help=summary)
    parser.set_defaults(runs=None, help_of=parser)
    return parser.add_subparsers(metavar="COMMAND")


def _add_model(parent: Any, *names: str, **options: Any) -> None:
    """An argument that names a model, which a shell can complete."""
    argument = parent.add_argument(*names, metavar="NAME", **options)
    argument.completer = completion.model_names


def _add_address(command: Parser) -> None:
    """`reading.py` makes a --listen of the other two."""
    summary = "default: 127.0.0.1:8080"
    command.add_argument("--listen", type=flag_values.address, metavar="HOST:PORT", help=summary)
    command.add_argument("--host", help="in place of --listen; default: 127.0.0.1")
    summary = "in place of --listen; default: 8080"
    command.add_argument("--port", type=flag_values.port, metavar="N", help=summary)


def _add_run_and_pull(commands: Any) -> None:
    summary = "chat with a model; it is pulled, and a server is started, if need be"
    chat = _command(commands, "run", summary, "chat:run", "url config budget")
    _add_model(chat, "name", help="a model, or REPO[:QUANT] on Hugging Face")
    summary = "it follows any standard input"
    chat.add_argument("prompt", nargs="*", default=[], metavar="PROMPT", help=summary)
    chat.add_argument("--system", metavar="TEXT", help="the system prompt")
    chat.add_argument("--yes", "-y", action="store_true", help="install a missing engine unasked")
    summary = "fetch a model from Hugging Face"
    pull = _command(commands, "pull", summary, "pulling:run", "url config budget")
    pull.add_argument("name", metavar="REPO[:QUANT]", help="default: the best that fits the budget")


def _add_serve(commands: Any) -> None:
    serve = _command(commands, "serve", "run the proxy", "serve:run", _SOURCES)
    serve.set_defaults(as_llama_swap=False)
    _add_address(serve)
    serve.add_argument("--watch-config", action="store_true", help="reload when the config changes")
    serve.add_argument("--tls-cert-file", type=Path, metavar="FILE", help="serve HTTPS with this")
    serve.add_argument("--tls-key-file", type=Path, metavar="FILE", help="the certificate's key")
    flag_values.add_choice(serve, "--log-format", ("text", "json"), "default: the config's")
    serve.add_argument(
        "--validate",
        action="store_const",
        dest="runs",
        const="config_commands:validate",
        default="serve:run",
        help="only check the config, as llama-swap does; `config check` says more",
    )
    serve.add_argument("--until-input-ends", action="store_true", help=argparse.SUPPRESS)
    serve.add_argument("--ready-pipe", type=int, help=argparse.SUPPRESS)


def _add_connect(commands: Any) -> None:
    summary = "print the settings that connect a client to this swapper; it edits nothing"
    connect = _command(commands, "connect", summary, "connect:run", "url config")
    flag_values.add_choice(connect, "client", RECIPES, "the program to connect")
    summary = "as for `serve`, if none runs"
    connect.add_argument("paths", nargs="*", type=Path, metavar="PATH", help=summary)
    summary = "default: defaultModel, else the one with the longest context"
    _add_model(connect, "--model", "-m", help=summary)
    _add_model(connect, "--editor", help="for Aider's architect mode")


def _add_status(commands: Any, name: str, listed_as: str = "") -> None:
    summary = "show memory, models, who waits for what, and what the cache has saved"
    status = _command(commands, name, summary, "status:show_status", "url json", listed_as)
    status.add_argument("--watch", "-w", action="store_true", help="show it again every second")


def _add_logs_and_requests(commands: Any) -> None:
    logs = _command(commands, "logs", "show swapper's log, or a model's", "logs:run", "url")
    summary = "a model, `upstream` for all models, or `http` for the access log"
    _add_model(logs, "name", nargs="?", help=summary)
    logs.add_argument("--follow", "-f", action="store_true", help="keep showing new lines")
    summary = "begin with only the last N lines"
    logs.add_argument("--lines", "--tail", "-n", type=flag_values.count, metavar="N", help=summary)

    summary = "show the latest requests, why each missed its cache, and what had changed"
    requests = _command(commands, "requests", summary, "requests:list_requests", "url json")
    requests.add_argument("--last", "-n", type=int, default=20, metavar="N", help="default: 20")
    requests.add_argument("--misses", action="store_true", help="only those that have a reason")


def _add_usage(commands: Any) -> None:
    summary = "show the requests, tokens, waits and saved time of the past days"
    usage = _command(commands, "usage", summary, "usage:run", "url config json")
    summary = "such as 24h, 30d, 2026-03-31 or all; default: 7d"
    usage.add_argument("--since", type=flag_values.period, metavar="WHEN", help=summary)
    flag_values.add_choice(usage, "--by", ("model", "key", "day"), "default: model")
    erasing = usage.add_mutually_exclusive_group()
    summary = "erase all figures of the key with this name or id; for admins"
    erasing.add_argument("--erase", metavar="KEY", help=summary)
    erasing.add_argument("--erase-all", action="store_true", help="erase everybody's")


def _add_pausing(commands: Any) -> None:
    summary = "finish running replies, free all memory, and refuse requests until resumed"
    pause = _command(commands, "pause", summary, "pausing:pause", "url")
    summary = "resume by itself after this long, such as 90m or 2h"
    pause.add_argument("--for", dest="duration", metavar="DURATION", help=summary)
    _command(commands, "resume", "end a pause", "pausing:resume", "url")


def _add_doctor_and_engine(commands: Any) -> None:
    summary = "check the engine, the GPU, the config, ports, folders and limits"
    _command(commands, "doctor", summary, "doctor:run", "paths url config json")
    engine = _group(commands, "engine", "install llama.cpp")
    summary = "fetch llama.cpp's own build for this machine, or bring it up to date"
    fetch = _command(engine, "install", summary, "engine:install")
    summary = f"such as {', '.join(completion.BACKENDS)}"
    backend: Any = fetch.add_argument("--backend", type=str.lower, help=summary)
    backend.completer = completion.backends


def _add_models(commands: Any) -> None:
    models = _group(commands, "models", "list, show, load, unload, remove or plan the models")
    _add_list(models)
    summary = "show a model's command, files, sizes, context, speed and settings"
    _add_model(_command(models, "show", summary, "show:run", "url config json"), "name")
    summary = "load a model, or restart it at another size once its replies have finished"
    load = _command(models, "load", summary, "models:load_model", "url json")
    _add_model(load, "name")
    load.add_argument("--slots", type=int, metavar="N", help="the number of slots")
    summary = "tokens for all slots together, such as 32768 or 32k"
    load.add_argument("--context", type=flag_values.context, metavar="N", help=summary)
    load.add_argument("--gpu-layers", type=int, metavar="N", help="layers on the GPU")
    load.add_argument("--reset", action="store_true", help="go back to the config's size")
    _add_unload(models, "unload")
    _add_remove(models, "remove")
    summary = "show what the models need and what fits, without loading any"
    plan = _command(models, "plan", summary, "plan:run", "url config budget json")
    _add_model(plan, "name", nargs="?", help="a model, or the path of a folder or file")


def _add_list(parent: Any) -> None:
    summary = "show each model's state, memory, slots and queue"
    _command(parent, "list", summary, "models:list_models", "url config json")


def _add_unload(parent: Any, name: str) -> None:
    summary = "stop a model once its replies have finished"
    unload = _command(parent, name, summary, "models:unload_model", "url")
    which = unload.add_mutually_exclusive_group(required=True)
    _add_model(which, "name", nargs="?")
    which.add_argument("--all", action="store_true", help="stop every model")


def _add_remove(parent: Any, name: str) -> None:
    remove = _command(parent, name, "delete models that swapper has pulled", "removing:run", "url")
    which: Any = remove.add_mutually_exclusive_group(required=True)
    names = which.add_argument("names", nargs="*", default=[], metavar="NAME")
    names.completer = completion.pulled_names
    which.add_argument("--all", action="store_true", help="all that swapper has pulled")
    remove.add_argument("--yes", "-y", action="store_true", help="don't ask first")


def _add_config(commands: Any) -> None:
    config = _group(commands, "config", "check, write or reload a config")
    summary = "check a config, and warn of what will fail when its models start"
    _command(config, "check", summary, "config_commands:check", f"{_SOURCES} json")
    _command(config, "schema", "print a JSON Schema for editors", "config_commands:schema")
    summary = "make the server read its config again"
    _command(config, "reload", summary, "config_commands:reload", "url")
    summary = "print a commented config for the GGUF models in folders or files"
    init = _command(config, "init", summary, "config_commands:init", "budget")
    init.add_argument("paths", nargs="+", type=Path, metavar="PATH", help=_PATHS)
    init.add_argument("--output", "-o", type=Path, metavar="FILE", help="write it to a new file")


def _add_sessions(commands: Any) -> None:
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


def _add_service(commands: Any) -> None:
    service = _group(commands, "service", "run swapper under systemd")
    summary = "write a systemd unit for this installation and config"
    install = _command(service, "install", summary, "service:install", "paths config")
    install.add_argument("--user", action="store_true", help="for your systemd, not the system's")
    install.add_argument("--print", action="store_true", help="print the unit, and write nothing")
    _add_address(install)
    install.set_defaults(default_address="127.0.0.1:8080")
    summary = "stop the service, and remove its unit"
    uninstall = _command(service, "uninstall", summary, "service:uninstall")
    uninstall.add_argument("--user", action="store_true", help="yours, not the system's")


def _add_about(commands: Any, top: Parser) -> None:
    summary = "print the script with which a shell completes commands, flags and models"
    script = _command(commands, "completion", summary, "completion:print_script")
    flag_values.add_choice(script, "shell", completion.SHELLS, "the shell that will read it")
    helping = _command(commands, "help", "show how a command is used", "about:show_help")
    helping.set_defaults(top=top)
    topic: Any = helping.add_argument("topic", nargs="*", metavar="COMMAND")
    topic.completer = completion.help_topics
    _command(commands, "version", "show swapper's version", "about:show_version")
