"""What macOS's kernel says of the machine and its memory."""

import ctypes
import mmap
import platform

from swapper.config.units import MIB


def is_here() -> bool:
    return platform.system() == "Darwin"


def is_apple_silicon() -> bool:
    """A Python that runs under Rosetta calls the machine x86_64."""
    return is_here() and (platform.machine() == "arm64" or _number("hw.optional.arm64") == 1)


def wired_limit() -> int:
    """Metal's working set in bytes if the machine's owner has set it, or else 0."""
    return _number("iogpu.wired_limit_mb") * MIB


def held_memory(wired: int) -> int:
    """The bytes that macOS can't give back to a model.

    It drops file pages and purgeable ones, moves compressed ones to the disk, and compresses
    programs' other pages, for which this reckons with half their size.
    """
    pages = _number("vm.page_pageable_internal_count") - _number("vm.page_purgeable_count")
    return wired + max(0, pages) * mmap.PAGESIZE // 2


def _number(name: str) -> int:
    """0 if the kernel has none of that name. One of four bytes fills the lower half."""
    value = ctypes.c_uint64()
    size = ctypes.c_size_t(ctypes.sizeof(value))
    if ask := getattr(ctypes.CDLL(None), "sysctlbyname", None):
        ask(name.encode(), ctypes.byref(value), ctypes.byref(size), None, ctypes.c_size_t(0))
    return value.value
