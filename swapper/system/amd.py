"""AMD GPUs, through the amdgpu driver's figures in sysfs."""

import contextlib
import re
from collections.abc import Collection
from pathlib import Path

from swapper.config.units import GIB, KIB, MIB
from swapper.system.devices import Device

# An integrated GPU has a token amount of its own and takes the rest from RAM, so it counts as host.
LARGEST_CARVE_OUT = 2 * GIB
_HELD = re.compile(r"^drm-(?:memory|resident)-vram:\s*(\d+)\s*(KiB|MiB)?", re.MULTILINE)


def read(pids: Collection[int], root: Path = Path("/")) -> list[Device]:
    cards = (root / "sys/class/drm").glob("card*/device/mem_info_vram_total")
    folders = sorted({path.parent.resolve() for path in cards})  # in the order of their PCI address
    held = {pid: _held(root / f"proc/{pid}/fdinfo") for pid in pids} if folders else {}
    devices = []
    for index, folder in enumerate(folders):
        with contextlib.suppress(OSError, ValueError):
            if (total := int((folder / "mem_info_vram_total").read_text())) > LARGEST_CARVE_OUT:
                used = int((folder / "mem_info_vram_used").read_text())
                processes = {pid: cards.get(folder.name) or None for pid, cards in held.items()}
                devices.append(Device(f"rocm{index}", total, used, processes=processes))
    return devices


def _held(fdinfo: Path) -> dict[str, int]:
    """Bytes by PCI address. One client can be open under several descriptors."""
    clients: dict[tuple[str, str], int] = {}
    with contextlib.suppress(OSError):
        for path in fdinfo.iterdir():
            with contextlib.suppress(OSError):
                text = path.read_text()
                fields = dict(re.findall(r"^drm-(pdev|client-id):\s*(\S+)", text, re.MULTILINE))
                if (size := _HELD.search(text)) and "pdev" in fields:
                    unit = {"KiB": KIB, "MiB": MIB}.get(size[2], 1)
                    clients[fields["pdev"], fields.get("client-id", "")] = int(size[1]) * unit
    return {card: sum(n for (c, _), n in clients.items() if c == card) for card, _ in clients}
