"""Reasons and differences, worked out from texts and token counts alone."""

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from swapper.cache.changes import SHOWN_AFTER, SHOWN_BEFORE
from swapper.cache.conversations import Conversation, Usage
from swapper.cache.prompts import read_prompt
from swapper.cache.records import Ahead, Record, Scope
from swapper.cache.slots.inquiry import Inquiry
from swapper.cache.slots.reuse import Habits
from swapper.service.callers import Caller
from tests.support.servers import assistant, system, user
from tests.support.texts import image, prose


def chat(*messages, tools=None):
    return read_prompt("chat", {"messages": list(messages), "tools": tools}.get)


def cache_of(prompt, reply=b"", tokens=None, **fields):
    text = prompt.text + reply
    return Record(Scope(), text, len(prompt.text), tokens or len(text) // 4, "id", **fields)


def explained(record, prompt, usage=None, **facts):
    return Inquiry(Conversation(prompt), False, record, usage=usage, **facts).explain()


def thought(text, reasoning):
    return assistant(text) | {"reasoning_content": reasoning}


RULES, ASKED, SAID, MORE = system(prose(1, 800)), user(prose(2, 400)), prose(3, 400), user("More.")
CHANGES = {  # the cached messages, and the new ones
    "a system prompt was added": ([ASKED], [RULES, ASKED]),
    "the client added reasoning to message 2": (
        [ASKED, assistant(SAID), MORE],
        [ASKED, thought(SAID, "Hm."), MORE],
    ),
    "prompt changed in message 2, whose image or other media was changed": (
        [RULES, user([image(1)]), assistant(SAID), MORE],
        [RULES, user([image(2)]), assistant(SAID), MORE],
    ),
    "prompt changed in message 2, which has another role": ([RULES, ASKED], [RULES, system("Hi")]),
    "message 3 was removed": ([RULES, ASKED, system("Mind.")], [RULES, ASKED]),
    "message 4 was moved to 2": (
        [RULES, ASKED, assistant(SAID), system("Mind."), MORE],
        [RULES, system("Mind."), ASKED, assistant(SAID), MORE],
    ),
}


@pytest.mark.parametrize("cause", CHANGES)
def test_a_change_is_named(cause):
    before, after = CHANGES[cause]
    assert explained(cache_of(chat(*before)), chat(*after)).reason.cause == cause


def test_a_change_is_named_by_its_message():
    cached = cache_of(chat(system("s"), user("one"), assistant("two"), user("three"), tools=[1]))

    def cause(*messages, tools):
        return explained(cached, chat(*messages, tools=tools)).reason.cause

    edited = cause(system("s"), user("one"), assistant("2"), tools=[1])
    assert edited == "prompt changed in message 3, which was edited"
    assert cause(system("s"), user("one"), tools=[2]) == "a tool's definition changed"
    both = cause(system("S"), user("one"), tools=None)
    assert both == "the system prompt changed, and the tool definitions were dropped"


def test_a_summary_that_the_model_wrote_shows_a_compaction_among_new_conversations():
    summary = prose("summary", 300)
    long = cache_of(chat(RULES, ASKED, assistant(SAID), user("Sum it up.")), summary.encode())
    sibling = cache_of(chat(RULES, user("Hello")))
    found = explained(sibling, chat(RULES, user(f"So far: {summary}")), others=[sibling, long])
    assert found.reason.cause == "the history was compacted, from message 2 on"
    assert found.difference.before.startswith(ASKED["content"][:100])


def test_only_the_tokens_tell_whether_dropped_reasoning_has_cost_anything():
    cached = cache_of(chat(RULES, ASKED), b"\x1d" + prose(4, 800).encode() + b"\x1dYes.", 520)
    prompt = chat(RULES, ASKED, assistant("Yes."), MORE)

    def cause(reused, **habits):
        return explained(cached, prompt, Usage(reused, 10, 1), habits=Habits(**habits)).reason.cause

    assert cause(515) == ""
    assert cause(318) == "the client left out the reasoning of message 3"
    assert cause(318, drops_reasoning=True).startswith("the chat template drops the reasoning")


def test_a_change_of_reasoning_that_the_server_has_passed_is_not_the_cause():
    rest = [user(prose(4, 2000)), assistant(prose(5, 2000))]
    cached = cache_of(chat(ASKED, thought(SAID, "Hm."), *rest, user(prose(6, 800))))
    prompt = chat(ASKED, assistant(SAID), *rest, MORE)
    found = explained(cached, prompt, Usage(1200, 10, 1))
    assert found.reason.cause == "prompt changed in message 5, which was edited"


def test_a_cache_that_was_evaluated_ahead_is_judged_by_what_it_was_made_for():
    loop = [RULES, ASKED, assistant(SAID), {"role": "tool", "content": prose(4, 2000)}]
    ahead = Ahead(fork=300, fork_place=1200, tokens=900)
    answered = cache_of(chat(*loop), b"Done.", 900, ahead=ahead)
    retold = replace(answered, prompt_end=len(answered.text))
    next_turn = chat(*loop, assistant("Done."), MORE)

    def cause(record, prompt, reused):
        return explained(record, prompt, Usage(reused, 910 - reused, 1)).reason.cause

    assert cause(retold, next_turn, 900) == ""
    assert cause(retold, next_turn, 310) == (
        "the last turn came back in another form than was evaluated ahead, from message 3 on"
    )
    assert cause(retold, next_turn, 100).endswith("lays out the same messages differently")
    assert cause(answered, chat(RULES, ASKED), 299) == ""
    assert cause(answered, chat(*loop), 300) == (
        "its cache had been evaluated ahead for another next turn, from message 3 on"
    )


def test_a_plain_prompt_is_measured_in_bytes():
    before, after = (read_prompt("completion", {"prompt": f"Once {w}"}.get) for w in ("é", "è"))
    found = explained(cache_of(before), after)
    assert found.reason.cause == "prompt changed after 6 bytes"
    place = found.difference
    assert (place.message, place.role, place.before, place.after) == (
        None,
        None,
        "Once é",
        "Once è",
    )


def test_a_user_loses_only_the_detail_of_a_reason():
    ann = Caller("owner", "ann", "user")
    record = {"reason": "one: two: /a/path: full", "reason_detail": "/a/path: full"}
    assert ann.sees_request(record) == {"reason": "one: two", "reason_detail": ""}
    assert Caller().sees_request(record) == record


texts = st.lists(st.sampled_from(["§", "§" * 300, "\x1e", "\x1f", "\x1d", "\x1a{", "\x1c"])).map(
    "".join
)
roles = st.sampled_from(["system", "user", "assistant", "tool", "tools", "§", "§" * 99])
messages = st.lists(
    st.fixed_dictionaries({"role": roles, "content": texts}, optional={"reasoning_content": texts}),
    max_size=5,
)
tools = st.none() | texts | st.lists(st.fixed_dictionaries({"name": texts}), max_size=2)
counts = st.integers(0, 3000)
habits = st.builds(Habits, st.none() | st.booleans(), st.booleans(), st.booleans())


@given(messages, messages, messages, tools, tools, texts, counts, counts, st.booleans(), habits)
def test_any_two_prompts_get_a_reason_without_their_text_and_a_short_difference(
    start, old, new, old_tools, new_tools, reply, tokens, reused, rewound, habits
):
    cached = cache_of(chat(*start, *old, tools=old_tools), reply.encode(), tokens, rewound=rewound)
    plain = read_prompt("completion", {"prompt": reply}.get)
    ahead = replace(cached, ahead=Ahead(fork=reused // 2, fork_place=0, tokens=2000))
    cases = (cached, []), (ahead, []), (None, [cached]), (cache_of(plain), [cached])
    for prompt in (chat(*start, *new, tools=new_tools), plain):
        for record, others in cases:
            found = explained(
                record, prompt, Usage(reused, tokens, 1), habits=habits, others=others
            )
            assert "§" not in found.reason.cause
            if place := found.difference:
                assert max(len(place.before), len(place.after)) <= SHOWN_BEFORE + SHOWN_AFTER
                assert len(place.role or "") <= 32
