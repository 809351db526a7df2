"""What indexing jobs send to the models that swapper has found, on every route."""

import base64
import json
import math
import os
from array import array

import pytest

from tests.support import embedders
from tests.support.servers import Swapper, llama, run_cli, user
from tests.support.texts import prose

ONE_THREAD = {"discovered": {"args": "-t 1"}}


@pytest.fixture(scope="module")
def swapper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("embedders")
    embedders.with_cache(folder / "cached.gguf")
    embedders.without_cache(folder / "bert.gguf")
    embedders.without_cache(folder / "long.gguf", context=8192)
    embedders.without_cache(folder / "ranker.gguf", ranks=True)
    args = ["serve", folder, "--config", "swapper.yaml", "--listen", "127.0.0.1:0"]
    started = Swapper(folder / "swapper", ONE_THREAD, args=args)
    yield started
    started.close()
    print(started.log[-6000:])
    assert started.faults() == []


def text(tokens, seed=0):
    """With the mark at each end and the space that the tokenizer puts in front."""
    return prose(seed, tokens)[: tokens - 3]


def ask(swapper, path, model, status=200, **body):
    reply = swapper.http.post(path, json={"model": model, **body})
    assert reply.status_code == status, reply.text
    return reply.json()


def vectors(swapper, model, texts, **body):
    rows = ask(swapper, "/v1/embeddings", model, input=texts, **body)["data"]
    assert [row["index"] for row in rows] == list(range(len(rows)))
    return [row["embedding"] for row in rows]


def close_to(expected):
    return [pytest.approx(vector, abs=2e-3) for vector in expected]


def test_texts_that_each_fit_never_overflow_the_cache(swapper, threads):
    texts = [text(1500, seed) for seed in range(2)] * 4
    expected = [vectors(swapper, "cached", one)[0] for one in texts[:2]] * 4
    assert vectors(swapper, "cached", texts) == close_to(expected)
    assert swapper.last_request()["tokens_evaluated"] == 8 * 1500
    at_once = threads.map(lambda one: vectors(swapper, "cached", one)[0], texts[:4])
    assert list(at_once) == close_to(expected[:4])


@pytest.mark.parametrize(("model", "limit"), [("bert", 512), ("cached", 2047)])
def test_ollamas_route_cuts_a_text_that_is_too_long(swapper, model, limit):
    long = text(limit + 148)
    reply = ask(swapper, "/api/embed", model, input=["One", long, "Three"])
    kept = ["One", long[: limit - 3], "Three"]
    assert reply["embeddings"] == close_to(vectors(swapper, model, kept))
    assert reply["prompt_eval_count"] == 6 + limit + 8


TOO_LONG = ["One"] * 40 + [text(660), "Two"]
REFUSALS = {
    "OpenAI": ("/v1/embeddings", "bert", {"input": TOO_LONG}, "input[40] has 660 tokens"),
    "llama-server": ("/embedding", "bert", {"content": TOO_LONG}, "content[40] has 660 tokens"),
    "Ollama": ("/api/embed", "bert", {"input": TOO_LONG, "truncate": False}, "input[40] has 660"),
    "old Ollama": ("/api/embeddings", "bert", {"prompt": text(660)}, '"bert" takes 512'),
    "tokens": ("/v1/embeddings", "cached", {"input": [70] * 2048}, '"cached" takes 2047'),
    "ranking": ("/v2/rerank", "ranker", {"query": "a", "documents": TOO_LONG}, "documents[40], "),
    "TEI": ("/rerank", "ranker", {"query": "a", "texts": TOO_LONG}, "texts[40], with the query"),
    "a reranker": ("/api/embed", "ranker", {"input": "a"}, "is a reranker"),
    "a chat": ("/v1/chat/completions", "bert", {"messages": [user("a")]}, "is an embedding model"),
    "dimensions": ("/v1/embeddings", "bert", {"input": "a", "dimensions": 129}, "have 128"),
    "no dimensions": ("/v1/embeddings", "bert", {"input": "a", "dimensions": 0}, "from 1 up"),
}


@pytest.mark.parametrize(("path", "model", "body", "words"), REFUSALS.values(), ids=REFUSALS)
def test_a_refusal_names_its_cause(swapper, path, model, body, words):
    error = ask(swapper, path, model, 400, **body)["error"]
    assert words in (error if path.startswith("/api/") else error["message"])


def test_dimensions_give_the_start_of_the_vector_with_a_length_of_one(swapper):
    (whole,) = vectors(swapper, "bert", "Hello")
    expected = close_to([[value / math.hypot(*whole[:32]) for value in whole[:32]]])
    asked = {"input": "Hello", "dimensions": 32}
    assert vectors(swapper, "bert", "Hello", dimensions=32) == expected
    (encoded,) = vectors(swapper, "bert", "Hello", dimensions=32, encoding_format="base64")
    assert [array("f", base64.b64decode(encoded)).tolist()] == expected
    assert ask(swapper, "/embeddings", "bert", **asked)[0]["embedding"] == expected
    assert ask(swapper, "/api/embed", "bert", **asked)["embeddings"] == expected
    (raw,) = vectors(swapper, "bert", "Hello", embd_normalize=-1)
    assert vectors(swapper, "bert", "Hello", embd_normalize=-1, dimensions=32) == [raw[:32]]


TEXTS = ["ab"] * 40  # of 5 tokens each, and with the query of 8
COUNTED = {
    "/v1/embeddings": ("bert", {"input": TEXTS}, 200),
    "/embeddings": ("bert", {"content": [*TEXTS, [70, 71]]}, 202),
    "/api/embed": ("bert", {"input": TEXTS}, 200),
    "/api/embeddings": ("bert", {"prompt": "ab"}, 5),
    "/v2/rerank": ("ranker", {"query": "q", "documents": TEXTS, "top_n": 1}, 320),
    "/rerank": ("ranker", {"query": "q", "texts": TEXTS}, 320),
}


@pytest.mark.parametrize("path", COUNTED)
def test_tokens_are_counted(swapper, path):
    model, body, tokens = COUNTED[path]
    before = swapper.status()["totals"]["tokens_evaluated"]
    ask(swapper, path, model, **body)
    assert swapper.last_request()["tokens_evaluated"] == tokens
    assert swapper.status()["totals"]["tokens_evaluated"] == before + tokens


def test_tokens_that_a_peer_reports_are_counted(swapper, serve):
    front = serve(peers={"other": {"proxy": swapper.url, "models": ["bert"]}})
    ask(front, "/v1/embeddings", "bert", input=TEXTS)
    assert front.last_request()["tokens_evaluated"] == 200


def test_coheres_route_ranks_as_the_others_do(swapper):
    asked = {"query": "river", "documents": ["one", "two", "three"], "top_n": 2}
    ranked = ask(swapper, "/v2/rerank", "ranker", **asked)
    assert ranked == ask(swapper, "/v1/rerank", "ranker", **asked)
    assert len(ranked["results"]) == 2


def test_a_context_that_is_set_at_run_time_can_be_used(swapper):
    assert swapper.cli("models", "load", "long", "--context", "2560").returncode == 0
    assert swapper.model("long")["context"] == 2560
    assert len(vectors(swapper, "long", text(2560))) == 1


def test_a_command_whose_batch_is_less_than_its_context_tells_of_that(serve, tmp_path):
    file = embedders.without_cache(tmp_path / "long.gguf", context=1024)
    swapper = serve({"own": llama(file, "--embeddings -c 1024")})
    error = ask(swapper, "/v1/embeddings", "own", 400, input=text(660))["error"]
    assert "raise the model's -b and -ub" in error["message"]
    assert swapper.model("own")["context"] == 512


def test_a_modelfiles_context_is_kept_up_to_what_the_model_was_trained_on(tmp_path):
    (tmp_path / "blobs").mkdir()
    (tmp_path / f"blobs/sha256-{0:064}").write_text('{"num_ctx": 4096}')
    models = {
        "short": embedders.without_cache(tmp_path / f"blobs/sha256-{1:064}"),
        "long": embedders.without_cache(tmp_path / f"blobs/sha256-{2:064}", context=8192),
        "cached": embedders.with_cache(tmp_path / f"blobs/sha256-{3:064}"),
    }
    for name, blob in models.items():
        kind = "application/vnd.ollama.image."
        layers = [
            {"mediaType": kind + "model", "digest": blob.name.replace("-", ":"), "size": 1},
            {"mediaType": kind + "params", "digest": f"sha256:{0:064}", "size": 1},
        ]
        manifest = tmp_path / f"manifests/registry.ollama.ai/library/{name}/latest"
        manifest.parent.mkdir(parents=True)
        manifest.write_text(json.dumps({"layers": layers}))
    (tmp_path / "settings.yaml").write_text("discovered: {args: -c 32768 -ub 256}")
    words = ["config", "check", "--config", tmp_path / "settings.yaml", "--json"]
    found = json.loads(run_cli(*words, env=os.environ | {"OLLAMA_MODELS": str(tmp_path)}).stdout)
    assert {name: " ".join(model["argv"][-6:]) for name, model in found["models"].items()} == {
        "short:latest": "-c 512 -b 512 -ub 512",
        "long:latest": "-c 4096 -b 4096 -ub 4096",
        "cached:latest": "-c 4096 -b 2048 -ub 2048",  # whose texts may span batches
    }
