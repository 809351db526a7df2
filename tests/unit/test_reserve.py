"""Snapshots leave a tenth of a small file system to other programs, and 4 GiB of a large one."""

import shutil
from types import SimpleNamespace

import pytest

from swapper.cache.snapshots import folders
from swapper.cache.snapshots.ram_folder import RamFolder
from swapper.config.units import GIB
from swapper.system.ram_disk import WHY_NONE
from tests.support.servers import ON_WINDOWS


@pytest.mark.parametrize(("total", "free", "spare"), [(4000, 390, 386), (4000, 3, -1), (10, 3, 2)])
def test_the_room_on_a_disk_and_in_ram(tmp_path, monkeypatch, total, free, spare):
    usage = SimpleNamespace(total=total * GIB, free=free * GIB)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: usage)
    assert folders.spare_space(tmp_path) == spare * GIB
    assert ("is full" in folders.problem(tmp_path, 0)) == (spare < 0)
    in_ram = (0, WHY_NONE) if ON_WINDOWS else (max(0, spare) * GIB, "")
    assert RamFolder(tmp_path).room(None, 0) == in_ram
