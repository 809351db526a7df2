"""The variables with which swapper sees a Mac or Intel's GPUs. The folder `machines` reads them."""

import json
import mmap

from tests.support import forking
from tests.support.servers import ROOT

GIB = 1 << 30
MACHINE = {"PYTHONPATH": str(ROOT / "tests/support/machines")}
forking.allow_patches(ROOT / "tests/support/machines")


def mac(machine="arm64", wired=3, **sysctl):
    """One of 24 GiB under no pressure: 5 count as available, and 8 are compressed."""
    in_gib = {"total": 24, "wired": wired, "active": 11 - wired, "inactive": 4, "free": 1}
    pages = GIB // mmap.PAGESIZE
    numbers = {
        "hw.optional.arm64": 1,
        "vm.page_pageable_internal_count": 9 * pages,
        "vm.page_purgeable_count": pages,
        **sysctl,
    }
    memory = {kind: size * GIB for kind, size in in_gib.items()}
    facts = {"machine": machine, "sysctl": numbers, "memory": memory}
    return MACHINE | {"FAKE_MAC": json.dumps(facts)}


def with_drivers(folder, drivers):
    """`drivers` has the driver at each PCI address."""
    for number, (address, driver) in enumerate(drivers.items(), 128):
        device = folder / "devices/pci0000:00" / address
        device.mkdir(parents=True)
        (device / "device").write_text("0x56a0\n")
        (device / "driver").symlink_to(f"../../../bus/pci/drivers/{driver}")
        node = folder / f"class/drm/renderD{number}"
        node.mkdir(parents=True)
        (node / "device").symlink_to(device)
    return MACHINE | {"FAKE_SYSFS": str(folder)}
