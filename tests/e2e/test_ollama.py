"""Ollama's API, through its own Python package. tests/clients has its command and other clients."""

import json
import math
from datetime import UTC, datetime

import httpx
import ollama
import pytest

from tests.e2e.test_messages_contract import TEMPLATE
from tests.e2e.test_pool import THINKS
from tests.support import scripted
from tests.support.hub import REPOSITORY
from tests.support.servers import MODELS, assistant, fake, llama, system, user, wait_until
from tests.support.texts import image, prose

GREEDY = {"temperature": 0, "num_predict": 8}


def client_of(swapper, **options):
    return ollama.Client(f"{swapper.url}/ollama", **options)


def test_chat_and_generate_answer_as_the_bare_server_does(serve, bare):
    swapper, reference = serve({"Big": llama(), "other": fake()}), bare()
    client, chat = client_of(swapper), [system(prose("rules", 400)), user("Hi")]
    expected = reference.chat("a", chat)
    whole = client.chat("big:latest", chat, options=GREEDY)
    assert (whole.model, whole.message.content, whole.done_reason) == (
        "big:latest",
        expected.text,
        "length",
    )
    assert (whole.prompt_eval_count, whole.eval_count) == (expected.evaluated, 8)
    assert whole.total_duration > whole.load_duration + whole.eval_duration > 0

    swapper.chat("other")
    *pieces, last = client.generate(
        "Big", "Hi", system=chat[0]["content"], options=GREEDY, stream=True
    )
    assert ("".join(piece.response for piece in pieces), last.done, last.eval_count) == (
        expected.text,
        True,
        8,
    )
    assert (swapper.last_request()["cache"], swapper.last_request()["tokens_evaluated"]) == (
        "restored",
        1,
    )

    fields = {"temperature": 0, "n_predict": 8}
    raw = reference.http.post("/completion", json={"prompt": "Once", **fields}).json()["content"]
    assert client.generate("Big", "Once", raw=True, options=GREEDY).response == raw
    middle = reference.http.post(
        "/infill", json={"input_prefix": "f(", "input_suffix": ")", **fields}
    )
    filled = client.generate("Big", "f(", suffix=")", options=GREEDY, stream=True)
    assert "".join(piece.response for piece in filled) == middle.json()["content"]
    stopped = client.chat(
        "Big", chat, options=GREEDY | {"stop": [expected.text[5:]]}, logprobs=True
    )
    assert (stopped.message.content, stopped.done_reason) == (expected.text[:5], "stop")
    assert stopped.logprobs[0].token == expected.text[0]


def test_a_tool_loop(serve, tmp_path):
    call = ["<tool_call>\n", '{"name": "weather", "arguments": {"city": "Oslo"}}', "\n</tool_call>"]
    template = TEMPLATE.replace("{{ m.tool_call_id or '' }}", "").replace(
        "<|im_end|>\n{% endfor %}{% if add",
        "{{ '</tool_response>' if m.role == 'tool' }}<|im_end|>\n{% endfor %}{% if add",
    )
    scripted.write(tmp_path / "m.gguf", template, "<|im_start|>assistant\n", call, ["Done."])
    client, chat = client_of(serve({"a": llama(tmp_path / "m.gguf")})), [user("Weather?")]

    def weather(city: str):
        """Today's weather."""

    streamed = [piece.message for piece in client.chat("a", chat, tools=[weather], stream=True)]
    whole = client.chat("a", chat, tools=[weather]).message
    for message in (streamed[0], whole):
        ((name, arguments),) = ((c.function.name, c.function.arguments) for c in message.tool_calls)
        assert (name, arguments) == ("weather", {"city": "Oslo"})
    chat += [whole, {"role": "tool", "tool_name": "weather", "content": "Cold"}]
    assert client.chat("a", chat, tools=[weather]).message.content == "Done."
    assert "tools" in client.show("a").capabilities


def test_structured_output_thinking_and_images(serve, tmp_path):
    (tmp_path / "t").write_text(
        THINKS.replace(
            "[assistant]<think>", "[assistant]<think>{{ '</think>' if enable_thinking is false }}"
        )
    )
    models = {
        "thinks": llama(flags=f"--chat-template-file {tmp_path / 't'}"),
        "sees": llama(flags=f"--mmproj {MODELS / 'tiny-mmproj.gguf'}"),
        "real": llama("smollm2-135m"),
    }
    client, hi = client_of(serve(models)), [user("Hi")]
    schema = {"type": "object", "properties": {"ok": {"type": "boolean"}}, "required": ["ok"]}
    answer = client.chat(
        "real",
        hi,
        format=schema | {"additionalProperties": False},
        options={"temperature": 0, "num_predict": 40},
    )
    assert [*json.loads(answer.message.content)] == ["ok"]

    on, off = (
        client.chat("thinks", hi, think=think, options=GREEDY).message for think in (True, False)
    )
    assert (len(on.thinking), on.content, off.thinking, len(off.content)) == (8, "", None, 8)
    pictures = (image(n)["image_url"]["url"].partition(",")[2] for n in (0, 1))
    seen = {
        client.chat("sees", [user("Hi") | {"images": [p]}], options=GREEDY).message.content
        for p in pictures
    }
    assert client.chat("sees", hi, options=GREEDY).message.content not in seen
    abilities = [set(client.show(name).capabilities) - {"insert"} for name in ("thinks", "sees")]
    assert abilities == [{"completion", "thinking"}, {"completion", "vision"}]


def test_embeddings(serve):
    swapper = serve({"e": llama(flags="--embeddings --pooling mean -c 512")})
    client = client_of(swapper)
    expected = swapper.http.post("/v1/embeddings", json={"model": "e", "input": "b"}).json()["data"]
    assert client.embed("e", ["a", "b"]).embeddings[1] == pytest.approx(
        expected[0]["embedding"], abs=1e-3
    )
    (short,) = client.embed("e", "b", dimensions=16).embeddings
    assert (len(short), math.hypot(*short)) == (16, pytest.approx(1))
    assert math.hypot(*client.embeddings("e", "b").embedding) > 2
    assert client.embed("e", "x" * 600).prompt_eval_count == 512
    with pytest.raises(ollama.ResponseError, match="exceeds the context length"):
        client.embed("e", "x" * 600, truncate=False)
    assert client.show("e").capabilities == ["embedding"]


def test_listing_loading_and_keep_alive(serve):
    swapper = serve({"a": llama(ttl=600), "b:7b": fake(), "hidden": fake(unlisted=True)})
    client = client_of(swapper)
    a, b = sorted(client.list().models, key=lambda model: model.model)
    assert (a.model, b.model, len(b.digest), a.details.family) == ("a", "b:7b", 64, "llama")
    assert (client.show("a").modelinfo["llama.context_length"], swapper.loads()) == (2048, 0)

    def minutes_left():
        (loaded,) = client.ps().models
        return round((loaded.expires_at - datetime.now(UTC)).total_seconds() / 60)

    assert (client.generate("a").done_reason, minutes_left()) == ("load", 10)
    client.chat("a", [user("Hi")], options=GREEDY, keep_alive="1h30m")
    assert minutes_left() == 90
    client.chat("a", [], keep_alive=-1)
    assert minutes_left() > 10_000_000
    swapper.chat("b:7b")  # which it does not keep out
    assert (client.generate("b:7b", keep_alive=0).done_reason, client.ps().models) == ("unload", [])
    assert len(client.chat("a", [user("Hi")], options=GREEDY, keep_alive=0).message.content) == 8
    swapper.wait_for("a", state="stopped")


def test_what_can_not_be_honoured_is_refused_or_reported(serve):
    swapper = serve({"a": llama()})

    def generate(**fields):
        body = {"model": "a", "prompt": "Hi", "stream": False, "options": GREEDY} | fields
        return swapper.http.post("/api/generate", json=body)

    assert "x-swapper-ignored" not in generate(options=GREEDY | {"num_ctx": 1024}).headers
    for _ in range(2):
        reply = generate(
            options=GREEDY | {"num_ctx": 8192, "num_gpu": 1}, think=True, **{"a\nb": 1}
        )
        assert reply.headers["x-swapper-ignored"] == "a%0Ab, num_ctx, num_gpu, think"
    assert (
        swapper.log.count('"num_ctx" was ignored for "a": its context is 2048'),
        swapper.loads(),
    ) == (1, 1)
    refusals = {
        "exceeds the available context": {"prompt": "x" * 3000, "stream": True},
        "its `if` has no `end`": {"template": "{{ if .Prompt }}"},
        "`context` is not from a reply": {"context": [1]},
        "keep_alive": {"keep_alive": "soon"},
        "`$.options`": {"options": 3},
        'must be "json"': {"format": "yaml"},
        'no model "b". Use one of: a': {"model": "b"},
    }
    for words, fields in refusals.items():
        reply = generate(**fields)
        assert (reply.is_client_error, words in reply.json()["error"]) == (True, True), reply.text
    assert swapper.http.post("/api/create", json={}).status_code == 501


def test_a_long_wait_and_a_broken_stream(serve, gate):
    swapper = serve(
        {"a": fake(f"--load-gate {gate}", filters={"setParams": {"fault": "end early"}})},
        keepAliveAfter="20ms",
    )
    pieces = client_of(swapper).chat("a", [user("Hi"), assistant("Ho"), user("Hi")], stream=True)
    assert next(pieces).message.content == ""
    gate.touch()
    with pytest.raises(ollama.ResponseError, match="without its last event"):
        list(pieces)


def test_its_own_port_has_the_whole_api_and_nothing_else(serve):
    swapper = serve({"a": fake()}, ollama={"listen": "127.0.0.1:0"}, apiKeys=["k"], key="k")
    port = swapper.wait_for_log(r"Ollama's API is on port (\d+)")[1]
    with httpx.Client(base_url=f"http://127.0.0.1:{port}", headers={"x-api-key": "k"}) as own:
        assert (own.get("/").text, own.get("/api/version").json()["version"]) == (
            "Ollama is running",
            "0.24.0",
        )
        assert own.post("/v1/chat/completions", json=swapper.body("a:latest")).status_code == 200
        assert [own.get(path).status_code for path in ("/running", "/ui/", "/api/tags")] == [
            404,
            404,
            200,
        ]
        assert "API key" in own.get("/api/tags", headers={"x-api-key": "no"}).json()["error"]
    assert swapper.http.get("/api/version").json()["version"] != "0.24.0"
    assert swapper.http.get("/api/tags").json()["models"][0]["name"] == "a"


def test_pull_and_delete(serve, newcomer):
    newcomer.put_in_ollama(
        "registry.ollama.ai/library/theirs/1b", model=newcomer.hub.files["tiny-Q8_0.gguf"]
    )
    swapper = newcomer.serve(serve)
    client, name = client_of(swapper), f"hf.co/{REPOSITORY}"
    for headers in ({"x-forwarded-for": "192.0.2.1"}, {"origin": "app://obsidian.md"}):
        with pytest.raises(ollama.ResponseError, match="may pull or delete"):
            client_of(swapper, headers=headers).pull(name)
    *_, bytes_pulled, last = client.pull(name, stream=True)
    assert (bytes_pulled.completed, last.status) == (bytes_pulled.total, "success")
    assert client.chat(name, [user("Hi")]).done
    assert client.pull("theirs:1b").status == "success"
    with pytest.raises(ollama.ResponseError, match="no Hugging Face repository"):
        client.pull("qwen3:8b")
    with pytest.raises(ollama.ResponseError, match="deletes only what it has pulled"):
        client.delete("theirs:1b")
    assert client.delete(name).status == "success"
    assert [model.model for model in client.list().models] == ["theirs:1b"]
    wait_until(lambda: not swapper.model_processes())
