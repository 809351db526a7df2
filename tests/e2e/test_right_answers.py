"""Neither a swap nor a choice of swapper's changes what a client gets."""

import json

import pytest

from swapper.config.problems import ConfigError
from swapper.service.guarded_source import GuardedSource
from tests.support.newcomer import gguf
from tests.support.servers import (
    MODELS,
    assistant,
    fake,
    llama,
    streamed_text,
    system,
    user,
    wait_until,
)
from tests.support.texts import prose

WITH_ADAPTER = f"--lora {MODELS / 'tiny-lora.gguf'}"
PIXEL = (
    "data:image/png;base64,iVBORw0KGgoAAAANSUhEUgAAAAEAAAABCAYAAAAfFcSJAAAADUlEQVR42mP8z8BQDwAEhQGA"
    "hKmMIQAAAABJRU5ErkJggg=="
)
TOOLS_TEMPLATE = (
    "{% if tools %}{{ tools | tojson }}{% endif %}"
    "{% for m in messages %}[{{ m.role }}]{{ m.content }}{{ m.tool_calls | default('') }}"
    "{% endfor %}[assistant]"
)


@pytest.mark.parametrize("health", ["/health", "none"])
def test_lora_scales_outlast_a_swap_and_a_crash(serve, bare, health):
    swapper = serve({"a": llama(flags=WITH_ADAPTER, checkEndpoint=health), "b": fake()})
    chat = prose(1, 400)

    def ask():
        wait_until(lambda: swapper.http.get("/upstream/a/health").status_code == 200)
        return swapper.chat("a", chat, max_tokens=20)

    at_first = ask().text
    for scale in (0.7, 0.0):
        scales = [{"id": 0, "scale": scale}]
        swapper.http.post("/lora-adapters?model=a", json=scales).raise_for_status()
    assert swapper.http.post("/lora-adapters?model=a", json={}).status_code == 400
    swapper.chat("b")
    answer = ask().text
    assert answer != at_first
    assert bare().agrees("a", chat, answer)

    swapper.chat("b")
    again = ask()
    assert (again.text, again.evaluated == 1) == (answer, health != "none")
    swapper.model_processes()[0].kill()
    swapper.wait_for("a", state="failed")
    assert ask().text == answer
    assert swapper.http.get("/lora-adapters?model=a").json()[0]["scale"] == 0


def test_what_was_set_in_another_server_is_set_again(serve, tmp_path):
    record = tmp_path / "record"
    swapper = serve({"a": fake(f"--record {record}"), "b": fake()})
    for route, label in (("load", "x"), ("load", "y"), ("unload", "x"), ("load", "x")):
        path = f"/upstream/a/v1/{route}_lora_adapter"
        swapper.http.post(path, json={"label": f"{route}-{label}"}).raise_for_status()
    swapper.chat("b")
    swapper.chat("a", label="chat")
    since_the_swap = record.read_text().rpartition("start")[2].replace("request", "").split()
    assert since_the_swap == ["load-y", "unload-x", "load-x", "chat"]


@pytest.mark.parametrize(
    ("flags", "fields"),
    [("", {"seed": 5}), ("--seed 5 --temp 0", {})],
    ids=["in the request", "in the command"],
)
def test_a_seed_gives_the_same_answer_in_a_crowded_pool(serve, threads, gate, flags, fields):
    swapper = serve({"a": llama(flags=f"-c 1024 {flags}"), "blocker": fake()})

    def ask(prompt):
        with swapper.stream("a", prompt, temperature=1, max_tokens=None, **fields) as reply:
            return streamed_text(reply.rest())

    prompts = ["One", "Two"]
    with swapper.stream("blocker", gate=str(gate)) as blocker:  # so that they start together
        together = [threads.submit(ask, prompt) for prompt in prompts]
        swapper.wait_for("a", queued=2)
        gate.touch()
        blocker.rest()
    assert [reply.result() for reply in together] == [ask(prompt) for prompt in prompts]


def test_warm_chooses_no_model_that_would_drop_tools_or_images(serve, tmp_path):
    (template := tmp_path / "template").write_text(TOOLS_TEMPLATE)
    able = f"--chat-template-file {template} --mmproj {MODELS / 'tiny-mmproj.gguf'}"
    models = {"plain": llama(), "able": llama(flags=able), "vectors": llama(flags="--embeddings")}
    selectors = {"either": {"strategy": "warm", "targets": ["plain", "able"]}}
    swapper = serve(models, selectors=selectors)
    function = {"name": "f", "description": "", "parameters": {"type": "object"}}
    image = [user([{"type": "image_url", "image_url": {"url": PIXEL}}])]
    asks = [
        ("/v1/chat/completions", "warm", {"tools": [{"type": "function", "function": function}]}),
        ("/v1/chat/completions", "warm:able", {"messages": image}),
        ("/v1/chat/completions", "either", {"messages": image}),
        ("/v1/messages", "warm:able", {"tools": [{"name": "f", "input_schema": {}}]}),
        (
            "/v1/responses",
            "warm:able",
            {"input": "Hi", "tools": [{"type": "function", **function}]},
        ),
        ("/api/chat", "warm:able", {"tools": [{"function": function}]}),
    ]
    swapper.chat("plain")
    assert swapper.chat("warm:able").headers["x-swapper-model"] == "plain"
    for route, name, fields in asks:
        swapper.chat("plain")
        limits = {"max_output_tokens": 2, "options": {"num_predict": 2}}
        reply = swapper.http.post(route, json=swapper.body(name, **limits) | fields)
        assert reply.headers["x-swapper-model"] == "able", (route, name)
    reply = swapper.http.post("/embeddings", json={"model": "warm:vectors", "input": "Hi"})
    assert reply.headers["x-swapper-model"] == "vectors"


def test_an_image_finds_its_model_though_none_takes_the_tools(serve):
    models = {"plain": llama(), "eyes": llama(flags=f"--mmproj {MODELS / 'tiny-mmproj.gguf'}")}
    selectors = {"either": {"strategy": "warm", "targets": ["eyes", "plain"]}}
    swapper = serve(models, selectors=selectors)
    tools = [{"type": "function", "function": {"name": "f"}}]
    image = [user([{"type": "image_url", "image_url": {"url": PIXEL}}])]
    source = {"type": "base64", "media_type": "image/png", "data": PIXEL.partition(",")[2]}
    call = {"type": "tool_use", "id": "1", "name": "f", "input": {}}
    result = {"type": "tool_result", "tool_use_id": "1"}
    result["content"] = [{"type": "image", "source": source}]
    asks = [
        ("/v1/chat/completions", {"messages": image, "tools": tools}),
        ("/v1/messages", {"messages": [user("Hi"), assistant([call]), user([result])]}),
    ]
    for route, fields in asks:
        assert "x-swapper-ignored" not in swapper.chat("plain", tools=[]).headers
        assert swapper.chat("plain", tools=tools).headers["x-swapper-ignored"] == "tools"
        reply = swapper.http.post(route, json=swapper.body("either") | fields)
        assert (reply.status_code, reply.headers["x-swapper-model"]) == (200, "eyes")
    reply = swapper.http.post(asks[0][0], json=swapper.body("warm:plain") | asks[0][1])
    assert (reply.status_code, reply.headers["x-swapper-model"]) == (200, "eyes")


def test_ollamas_whole_reply_is_its_stream_and_does_not_repeat_what_it_continues(serve):
    swapper = serve({"a": llama()})
    for begun in ("Once upon", " a time "):
        ask = {"model": "a", "messages": [user("Hi"), assistant(begun)]}
        ask["options"] = {"temperature": 0, "num_predict": 6}
        lines = swapper.http.post("/api/chat", json=ask).text.splitlines()
        streamed = "".join(json.loads(line)["message"]["content"] for line in lines)
        whole = swapper.http.post("/api/chat", json=ask | {"stream": False}).json()
        assert (whole["message"]["content"], len(streamed)) == (streamed, 6)


def test_ollamas_api_refuses_tools_that_the_model_would_never_see(serve):
    swapper = serve({"a": llama()})
    ask = {"model": "a", "messages": [user("Hi")], "tools": [{"function": {"name": "f"}}]}
    refusal = swapper.http.post("/api/chat", json=ask | {"options": {"num_predict": 1}})
    assert (refusal.status_code, "does not support tools" in refusal.text) == (400, True)


def test_a_modelfiles_examples_and_stop_texts_hold_in_every_api(serve, bare, newcomer):
    examples = [user("Ahoy?"), assistant("Arr.")]
    text = bare().chat("a", [system("Be a pirate."), *examples, user("Hi")], max_tokens=12).text
    parameters = {"temperature": 0, "num_ctx": 1024, "num_predict": 12, "stop": [text[8:10]]}
    newcomer.put_in_ollama(
        "registry.ollama.ai/library/pirate/latest",
        model=gguf("tiny-a"),
        system=b"Be a pirate.",
        params=json.dumps(parameters).encode(),
        messages=json.dumps(examples).encode(),
    )
    swapper = newcomer.serve(serve)
    expected = text[: text.index(text[8:10])]
    assert swapper.chat("pirate", "Hi", max_tokens=12).text == expected
    message = swapper.http.post("/v1/messages", json=swapper.body("pirate", "Hi", max_tokens=12))
    assert message.json()["content"][0]["text"] == expected
    response = swapper.http.post("/v1/responses", json={"model": "pirate", "input": "Hi"})
    assert response.json()["output"][0]["content"][0]["text"] == expected


def test_presets_do_not_take_over_the_port_of_keys_that_are_gone(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    (guarded := tmp_path / "c.yaml").write_text("apiKeys: [sk-admin]\n")
    source = GuardedSource(guarded, port=8080)
    source.read()
    source.remember_keys()
    guarded.unlink()
    (presets := tmp_path / "presets.ini").write_text(f"[a]\nmodel = {MODELS / 'tiny-a.gguf'}\n")
    with pytest.raises(ConfigError, match="what takes over its port has none"):
        GuardedSource(presets, port=8080).read()
