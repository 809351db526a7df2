"""The real Ollama and swapper, on one store, are sent the same requests."""

import json
import os
import re
import subprocess
from dataclasses import dataclass

import httpx
import ollama
import pytest

from tests.peers.ollama_cases import CASES, GREEDY, HI, REGISTRY, modelfiles
from tests.peers.ollama_differences import ALLOWED, ON_THE_OLD_BUILD
from tests.peers.ollama_replies import differences, facts_in, facts_of
from tests.support.builds import IS_OLD
from tests.support.go_templates import PROMPTS, TALK
from tests.support.newcomer import Newcomer
from tests.support.servers import ROOT, Bare, Swapper, wait_until

OLLAMA = ROOT / ".local/bin/ollama"
pytestmark = pytest.mark.timeout(600)  # the first test makes the whole comparison


@dataclass
class Pair:
    theirs: str
    ours: str
    registry: str


@pytest.fixture(scope="module")
def pair(tmp_path_factory):
    folder = tmp_path_factory.mktemp("ollama")
    person = Newcomer(folder / "home")
    del person.env["LLAMA_ARG_N_PREDICT"]
    registry = httpx.URL(person.hub.url).netloc.decode()
    settings = {
        "OLLAMA_NO_CLOUD": "1",
        "OLLAMA_MAX_LOADED_MODELS": "1",
        "HTTPS_PROXY": person.hub.url,
    }
    command = f"env OLLAMA_HOST=127.0.0.1:${{PORT}} {OLLAMA} serve"
    real = Bare(command, person.env | settings, health="/").ready()
    swapper = None
    try:
        for name, text in modelfiles(folder, registry).items():
            words = [OLLAMA, "create", name, "--file", person.put("Modelfile", text.encode())]
            env = os.environ | person.env | {"OLLAMA_HOST": real.url}
            made = subprocess.run(words, env=env, capture_output=True, text=True)
            assert made.returncode == 0, made.stderr
        config = {"ollama": {"listen": "127.0.0.1:0"}, "discovered": {"stores": True}}
        config["snapshots"] = False  # or an older build would serve vision under another name
        swapper = Swapper(folder / "swapper", config, env=person.env)
        port = swapper.wait_for_log(r"Ollama's API is on port (\d+)")[1]
        yield Pair(real.url, f"http://127.0.0.1:{port}", registry)
    finally:
        real.stop()
        person.hub.shutdown()
        if swapper:
            swapper.close()
            print(swapper.log[-6000:])
    assert swapper.faults() == []


def ask(client, case, registry):
    content = case.body
    if isinstance(content, dict):
        content = json.dumps(content).replace(REGISTRY, registry)
    return client.request(case.method, case.path, content=content, headers=case.headers)


def weather(city: str):
    """Today's weather."""


def second_turn(client):
    first = client.generate("plain", "One", options=GREEDY)
    return client.generate("plain", "Two", context=first["context"], options=GREEDY)


def tool_loop(client):
    call = client.chat("caller", HI, tools=[weather]).message
    result = {"role": "tool", "tool_name": call.tool_calls[0].function.name, "content": "Cold"}
    return client.chat("caller", [*HI, call, result], tools=[weather])


def last_piece(client):
    *_, last = client.generate("plain", "Hi", options=GREEDY, stream=True)
    return last


def unload_all(client):
    for loaded in client.ps().models:
        client.generate(loaded.model, keep_alive=0)
    wait_until(lambda: not client.ps().models)


CLIENT_CASES = {
    "client: list": lambda client: client.list(),
    "client: show": lambda client: client.show("fills"),
    "client: chat": lambda client: client.chat("plain", HI, options=ollama.Options(**GREEDY)),
    "client: a stream's end": last_piece,
    "client: context": second_turn,
    "client: a tool loop": tool_loop,
    "client: embed": lambda client: client.embed("embeds", ["One", "Two"]),
    "client: embeddings": lambda client: client.embeddings("embeds", "One"),
}


@pytest.fixture(scope="module")
def found(pair):
    """The differences in each case. swapper is asked first, as Ollama may change the store."""
    found = {}
    for name, use in CLIENT_CASES.items():
        ours, theirs = (
            facts_in(use(ollama.Client(url)).model_dump(mode="json", exclude_none=True))
            for url in (pair.ours, pair.theirs)
        )
        found[name] = differences(theirs, ours)
    for url in (pair.ours, pair.theirs):
        unload_all(ollama.Client(url))
    with (
        httpx.Client(base_url=pair.theirs, timeout=60) as theirs,
        httpx.Client(base_url=pair.ours, timeout=60) as ours,
    ):
        for name, case in CASES.items():
            our_facts = facts_of(ask(ours, case, pair.registry))
            found[name] = differences(facts_of(ask(theirs, case, pair.registry)), our_facts)
    return found


def covers(rule, case, fact):
    return re.fullmatch(rule[0], case) and re.fullmatch(rule[1], fact)


@pytest.mark.parametrize("case", [*CLIENT_CASES, *CASES])
def test_only_what_is_allowed_differs(found, case):
    rules = [rule for rules in ALLOWED.values() for rule in rules]
    rules += ON_THE_OLD_BUILD * IS_OLD
    assert {
        fact: both
        for fact, both in found[case].items()
        if not any(covers(rule, case, fact) for rule in rules)
    } == {}


@pytest.mark.parametrize("subject", ALLOWED)
def test_what_is_allowed_still_differs(found, subject):
    seen = [(case, fact) for case, facts in found.items() for fact in facts]
    assert [rule for rule in ALLOWED[subject] if not any(covers(rule, *one) for one in seen)] == []


def test_the_manual_states_just_what_is_allowed():
    section = (ROOT / "docs/ollama.md").read_text().partition("## Differences in the API")[2]
    _, _, *rows = (line.split(" | ") for line in section.splitlines() if line.startswith("|"))
    assert [row[0].removeprefix("| ") for row in rows] == list(ALLOWED)
    assert all(len(row) == 4 and row[3].strip(" |") for row in rows), "a row gives no gain"


@pytest.mark.parametrize(("template", "prompt"), PROMPTS.values(), ids=PROMPTS)
def test_ollama_lays_out_the_prompts_that_the_quick_tests_expect(pair, found, template, prompt):
    ollama.Client(pair.theirs).create("trial", from_="plain", template=template)
    messages = [{"role": role, "content": text} for role, text in TALK]
    body = {"model": "trial", "messages": messages, "_debug_render_only": True}
    reply = httpx.post(f"{pair.theirs}/api/chat", json=body, timeout=60)
    assert reply.json()["_debug_info"]["rendered_template"] == prompt
