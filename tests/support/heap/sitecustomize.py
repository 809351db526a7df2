"""With this folder on PYTHONPATH, SIGUSR1 makes swapper print what holds the word in $HEAP_WORD.

It collects no garbage first, so text that lingers in a reference cycle is found too.
"""

import gc
import os
import signal
import sys

if word := os.environ.pop("HEAP_WORD", None):
    wanted = word.encode()

    def holds_word(thing):
        if thing is word or thing is wanted:
            return False
        if isinstance(thing, str):
            return word in thing
        return isinstance(thing, bytes | bytearray) and wanted in thing

    def name_of(thing):
        frame = getattr(thing, "cr_frame", thing)
        code = getattr(frame, "f_code", None)
        return code.co_qualname if code else type(thing).__qualname__

    def search(number, frame):
        gc.unfreeze()
        everything = gc.get_objects()
        seen = set(map(id, everything))
        holder_of, found = {}, []
        for thing in everything:  # it grows by the containers that the collector doesn't track
            for part in gc.get_referents(thing):
                holder_of.setdefault(id(part), thing)
                if id(part) not in seen:
                    seen.add(id(part))
                    everything.append(part)
                    if holds_word(part):
                        found.append(part)
        chains = []
        for thing in found:
            names = []
            while thing is not None and len(names) < 9:
                names.append(name_of(thing))
                thing = holder_of.get(id(thing))
            chains.append(" < ".join(names))
        del everything[:]
        os.write(sys.stdout.fileno(), f"Held by: {sorted(set(chains))}\n".encode())

    signal.signal(signal.SIGUSR1, search)
