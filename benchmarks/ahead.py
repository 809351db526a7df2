"""What the work that is done while users read gains, and what it costs where it gains nothing."""

import contextlib
import json
import random
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from typing import Any

from benchmarks import contenders
from benchmarks.contenders import CONTEXT, Files, twins
from benchmarks.report import Result, Target
from benchmarks.timing import Timed, in_turn, timed
from tests.support.agents import FUNCTION, TOOL
from tests.support.scripted import TEMPLATES
from tests.support.servers import Server, Swapper, assistant, system, user
from tests.support.texts import prose

NEVER = "never swapped"
WITHOUT = "ahead: false"
REASONS = f"--chat-template-file {TEMPLATES}/Qwen-Qwen3-0.6B.jinja"
CHARACTERS_PER_TOKEN = 6.9  # of SmolLM2, in this prose
LOOP_TOKENS = 3000
ALLOWED_TOKENS = 30  # beyond the new message
FOLLOW_UP = "And what should change next?"
READING = 4.0  # seconds
HABIT_TURNS = 4
Servers = dict[str, dict[str, Server]]  # by contender, and then by model


class Chat:
    def __init__(self, server: Server, model: str, opening: str) -> None:
        self._server = server
        self._model = model
        self._messages: list[dict[str, Any]] = [system(opening)]

    def ask(self, question: str, file: str = "") -> Timed:
        """With a file, the request is the last of a tool loop that has read it."""
        self._messages.append(user(question))
        if file:
            name, arguments = TOOL
            function = {"name": name, "arguments": json.dumps(arguments)}
            call = {"id": "c", "type": "function", "function": function}
            thinks = {"reasoning_content": "I must read the file.", "tool_calls": [call]}
            self._messages.append(assistant("") | thinks)
            self._messages.append({"role": "tool", "tool_call_id": "c", "content": file})
        tools = [{"type": "function", "function": FUNCTION}]
        reply = timed(self._server, self._model, self._messages, tools=tools)
        self._messages.append(assistant(reply.text))
        return reply


def text_of(seed: object, tokens: int) -> str:
    return prose(seed, int(tokens * CHARACTERS_PER_TOKEN))


@contextlib.contextmanager
def side_by_side(files: Files, flags: str) -> Iterator[Servers]:
    with (
        contenders.never_swapped(files, flags) as bare,
        contenders.running_swapper(contenders.entries(files, flags), ahead=True) as swapper,
        contenders.router_mode(files, f"-c {CONTEXT} {flags}") as router,
    ):
        yield {
            NEVER: dict(bare),
            "swapper": dict.fromkeys(files, swapper),
            "router mode": dict.fromkeys(files, router),
        }


def after_a_tool_loop(repeats: int) -> Iterator[Result]:
    for title, swaps in (("After a tool loop", False), ("The same after a swap", True)):
        evaluated, waits = defaultdict(list), defaultdict(list)
        for number in range(repeats):
            with side_by_side(twins(), REASONS) as servers:
                counted = servers[NEVER]["architect"].http.post(
                    "/tokenize", json={"content": FOLLOW_UP}
                )
                evaluated["the new message"].append(len(counted.json()["tokens"]))
                for name in in_turn(list(servers), number):
                    reply = _follow_up(servers[name], reads=name == "swapper", swaps=swaps)
                    evaluated[name].append(reply.evaluated)
                    waits[name].append(reply.first_token)
        most = evaluated["the new message"][0] + ALLOWED_TOKENS
        yield Result(f"{title}: tokens evaluated", "", evaluated, [Target("swapper", None, most)])
        targets = [Target("swapper", NEVER, 0.25)]
        yield Result(f"{title}: first token", "s", waits, targets, headline=not swaps)


def _follow_up(servers: dict[str, Server], *, reads: bool, swaps: bool) -> Timed:
    """The others do nothing while their user reads, so that time is left out for them."""
    chat = Chat(servers["architect"], "architect", text_of("rules", 200))
    loop = chat.ask("Look at my notes.", text_of("notes", LOOP_TOKENS))
    time.sleep(1.5 * loop.first_token if reads else 0)
    if swaps:
        timed(servers["editor"], "editor", "Hello")
    return chat.ask(FOLLOW_UP)


def architect_after_reading(repeats: int) -> Iterator[Result]:
    files, waits = twins(), defaultdict(list)
    with side_by_side(files, "") as servers:
        chats = {
            name: [Chat(own[model], model, text_of(model, 2000)) for model in files]
            for name, own in servers.items()
        }
        for turn in range(HABIT_TURNS + 8 * repeats):
            # Router mode evaluates everything at each turn, and has no habit to learn.
            names = [name for name in chats if name != "router mode" or turn % 4 == 0]
            for name in in_turn(names, turn):
                architect, editor = chats[name]
                reply = architect.ask(f"This is step {turn}. {FOLLOW_UP}")
                editor.ask(f"This is step {turn}. Make that change.")
                time.sleep(READING if name == "swapper" else 0)
                if turn >= HABIT_TURNS:
                    waits[name].append(reply.first_token)
    title = "Architect and editor, with reading: the architect's first token"
    yield Result(title, "s", waits, [Target("swapper", NEVER, 1.2)], headline=True)


@contextlib.contextmanager
def with_and_without() -> Iterator[dict[str, Swapper]]:
    models = contenders.entries(twins(), REASONS)
    with (
        contenders.running_swapper(models, ahead=True) as with_it,
        contenders.running_swapper(models, ahead=False) as without,
    ):
        yield {"swapper": with_it, WITHOUT: without}


def _seconds_of(work: Callable[..., object], *args: Any) -> float:
    began = time.perf_counter()
    work(*args)
    return time.perf_counter() - began


def no_habit(repeats: int) -> Iterator[Result]:
    """No conversation comes back, though each ends a tool loop and so invites work ahead."""
    totals = defaultdict(list)
    for seed in range(repeats):
        rng = random.Random(seed)
        seconds: defaultdict[str, float] = defaultdict(float)
        with with_and_without() as servers:
            for number in range(24):
                model = rng.choice(["architect", "editor"])
                for name in in_turn(list(servers), number):
                    chat = Chat(servers[name], model, text_of(f"rules {number}", 10))
                    seconds[name] += _seconds_of(chat.ask, "Look.", text_of(number, 60))
                    time.sleep(READING if name == "swapper" else 0)
        for name, total in seconds.items():
            totals[name].append(total)
    title = "Callers with no habit: time in 24 requests"
    yield Result(title, "s", totals, [Target("swapper", WITHOUT, 1.03)])


def no_reading(repeats: int) -> Iterator[Result]:
    """Each session has a new swapper, as the other's session would be time for reading."""
    totals = defaultdict(list)
    models = contenders.entries(twins(), REASONS)
    done_ahead = []
    for number in range(12 * repeats):
        for name in in_turn(["swapper", WITHOUT], number):
            with contenders.running_swapper(models, ahead=name == "swapper") as swapper:
                totals[name].append(_seconds_of(_hurry, swapper))
                counts = swapper.status()["totals"]
                done_ahead.append(counts["tokens_ahead"] + counts["loads_ahead"])
    title = "Callers that never stop to read"
    yield Result(f"{title}: time in 12 requests", "s", totals, [Target("swapper", WITHOUT, 1.03)])
    yield Result(f"{title}: tokens and loads ahead", "", {"swapper": [sum(done_ahead)]})


def _hurry(server: Server) -> None:
    chats = [Chat(server, model, text_of(model, 10)) for model in ("architect", "editor")]
    for turn in range(6):
        for chat in chats:
            chat.ask("Look.", text_of(turn, 10))
