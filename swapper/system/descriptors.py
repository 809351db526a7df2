"""File descriptors, of which each client's connection takes one."""

import contextlib
import errno
import os
import resource

import anyio

PAUSE = 0.05


def most_requests() -> int:
    """What the limit allows, with some kept for the models and for turning others away."""
    limit = resource.getrlimit(resource.RLIMIT_NOFILE)[0]
    return 2**31 if limit == resource.RLIM_INFINITY else max(1, limit - max(64, limit // 8))


def raise_limit() -> None:
    """Each waiting request holds a descriptor, and the usual soft limit is 1,024 or 256."""
    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    for wanted in (65536, 10240):  # macOS allows no more than the second
        with contextlib.suppress(ValueError, OSError):
            limit = wanted if hard == resource.RLIM_INFINITY else min(wanted, hard)
            resource.setrlimit(resource.RLIMIT_NOFILE, (max(soft, limit), hard))
            return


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
