"""Estimates against real resident memory, for both demo models at three context sizes.

usage: python -m benchmarks.memory
"""

import tempfile
import time
from pathlib import Path

from swapper.engines.llama.gguf import read_header
from tests.support.servers import Swapper, llama, model_file
from tests.support.texts import prose

NAMES, CONTEXTS = ("smollm2-135m", "smollm2-360m"), (2048, 4096, 8192)


def main() -> None:
    began = time.monotonic()
    read_header(model_file(NAMES[-1]))
    print(f"reading a header: {(time.monotonic() - began) * 1000:.0f} ms\n")
    print(
        "| model | context | from the header | llama-fit-params | counted once loaded "
        "| resident after load | resident after a prompt |"
    )
    models = {f"{name} | {size}": llama(name, f"-c {size}") for name in NAMES for size in CONTEXTS}
    with tempfile.TemporaryDirectory() as folder:
        swapper = Swapper(Path(folder), {"models": models, "budget": "auto"})
        try:
            for name in models:
                print(f"| {name} |", *(f"{size >> 20} |" for size in sizes(swapper, name)))
        finally:
            swapper.close()


def sizes(swapper: Swapper, name: str) -> list[int]:
    from_header = swapper.model(name)["memory"]["host"]
    plan = swapper.http.get("/api/plan", params={"model": name}).json()
    counted = swapper.http.post(f"/api/models/load/{name}").json()["memory"]["host"]
    (server,) = swapper.model_processes()
    loaded = server.memory_info().rss
    swapper.chat(name, prose(1, 4200), max_tokens=2)  # about 700 tokens: over one batch
    used = server.memory_info().rss
    swapper.http.post(f"/api/models/unload/{name}")
    return [from_header, plan["models"][0]["memory"]["host"], counted, loaded, used]


if __name__ == "__main__":
    main()
