"""swapper run. Only the model's answer goes to standard output."""

import contextlib
import http.client
import json
import os
import sys
from argparse import Namespace
from collections.abc import Iterator
from pathlib import Path
from urllib.parse import quote

from swapper.cli.client import Client, Refused
from swapper.cli.output import print_json, without_controls
from swapper.cli.progress import showing_progress
from swapper.errors import CommandError, printable
from swapper.system.console import END_OF_INPUT

Message = dict[str, str]
HELP = (
    'Type a message, or several lines between """. '
    f"/clear starts afresh; /bye or {END_OF_INPUT} ends."
)
_QUOTES = '"""'
_NOT_FOR_TEXT = {  # by the model's kind
    "reranker": "is a reranker, and can't chat. Send it a query and documents at /v1/rerank",
    "other": "is not a model for text, and can't chat. `swapper list` shows the others",
}


def run(args: Namespace) -> None:
    client = Client(args.url)
    with contextlib.ExitStack() as cleanup:
        if client.is_local:
            from swapper.cli import own_server

            cleanup.enter_context(own_server.running(args, client))
        name = _served_name(args, client)
        kind = _kind_of(client, name)
        if kind in _NOT_FOR_TEXT:
            raise CommandError(f"{printable(name)} {_NOT_FOR_TEXT[kind]}.")
        piped = "" if sys.stdin.isatty() else sys.stdin.buffer.read().decode(errors="replace")
        prompt = "\n\n".join(filter(None, (piped.strip(), " ".join(args.prompt))))
        opening = []
        if args.system is not None:
            opening.append({"role": "system", "content": args.system})
        if _makes_only_vectors(client, name, kind):
            _embed(client, name, prompt, has_system=bool(opening))
        elif prompt:
            _answer(client, name, [*opening, {"role": "user", "content": prompt}])
            _tell_if_degraded(client, name)
        elif sys.stdin.isatty():
            _converse(client, name, opening)
        else:
            raise CommandError("There is no prompt. Give one after the name, or on standard input.")


def _kind_of(client: Client, name: str) -> str | None:
    """None if the server doesn't know it, or has no such model."""
    try:
        kind: str | None = client.ask("GET", f"/v1/models/{quote(name, safe='')}").swapper.kind
        return kind
    except Refused:  # it may be unlisted
        models = client.status().models
        return next((model.kind for model in models if name in (model.id, *model.aliases)), None)


def _makes_only_vectors(client: Client, name: str, kind: str | None) -> bool:
    """Its file knows best, as a chat model whose server also offers embeddings can still chat."""
    if kind is None:
        return False
    facts = client.ask("POST", "/ollama/api/show", {"model": name}).get("model_info") or {}
    if not facts.get("general.parameter_count"):
        return kind == "embedding"
    architecture = facts.get("general.architecture")
    is_encoder = facts.get(f"{architecture}.attention.causal") is False
    return is_encoder or bool(facts.get(f"{architecture}.pooling_type"))


def _embed(client: Client, name: str, text: str, *, has_system: bool) -> None:
    """Print the text's vector, as `ollama run` does."""
    cause = f"{printable(name)} is an embedding model, which turns a text into a vector"
    if has_system:
        raise CommandError(f"{cause}. Leave out --system, or run a chat model.")
    if not text:
        raise CommandError(f"{cause}. Give it one after the name, or on standard input.")
    with showing_progress(client, name):
        body = {"model": name, "input": text, "truncate": False}
        reply = client.ask("POST", "/ollama/api/embed", body, timeout=None)
    print_json(reply.embeddings[0], one_line=True)


def _served_name(args: Namespace, client: Client) -> str:
    from swapper.cli import pulling
    from swapper.models import walking
    from swapper.models.pulled import split_name

    name = ":".join(filter(None, split_name(args.name)))
    for known in dict.fromkeys([args.name, name, name.lower()]):
        if client.serves(known):
            return known
    if args.name.endswith(".gguf") and walking.exists(Path(args.name)):
        fix = "Serve it with `swapper serve FILE`, and then run it by its name"
        raise CommandError(f"{printable(args.name)} is a file, and not a model's name. {fix}.")
    status = client.status()
    repository, quant = split_name(name)
    if "/" not in name or name in status.unusable:
        return name  # the server will say what it has, or what is wrong with this one
    ids = (model.id for model in status.models)
    if not quant and (own := [id for id in ids if id.lower().startswith(f"{repository.lower()}:")]):
        raise CommandError(printable(f"{name} could be any of {', '.join(own)}. Name one."))
    name = pulling.pull(args, client)
    return name if client.serves(name) else pulling.pull_on_server(name, client)


def _tell_if_degraded(client: Client, name: str) -> None:
    """The server's log says it too, but this user may not see that. It is known after the load."""
    with contextlib.suppress(CommandError):  # the answer is whole, so the command has succeeded
        for model in client.status().models:
            if model.degraded and name in (model.id, *model.aliases):
                print(printable(f"{model.id} runs degraded: {model.degraded}."), file=sys.stderr)


def _converse(client: Client, name: str, opening: list[Message]) -> None:
    with contextlib.suppress(ImportError):
        import readline  # noqa: F401  (gives `input` its editing and history)

    print(HELP, file=sys.stderr)
    messages = opening
    has_answered = False
    while (text := _read_message()) not in (None, "/bye", "/exit"):
        if text == "/clear":
            messages = opening
        elif text in ("/?", "/help"):
            print(HELP, file=sys.stderr)
        elif text:
            turn = [*messages, {"role": "user", "content": text}]
            try:
                messages = [*turn, _answer(client, name, turn)]
                if not has_answered:
                    _tell_if_degraded(client, name)
                has_answered = True
            except KeyboardInterrupt:
                print("\nStopped. That turn is forgotten.", file=sys.stderr)
            except Refused as refused:
                print(printable(str(refused)), file=sys.stderr)
            print()


def _read_message() -> str | None:
    try:
        text = input(">>> ").strip()
        while text.startswith(_QUOTES) and not text[3:].endswith(_QUOTES):
            text += "\n" + input("... ").rstrip()
    except EOFError:
        print()
        return None
    except KeyboardInterrupt:
        print()
        return ""
    return text[3:-3].strip() if text.startswith(_QUOTES) else text


def _answer(client: Client, name: str, messages: list[Message]) -> Message:
    reply = {"role": "assistant", "content": "", "thinking": ""}
    is_terminal = sys.stdout.isatty()
    dim = "\x1b[2m{}\x1b[0m" if sys.stderr.isatty() and not os.environ.get("NO_COLOR") else "{}"
    with contextlib.ExitStack() as waiting:
        waiting.enter_context(showing_progress(client, name))
        for piece in _pieces(client, name, messages):
            waiting.close()
            if thinking := piece.get("thinking", ""):
                print(dim.format(without_controls(thinking)), end="", file=sys.stderr, flush=True)
            if (text := piece["content"]) and reply["thinking"] and not reply["content"]:
                print("\n", file=sys.stderr)
            print(without_controls(text) if is_terminal else text, end="", flush=True)
            reply["content"] += text
            reply["thinking"] += thinking
    print()
    return reply


def _pieces(client: Client, name: str, messages: list[Message]) -> Iterator[Message]:
    body = {"model": name, "messages": messages}
    with (
        client.open("POST", "/ollama/api/chat", body, timeout=None) as lines,
        contextlib.suppress(OSError, http.client.HTTPException),
    ):
        for said in map(json.loads, lines):
            if "error" in said:
                raise Refused(said["error"], 502)
            if said["message"]["content"] or said["message"].get("thinking"):
                yield said["message"]
            if said["done"]:
                if said["done_reason"] == "length":
                    print(
                        "\nThe reply has reached its limit or the end of the context.",
                        file=sys.stderr,
                    )
                return
    raise CommandError("\nThe server stopped before the reply was finished.")
