"""A snapshot of over 1 GiB: its times, and what it does to swapper's memory and other streams.

usage: python -m benchmarks.big_snapshot
"""

import itertools
import re
import tempfile
import threading
import time
from pathlib import Path

import psutil

from swapper.system.hashing import checksum
from tests.support.servers import Swapper, llama, wait_until
from tests.support.texts import prose


def main() -> None:
    models = {
        "wide": llama("tiny-wide", "-c 4608 -np 1 -t 2"),
        "other": llama("tiny-b"),
        "stream": llama("tiny-a", "-c 8192", resident=True),
    }
    with tempfile.TemporaryDirectory() as folder:
        swapper = Swapper(Path(folder), {"models": models, "logLevel": "debug"})
        try:
            swapper.http.timeout = 900
            measure(swapper)
        finally:
            swapper.close()


def measure(swapper: Swapper) -> None:
    process, prompt = psutil.Process(swapper.process.pid), prose(1, 4300)
    first = swapper.chat("wide", prompt, max_tokens=2)
    before = process.memory_info().rss
    swapper.chat("other")
    path = max(wait_until(swapper.snapshots), key=lambda path: path.stat().st_size)
    swapper.chat("wide", "Load it, so that what follows is only the check and the restore.")

    arrivals: list[float] = []
    memory: list[int] = []
    finished = threading.Event()

    def listen() -> None:
        body = swapper.body("stream", max_tokens=8000, stream=True)
        with swapper.http.stream("POST", "/v1/chat/completions", json=body) as stream:
            for _ in itertools.takewhile(lambda _: not finished.is_set(), stream.iter_raw()):
                arrivals.append(time.monotonic())
                memory.append(process.memory_info().rss)

    listener = threading.Thread(target=listen)
    listener.start()
    wait_until(lambda: len(arrivals) > 20)
    again = swapper.chat("wide", prompt, max_tokens=2)
    finished.set()
    listener.join()

    began = time.monotonic()
    checksum(path)
    print(f"snapshot: {path.stat().st_size >> 20} MiB")
    print(f"checksum alone: {time.monotonic() - began:.2f} s")
    print(f"evaluating it: {first.json['timings']['prompt_ms'] / 1000:.1f} s")
    print(*re.findall(r"wide: snapshot .*", swapper.log), sep="\n")
    print(f"afterwards: {again.reused} reused, {again.evaluated} evaluated")
    longest = max(b - a for a, b in itertools.pairwise(arrivals))
    print(f"another model's stream: {len(arrivals)} chunks, longest gap {longest * 1000:.0f} ms")
    print(f"swapper's memory: {before >> 20} MiB before, {max(memory) >> 20} MiB at most")


if __name__ == "__main__":
    main()
