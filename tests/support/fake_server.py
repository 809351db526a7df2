"""A stand-in for a model's server, for faults and exact timing. tests/e2e/test_contract.py holds
it to the real one.

A request steers it through its body: `gate` names a file that must exist before the reply goes
past its first token, and `fault` says what goes wrong.

The tests start it hundreds of times, so it does without argparse and pathlib, which are slow.
"""

# ruff: noqa: PTH110, PTH123

import json
import os
import signal
import sys
import threading
import time
from types import SimpleNamespace

import fake_http
from fake_parking import KINDS

# Each flag with its default, which gives its type.
FLAGS = {
    "port": 0,
    "slots": 0,  # answer like llama-server
    "load-gate": "",  # be loading until this file exists
    "fail-while": "",  # exit at once while this file exists
    "say": "",
    "ignore-sigterm": False,
    "resumes": False,  # have the route /v1/stream
    "ping": False,  # send comments while a stream waits
    "flood": False,
    "hold": 0,  # MiB to allocate
    "vram": "",  # MiB to take on each fake GPU, as 4000,0
    "record": "",  # append a line to this file at each start and request
    "parks": "routes",  # the engine whose routes it has
    "remains": 0,  # MiB left on the fake GPU when parked
    "refuse": "",  # a path that it answers with 500
    "die-at": "",  # a path at which it exits
}


def parse(words):
    """Other words are ignored."""
    values = dict(FLAGS)
    rest = iter(words)
    for word in rest:
        name, has_value, value = word.removeprefix("--").partition("=")
        if word.startswith("--") and name in FLAGS:
            kind = type(FLAGS[name])
            values[name] = kind is bool or kind(value if has_value else next(rest))
    return SimpleNamespace(**{name.replace("-", "_"): value for name, value in values.items()})


options = parse(sys.argv[1:])
busy = set()
ballast = [b""]


def touch(path):
    open(path, "a").close()


def record(line):
    if options.record:
        with open(options.record, "a") as file:
            file.write(line + "\n")


def hold(everything):
    ballast[0] = b"x" * (options.hold << 20 if everything else 0)
    if options.vram:
        from nvml.fake_gpus import allocate

        sizes = list(map(int, options.vram.split(","))) if everything else [options.remains]
        if not allocate(sizes, os.getpid()):
            cause = "ggml_backend_cuda_buffer_type_alloc_buffer: cudaMalloc failed: out of memory"
            print(cause, flush=True)
            os._exit(1)


def wait_for(path, meanwhile=lambda: None):
    while path and not os.path.exists(path):
        if engine.is_asleep:
            record("violation: parked with a request running")
        meanwhile()
        time.sleep(0.005)


class Handler(fake_http.Handler):
    def answer(self, content, status=200):
        data = json.dumps(content).encode()
        kind = "application/json; charset=utf-8"
        self.send_head(status, {"Content-Type": kind, "Content-Length": len(data)})
        self.wfile.write(data)

    def chunk(self, data):
        self.wfile.write(b"%x\r\n%s\r\n" % (len(data), data))

    def event(self, **choice):
        choice = {"index": 0, "finish_reason": None, "delta": {}, **choice}
        piece = {"id": "fake", "object": "chat.completion.chunk", "choices": [choice]}
        self.chunk(b"data: %s\n\n" % json.dumps(piece).encode())

    def ping(self):
        if options.ping:
            self.chunk(b":\n\n")

    def seen(self, body=None):
        return {"path": self.path, "headers": self.headers, "body": body, "pid": os.getpid()}

    def is_engines(self, body=None):
        path = self.path.partition("?")[0]
        if path == options.die_at:
            os._exit(3)
        found = (500, None) if path == options.refuse else None
        if found := found or engine.answer(self.command, self.path, body):
            self.answer(found[1], found[0])
        return bool(found)

    def do_PUT(self):
        self.do_POST()

    def do_GET(self):
        if self.is_engines():
            return
        if options.load_gate and not os.path.exists(options.load_gate):
            self.answer({"error": {"code": 503, "message": "Loading model"}}, 503)
        elif self.headers.get("upgrade") == "websocket":
            self.echo_websocket()
        elif self.path == "/health":
            self.answer({"status": "ok"})
        elif self.path == "/v1/models" and (owner := os.environ.get("OWNED_BY")):
            self.answer({"object": "list", "data": [{"id": "a", "owned_by": owner}]})
        elif self.path == "/props" and options.slots:
            settings = {"n_ctx": 4096}
            self.answer({"total_slots": options.slots, "default_generation_settings": settings})
        elif self.path == "/v1/stream" and options.resumes:
            self.answer({"error": {"code": 400, "message": "Missing conversation id"}}, 400)
        elif self.path == "/slots" and options.slots:
            self.answer([{"id": n, "is_processing": n in busy} for n in range(options.slots)])
        else:
            self.answer({"seen": self.seen()})

    def echo_websocket(self):
        """Short frames only. It sends each one back, and so also answers a close."""
        from base64 import b64encode
        from hashlib import sha1

        key = self.headers["sec-websocket-key"] + "258EAFA5-E914-47DA-95CA-C5AB0DC85B11"
        accept = {"Sec-WebSocket-Accept": b64encode(sha1(key.encode()).digest()).decode()}
        self.send_head(101, {"Upgrade": "websocket", "Connection": "Upgrade", **accept})
        self.close_connection = True
        while head := self.rfile.read(6):
            data = bytes(b ^ head[2 + i % 4] for i, b in enumerate(self.rfile.read(head[1] & 127)))
            self.wfile.write(bytes([head[0], len(data)]) + data)
            if head[0] & 15 == 8:
                return

    def do_POST(self):
        data = self.rfile.read(int(self.headers.get("content-length", 0)))
        is_json = "json" in self.headers.get("content-type", "")
        if self.is_engines(json.loads(data) if is_json else None):
            return None
        if not is_json:
            return self.answer(
                {"seen": self.seen(data[:4096].decode("latin-1")), "size": len(data)}
            )
        body = json.loads(data)
        if self.path in ("/tokenize", "/apply-template", "/v1/messages/count_tokens"):
            prompt = "".join(str(message.get("content")) for message in body.get("messages", ()))
            return self.answer({"prompt": prompt, "tokens": [0] * 10, "seen": self.seen(body)})
        record(f"request {body.get('label', '')}")
        busy.add(body.get("id_slot"))
        engine.before_work()
        try:
            self.generate(body)
        finally:
            busy.discard(body.get("id_slot"))
        return None

    def generate(self, body):
        fault, tokens = body.get("fault"), body.get("tokens") or body.get("max_tokens", 3)
        if fault == "die first" and not os.path.exists(body["mark"]):
            touch(body["mark"])
            fault = "die"
        if fault == "die":
            os._exit(3)
        if fault == "overflow first" and not os.path.exists(body["mark"]):
            touch(body["mark"])
            error = {"code": 500, "message": "Context size has been exceeded."}
            return self.answer({"error": error | {"type": "server_error"}}, 500)
        ballast.append(b"x" * (body.get("grow", 0) << 20))
        wait_for(body.get("prompt_gate"))
        if not body.get("stream"):
            wait_for(body.get("gate"))
            if fault == "half a body":
                self.wfile.write(b"HTTP/1.1 200 OK\r\nContent-Length: 99\r\n\r\n{")
                os._exit(3)
            message = {"role": "assistant", "content": "x" * tokens}
            choice = {"index": 0, "finish_reason": "length", "message": message}
            return self.answer({"choices": [choice], "seen": self.seen(body)})
        self.send_head(200, {"Content-Type": "text/event-stream", "Transfer-Encoding": "chunked"})
        wait_for(body.get("first_token_gate"), self.ping)
        for index in range(tokens):
            self.event(delta={"content": "x" * body.get("width", 1)})
            if index == 0:
                wait_for(body.get("gate"), self.ping)
            if fault == "die in mid-event":
                self.chunk(b'data: {"choices": [{"del')
                os._exit(3)
            if fault == "overflow in a call" and not os.path.exists(body["mark"]):
                return self.overflow_in_a_call(body)
            if fault == "end early":
                return self.chunk(b"")
        self.event(finish_reason="length")
        self.chunk(b"data: [DONE]\n\n")
        time.sleep(body.get("seconds_to_close", 0))
        return self.chunk(b"")

    def overflow_in_a_call(self, body):
        self.event(delta={"tool_calls": [{"index": 0, "function": {"name": "half"}}]})
        touch(body["mark"])
        wait_for(body["call_gate"])
        error = {"code": 500, "message": "Context size has been exceeded.", "type": "server_error"}
        self.chunk(b"data: %s\n\n" % json.dumps({"error": error}).encode())
        self.chunk(b"")


def flood():
    while True:
        os.write(1, b"noise without end " * 4096)


record("start")
print(options.say, flush=True)
if options.fail_while and os.path.exists(options.fail_while):
    sys.exit(1)
hold(True)
engine = KINDS[options.parks](hold, record)
if options.ignore_sigterm:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
if options.flood:
    threading.Thread(target=flood, daemon=True).start()
server = fake_http.Server(("127.0.0.1", options.port), Handler)
print("listening", flush=True)
server.serve_forever()
