"""Which streams can go on from their text after an overflow."""

import pytest
from starlette.datastructures import Headers

from swapper.api.dialects import CHAT, ollama_requests
from swapper.api.dialects.body import Body
from swapper.api.dialects.cache_options import read_conversation
from swapper.engines.capabilities import Capabilities

CASES = {
    "chance": ({"temperature": 1}, True),
    "a random seed": ({"seed": -1}, True),
    "no seed": ({"seed": None}, True),
    "penalties": ({"repeat_penalty": 1.1, "presence_penalty": 1, "dry_multiplier": 1}, True),
    "a seed that is not used": ({"seed": 5, "temperature": 0}, True),
    "a seed": ({"seed": 0}, False),
    "a seed for XTC": ({"seed": 5, "temperature": 0, "xtc_probability": 0.5}, False),
    "a temperature that varies": ({"seed": 5, "temperature": 0, "dynatemp_range": 1}, False),
    "a temperature that is not used": ({"seed": 5, "temperature": 0, "samplers": "kp"}, False),
    "mirostat": ({"mirostat": 2}, False),
    "adaptive-p": ({"adaptive_target": 0.5}, False),
    "an indent that ends it": ({"temperature": 0, "n_indent": 4}, False),
}
CHAT_REQUEST = {"messages": [{"role": "user", "content": "Hi"}], "stream": True}


def can_continue(fields, defaults=None):
    props = {"default_generation_settings": {"params": defaults}}
    server = Capabilities(2, 1024, 1024, continues_replies=True, props=props)
    return read_conversation(Headers(), CHAT, Body(fields)).can_continue_on(server)


@pytest.mark.parametrize(("settings", "expected"), CASES.values(), ids=CASES)
def test_only_samplers_that_the_text_restores_are_continued(settings, expected):
    assert can_continue(CHAT_REQUEST | settings) == expected
    assert can_continue(CHAT_REQUEST, defaults=settings) == expected


def test_a_request_overrides_its_servers_defaults():
    assert can_continue(CHAT_REQUEST | {"temperature": 0}, defaults={"seed": 5})
    assert not can_continue(CHAT_REQUEST | {"temperature": 1}, {"seed": 5, "temperature": 0})


def test_ollamas_seed_counts_too():
    asked = ollama_requests.TextRequest(prompt="Hi", options={"seed": 5})
    assert not can_continue(asked.as_chat())
