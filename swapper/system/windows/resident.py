"""The part of a process's working set that is pages of files.

llama.cpp can't unmap a part of a file here, so weights that have gone to a GPU stay in that set.
"""

import ctypes
import sys
from typing import Any

assert sys.platform == "win32"

MAPPED_COUNTS_AS_FREE = False
_QUERY_LIMITED_INFORMATION = 0x1000


class _Counters(ctypes.Structure):
    """PROCESS_MEMORY_COUNTERS_EX2, which neither psutil nor pywin32 reads."""

    _fields_ = (
        ("size", ctypes.c_uint32),
        ("page_faults", ctypes.c_uint32),
        ("older_counters", ctypes.c_size_t * 9),
        ("private_working_set", ctypes.c_size_t),
        ("shared_commit", ctypes.c_uint64),
    )


def mapped_bytes(pid: int, memory_info: Any) -> int:
    """Before Windows 10 22H2 only the committed bytes tell, and those include a GPU's memory."""
    private = _private_working_set(pid) or memory_info.private
    return int(max(0, memory_info.rss - private))


def _private_working_set(pid: int) -> int:
    """0 where Windows doesn't tell."""
    kernel = ctypes.windll.kernel32
    counters = _Counters()
    handle = ctypes.c_void_p(kernel.OpenProcess(_QUERY_LIMITED_INFORMATION, False, pid))
    kernel.K32GetProcessMemoryInfo(handle, ctypes.byref(counters), ctypes.sizeof(counters))
    kernel.CloseHandle(handle)
    return int(counters.private_working_set)
