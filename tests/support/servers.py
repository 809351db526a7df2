"""Running the real `swapper` command and bare llama-servers, for tests and benchmarks."""

import contextlib
import itertools
import json
import os
import re
import shlex
import signal
import socket
import subprocess
import sys
import threading
import time
from pathlib import Path

import httpx
import psutil
import yaml

from tests.support import console, forking

ON_WINDOWS = sys.platform == "win32"
ROOT = Path(__file__).parents[2]
MODELS = ROOT / ".local/models"
join_command = subprocess.list2cmdline if ON_WINDOWS else shlex.join
FAKE = join_command([sys.executable, "-S", str(Path(__file__).with_name("fake_server.py"))])
PATIENCE = 60
FAULT = re.compile(r"(?:Traceback|goes on after a fault).*")
# With it, the server finds where a tiny model's user messages start, and puts checkpoints there.
SEES_MESSAGES = "--override-kv tokenizer.ggml.add_space_prefix=bool:false"

# Each test worker has its own ports, below those that the kernel hands out.
_worker = int(os.environ.get("PYTEST_XDIST_WORKER", "gw0")[2:])
_blocks = itertools.cycle(range(12000 + _worker * 2000, 14000 + _worker * 2000, 20))


def free_port():
    """The first of a block of 20."""
    for port in _blocks:
        with socket.socket() as probe, contextlib.suppress(OSError):
            probe.bind(("127.0.0.1", port))
            return port
    raise AssertionError


def wait_until(condition, what="the condition"):
    """For changes that show only in another process's state. It asks less often as time passes."""
    start = time.monotonic()
    while not (result := condition()):
        waited = time.monotonic() - start
        assert waited < PATIENCE, f"gave up waiting for {what}"
        time.sleep(min(0.01 + waited / 10, 0.1))
    return result


def is_running(process):
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def model_file(name):
    return name if isinstance(name, Path) else MODELS / f"{name}.gguf"


def drop_from_page_cache(path):
    with path.open("rb") as file:
        os.fsync(file.fileno())
        os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)


def llama_command(name, flags=""):
    context = "" if re.search(r"(^| )-c ", flags) else "-c 2048"
    threads = "" if re.search("smollm2|random-", str(name)) else "-t 1"
    path = join_command([str(model_file(name))])
    return f"llama-server --port ${{PORT}} -m {path} {threads} {context} {flags}"


def llama(name="tiny-a", flags="", **keys):
    return {"cmd": llama_command(name, flags), **keys}


def fake(flags="", **keys):
    return {"cmd": f"{FAKE} --port ${{PORT}} {flags}", **keys}


def user(text):
    return {"role": "user", "content": text}


def assistant(text):
    return {"role": "assistant", "content": text}


def system(text):
    return {"role": "system", "content": text}


def stream_events(lines):
    data = (line[6:] for line in lines if line.startswith("data: "))
    return ["[DONE]" if item == "[DONE]" else json.loads(item) for item in data]


def streamed_text(events):
    choices = (event["choices"] for event in events if event != "[DONE]" and "choices" in event)
    return "".join(found[0]["delta"].get("content") or "" for found in choices if found)


def follows_steps(text, steps):
    """Whether `text` is the answer that these steps spell, up to a numerical tie where they part.

    Batches of another size round differently, and random weights make close calls common.
    """
    for ours, step in zip(text, steps, strict=True):
        if ours != step["token"]:
            close = (c for c in step["top_logprobs"] if step["logprob"] - c["logprob"] < 0.05)
            return ours in (candidate["token"] for candidate in close)
    return True


class Reply:
    def __init__(self, response):
        assert response.status_code == 200, response.text
        self.headers, self.json = response.headers, response.json()
        self.cache = response.headers.get("x-swapper-cache")
        self.slot = response.headers.get("x-swapper-slot")
        self.text = self.json["choices"][0]["message"]["content"]
        timings = self.json.get("timings", {})
        self.evaluated, self.reused = timings.get("prompt_n"), timings.get("cache_n")


class Server:
    """A `process` that answers chat requests."""

    def connect(self, url, **options):
        self.url = url
        limits = httpx.Limits(max_connections=None, max_keepalive_connections=0)
        options = {"verify": False, "trust_env": False, "timeout": PATIENCE, **options}
        self.http = httpx.Client(base_url=url, limits=limits, **options)

    @staticmethod
    def body(model, messages="Hello", **fields):
        messages = [user(messages)] if isinstance(messages, str) else messages
        return {"model": model, "messages": messages, "max_tokens": 8, "temperature": 0, **fields}

    def post(self, model, messages="Hello", headers=None, **fields):
        body = self.body(model, messages, **fields)
        return self.http.post("/v1/chat/completions", json=body, headers=headers)

    def chat(self, model, messages="Hello", headers=None, **fields):
        return Reply(self.post(model, messages, headers, **fields))

    @contextlib.contextmanager
    def stream(self, model, messages="Hello", headers=None, **fields):
        """Yields once the reply has begun. `rest()` reads it to its end and gives all events."""
        body = self.body(model, messages, stream=True, **fields)
        with self.http.stream("POST", "/v1/chat/completions", json=body, headers=headers) as reply:
            assert reply.status_code == 200, reply.read()
            lines = reply.iter_lines()
            first = next(lines)
            reply.rest = lambda: stream_events([first, *lines])
            yield reply

    def connection(self):
        return socket.create_connection(("127.0.0.1", httpx.URL(self.url).port), PATIENCE)

    def send_only(self, model, messages="Hello", headers=None, **fields):
        """A socket that has sent a request and reads nothing. Closing it is a client leaving."""
        body = json.dumps(self.body(model, messages, **fields))
        head = {"host": "localhost", "content-length": len(body), **(headers or {})}
        lines = ["POST /v1/chat/completions HTTP/1.1", *(f"{k}: {v}" for k, v in head.items())]
        connection = self.connection()
        connection.sendall("\r\n".join([*lines, "", body]).encode())
        return connection

    def descendants(self):
        return psutil.Process(self.process.pid).children(recursive=True)

    def model_processes(self):
        found = []
        for process in self.descendants():
            with contextlib.suppress(psutil.Error):
                if "--port" in process.cmdline():
                    found.append(process)
        return found


class Bare(Server):
    def __init__(self, command, env=None, health="/health", listen_for=None):
        """With `listen_for`, it returns at once when the server has printed those words."""
        port, self.health_path = free_port(), health
        command = command.replace("${PORT}", str(port))
        self.process = subprocess.Popen(
            command if ON_WINDOWS else shlex.split(command),
            env={**os.environ, **(env or {})},
            stdout=subprocess.DEVNULL,
            stderr=subprocess.PIPE if listen_for else subprocess.DEVNULL,
            text=True,
        )
        self.connect(f"http://127.0.0.1:{port}")
        if listen_for:
            assert any(listen_for in line for line in self.process.stderr)

    def health(self):
        assert self.process.poll() is None, "the server has exited"
        with contextlib.suppress(httpx.TransportError):
            return self.http.get(self.health_path).status_code

    def ready(self):
        wait_until(lambda: self.health() == 200, "the server to load")
        return self

    def steps(self, model, messages, length, **fields):
        """The greedy answer, token by token, with each one's runners-up."""
        fields |= {"max_tokens": length, "logprobs": True, "top_logprobs": 4}
        return self.chat(model, messages, **fields).json["choices"][0]["logprobs"]["content"]

    def agrees(self, model, messages, text, **fields):
        return follows_steps(text, self.steps(model, messages, len(text), **fields))

    def stop(self):
        """Gently, so that it stops its own children."""
        self.process.terminate()
        (last_resort := threading.Timer(PATIENCE, self.process.kill)).start()
        self.process.wait()  # with a timeout it would poll, and see the exit up to 50 ms late
        last_resort.cancel()
        self.http.close()

    def close(self):
        self.process.kill()
        self.process.wait()
        self.http.close()


class Swapper(Server):
    expected_fault = None  # the words of one that the test causes

    def __init__(self, folder, config, *, args=None, env=None, key=None, prefix=(), ram=True):
        self.has_ram_tier = ram
        self.folder, self.key, self.prefix, self._reader = folder, key, prefix, None
        self._earlier_logs = []
        folder.mkdir(parents=True, exist_ok=True)
        self.config_path, self.start_port = folder / "swapper.yaml", free_port()
        self.snapshot_dir = folder / "cache/swapper/snapshots"
        self.env = {
            **os.environ,
            "XDG_CACHE_HOME": str(folder / "cache"),
            "XDG_STATE_HOME": str(folder / "state"),
            "XDG_CONFIG_HOME": str(folder / "config"),
            **(env or {}),
        }
        self.write_config(config)
        if args == ["serve", "--listen", "127.0.0.1:0"]:  # which would find that file
            self.config_path.unlink()
        self.args = args or ["serve", "--config", self.config_path, "--listen", "127.0.0.1:0"]
        self.start()

    def write_config(self, config):
        self.config = config
        if not self.has_ram_tier and (given := config.get("snapshots", {})) is not False:
            config = config | {"snapshots": {"memory": 0, **({} if given is True else given)}}
        text = yaml.safe_dump({"startPort": self.start_port, **config}, sort_keys=False)
        self.config_path.write_text(text)

    def start(self):
        if self._reader:  # or the end of the last run's output would count as this one's
            self._reader.join(PATIENCE)
            self._earlier_logs.append(self.log)
        self.lines, self._heard = [], threading.Condition()
        self.process = self._spawn(list(map(str, self.args)))
        self._reader = threading.Thread(target=self._read, daemon=True)
        self._reader.start()
        url = self.wait_for_log(r"is listening on (https?://[\d.:]+)")[1]
        self.connect(url, headers={"authorization": f"Bearer {self.key}"} if self.key else {})

    def _spawn(self, args):
        if forking.is_allowed(self.prefix, self.env):
            fork = forking.Forked(args, self.env, self.folder, self.prefix)
            fork.stdin.close()
            return fork
        return subprocess.Popen(
            [*self.prefix, sys.executable, "-m", "swapper", *args],
            env=self.env,
            cwd=self.folder,
            stdout=subprocess.PIPE,
            stderr=subprocess.STDOUT,
            # Tests freeze it, and the kernel may hang up a whole group that has a stopped member.
            start_new_session=True,
            creationflags=console.ITS_OWN,
            encoding="utf-8",
        )

    def _read(self):
        with self.process.stdout as output:
            for line in itertools.chain(output, [None]):
                with self._heard:
                    self.lines.append(line)
                    self._heard.notify_all()

    @property
    def log(self):
        return "".join(filter(None, self.lines))

    def faults(self):
        """Of all its runs. One that the system caused, such as a full disk, has no traceback."""
        found = FAULT.findall("".join([*self._earlier_logs, self.log]))
        return [line for line in found if not (self.expected_fault and self.expected_fault in line)]

    def wait_for_log(self, pattern):
        with self._heard:
            self._heard.wait_for(
                lambda: re.search(pattern, self.log) or None in self.lines, PATIENCE
            )
        found = re.search(pattern, self.log)
        assert found, f"{pattern} is not in the log:\n{self.log}"
        return found

    def cli(self, *args, **env):
        env = self.env | {"SWAPPER_URL": self.url, "SWAPPER_API_KEY": self.key or ""} | env
        return run_cli(*args, env=env, cwd=self.folder)

    def status(self):
        return self.http.get("/api/status").raise_for_status().json()

    def model(self, name):
        return next(model for model in self.status()["models"] if model["id"] == name)

    def last_request(self):
        """It is noted after its reply."""
        wait_until(lambda: not self.status()["running"])
        requests = self.http.get("/api/requests").raise_for_status().json()["requests"]
        return max(requests, key=lambda request: request["id"])

    def last_reason(self):
        """Why the latest request was evaluated, or part of it."""
        return self.last_request()["reason"]

    def states(self):
        return {model["id"]: model["state"] for model in self.status()["models"]}

    def loads(self):
        return sum(model["loads"] for model in self.status()["models"])

    def unload(self):
        self.http.post("/api/models/unload").raise_for_status()

    def wait_for(self, name, **fields):
        wait_until(lambda: fields.items() <= self.model(name).items(), f"{name} to have {fields}")

    def interpreter(self):
        """The process that serves. On Windows, a virtual environment's Python only starts it."""
        started = psutil.Process(self.process.pid)
        return [p for p in (started, *self.descendants()) if "serve" in p.cmdline()][-1]

    def bytes_read(self):
        """With those of its children that have ended. Only Linux counts them."""
        return psutil.Process(self.process.pid).io_counters().read_chars

    def snapshots(self):
        """The files of the snapshots that have been committed."""
        return [path.with_suffix(".kv") for path in self.snapshot_dir.glob("*/*.json")]

    def stop(self, number=signal.SIGTERM):
        """On Windows, every signal is Ctrl-C."""
        if ON_WINDOWS:
            console.press_ctrl_c(self.process.pid)
        else:
            self.process.send_signal(number)
        return self.wait()

    def wait(self):
        code = self.process.wait(PATIENCE)
        self._reader.join(PATIENCE)
        return code

    def restart(self, number=signal.SIGTERM):
        children = self.descendants()
        self.stop(number)
        wait_until(lambda: not any(map(is_running, children)), "the models to end")
        self.start()

    def close(self):
        self.process.kill()
        self.wait()
        self.http.close()


def run_cli(*args, env=os.environ, cwd=".", input="", prefix=()):
    if not forking.is_allowed(prefix, env):
        return run_command(*args, env=env, cwd=cwd, input=input, prefix=prefix)
    return forking.run(
        list(map(str, args)), dict(env), Path(cwd).absolute(), prefix, input, PATIENCE
    )


def run_command(*args, prefix=(), **options):
    """In a new interpreter, never in a fork."""
    command = [*prefix, sys.executable, "-m", "swapper", *map(str, args)]
    return subprocess.run(
        command, capture_output=True, encoding="utf-8", timeout=PATIENCE, **options
    )


def self_signed(folder):
    """A certificate for 127.0.0.1, and its key."""
    certificate, key = folder / "cert.pem", folder / "key.pem"
    request = "openssl req -x509 -newkey rsa:2048 -nodes -subj /CN=localhost"
    names = ["-addext", "subjectAltName=IP:127.0.0.1", "-keyout", key, "-out", certificate]
    subprocess.run([*request.split(), *names], check=True, capture_output=True)
    return certificate, key
