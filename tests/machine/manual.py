"""The manual's own commands, so that the tests type what a reader would."""

import re
from dataclasses import dataclass

from tests.machine.system import HOME
from tests.support.servers import ROOT

CONFIG = f"{HOME}/swapper.yaml"  # as the page on the service names it


def section(page, heading):
    text = (ROOT / page).read_text()
    return re.search(rf"^#+ {re.escape(heading)}\n(.*?)(?=^#+ |\Z)", text, re.M | re.S)[1]


def blocks(page, heading):
    """The lines of each code block under the heading."""
    found = re.findall(r"^```(?:sh|yaml)\n(.*?)^```", section(page, heading), re.M | re.S)
    return [block.replace("\\\n", "").splitlines() for block in found]


def quoted(page, heading, start):
    """The commands within the section's sentences that begin like this."""
    found = re.findall(rf"`({re.escape(start)}[^`]*)`", section(page, heading))
    assert found
    return found


@dataclass(frozen=True)
class Unit:
    """One of the two kinds of service."""

    is_users: bool
    env_file: str
    former_state: str  # where the releases' units keep it, under systemd 252

    @property
    def installing(self):
        heading = "Your own service" if self.is_users else "The system's service"
        return blocks("docs/service.md", heading)[0]

    @property
    def removing(self):
        own, systems = blocks("docs/service.md", "Removing the service")
        return own if self.is_users else systems

    def adapted(self, command):
        """A command for the user's own service, changed as the page says for the system's."""
        return command if self.is_users else f"sudo {command.replace(' --user', '')}"

    def systemctl(self, words):
        return self.adapted(f"systemctl --user {words}")


OWN = Unit(True, f"{HOME}/.config/swapper/swapper.env", f"{HOME}/.config/swapper")
SYSTEMS = Unit(False, "/etc/swapper/swapper.env", "/var/lib/swapper")
