"""A request with many texts goes on in pieces, and gets the reply of a bare server."""

import re

import pytest

from swapper.api.relay.pieces import MOST_TEXTS
from tests.e2e.test_fair_share import CHAT, JOB, finished, keys
from tests.support.builds import IS_OLD
from tests.support.servers import llama, wait_until
from tests.support.texts import prose

TEXTS = [prose(number, 10 + number % 7) for number in range(2 * MOST_TEXTS + 5)]
EMBEDS = "-np 1 --embeddings --pooling mean"  # with one slot, no batch rounds differently


def test_embeddings_are_a_bare_servers(serve, bare):
    swapper = serve({"a": llama(flags=EMBEDS)})
    server = bare(flags=EMBEDS)
    for path, body in [
        ("/v1/embeddings", {"input": TEXTS}),
        ("/v1/embeddings", {"input": TEXTS, "encoding_format": "base64", "embd_normalize": -1}),
        ("/v1/embeddings", {"input": [[70 + number, 80] for number in range(70)]}),
        ("/v1/embeddings", {"input": list(range(70, 140))}),
        ("/embeddings", {"content": TEXTS}),
        ("/v1/embeddings", {"input": [*TEXTS, {"no": "text"}]}),
    ]:
        ours, theirs = (s.http.post(path, json={"model": "a", **body}) for s in (swapper, server))
        assert (ours.status_code, ours.json()) == (theirs.status_code, theirs.json()), body

    vectors = swapper.http.post("/api/embed", json={"model": "a", "input": TEXTS}).json()
    rows = server.http.post("/v1/embeddings", json={"input": TEXTS}).json()["data"]
    assert vectors["embeddings"] == [pytest.approx(row["embedding"], abs=1e-6) for row in rows]


def comparable(reply):
    """Build 9222 gives all texts of this model one score, and ties come in any order."""
    return re.sub(r'"index":\d+|"text":"[^"]*"', "", reply.text) if IS_OLD else reply.json()


def test_ranks_are_a_bare_servers(serve, bare):
    flags = "-np 1 --reranking --override-kv tokenizer.ggml.seperator_token_id=int:2"
    swapper = serve({"a": llama(flags=flags)})
    server = bare(flags=flags)
    for body in [
        {"documents": TEXTS},
        {"documents": TEXTS, "top_n": 40},
        {"texts": TEXTS, "return_text": True},
    ]:
        asked = {"model": "a", "query": "river", **body}
        ours, theirs = (s.http.post("/v1/rerank", json=asked) for s in (swapper, server))
        assert (ours.status_code, comparable(ours)) == (200, comparable(theirs))


@pytest.mark.parametrize("model", ["a", "b"])
def test_another_callers_query_gets_in_between(serve, bare, threads, model):
    swapper = serve({name: llama(flags=EMBEDS) for name in "ab"}, holdTurns=False, **keys())

    def embed(name, texts, key):
        body = {"model": name, "input": texts}
        return swapper.http.post("/v1/embeddings", json=body, headers=key).json()

    embed("a", "Load it.", JOB)
    (server,) = swapper.model_processes()
    server.suspend()
    job = threads.submit(embed, "a", TEXTS, JOB)
    swapper.wait_for("a", in_flight=1)
    query = threads.submit(embed, model, "river", CHAT)
    wait_until(lambda: [request["turn_of"] for request in swapper.status()["queue"]] == [["job"]])
    server.resume()
    expected = bare(flags=EMBEDS).http.post("/v1/embeddings", json={"model": "a", "input": TEXTS})
    assert (job.result(), len(query.result()["data"])) == (expected.json(), 1)
    assert [record["key"] for record in finished(swapper)] == ["job", "chat", "job"]
