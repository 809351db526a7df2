"""Sparing Python's garbage collector work that would find nothing."""

import contextlib
import gc


@contextlib.contextmanager
def lasting_objects():
    """What is made within this stays to the end, so no collection looks through it."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()
