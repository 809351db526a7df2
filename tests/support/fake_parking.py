"""The routes by which vLLM, SGLang and ComfyUI give memory back, as their sources describe them.

Each keeps the trap of the real one, and writes "violation" in the record when it is sprung:

- vLLM 0.35 has the routes only in development mode, aborts running requests when it sleeps, and
  answers /health all the while.
- SGLang 1.0 frees nothing without one flag, and wakes to random weights without the other. Its
  /health generates a token.
- ComfyUI 0.3 answers /free at once and frees between jobs, which outlive their requests.
"""

import os
import sys
import threading
import time


class Engine:
    """`hold(False)` gives the model's memory back, and `hold(True)` takes it again."""

    def __init__(self, hold, record):
        self.hold, self.record = hold, record
        self.is_asleep, self.running = False, 0

    def set_asleep(self, is_asleep, *, frees=True):
        self.record(f"{'sleep' if is_asleep else 'wake'} {os.getpid()}")
        if frees:
            self.hold(not is_asleep)
        self.is_asleep = is_asleep
        return 200, None

    def before_work(self):
        if self.is_asleep:
            self.record("violation: asked while asleep")

    def answer(self, method, target, body):
        """The status and the JSON reply, or None for a route that isn't one of these."""
        path, _, query = target.partition("?")
        return self.route(f"{method} {path}", query, body)

    def route(self, call, query, body):
        if call in ("POST /rest", "PUT /rise"):
            return self.set_asleep(call == "POST /rest")
        return None


class Vllm(Engine):
    def route(self, call, query, body):
        if call not in ("POST /sleep", "POST /wake_up", "GET /is_sleeping"):
            return None
        if os.environ.get("VLLM_SERVER_DEV_MODE") != "1":
            return 404, {"detail": "Not Found"}
        if call == "GET /is_sleeping":
            return 200, {"is_sleeping": self.is_asleep}
        if "level=2" in query:
            self.record("violation: the weights were dropped")
        return self.set_asleep(call == "POST /sleep", frees="--enable-sleep-mode" in sys.argv)


class Sglang(Engine):
    def route(self, call, query, body):
        saves = "--enable-memory-saver" in sys.argv
        keeps_weights = "--enable-weights-cpu-backup" in sys.argv
        if call == "GET /health":
            self.before_work()
        if call == "GET /server_info":
            return 200, {"enable_memory_saver": saves, "enable_weights_cpu_backup": keeps_weights}
        if call not in ("POST /release_memory_occupation", "POST /resume_memory_occupation"):
            return None
        if not isinstance(body, dict):
            return 422, {"detail": "Field required"}
        if "resume" in call and not keeps_weights:
            self.record("violation: it woke to random weights")
        return self.set_asleep("release" in call, frees=saves)


class ComfyUi(Engine):
    def route(self, call, query, body):
        if call == "GET /queue":
            self.record("queue")
            return 200, {"queue_running": [[0, "job"]] * self.running, "queue_pending": []}
        if call == "POST /prompt":
            self.before_work()
            self.running += 1
            threading.Thread(target=self.work, args=[body["gate"]], daemon=True).start()
            return 200, {"prompt_id": "job", "number": 0, "node_errors": {}}
        if call == "POST /free":
            if body["unload_models"] and body["free_memory"]:
                threading.Timer(0.3, self.set_asleep, [True]).start()
            return 200, None
        return None

    def before_work(self):
        if self.is_asleep:
            self.set_asleep(False)

    def work(self, gate):
        while not os.path.exists(gate):  # noqa: PTH110
            time.sleep(0.005)
        self.record("job done")
        self.running -= 1


KINDS = {"vllm": Vllm, "sglang": Sglang, "comfyui": ComfyUi, "routes": Engine}
