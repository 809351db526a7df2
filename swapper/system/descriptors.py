"""File descriptors, of which each client's connection takes one."""

import errno
import os

import anyio

from swapper.system import limits

PAUSE = 0.05


def most_requests() -> int:
    """What the limit allows, with some kept for the models and for turning others away."""
    limit = limits.present_limit()
    return 2**31 if limit is None else max(1, limit - max(64, limit // 8))


def ran_out(error: BaseException | None) -> bool:
    """Whether that is what this error, or one that caused it, comes from."""
    while error and getattr(error, "errno", None) not in (errno.EMFILE, errno.ENFILE):
        error = error.__cause__ or error.__context__
    return error is not None


def are_spare(count: int = 16) -> bool:
    opened: list[int] = []
    try:
        opened.extend(os.open(os.devnull, os.O_RDONLY) for _ in range(count))
    except OSError:
        return False
    finally:
        for descriptor in opened:
            os.close(descriptor)
    return True


async def wait_for_spare() -> None:
    while not are_spare():
        await anyio.sleep(PAUSE)
