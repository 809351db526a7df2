"""GPUs that exist only as files in the folder $FAKE_GPUS.

`gpus.json` has each one's MiB and how the driver attributes memory. `PID.alloc` has a process's MiB
on each. A dead process's memory stays in use, charged to nobody, while the file `late` exists.
With `windows`, what doesn't fit is granted too, and takes nothing of the GPU.
"""

import json
import os
from pathlib import Path


def folder():
    return Path(os.environ["FAKE_GPUS"])


def settings():
    return json.loads((folder() / "gpus.json").read_text())


def is_alive(pid):
    try:
        os.kill(pid, 0)
    except ProcessLookupError:
        return False
    return True


def allocations(gpu):
    """MiB by process id, for the living and the not yet released."""
    found = {int(path.stem): json.loads(path.read_text()) for path in folder().glob("*.alloc")}
    late = (folder() / "late").exists()
    return {
        pid: sizes[gpu]
        for pid, sizes in found.items()
        if gpu < len(sizes) and sizes[gpu] and (late or is_alive(pid))
    }


def allocate(sizes, pid):
    totals = settings()["totals"]
    others = [sum(n for p, n in allocations(gpu).items() if p != pid) for gpu in range(len(sizes))]
    if settings().get("windows"):
        sizes = [max(1, min(n, totals[gpu] - 100 - others[gpu])) for gpu, n in enumerate(sizes)]
    elif any(others[gpu] + size > totals[gpu] for gpu, size in enumerate(sizes)):
        return False
    (folder() / f"{pid}.new").write_text(json.dumps(sizes))
    (folder() / f"{pid}.new").rename(folder() / f"{pid}.alloc")
    return True
