"""AMD GPUs, through the amdgpu driver's figures in sysfs."""

import contextlib
import re
from collections import Counter
from collections.abc import Collection
from functools import cache
from pathlib import Path

from swapper.config.units import GIB, KIB, MIB
from swapper.system.devices import Device

SMALLEST_CARD = 2 * GIB  # anything up to this is an APU's carve-out
_APU_IDS = ("0x1586", "0x150e")  # Strix Halo and Strix Point, for kernels with no gpu_metrics
_HELD = re.compile(r"^drm-(?:memory|resident)-(vram|gtt):\s*(\d+)\s*(KiB|MiB)?", re.MULTILINE)
Held = dict[tuple[str, str], int]  # bytes by PCI address, and vram or gtt


def read(pids: Collection[int], root: Path = Path("/")) -> list[Device]:
    cards = (root / "sys/class/drm").glob("card*/device/mem_info_vram_total")
    folders = sorted({path.parent.resolve() for path in cards})  # in the order of their PCI address
    held = {pid: _held(root / f"proc/{pid}/fdinfo") for pid in pids} if folders else {}
    devices = []
    for index, folder in enumerate(folders):
        with contextlib.suppress(OSError, ValueError):
            devices.append(_read_one(f"rocm{index}", folder, held))
    return devices


def _read_one(name: str, folder: Path, held: dict[int, Held]) -> Device:
    """An APU takes what its carve-out lacks from RAM, as GTT, and llama.cpp uses both.

    One whose carve-out is the larger of the two works as a card of that size.
    """
    total, used = (int((folder / f"mem_info_vram_{n}").read_text()) for n in ("total", "used"))
    in_ram = int(_text(folder / "mem_info_gtt_total") or 0)
    is_unified = total <= SMALLEST_CARD or (in_ram > total and _is_apu(folder))
    kinds = ("vram", "gtt") if is_unified else ("vram",)
    used += int(_text(folder / "mem_info_gtt_used") or 0) if is_unified else 0
    sizes = {pid: sum(h.get((folder.name, k), 0) for k in kinds) or None for pid, h in held.items()}
    uuid = f"GPU-{serial}" if (serial := _text(folder / "unique_id")) else ""
    return Device(name, total, used, uuid, sizes, is_unified)


def _text(path: Path) -> str:
    try:
        return path.read_text().strip()
    except OSError:
        return ""


@cache  # reading the metrics wakes a sleeping card
def _is_apu(folder: Path) -> bool:
    with contextlib.suppress(OSError, IndexError):
        return (folder / "gpu_metrics").read_bytes()[2] > 1  # the table's format: 1 on cards
    return _text(folder / "device") in _APU_IDS


def _held(fdinfo: Path) -> Held:
    """One client can be open under several descriptors."""
    clients: dict[tuple[str, str, str], int] = {}
    with contextlib.suppress(OSError):
        for path in fdinfo.iterdir():
            text = _text(path)
            fields = dict(re.findall(r"^drm-(pdev|client-id):\s*(\S+)", text, re.MULTILINE))
            for kind, size, unit in _HELD.findall(text) if "pdev" in fields else ():
                key = fields["pdev"], kind, fields.get("client-id", "")
                clients[key] = int(size) * {"KiB": KIB, "MiB": MIB}.get(unit, 1)
    held: Counter[tuple[str, str]] = Counter()
    for (card, kind, _), size in clients.items():
        held[card, kind] += size
    return held
