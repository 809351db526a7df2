"""The prompt of a stream that is stopped counts, though the server gives its totals only last."""

import json

from tests.support.servers import llama, user, wait_until
from tests.support.texts import prose

ENDLESS = {"stream": True, "max_tokens": 3000, "ignore_eos": True}
OLLAMAS_ENDLESS = {"options": {"num_predict": 3000, "ignore_eos": True}}


def prompt_of(request):
    return request["tokens_reused"], request["tokens_evaluated"]


def stopped(swapper, path, body):
    """The request's record, after a client has left in the middle of the reply."""
    with swapper.http.stream("POST", path, json={"model": "a", **body}) as reply:
        lines = filter(None, reply.raise_for_status().iter_lines())
        seen = [next(lines) for _ in range(10)]
    assert "prompt_progress" not in "".join(seen)
    request = swapper.last_request()
    assert request["error"] == "client_left"
    return request


def chunks_of(swapper, **fields):
    lines = swapper.post("a", "Hello", stream=True, **fields).text.splitlines()
    return [json.loads(line[5:]) for line in lines if line.startswith("data: {")]


def test_a_stopped_stream_counts_its_prompt_and_shows_its_client_nothing_of_that(serve):
    swapper = serve({"a": llama(flags="-np 1 -c 4096")})
    chat = {"messages": [user(prose(1, 300))]}
    cases = [
        ("/v1/chat/completions", chat, ENDLESS),
        ("/v1/completions", {"prompt": prose(2, 300)}, ENDLESS),
        ("/completion", {"prompt": prose(3, 300)}, ENDLESS),
        ("/v1/messages", {"messages": [user(prose(4, 300))]}, ENDLESS),
        ("/api/chat", {"messages": [user(prose(5, 300))]}, OLLAMAS_ENDLESS),
    ]
    requests = []
    for path, asked, endless in cases:
        first = stopped(swapper, path, asked | endless)
        again = stopped(swapper, path, asked | endless)
        short = {"stream": False, "max_tokens": 1, "options": {"num_predict": 1}}
        swapper.http.post(path, json={"model": "a", **asked, **short}).raise_for_status()
        whole = swapper.last_request()
        assert None not in prompt_of(first), path
        assert sum(prompt_of(first)) == sum(prompt_of(whole)), path
        assert first["tokens_evaluated"] > first["tokens_reused"], path
        assert prompt_of(again) == prompt_of(whole), path
        requests += [first, again, whole]

    sums = tuple(map(sum, zip(*map(prompt_of, requests), strict=True)))
    assert prompt_of(swapper.status()["totals"]) == sums
    (row,) = wait_until(lambda: swapper.http.get("/api/usage").json()["rows"])
    assert prompt_of(row) == sums

    roles = [chunk for chunk in chunks_of(swapper) if "role" in chunk["choices"][0]["delta"]]
    assert len(roles) == 1
    assert "prompt_progress" in chunks_of(swapper, return_progress=True)[0]
