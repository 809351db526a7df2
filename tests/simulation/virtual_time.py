"""An event loop on which time is simulated, and whose order of work a seed decides."""

import asyncio
import contextlib
import random
import selectors
from unittest import mock

import anyio
from anyio._backends import _asyncio as backend

from swapper.system.clock import Clock

EPOCH = 1_800_000_000
LONGEST_BLOCKING_CALL = 0.002  # simulated seconds


class VirtualClock(Clock):
    def now(self):
        return asyncio.get_running_loop().time()

    def wall(self):
        return EPOCH + self.now()


class _Skipping(selectors.SelectSelector):
    """Where a loop would wait for its next timer, this moves the time on."""

    now = 1000.0

    def select(self, timeout=None):
        assert timeout is not None, "Every task waits, and no timer is set."
        self.now += timeout
        return []


class _Loop(asyncio.SelectorEventLoop):
    def __init__(self):
        self._skipping = _Skipping()
        super().__init__(self._skipping)

    def time(self):
        return self._skipping.now


class _OrderedSet(dict):
    def add(self, member):
        self[member] = None

    def discard(self, member):
        self.pop(member, None)

    remove = dict.pop


def _cancelling_in_order():
    """anyio keeps tasks in sets, and so cancels them in the order of their addresses."""
    set_up = backend.CancelScope.__init__

    def set_up_in_order(scope, *args, **options):
        set_up(scope, *args, **options)
        scope._tasks = _OrderedSet()
        scope._child_scopes = _OrderedSet()

    return mock.patch.object(backend.CancelScope, "__init__", set_up_in_order)


def _without_threads(rng):
    """Work for a thread runs on the loop, at some moment of a wait in which other tasks go on."""

    async def run_later(function, args, abandon_on_cancel=False, limiter=None):
        await anyio.lowlevel.checkpoint_if_cancelled()
        with anyio.CancelScope(shield=not abandon_on_cancel):
            await asyncio.sleep(rng.uniform(0, LONGEST_BLOCKING_CALL))
            result = function(*args)
            await asyncio.sleep(rng.uniform(0, LONGEST_BLOCKING_CALL))
        return result

    return mock.patch.object(backend.AsyncIOBackend, "run_sync_in_worker_thread", run_later)


def run(main, seed=0):
    """Run an async function. The same seed gives the same order of events and the same names."""
    rng = random.Random(f"{seed} loop")
    with contextlib.ExitStack() as patches:
        patches.enter_context(_cancelling_in_order())
        patches.enter_context(_without_threads(rng))
        patches.enter_context(mock.patch("secrets.token_bytes", rng.randbytes))
        return anyio.run(main, backend_options={"loop_factory": _Loop})
