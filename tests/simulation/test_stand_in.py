"""What the simulation's stand-in imitates, asked of both it and the real llama-server."""

import json

import anyio
import httpx
import pytest

from tests.simulation.llama import StandIn
from tests.support.builds import NEW
from tests.support.servers import MODELS, assistant, stream_events, streamed_text, system, user
from tests.support.texts import THINKS, tool_loop

ENV = {"LLAMA_API_KEY": "k", "LLAMA_ARG_CACHE_RAM": "0"}
FIRST = [system("Be brief."), user("Hello there")]


def command(folder, template):
    folder.mkdir()
    flags = f"-t 1 -np 2 -c 4096 --alias a --slot-save-path {folder} {template}"
    return f"{NEW} --port ${{PORT}} -m {MODELS}/tiny-a.gguf {flags}"


class Visit:
    """It notes what swapper would read of each answer."""

    def __init__(self, http, folder):
        self.seen = {}
        self._http = http
        self._folder = folder

    async def chat(self, what, messages, slot, **fields):
        body = {"messages": messages, "max_tokens": 4, "id_slot": slot, "temperature": 0, **fields}
        reply = await self._http.post("/v1/chat/completions", json=body)
        if fields.get("stream"):
            events = stream_events(reply.text.splitlines())
            assert events[-1] == "[DONE]"
            text = streamed_text(events)
            last = events[-2]
        else:
            last = reply.json()
            text = last["choices"][0]["message"]["content"]
        counts = [last["timings"][name] for name in ("cache_n", "prompt_n", "predicted_n")]
        ending = last["choices"][0]["finish_reason"]
        form = reply.headers["content-type"], "content-length" in reply.headers
        self.seen[what] = form, len(text), ending, counts
        return text

    async def act(self, what, slot, action, filename="a.kv"):
        reply = await self._http.post(f"/slots/{slot}?action={action}", json={"filename": filename})
        counts = [reply.json().get(name) for name in ("n_saved", "n_restored", "n_erased")]
        self.seen[what] = reply.status_code, counts
        return reply.json()

    async def look(self, what):
        slots = (await self._http.get("/slots")).json()
        self.seen[what] = [
            (s["id"], s["is_processing"], s.get("n_prompt_tokens", 0)) for s in slots
        ]

    async def routes(self):
        http = self._http
        for path in ("/health", "/props", "/slots", "/v1/stream", "/nothing"):
            keyless = await http.get(path, headers={"authorization": ""})
            self.seen[path] = (await http.get(path)).status_code, keyless.status_code
        props = (await http.get("/props")).json()
        self.seen["size"] = props["total_slots"], props["default_generation_settings"]["n_ctx"]
        self.seen["names"] = props["model_path"], props["model_alias"]
        loop = [*FIRST, *tool_loop(1, 20)]
        for messages in (
            FIRST,
            [*FIRST, assistant("Hi")],
            loop,
            [*loop, assistant("A"), user("B")],
        ):
            prompt = (await http.post("/apply-template", json={"messages": messages})).json()
            body = {"content": prompt["prompt"], "add_special": True}
            tokens = (await http.post("/tokenize", json=body)).json()["tokens"]
            self.seen[f"a prompt of {len(messages)}"] = prompt, len(tokens)

    async def caches(self):
        answer = await self.chat("a first turn", FIRST, 1)
        assert await self.chat("the same again", FIRST, 1, stream=True) == answer
        await self.look("after a reply")
        saved = await self.act("a save", 1, "save")
        file = (self._folder / "a.kv").read_bytes()
        self.seen["the file"] = file[:4], len(file) == saved["n_written"], len(file) >> 10
        await self.act("an erasure", 1, "erase")
        await self.act("a save of nothing", 1, "save", "b.kv")
        await self.act("a restore into another slot", 0, "restore")
        second = [*FIRST, assistant(answer), user("And?")]
        await self.chat("the next turn", second, 0)
        await self.chat("an edit", [FIRST[0], user("Hello again")], 0)
        await self.chat("with no cache", second, 0, cache_prompt=False)
        reset = {"prompt": [0], "n_predict": 1, "id_slot": 0, "cache_prompt": False}
        (await self._http.post("/completion", json=reset)).raise_for_status()
        await self.look("after a reset")
        for length in (5, 9, 7):
            piece = {"prompt": list(range(40, 40 + length)), "n_predict": 1, "id_slot": 0}
            timings = (await self._http.post("/completion", json=piece)).json()["timings"]
            self.seen[f"a piece of {length}"] = timings["cache_n"], timings["prompt_n"]
        await self.look("after the pieces")
        await self.act("a missing file", 1, "restore", "c.kv")
        (self._folder / "cut.kv").write_bytes(file[:30])
        await self.act("a cut file", 1, "restore", "cut.kv")


async def visit(folder, **client):
    async with httpx.AsyncClient(headers={"authorization": "Bearer k"}, **client) as http:
        visitor = Visit(http, folder)
        await visitor.routes()
        await visitor.caches()
    return json.loads(json.dumps(visitor.seen, default=repr))


@pytest.mark.parametrize("template", ["", THINKS], ids=["plain", "thinking"])
def test_the_stand_in_answers_as_llama_server_does(bare, tmp_path, template):
    real = bare(command=command(tmp_path / "real", template), env=ENV)

    async def visit_stand_in():
        server = StandIn(command(tmp_path / "fake", template).replace("${PORT}", "1").split(), ENV)
        await server.load()
        transport = httpx.MockTransport(server.send)
        return await visit(tmp_path / "fake", base_url="http://127.0.0.1:1", transport=transport)

    expected = anyio.run(lambda: visit(tmp_path / "real", base_url=real.url, trust_env=False))
    assert anyio.run(visit_stand_in) == expected
    assert expected["the next turn"][-1][0] > expected["a first turn"][-1][1] - 3 * bool(template)
