"""What Windows' display adapters are, by their PCI ids and their descriptions. Pure."""

import re
from collections.abc import Iterable

from swapper.system.drm import INTEL_CARD, INTEL_INTEGRATED, Node

_PCI_ID = re.compile(r"VEN_(\w{4})&DEV_(\w{4})", re.IGNORECASE)
_NVIDIA = "10DE"
_AMD = "1002"
_INTEL = "8086"
_AMD_CARD = re.compile(r"\b(RX|PRO|Instinct|FirePro|VII|R9)\b(?! Vega \d{1,2} Graphics)", re.I)


def nodes_of(adapters: Iterable[tuple[str, str]]) -> list[Node]:
    """Windows lists an adapter once for each of its outputs, and virtual ones too."""
    nodes = (_node(device_id, description) for device_id, description in adapters)
    return list(dict.fromkeys(node for node in nodes if node))


def _node(device_id: str, description: str) -> Node | None:
    ids = _PCI_ID.search(device_id)
    if ids is None:
        return None
    vendor = ids[1].upper()
    model = ids[2]
    if vendor == _NVIDIA:
        return Node("nvidia", False, model)
    if vendor == _AMD:
        return Node("rocm", is_amd_integrated(description), model)
    if vendor != _INTEL:
        return None
    if INTEL_CARD.search(description):
        return Node("intel-arc", False, model)
    return Node(INTEL_INTEGRATED, True, model)


def is_amd_integrated(description: str) -> bool:
    """As in "Radeon 780M Graphics", against "Radeon RX 7900 XTX"."""
    return not _AMD_CARD.search(description)
