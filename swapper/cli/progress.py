"""Saying what a slow request is waiting for, until it is answered."""

import contextlib
import os
import sys
import threading
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

from swapper.cli.client import Client
from swapper.config.units import format_size
from swapper.errors import CommandError, printable

if TYPE_CHECKING:
    from swapper.telemetry.status import Status

INTERVAL = 0.2
_LEAVING = ("draining", "stopping")


def _doing(status: "Status", name: str) -> tuple[str, str]:
    """What the model is doing, and how far it has got."""
    model = next((m for m in status.models if name == m.id or name in m.aliases), None)
    if model is None:
        return "", ""
    if model.downloaded_bytes is not None:
        return "downloading", f" ({format_size(model.downloaded_bytes)} so far)"
    if model.state == "starting":
        return "loading", "" if model.load_progress is None else f" {model.load_progress:.0%}"
    if model.state == "draining":
        return "finishing its replies", f" ({model.in_flight} running)"
    for request in status.queue:
        if request.model == model.id:
            return f"waiting for {request.waiting_for}", ""
    if model.state == "stopping":
        return "saving and stopping", ""
    return "", ""


@contextlib.contextmanager
def showing_progress(client: Client, name: str | None) -> Iterator[None]:
    """A line that is rewritten on a terminal, and elsewhere a line for each stage.

    With no `name` it is about any model that is leaving.
    """
    done = threading.Event()
    is_terminal = sys.stderr.isatty()

    def report() -> None:
        last = ""
        with contextlib.suppress(CommandError):  # the request itself will report it
            while not done.wait(INTERVAL):
                status = client.status()
                leaving = (model.id for model in status.models if model.state in _LEAVING)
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
            label = printable(name)
            units = {"unit": "B", "unit_scale": True, "unit_divisor": 1024}
            is_terminal = (
                sys.stderr.isatty() and os.get_terminal_size(sys.stderr.fileno()).columns > 0
            )
            bar = tqdm(desc=label, total=total, initial=done, disable=not is_terminal, **units)
            self._bars[name] = self.enter_context(bar)
            if not is_terminal:
                print(
                    f"{label}: {done / (total or 1):.0%} of {format_size(total)}", file=sys.stderr
                )
        self._bars[name].update(done - self._bars[name].n)

    def say(self, sentence: str) -> None:
        """Print it below the bar. A file that is not finished then gets a new one."""
        self.close()
        self._bars.clear()
        print(sentence, file=sys.stderr)
