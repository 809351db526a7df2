"""The two builds of llama.cpp that the tests know, and which of them is on PATH."""

import shutil
from pathlib import Path

from tests.support.servers import ROOT

OLD, NEW = (ROOT / f".local/bin-{build}/llama-server" for build in ("9222", "1.0.0"))
IS_OLD = Path(shutil.which("llama-server") or "").resolve() == OLD.resolve()


def script(path, text):
    path.write_text(f"#!/bin/sh\n{text}\n")
    path.chmod(0o755)
    return path


def response_events(client, **ask):
    """Build 9222's events lack the indexes that the SDK's stream helper needs."""
    stream = (
        client.responses.create(stream=True, **ask) if IS_OLD else client.responses.stream(**ask)
    )
    with stream as events:
        return [*events]
