"""With this folder on PYTHONPATH, swapper has more engines and one more dialect."""

import json
from dataclasses import dataclass

from swapper.api.dialects import DIALECTS
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.engines import ENGINES
from swapper.engines.base import Engine, Provenance, Server, Start
from swapper.engines.capabilities import Capabilities
from swapper.engines.llama.server.client import LlamaClient


class ToyServer(Server):
    def request_fields(self, slot, lora, *, use_cache):
        return {"toy": "planned"}


class ToyStart(Start):
    async def connect(self, started):
        return ToyServer(started.url, started.machine)


class ToyEngine(Engine):
    @classmethod
    def may_run(cls, model):
        return "--toy" in model.cmd

    def why_no_snapshots(self, *, with_doubts=False):
        return "toys forget"

    def plan(self, setup):
        return ToyStart(super().plan(setup).launch, setup)


class SavingEngine(Engine):
    """The least that gets snapshots. It borrows llama-server's slot routes."""

    @classmethod
    def may_run(cls, model):
        return "saving-toy" in model.cmd

    def why_no_snapshots(self, *, with_doubts=False):
        return None

    def plan(self, setup):
        return SavingStart(super().plan(setup).launch, setup, self)


@dataclass
class SavingStart(Start):
    engine: Engine

    async def connect(self, started):
        found = Capabilities(1, 2048, None)
        return Server(
            started.url,
            started.machine,
            capabilities=found,
            slots=LlamaClient(started, {}),
            provenance=Provenance(self.engine, self.launch, found),
        )


class Say(Dialect):
    """It takes a text, and answers with a bare text, or with a JSON string on each line."""

    def as_chat(self, body):
        messages = [{"role": "user", "content": body.get("text")}]
        stream = bool(body.get("stream"))
        return Body({"messages": messages, "max_tokens": 8, "temperature": 0, "stream": stream})

    def from_chat(self, reply, asked):
        return reply.choices[0].message.content.encode()

    def from_chat_stream(self, asked):
        return lambda piece: json.dumps(piece.choices[0].delta.content or "").encode() + b"\n"

    def keep_alive(self, reply_id):
        return b'""\n'

    def error_body(self, status, code, message):
        return {"oops": code}


ENGINES[:0] = [ToyEngine, SavingEngine]
DIALECTS.append(Say(("/say",), stream_type="application/x-ndjson"))
