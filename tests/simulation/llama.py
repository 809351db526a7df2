"""A stand-in for llama-server that runs in the test's own process.

It has slots, reuses what they hold, and saves and restores them. test_stand_in.py holds it to the
real program. Like the tiny test models, it takes each character for a token.
"""

import asyncio
import hashlib
import json
from dataclasses import dataclass, field, replace
from pathlib import Path

import httpx

FILE_START = b"qsgg"
BYTES_PER_TOKEN = 528  # of the tiny test models' caches
TEMPLATE = "{% for m in messages %}[{{ m['role'] }}]{{ m['content'] }}\n{% endfor %}"


def prompt_of(messages, *, thinks=False):
    """A last message from the assistant is left open. `thinks` is for support/thinking.jinja."""
    question = max(at for at, message in enumerate(messages) if message["role"] == "user")
    if messages[-1]["role"] != "assistant":
        messages = [*messages, {"role": "assistant", "content": ""}]
    lines = []
    for at, message in enumerate(messages):
        mark = "~" * (thinks and message["role"] == "assistant" and at > question)
        lines.append(f"[{message['role']}]{mark}{message['content']}")
    return "\n".join(lines)


def tokens_of(text):
    return b"\1 " + text.encode()


def answer_to(tokens, weights, length):
    return hashlib.shake_128(weights.encode() + tokens).hexdigest(length)[:length]


def shared_start(one, other):
    pairs = enumerate(zip(one, other, strict=False))
    return next((at for at, (a, b) in pairs if a != b), min(len(one), len(other)))


@dataclass(frozen=True)
class Cache:
    tokens: bytes = b""
    weights: str = ""  # that have computed it
    user: str | None = None  # whose request it is from

    def as_file(self):
        facts = json.dumps([self.tokens.hex(), self.weights, self.user]).encode()
        return (FILE_START + facts).ljust(104 + BYTES_PER_TOKEN * len(self.tokens))

    @classmethod
    def from_file(cls, data):
        tokens, weights, user = json.loads(data.rstrip().removeprefix(FILE_START))
        return cls(bytes.fromhex(tokens), weights, user)


@dataclass
class Slot:
    cache: Cache = Cache()
    is_processing: bool = False
    turn: asyncio.Lock = field(default_factory=asyncio.Lock)  # work for a busy slot is deferred


@dataclass(frozen=True)
class Speeds:
    """In seconds."""

    load: float = 0
    prompt_token: float = 0
    reply_token: float = 0
    file: float = 0
    exit: float = 0
    progress: float = 0  # for how long its health check reports some, unlike llama-server's


class Refused(Exception):
    def __init__(self, status, message, **more):
        self.status = status
        self.content = {"error": {"code": status, "message": message}, **more}


class Connection(httpx.AsyncByteStream):
    """One request's reply, from its headers to its end."""

    def __init__(self, request):
        self.request = request
        self.has_left = False
        self._pieces = asyncio.Queue()

    def begin(self, status, content_type, headers=None):
        self._pieces.put_nowait((status, {"content-type": content_type, **(headers or {})}))

    def event(self, data):
        text = data if isinstance(data, str) else json.dumps(data)
        self._pieces.put_nowait(f"data: {text}\n\n".encode())

    def answer(self, content, status=200):
        data = json.dumps(content).encode()
        self.begin(status, "application/json; charset=utf-8", {"content-length": str(len(data))})
        self._pieces.put_nowait(data)
        self.end()

    def end(self):
        self._pieces.put_nowait(None)

    def reset(self):
        self._pieces.put_nowait(httpx.ReadError("reset"))

    async def response(self):
        try:
            status, headers = await self._next()
        except BaseException:
            self.has_left = True
            raise
        return httpx.Response(status, headers=headers, stream=self, request=self.request)

    async def __aiter__(self):
        while (piece := await self._next()) is not None:
            yield piece

    async def aclose(self):
        self.has_left = True

    async def _next(self):
        try:
            async with asyncio.timeout(self.request.extensions.get("timeout", {}).get("read")):
                piece = await self._pieces.get()
        except TimeoutError:
            raise httpx.ReadTimeout("silence") from None
        if isinstance(piece, Exception):
            raise piece
        return piece


class Watcher:
    """What a stand-in tells of its work."""

    def began(self, server, body, reused):
        """It has begun a chat request. `reused` is the part of a cache that it goes on from."""

    def saved(self, server):
        """It has written a slot's file."""

    def lacks(self, path):
        """It has been asked for a route that it doesn't imitate."""


class StandIn:
    def __init__(self, argv, env, speeds=None, watcher=None):
        def flag(name, default=None):
            return argv[argv.index(name) + 1] if name in argv else default

        self.name = flag("--alias")
        self.port = int(flag("--port"))
        self.model_path = flag("-m")
        self.weights = Path(self.model_path).stem
        self.thinks = "--chat-template-file" in argv
        self.slots = [Slot() for _ in range(int(flag("-np")))]
        self.started_at = asyncio.get_running_loop().time()
        self.is_loaded = False
        self.is_frozen = False
        self.chats = {}  # the body of each open chat request, by its connection
        self._context = int(flag("-c")) // len(self.slots)
        self._folder = flag("--slot-save-path")
        self._key = env.get("LLAMA_API_KEY")
        self._speeds = speeds or Speeds()
        self._watcher = watcher or Watcher()
        self._open = {}  # the task that answers each connection

    async def load(self):
        await self._take(self._speeds.load)
        self.is_loaded = True

    async def send(self, request):
        connection = Connection(request)
        self._open[connection] = asyncio.create_task(self._serve(connection))
        return await connection.response()

    def die(self):
        for connection, task in list(self._open.items()):
            connection.reset()
            task.cancel()

    async def _take(self, seconds):
        await asyncio.sleep(seconds)
        if self.is_frozen:
            await asyncio.Future()

    async def _serve(self, connection):
        try:
            await self._take(0)
            content = await connection.request.aread()
            answer = await self._route(connection, json.loads(content) if content else {})
            if answer is not None:
                connection.answer(answer)
        except Refused as refused:
            connection.answer(refused.content, refused.status)
        finally:
            del self._open[connection]
            self.chats.pop(connection, None)

    async def _route(self, connection, body):
        request = connection.request
        path = request.url.path
        if not self.is_loaded:
            age = asyncio.get_running_loop().time() - self.started_at
            told = {"progress": min(age, self._speeds.progress)} if self._speeds.progress else {}
            raise Refused(503, "Loading model", **told)
        if path == "/health":
            return {"status": "ok"}
        if self._key and request.headers.get("authorization") != f"Bearer {self._key}":
            raise Refused(401, "Invalid API Key")
        match path.split("/")[1:]:
            case ["props"]:
                return self._props()
            case ["slots"]:
                return [self._describe(number) for number in range(len(self.slots))]
            case ["slots", number]:
                return await self._act(int(number), request.url.params["action"], body)
            case ["apply-template"]:
                return {"prompt": prompt_of(body["messages"], thinks=self.thinks)}
            case ["tokenize"]:
                return {"tokens": list(tokens_of(body["content"]))}
            case ["v1", "chat", "completions"]:
                self.chats[connection] = body
                return await self._chat(connection, body)
            case ["completion"] if body["n_predict"] == 1:
                return await self._evaluate(self.slots[body["id_slot"]], body)
            case ["v1", "stream"]:
                raise Refused(400, "Missing conversation id in path")
        self._watcher.lacks(path)
        raise Refused(404, "File Not Found")

    def _props(self):
        return {
            "total_slots": len(self.slots),
            "default_generation_settings": {"n_ctx": self._context},
            "model_path": self.model_path,
            "model_alias": self.name,
            "chat_template": TEMPLATE,
        }

    def _describe(self, number):
        slot = self.slots[number]
        held = len(slot.cache.tokens)
        return {"id": number, "is_processing": slot.is_processing, "n_prompt_tokens": held}

    async def _act(self, number, action, body):
        slot = self.slots[number]
        async with slot.turn:
            if action == "erase":
                count = len(slot.cache.tokens)
                slot.cache = Cache()
                return {"n_erased": count}
            await self._take(self._speeds.file)
            path = Path(self._folder, body["filename"])
            return self._save(slot, path) if action == "save" else self._restore(slot, path)

    def _save(self, slot, path):
        try:
            size = path.write_bytes(slot.cache.as_file())
        except OSError:
            raise Refused(500, "Unable to save slot") from None
        self._watcher.saved(self)
        return {"n_saved": len(slot.cache.tokens), "n_written": size}

    def _restore(self, slot, path):
        slot.cache = Cache()
        try:
            slot.cache = Cache.from_file(path.read_bytes())
        except (OSError, ValueError):
            raise Refused(400, "Unable to restore slot") from None
        return {"n_restored": len(slot.cache.tokens)}

    async def _evaluate(self, slot, body):
        tokens = bytes(body["prompt"])
        async with slot.turn:
            usable = slot.cache if body.get("cache_prompt", True) else Cache()
            reused = min(shared_start(usable.tokens, tokens), len(tokens) - 1)
            await self._take(self._speeds.prompt_token * (len(tokens) - reused))
            kept = usable if reused else Cache(weights=self.weights)
            slot.cache = replace(kept, tokens=tokens)
            return {"timings": {"cache_n": reused, "prompt_n": len(tokens) - reused}}

    async def _chat(self, connection, body):
        idle = (slot for slot in self.slots if not slot.turn.locked())
        slot = self.slots[body["id_slot"]] if "id_slot" in body else next(idle, self.slots[0])
        async with slot.turn:
            slot.is_processing = True
            try:
                return await self._generate(slot, connection, body)
            finally:
                slot.is_processing = False

    async def _generate(self, slot, connection, body):
        prompt = tokens_of(prompt_of(body["messages"], thinks=self.thinks))
        usable = slot.cache.tokens if body.get("cache_prompt", True) else b""
        reused = min(shared_start(usable, prompt), len(prompt) - 1)
        self._watcher.began(self, body, replace(slot.cache, tokens=prompt[:reused]))
        # Another model's cache is accepted, and spoils the answer.
        is_spoilt = reused and slot.cache.weights != self.weights
        weights = "mixed" if is_spoilt else self.weights
        prompt_seconds = self._speeds.prompt_token * (len(prompt) - reused)
        await self._take(prompt_seconds)

        text = answer_to(prompt, weights, body["max_tokens"])
        is_stream = body.get("stream")
        if is_stream:
            connection.begin(200, "text/event-stream")
        for position, character in enumerate(text):
            # The token that has just been chosen is not in the cache yet.
            slot.cache = Cache(prompt + text[:position].encode(), weights, body.get("user"))
            if connection.has_left:
                return None
            if is_stream:
                connection.event({"choices": [{"index": 0, "delta": {"content": character}}]})
            await self._take(self._speeds.reply_token)

        timings = {
            "cache_n": reused,
            "prompt_n": len(prompt) - reused,
            "predicted_n": len(text),
            "prompt_ms": prompt_seconds * 1000,
            "predicted_ms": self._speeds.reply_token * len(text) * 1000,
        }
        choice = {"index": 0, "finish_reason": "length"}
        if not is_stream:
            message = {"role": "assistant", "content": text}
            return {"choices": [choice | {"message": message}], "timings": timings}
        connection.event({"choices": [choice | {"delta": {}}], "timings": timings})
        connection.event("[DONE]")
        connection.end()
        return None
