"""How `systemctl reload` learns the outcome of a reload, which a signal could not tell it.

swapper listens in the unit's runtime folder, which only its own user can enter, so no API key is
needed. A connection asks for a reload, and gets back DONE or else the reason. The unit runs this
module as the asking side, so it imports only the standard library.
"""

import os
import socket
import sys
from pathlib import Path

DONE = "The config was reloaded."


def path() -> Path | None:
    """None unless this process belongs to a unit with `RuntimeDirectory=swapper`."""
    folders = map(Path, os.environ.get("RUNTIME_DIRECTORY", "").split(":"))
    return next((folder / "reload" for folder in folders if folder.name == "swapper"), None)


def ask() -> str:
    if sys.platform == "win32":
        return "Windows has no systemd. Run `swapper config reload`."
    try:
        with socket.socket(socket.AF_UNIX) as connection:
            connection.connect(str(path()))
            with connection.makefile(encoding="utf-8") as answer:
                return answer.read() or "swapper did not finish the reload. See its log."
    except OSError as error:
        return f"swapper can't be asked to reload ({error.strerror}). Restart the service."


if __name__ == "__main__":
    outcome = ask()
    sys.exit(0 if outcome == DONE else f"<3>{outcome}")
