"""When Python looks through all of its objects for garbage.

With thousands of requests waiting, each such collection is slow, and finds next to nothing.
"""

import gc

USUAL = 10  # younger collections before a full one, as Python has it
WHILE_CROWDED = 200
CROWD = 100  # open requests


def put_off_full_collections() -> None:
    """For the server's process, once its modules are loaded."""
    gc.freeze()  # modules never go, so collections needn't stop a stream to look through them
    young, middle, _ = gc.get_threshold()
    gc.set_threshold(young, middle, WHILE_CROWDED)


def catch_up(open_requests: int) -> None:
    """Do a full collection that was put off, unless there is a crowd. Garbage may hold a body."""
    is_put_off = gc.get_threshold()[2] == WHILE_CROWDED and gc.get_count()[2] > USUAL
    if is_put_off and open_requests < CROWD:
        gc.collect()
