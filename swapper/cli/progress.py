"""Saying what a slow request is waiting for, until it is answered."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import Any

from swapper.cli.client import Client
from swapper.config.units import format_size
from swapper.errors import CommandError, printable

INTERVAL = 0.2
_LEAVING = ("draining", "stopping")


def _doing(status: dict[str, Any], name: str) -> tuple[str, str]:
    """What is going on, and how far it has got."""
    models = status["models"]
    model = next((m for m in models if name == m["id"] or name in m["aliases"]), None)
    if model is None:
        return "", ""
    if (size := model.get("downloaded_bytes")) is not None:
        return "downloading", f" ({format_size(size)} so far)"
    if model["state"] == "starting":
        part = model["load_progress"]
        return "loading", "" if part is None else f" {part:.0%}"
    if model["state"] == "draining":
        return "finishing its replies", f" ({model['in_flight']} running)"
    if waiting := next((r for r in status["queue"] if r["model"] == model["id"]), None):
        return f"waiting for {waiting['waiting_for']}", ""
    return "saving and stopping" if model["state"] == "stopping" else "", ""


@contextlib.contextmanager
def showing_progress(client: Client, name: str | None) -> Iterator[None]:
    """A line that is rewritten on a terminal, and elsewhere a line for each stage.

    With no `name` it is about any model that is leaving.
    """
    done, is_terminal = threading.Event(), sys.stderr.isatty()

    def report() -> None:
        last = ""
        with contextlib.suppress(CommandError):  # the request itself will report it
            while not done.wait(INTERVAL):
                status = client.ask("GET", "/api/status")
                leaving = (m["id"] for m in status["models"] if m["state"] in _LEAVING)
                subject = name or next(leaving, "")
                stage, detail = _doing(status, subject)
                line = printable(f"{subject}: {stage}{detail}")
                if stage and is_terminal:
                    print(f"\r\x1b[K{line}", end="", file=sys.stderr, flush=True)
                elif stage and stage != last:
                    print(line, file=sys.stderr, flush=True)
                last = stage

    reporter = threading.Thread(target=report, daemon=True)
    reporter.start()
    try:
        yield
    finally:
        done.set()
        reporter.join()
        if is_terminal:
            print("\r\x1b[K", end="", file=sys.stderr, flush=True)


class Bars(contextlib.ExitStack):
    """A progress bar for each file of a download. Without a terminal it is a line for each."""

    def __init__(self) -> None:
        super().__init__()
        self._bars: dict[str, Any] = {}

    def show(self, name: str, done: int, total: int) -> None:
        from tqdm import tqdm

        if name not in self._bars:
            self.close()
            label, is_terminal = printable(name), sys.stderr.isatty()
            units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
            is_terminal = is_terminal and os.get_terminal_size(sys.stderr.fileno()).columns > 0
            bar = tqdm(desc=label, total=total, initial=done, disable=not is_terminal, **units)
            self._bars[name] = self.enter_context(bar)
            if not is_terminal:
                print(
                    f"{label}: {done / (total or 1):.0%} of {format_size(total)}", file=sys.stderr
                )
        self._bars[name].update(done - self._bars[name].n)
