"""Sizes and durations, as people write them and as swapper shows them."""

import re

KIB = 1024
MIB = 1024**2
GIB = 1024**3

_SIZE = re.compile(r"(\d{1,18}(?:\.\d{1,9})?)\s*(?:([kmgt])(i?b|i)?|(b|bytes))?", re.IGNORECASE)
_DURATION_PART = re.compile(r"(\d{1,12}(?:\.\d{1,9})?)\s*([a-z]*)\s*")
_SECONDS_IN = {
    name: seconds
    for seconds, names in {
        0.001: "ms",
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
        604800: "w week weeks",
    }.items()
    for name in names.split()
}


def parse_size(text: str) -> int:
    """GB is decimal; GiB and a bare G are binary. Case and spaces don't matter."""
    match = _SIZE.fullmatch(text.strip())
    if not match:
        if re.search(r"\d,\d", text):
            fix = "Write it like 1.5GiB or 1500MiB"
            raise ValueError(f'the comma in "{text}" could mark decimals or thousands. {fix}')
        raise ValueError(f'"{text}" is not a size. Write it like 22GiB or 600MiB')
    number, prefix, suffix, in_bytes = match.groups()
    if prefix:
        base = 1000 if (suffix or "").lower() == "b" else 1024
        return int(float(number) * base ** ("kmgt".index(prefix.lower()) + 1))
    if not in_bytes and 0 < float(number) < MIB:
        raise ValueError(f'"{text}" has no unit. Write {number}GiB, {number}MiB or {number}B')
    return int(float(number))


def parse_duration(text: str) -> float:
    """Seconds, from `90`, `90s` or `1m30s`."""
    rest = text.strip().lower()
    if re.fullmatch(r"\d{1,12}(\.\d{1,9})?", rest):
        return float(rest)
    parts = _DURATION_PART.findall(rest)
    if not parts or _DURATION_PART.sub("", rest) or any(u not in _SECONDS_IN for _, u in parts):
        raise ValueError(f'"{text}" is not a duration. Write seconds, or a form like 30s, 5m or 7d')
    return sum(float(number) * _SECONDS_IN[unit] for number, unit in parts)


def format_size(size: float) -> str:
    if size >= 10 * GIB or (size >= GIB and size % (GIB / 2) == 0):
        return f"{size / GIB:.1f} GiB"
    if size >= MIB:
        return f"{size / MIB:.0f} MiB"
    return f"{size / KIB:.0f} KiB" if size >= KIB else f"{size:.0f} B"


def format_duration(seconds: float) -> str:
    if seconds < 1:
        return f"{seconds * 1000:.0f} ms"
    if seconds < 120:
        return f"{seconds:.1f} s"
    return f"{seconds / 60:.0f} min" if seconds < 7200 else f"{seconds / 3600:.0f} h"
