"""The store that Ollama and swapper share, and the requests that both are sent."""

import json
from contextlib import contextmanager
from dataclasses import dataclass, field

import gguf

from tests.support import scripted
from tests.support.go_templates import AS_THE_FILES, BY_TURN, CHATML, FILLS, INTRICATE, THINKS
from tests.support.pictures import picture
from tests.support.servers import MODELS, assistant, system, user
from tools import tiny_gguf

GREEDY = {"temperature": 0, "num_predict": 5, "repeat_penalty": 1}
SMALL = "PARAMETER num_ctx 1024\nPARAMETER num_thread 1\n"
HI = [user("Hi")]
TALK = [system("Be brief."), user("One"), assistant("Two"), user("Three")]
TANGLE = [system("S1"), user("U1"), user("U2"), assistant("A1"), system("S2"), user("U3")]
CITY = {"type": "object", "required": ["city"], "properties": {"city": {"type": "string"}}}
WEATHER = {"name": "weather", "description": "Today's weather", "parameters": CITY}
TOOLS = [{"type": "function", "function": WEATHER}]
BARE_TOOLS = [{"function": {"name": "time"}}, {"function": {"name": "weather", "parameters": CITY}}]
CALL = {"function": {"name": "weather", "arguments": {"city": "Oslo"}}}
TOOL_LOOP = [
    user("Weather?"),
    {"role": "assistant", "content": "", "tool_calls": [CALL]},
    {"role": "tool", "tool_name": "weather", "content": "Cold"},
]


@contextmanager
def unspaced(path):
    """A tiny model that adds no space to a text, which Ollama would do again for each part."""
    with tiny_gguf.written(path, "llama", seed=1) as out:
        tiny_gguf.add_vocabulary(out)
        tiny_gguf.add_layers(out, [1, 1])
        out.norms("", tiny_gguf.WIDTH, "output_norm")
        out.add_add_space_prefix(False)
        yield out


def modelfiles(folder, registry):
    """The text of each model's Modelfile. `registry` is a host on loopback that has no models."""
    # The two grammars for JSON allow different spaces at its end. These weights use none.
    tiny_gguf.dense(folder / "plain.gguf", seed=1, heads=2)
    tiny = f"FROM {folder / 'plain.gguf'}\n"
    scripted.qwen_3(folder / "agent.gguf", "weather", {"city": "Oslo"})
    call = ["<tool_call>\n", json.dumps(CALL["function"]), "\n</tool_call>"]
    scripted.write(folder / "caller.gguf", "", scripted.OPENING, call, ["Done."])
    said = (["<think>Look.</think>", *call], ["<think>Seen.", "</think>", "Done."])
    scripted.write(folder / "thinker.gguf", "", scripted.OPENING, *said)
    with unspaced(folder / "sees.gguf") as out:
        out.add_add_bos_token(False)
    with unspaced(folder / "embeds.gguf") as out:
        out.add_add_eos_token(True)
        out.add_pooling_type(gguf.PoolingType.LAST)

    def laid_out(template):
        return f'TEMPLATE """{template}"""\n' + SMALL

    plain = tiny + laid_out(AS_THE_FILES)
    return {
        "plain": plain,
        "acme/tuned:v2": plain
        + 'SYSTEM "Be a pirate."\nMESSAGE user Ahoy?\nMESSAGE assistant Arr.\nLICENSE "Free"\n'
        + "PARAMETER temperature 0\nPARAMETER num_predict 4\nPARAMETER repeat_last_n -1\n"
        + 'PARAMETER repeat_penalty 1\nPARAMETER stop "never"\nPARAMETER stop "ever"\n',
        f"{registry}/acme/far:1": plain,
        "adapted": plain + f"ADAPTER {MODELS / 'tiny-lora.gguf'}\n",
        "by-turn": tiny + laid_out(BY_TURN) + 'SYSTEM "Mind."\n',
        "intricate": tiny + laid_out(INTRICATE),
        "fills": tiny + laid_out(FILLS),
        "untemplated": f"FROM {folder / 'agent.gguf'}\n" + SMALL,
        "sees": f"FROM {folder / 'sees.gguf'}\nFROM {MODELS / 'tiny-mmproj.gguf'}\n"
        + laid_out(AS_THE_FILES),
        "embeds": f"FROM {folder / 'embeds.gguf'}\n" + SMALL,
        "caller": f"FROM {folder / 'caller.gguf'}\n" + laid_out(CHATML),
        "thinker": f"FROM {folder / 'thinker.gguf'}\n" + laid_out(THINKS),
        "agent": f"FROM {folder / 'agent.gguf'}\n" + laid_out(THINKS),
    }


@dataclass(frozen=True)
class Case:
    path: str
    body: object = None
    method: str = "POST"
    headers: dict = field(default_factory=dict)


def asking(path, model, fields):
    body = {"model": model, "stream": False} | fields
    if isinstance(body.get("options", {}), dict):
        body["options"] = GREEDY | body.get("options", {})
    return Case(path, body)


def chat(model="plain", messages=HI, **fields):
    return asking("/api/chat", model, {"messages": messages, **fields})


def generate(model="plain", prompt="Hi", **fields):
    return asking("/api/generate", model, {"prompt": prompt, **fields})


def with_options(**options):
    return chat(options=options)


def v1(path, model="plain", **fields):
    return Case(f"/v1/{path}", {"model": model, "temperature": 0, "top_p": 1} | fields)


def v1_chat(model="acme/tuned:v2", messages=HI, **fields):
    return v1("chat/completions", model, messages=messages, **fields)


def embed(text, path="/api/embed", **fields):
    return Case(path, {"model": "embeds", "input": text} | fields)


def get(path, **headers):
    return Case(path, method="GET", headers=headers)


LONG = {"num_predict": 60}
TUNED = {"model": "acme/tuned:v2", "stream": False, "messages": HI}
REGISTRY = "REGISTRY"  # in a body, it stands for the host on loopback

CASES = {
    # What needs no model
    "root": get("/"),
    "root, head only": Case("/", method="HEAD"),
    "version": get("/api/version"),
    "status": get("/api/status"),
    "tags": get("/api/tags"),
    "tags, head only": Case("/api/tags", method="HEAD"),
    "tags from a page on localhost": get("/api/tags", origin="http://localhost:3000"),
    "tags from a foreign page": get("/api/tags", origin="https://example.com"),
    "ps of nothing": get("/api/ps"),
    "no such route": get("/api/nothing"),
    "a wrong method": get("/api/chat"),
    "show": Case("/api/show", {"model": "acme/tuned:v2"}),
    "show by name": Case("/api/show", {"name": "FILLS"}),
    "show verbosely": Case("/api/show", {"model": "fills", "verbose": True}),
    "show a projector": Case("/api/show", {"model": "sees"}),
    "show a thinker": Case("/api/show", {"model": "thinker"}),
    "show with no TEMPLATE": Case("/api/show", {"model": "untemplated"}),
    "show an unknown model": Case("/api/show", {"model": "nobody"}),
    "show no model": Case("/api/show", {}),
    # Loading
    "load": Case("/api/generate", {"model": "plain"}),
    "ps with no keep_alive": get("/api/ps"),
    "load by a chat": Case("/api/chat", {"model": "plain", "keep_alive": "1h30m"}),
    "ps after keep_alive": get("/api/ps"),
    "keep_alive in seconds": chat(keep_alive=600.5),
    "ps after seconds": get("/api/ps"),
    "keep_alive for ever": chat(keep_alive="-1m"),
    "ps after for ever": get("/api/ps"),
    "keep_alive that is wrong": chat(keep_alive="soon"),
    # Chats
    "chat": chat(),
    "chat, streamed": chat(stream=True),
    "chat streams by default": chat(stream=None),
    "a conversation": chat(messages=TALK),
    "neighbours of one role": chat(messages=TANGLE),
    "a role in capitals": chat(messages=[{"role": "User", "content": "Hi"}]),
    "an unknown role": chat(messages=[{"role": "critic", "content": "Hm"}, *HI]),
    "a message with no content": chat(messages=[{"role": "system"}, *HI]),
    "text that is not ASCII": chat(messages=[user("Grüße, 世界 🙂")]),
    "fields in capitals": Case(
        "/api/chat",
        {
            "Model": "plain",
            "Stream": False,
            "Messages": [{"Role": "user", "Content": "Hi"}],
            "Options": GREEDY,
        },
    ),
    "fields that are null": chat(tools=None, format=None, think=None, keep_alive=None),
    "an unknown field": chat(colour="red"),
    "a name with its tag, in capitals": chat("PLAIN:latest"),
    "a name in full": chat("registry.ollama.ai/library/plain:latest"),
    "an unknown model": chat("nobody"),
    "no model": chat(""),
    "no model to generate": generate(""),
    "no body": Case("/api/chat", b""),
    "a body that is no JSON": Case("/api/chat", b"{"),
    "messages of the wrong type": chat(messages="Hi"),
    "a chat that is too long": chat(messages=[user("x" * 1100), assistant("y"), *HI]),
    "too long, and not to be cut": chat(messages=[user("x" * 1100)], truncate=False),
    # Options
    "stop": with_options(stop=["never", *"aeiouAEIOU0123456789"], num_predict=30),
    "an option that is null": with_options(top_k=None, stop=None),
    "an unknown option": with_options(colour=1),
    "counts with fractions": with_options(num_predict=3.0, top_k=4.5),
    "top_k 1": with_options(temperature=2, top_k=1),
    "top_k 0": with_options(top_k=0),
    "top_k -1": with_options(top_k=-1),
    "a tiny top_p": with_options(temperature=2, top_p=0.0001),
    "min_p 1": with_options(temperature=2, min_p=1),
    "typical_p": with_options(typical_p=1),
    "a negative temperature": with_options(temperature=-1),
    "seed -1": with_options(seed=-1),
    "a negative seed": with_options(seed=-7),
    "a huge seed": with_options(seed=1 << 40),
    "repeat_last_n -1": with_options(repeat_last_n=-1),
    "repeat_last_n 0": with_options(repeat_last_n=0, repeat_penalty=5),
    "repeat_penalty": with_options(repeat_penalty=5, num_predict=12),
    "presence_penalty": with_options(presence_penalty=5, num_predict=12),
    "frequency_penalty": with_options(frequency_penalty=5, num_predict=12),
    "repeat_penalty left out": chat(options={"repeat_penalty": None, "num_predict": 40}),
    "num_keep": with_options(num_keep=8),
    "an option of the wrong type": with_options(temperature="hot"),
    "stop of the wrong type": with_options(stop=[1]),
    "options of the wrong type": chat(options=3),
    # Formats and probabilities
    "format by a schema": chat(format={"const": "ok"}, options=LONG),
    "format that is empty": chat(format=""),
    "format that is unknown": chat(format="yaml"),
    "logprobs": chat(logprobs=True),
    "top_logprobs": chat(logprobs=True, top_logprobs=2),
    "logprobs, streamed": chat(logprobs=True, top_logprobs=1, stream=True),
    "too many top_logprobs": chat(logprobs=True, top_logprobs=21),
    "tools for a model with none": chat(tools=TOOLS),
    "think for a model that can't": chat(think=True),
    "think off for a model that can't": chat(think=False),
    "images for a text model": chat(messages=[user("Hi") | {"images": [picture(0)]}]),
    # Generating
    "generate": generate(),
    "generate, streamed": generate(stream=True),
    "generate with a system prompt": generate(system="Be brief."),
    "generate with logprobs": generate(logprobs=True, top_logprobs=2),
    "context from elsewhere": generate(context=[300, 301]),
    "raw": generate(raw=True),
    "raw, streamed": generate(raw=True, stream=True),
    "raw with logprobs": generate(raw=True, logprobs=True, top_logprobs=2),
    "raw with a format": generate(raw=True, format={"const": "okay"}),
    "raw with a system prompt": generate(raw=True, system="Be brief."),
    "a request's template": generate(template=BY_TURN, system="Be brief."),
    "a request's intricate template": generate(template=INTRICATE, system="Be brief."),
    "a request's template that is broken": generate(template="{{ if }}"),
    "suffix with no template for it": generate(suffix=")"),
    "unload": Case("/api/generate", {"model": "plain", "keep_alive": 0}),
    "unload by a chat": Case("/api/chat", {"model": "plain", "messages": [], "keep_alive": "0s"}),
    "a larger num_ctx": chat(messages=[user("x" * 1100)], options={"num_ctx": 2048}),
    # Modelfiles
    "SYSTEM, MESSAGE and PARAMETER": Case("/api/chat", TUNED),
    "a chat's own system prompt": Case("/api/chat", TUNED | {"messages": TALK}),
    "a request's own parameter": Case("/api/chat", TUNED | {"options": {"num_predict": 2}}),
    **{
        f"num_predict {limit}": Case(
            "/api/chat", TUNED | {"options": {"num_predict": limit}, "format": {"const": "long"}}
        )
        for limit in (-1, -2, 0)
    },
    "generate with SYSTEM and MESSAGE": generate("acme/tuned:v2"),
    "a request's template with SYSTEM": generate("acme/tuned:v2", template=INTRICATE),
    "raw with SYSTEM": generate("acme/tuned:v2", raw=True),
    # Ollama's /v1
    "v1 models": get("/v1/models"),
    "v1 model": get("/v1/models/plain:latest"),
    "v1 model with no tag": get("/v1/models/PLAIN"),
    "v1 model that is unknown": get("/v1/models/nobody"),
    "v1 chat": v1_chat(),
    "v1 chat, streamed": v1_chat(stream=True, stream_options={"include_usage": True}),
    "v1 chat with a limit": v1_chat(max_tokens=2),
    "v1 chat in parts": v1_chat(messages=[user([{"type": "text", "text": "Hi"}])]),
    "v1 chat with a schema": v1_chat(
        response_format={"type": "json_schema", "json_schema": {"schema": {"const": "ok"}}},
        max_tokens=30,
    ),
    "v1 chat with logprobs": v1_chat(logprobs=True, top_logprobs=2),
    "v1 chat with an unknown model": v1_chat("nobody"),
    "v1 chat with no messages": v1_chat(messages=[]),
    "v1 completion": v1("completions", "acme/tuned:v2", prompt="Hi"),
    "v1 responses": v1("responses", "acme/tuned:v2", input="Hi", max_output_tokens=3),
    "v1 responses, streamed": v1("responses", "acme/tuned:v2", input="Hi", stream=True),
    "v1 messages, streamed": v1(
        "messages", "acme/tuned:v2", messages=HI, max_tokens=3, stream=True
    ),
    "v1 messages": v1("messages", "acme/tuned:v2", messages=HI, max_tokens=3),
    # Other models
    "another host's model": chat(f"{REGISTRY}/acme/far:1"),
    "ADAPTER": chat("adapted"),
    "no TEMPLATE": chat("untemplated"),
    "TEMPLATE by turns": chat("by-turn"),
    "TEMPLATE by turns, in a conversation": chat("by-turn", TALK),
    "TEMPLATE by turns, tangled": chat("by-turn", TANGLE),
    "TEMPLATE with a reply begun": chat("by-turn", [*HI, assistant("Well")]),
    "TEMPLATE that is intricate": chat("intricate", TALK),
    "TEMPLATE that is intricate, tangled": chat("intricate", TANGLE),
    "suffix": generate("fills", "f(", suffix=")"),
    "suffix, streamed with logprobs": generate(
        "fills", "f(", suffix=")", stream=True, logprobs=True
    ),
    "suffix with no prompt": generate("fills", "", suffix=")"),
    "v1 completion with a suffix": v1(
        "completions", "fills", prompt="f(", suffix=")", max_tokens=1
    ),
    "an image": chat("sees", [user("Hi") | {"images": [picture(0)]}]),
    "an image in its place": chat("sees", [user("A [img] B") | {"images": [picture(0)]}]),
    "two images": generate("sees", images=[picture(0), picture(255, "JPEG")]),
    "an image in a raw prompt": generate("sees", "A [img-0] B", raw=True, images=[picture(0)]),
    "an image that is no Base64": generate("sees", images=["%%"]),
    "an image that is none": generate("sees", images=["AAAA"]),
    "a WebP image": generate("sees", images=[picture(0, "WEBP")]),
    **{
        f"{model}: {name}": case
        for model in ("caller", "thinker", "agent")
        for name, case in {
            "a tool call": chat(model, tools=TOOLS, options=LONG),
            "a tool call, streamed": chat(model, tools=TOOLS, options=LONG, stream=True),
            "a tool's result": chat(model, TOOL_LOOP, tools=TOOLS, options=LONG),
        }.items()
    },
    "a bare tool": chat("caller", tools=BARE_TOOLS, options=LONG),
    "format json": chat("caller", format="json", options={"num_predict": 1}),
    "v1 tool call": v1_chat("caller", tools=TOOLS),
    "think": chat("thinker", [user("Hi??")], think=True, options=LONG),
    "think, streamed": chat("thinker", [user("Hi??")], stream=True, options=LONG),
    "think by a level": chat("thinker", [user("Hi??")], think="high", options=LONG),
    "think by an unknown level": chat("thinker", [user("Hi??")], think="xhigh", options=LONG),
    "think of the wrong type": chat("thinker", think=2),
    "think off": chat("thinker", [user("Hi??")], think=False, options=LONG),
    "think to generate": generate("thinker", "Hi??", options=LONG),
    "v1 think": v1_chat("thinker", [user("Hi??")]),
    "v1 think, streamed": v1_chat("thinker", [user("Hi??")], stream=True),
    "v1 think off": v1_chat("thinker", [user("Hi??")], reasoning={"effort": "none"}),
    # Embeddings
    "show an embedder": Case("/api/show", {"model": "embeds"}),
    "embed": embed("Hi"),
    "embed several": embed(["One", "Two", "Three"]),
    "embed an empty text among others": embed(["One", ""]),
    "embed nothing": embed([]),
    "embed numbers": embed([1, 2]),
    "embed with fields in capitals": Case("/api/embed", {"Model": "embeds", "Input": ["Hi"]}),
    "embed to fewer dimensions": embed("Hi", dimensions=16),
    "embed to too many dimensions": embed("Hi", dimensions=9999),
    "embed a long text": embed("abc" * 500),
    "embed a long text uncut": embed("abc" * 500, truncate=False),
    "embed with an unknown model": embed("Hi", model="nobody"),
    "embed with no model": embed("Hi", model=""),
    "old embeddings": embed(None, "/api/embeddings", prompt="Hi"),
    "old embeddings of nothing": embed(None, "/api/embeddings"),
    "old embeddings of a long text": embed(None, "/api/embeddings", prompt="abc" * 500),
    "v1 embeddings": embed(["One", "Two"], "/v1/embeddings"),
    "v1 embeddings to fewer dimensions": embed("Hi", "/v1/embeddings", dimensions=16),
    "v1 embeddings to too many dimensions": embed("Hi", "/v1/embeddings", dimensions=9999),
    "v1 embeddings of a long text": embed("abc" * 500, "/v1/embeddings"),
    "v1 embeddings of nothing": embed([], "/v1/embeddings"),
    "chat with an embedder": chat("embeds"),
    "generate with an embedder": generate("embeds"),
    "embed with a chat model": embed("Hi", model="plain"),
    # Managing. Ollama changes the store here, so these come last.
    "web search": Case("/api/experimental/web_search", {"query": "a"}),
    "pull of a served model": Case(
        "/api/pull", {"model": f"{REGISTRY}/acme/far:1", "insecure": True, "stream": False}
    ),
    "pull of no model": Case("/api/pull", {}),
    "push": Case(
        "/api/push", {"model": f"{REGISTRY}/acme/none", "insecure": True, "stream": False}
    ),
    "blob": Case(f"/api/blobs/sha256:{'0' * 64}", method="HEAD"),
    "create": Case("/api/create", {"model": "made", "from": "plain", "stream": False}),
    "copy": Case("/api/copy", {"source": "plain", "destination": "copied"}),
    "delete an unknown model": Case("/api/delete", {"model": "nobody"}, "DELETE"),
    "delete": Case("/api/delete", {"model": "adapted"}, "DELETE"),
    "delete through a proxy": Case(
        "/api/delete", {"model": "intricate"}, "DELETE", {"x-forwarded-for": "192.0.2.1"}
    ),
}
