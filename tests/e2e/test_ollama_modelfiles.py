"""What Ollama's own models and clients rely on. tests/peers compares these with the real Ollama."""

import json

import ollama
import pytest

from tests.e2e.test_pool import THINKS
from tests.support.go_templates import BY_TURN, FILLS, PROMPTS, TALK
from tests.support.newcomer import Newcomer, gguf
from tests.support.pictures import picture
from tests.support.servers import Swapper, assistant, llama, user

LIBRARY = "registry.ollama.ai/library"
SEES = "tuned:vision"  # which an older build serves apart
GREEDY = {"temperature": 0, "num_predict": 6}
# It refuses any other level, as some real templates do.
LEVELS = """{% set effort = reasoning_effort | default('low') %}
{% if effort not in ['low', 'xhigh'] %}{{ raise_exception('no such level') }}{% endif %}
{{ effort }}"""

# A call's object is never closed, as in phi4-mini's, so llama-server can make no parser of it.
REFUSED = """{{ .Tools }}{{ range .Messages }}<{{ .Role }}>{{ .Content }}{{ if .ToolCalls }}
<call>[{{ range .ToolCalls }}{"name":"{{ .Function.Name }}","arguments":{{ .Function.Arguments }}
{{- end }}]</call>{{ end }}<end>{{ end }}"""
TYPES = """{{ range .Tools }}{{ range $name, $one := .Function.Parameters.Properties }}
{{- $name }}:{{ len $one.Type }}:{{ index $one.Type 0 }}:{{ range $one.Type }}{{ . }},{{ end }}
{{- end }}{{ end }}{{ range .Messages }}{{ .Content }}{{ end }}"""


@pytest.fixture(scope="module")
def swapper(tmp_path_factory):
    folder = tmp_path_factory.mktemp("modelfiles")
    person = Newcomer(folder / "home")
    person.hub.shutdown()
    small = {"num_ctx": 512, "temperature": 0, "num_predict": 4}

    def put(name, parameters=small, **layers):
        parts = {"model": gguf("tiny-a"), "params": json.dumps(parameters).encode(), **layers}
        person.put_in_ollama(f"{LIBRARY}/{name}/latest", **parts)

    put("tuned", template=BY_TURN.encode(), license=b"Free", projector=gguf("tiny-mmproj"))
    put("repeats", small | {"repeat_last_n": -1}, template=FILLS.encode())
    put("all", template="|".join(t for t, _ in PROMPTS.values() if ".Messages" in t).encode())
    put("refused", small | {"repeat_penalty": 0}, template=REFUSED.encode())
    put("types", small | {"num_ctx": 999_999}, template=TYPES.encode())
    (folder / "levels").write_text(LEVELS + THINKS)
    models = {"thinks": llama(flags=f"--chat-template-file {folder / 'levels'}")}
    put("overridden", template=BY_TURN.encode())
    models["overridden"] = {"args": f"--chat-template-file {folder / 'levels'}"}
    config = {"models": models, "discovered": {"stores": True}}
    started = Swapper(folder / "swapper", config, env=person.env)
    yield started
    started.close()
    assert started.faults() == []


@pytest.fixture
def client(swapper):
    return ollama.Client(f"{swapper.url}/ollama")


def laid_out(swapper, model, messages):
    reply = swapper.http.post("/apply-template", json={"model": model, "messages": messages})
    return reply.json()["prompt"]


def test_a_modelfiles_template_applies_in_every_api(swapper, client):
    talk = [{"role": role, "content": text} for role, text in TALK]
    expected = [prompt for template, prompt in PROMPTS.values() if ".Messages" in template]
    assert laid_out(swapper, "all", talk) == "|".join(expected)
    prompt = PROMPTS["by turns"][1]
    assert laid_out(swapper, "tuned", talk) == prompt
    raw = client.generate("tuned", prompt, raw=True).response
    assert client.chat("tuned", talk).message.content == raw
    assert swapper.chat("tuned", talk, max_tokens=4).text == raw


def test_the_configs_template_wins(swapper):
    assert "[assistant]<think>" in laid_out(swapper, "overridden", [user("Hi")])


def test_what_llama_server_refuses_in_a_modelfile_does_not_cost_the_model(swapper):
    for _ in range(2):
        assert laid_out(swapper, "refused", [user("Hi")]) == "[user]Hi\n[assistant]"
        swapper.unload()
    swapper.wait_for_log("refused:latest has its file's chat template, and not its TEMPLATE")
    assert swapper.log.count("refuses the translation") == 1


def test_a_parameters_type_is_a_list_to_a_template(swapper):
    properties = {"a": {"type": "string"}, "b": {"type": ["number", "null"]}}
    function = {"name": "f", "parameters": {"type": "object", "properties": properties}}
    body = {"model": "types", "messages": [user("Hi")]}
    body["tools"] = [{"type": "function", "function": function}]
    prompt = swapper.http.post("/apply-template", json=body).json()["prompt"]
    assert prompt == "a:1:string:string,b:2:number:number,null,Hi"


def test_num_ctx_takes_no_memory_beyond_the_trained_context(swapper):
    command = swapper.http.get("/api/models/show/types").json()["command"]
    assert command[command.index("-c") + 1] == "8192"


def test_half_an_emoji_is_the_replacement_character(swapper):
    def tokens(text):
        body = json.dumps({"model": "tuned", "content": text})
        return swapper.http.post("/tokenize", content=body).json()["tokens"]

    assert tokens("\ude00 😀 \\ud83d \ud83d") == tokens("\ufffd 😀 \\ud83d \ufffd")


def test_a_requests_template(client):
    raw = client.generate("tuned", "[S|Hi]", raw=True).response
    template = "[{{ .System }}|{{ .Prompt }}]"
    assert client.generate("tuned", "Hi", system="S", template=template).response == raw


def test_no_limit_in_a_request_lifts_the_modelfiles(swapper):
    def length(**options):
        body = {"model": "tuned", "prompt": "Hi", "stream": False, "options": options}
        reply = swapper.http.post("/api/generate", json=body | {"format": {"const": "x" * 20}})
        return reply.json()["eval_count"]

    assert length() == 4
    assert length(num_predict=-1) == length(num_predict=-2) > 20


def test_context_goes_on_with_the_conversation_after_a_swap(swapper, client):
    first = client.generate("tuned", "One " * 60)
    *_, last = client.generate("tuned", "One " * 60, stream=True)
    assert last["context"] == first["context"]
    swapper.unload()
    second = client.generate("tuned", "Two", context=first["context"])
    assert swapper.last_request()["cache"] == "restored"
    talk = [user("One " * 60), assistant(first.response), user("Two")]
    assert second.response == client.chat("tuned", talk).message.content
    with pytest.raises(ollama.ResponseError, match="Send one back whole"):
        client.generate("tuned", "Two", context=first["context"][:-3])


def test_a_webp_image_is_seen(swapper, client):
    def answer(data):
        return client.generate(SEES, "Hi", images=[data]).response

    assert answer(picture(0, "WEBP")) == answer(picture(0)) != answer(picture(255))
    part = {
        "type": "image_url",
        "image_url": {"url": f"data:image/webp;base64,{picture(0, 'WEBP')}"},
    }
    body = {"model": SEES, "messages": [user([part, {"type": "text", "text": "Hi"}])]}
    (choice,) = swapper.http.post("/ollama/v1/chat/completions", json=body).json()["choices"]
    assert choice["message"]["content"] == answer(picture(0))
    with pytest.raises(ollama.ResponseError, match="WebP image in this request is damaged"):
        answer(picture(0, "WEBP")[:32])


def test_a_raw_prompt_takes_images_and_logprobs(client):
    raw = client.generate(SEES, "Q: [img-0]Hi\nA: ", raw=True, images=[picture(0)], logprobs=True)
    assert raw.response == client.generate(SEES, "Hi", images=[picture(0)]).response
    assert "".join(step.token for step in raw.logprobs) == raw.response


def test_repeat_last_n_may_be_the_whole_context(client):
    def answer(model, **options):
        options |= {"num_predict": 30, "repeat_penalty": 9}
        return client.generate(model, "Hi" * 60, raw=True, options=options).response

    whole = answer("tuned", repeat_last_n=500)
    assert answer("tuned", repeat_last_n=-1) == whole != answer("tuned", repeat_last_n=2)
    assert answer("repeats") == whole


def test_a_suffix_is_laid_out_by_the_template(swapper, client):
    raw = client.generate("repeats", "<pre>f(<suf>)<mid>", raw=True).response
    assert client.generate("repeats", "f(", suffix=")").response == raw
    body = {"model": "repeats", "prompt": "f(", "suffix": ")"}
    assert (
        swapper.http.post("/ollama/v1/completions", json=body).json()["choices"][0]["text"] == raw
    )


def test_levels_of_thinking(swapper):
    def think(level):
        body = {"model": "thinks", "messages": [user("Hi")], "stream": False, "options": GREEDY}
        reply = swapper.http.post("/api/chat", json=body | {"think": level})
        return reply.json()["prompt_eval_count"], reply.headers.get("x-swapper-ignored")

    default, _ = think(True)
    assert think("xhigh") == think("max") != (default, None)
    assert think("medium") == (default, "think")
    shown = swapper.http.post("/api/show", json={"model": "thinks"}).json()
    assert shown["thinking"] == {"values": ["low", "xhigh"], "default": "low"}


def test_ollamas_v1_has_the_thinking_under_its_name(swapper):
    body = swapper.body("thinks")
    (theirs,) = swapper.http.post("/ollama/v1/chat/completions", json=body).json()["choices"]
    (plain,) = swapper.http.post("/v1/chat/completions", json=body).json()["choices"]
    assert theirs["message"] == plain["message"] | {
        "reasoning": plain["message"]["reasoning_content"]
    }


def test_tags_and_show_describe_the_stores_model(swapper):
    tags = {entry["name"]: entry for entry in swapper.http.get("/api/tags").json()["models"]}
    assert tags["repeats:latest"]["capabilities"] == ["completion", "insert"]
    assert "thinking" in tags["thinks"]["capabilities"]
    shown = swapper.http.post("/api/show", json={"Model": "repeats"}).json()
    assert (shown["template"], shown["parameters"].split()[-4:]) == (
        FILLS,
        ["repeat_last_n", "-1", "num_predict", "4"],
    )
    assert swapper.http.post("/api/show", json={"model": "tuned"}).json()["license"] == "Free"
