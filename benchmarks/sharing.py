"""A chat beside another key's batch, on the same model and on another."""

import contextlib
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, as_completed
from itertools import count, islice

from benchmarks import contenders
from benchmarks.contenders import LONGEST_REPLY, twins
from benchmarks.report import Result, Target
from benchmarks.timing import Timed, in_turn, timed
from tests.support.servers import Server
from tests.support.texts import prose

JOBS = 100
CHAT_AFTER = 10  # jobs
BATCH_MODEL = "editor"
CASES = {"the same model": BATCH_MODEL, "another model": "architect"}
KEYS = [{"key": f"key-of-{name}", "name": name} for name in ("job", "chat")]
_seeds = count()


class Household:
    """Two keys for one server."""

    def __init__(self, server: Server) -> None:
        self._job = _client(server, "job")
        self._chat = _client(server, "chat")

    def job(self, tokens: int = 16) -> Timed:
        return timed(self._job, BATCH_MODEL, prose(next(_seeds), 200), max_tokens=tokens)

    def chat(self, model: str) -> Timed:
        return timed(self._chat, model, prose(next(_seeds), 200), max_tokens=16)

    def chat_on_idle_server(self, model: str) -> tuple[float, float]:
        """Its first token, and the seconds of its work with any swap there and back."""
        self.job(1)
        began = time.perf_counter()
        first_token = self.chat(model).first_token
        seconds = time.perf_counter() - began
        swapping_back = self.job(1).first_token - self.job(1).first_token
        return first_token, seconds + swapping_back * (model != BATCH_MODEL)

    def batch(self, chat_model: str | None) -> tuple[float, float]:
        """The first token of a chat in its midst, if there is one, and the batch's seconds."""
        self.job(1)
        began = time.perf_counter()
        with ThreadPoolExecutor(JOBS + 1) as pool:
            ends = as_completed([pool.submit(self.job) for _ in range(JOBS)])
            done = list(islice(ends, CHAT_AFTER))
            chat = pool.submit(self.chat, chat_model) if chat_model else None
            for job in [*done, *ends]:
                job.result()
            seconds = time.perf_counter() - began
        return chat.result().first_token if chat else 0, seconds


def _client(server: Server, name: str) -> Server:
    client = Server()
    headers = {"authorization": f"Bearer key-of-{name}"}
    client.connect(server.url, headers=headers, timeout=LONGEST_REPLY)
    return client


@contextlib.contextmanager
def _households() -> Iterator[dict[str, Household]]:
    files = twins()
    with (
        contenders.swapper(files, apiKeys=KEYS) as swapper,
        contenders.router_mode(files) as router,
    ):
        yield {"swapper": Household(swapper), "router mode": Household(router)}


def chat_beside_a_batch(repeats: int) -> Iterator[Result]:
    waits: dict[str, dict[str, list[float]]] = {case: defaultdict(list) for case in CASES}
    totals = defaultdict(list)
    with _households() as households:
        for number in range(3 * repeats):
            for case in in_turn(["no chat", *CASES], number):
                if case not in CASES:
                    totals[case].append(households["swapper"].batch(None)[1])
                    continue
                # Router mode's chat waits for the whole batch, so one sample a repeat is enough.
                for name in households if number % 3 == 0 else ["swapper"]:
                    idle, own_work = households[name].chat_on_idle_server(CASES[case])
                    busy, seconds = households[name].batch(CASES[case])
                    waits[case][f"{name}, idle"].append(idle)
                    waits[case][name].append(busy)
                    if name == "swapper":
                        totals[f"a chat on {case}"].append(seconds - own_work)
    for case, samples in waits.items():
        title = f"A chat on {case} beside {JOBS} jobs: first token"
        yield Result(title, "s", samples, beside=["swapper, idle", "router mode"])
    targets = [Target(f"a chat on {case}", "no chat", 1.05) for case in CASES]
    yield Result("The jobs' total time, less the chat's own work and swaps", "s", totals, targets)
