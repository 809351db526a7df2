"""With this folder on PYTHONPATH, swapper has one more engine and one more dialect."""

from swapper.api.dialects import DIALECTS
from swapper.api.dialects.base import Dialect
from swapper.api.dialects.body import Body
from swapper.engines import ENGINES
from swapper.engines.base import Engine, Server


class ToyServer(Server):
    def request_fields(self, slot, lora, *, use_cache):
        return {"toy": "planned"}


class ToyEngine(Engine):
    @classmethod
    def may_run(cls, model):
        return "--toy" in model.cmd

    def why_no_snapshots(self, *, with_doubts=False):
        return "toys forget"

    async def connect(self, started):
        return ToyServer(started.url, {})


class Say(Dialect):
    """It takes a text, and answers with a bare text."""

    def as_chat(self, body):
        messages = [{"role": "user", "content": body.get("text")}]
        stream = bool(body.get("stream"))
        return Body({"messages": messages, "max_tokens": 8, "temperature": 0, "stream": stream})

    def from_chat(self, reply):
        return reply.choices[0].message.content.encode()

    def from_chat_stream(self):
        return lambda piece: (piece.choices[0].delta.content or "").encode()

    def error_body(self, status, code, message):
        return {"oops": code}


ENGINES.insert(0, ToyEngine)
DIALECTS.append(Say(("/say",), is_native=False))
