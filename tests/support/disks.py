"""Disks that are small or read-only, also for a test that runs as root."""

import contextlib
import os
import subprocess

# Root may write anywhere, but not from a user namespace of its own.
UNPRIVILEGED = ["unshare", "--user"] if os.name == "posix" and os.geteuid() == 0 else []
WITHOUT_ACCOUNT = ["env", "unshare", "--user", "--map-user=54321"]


@contextlib.contextmanager
def closed(folder):
    """A program that is started with UNPRIVILEGED can neither list nor enter it."""
    folder.mkdir(parents=True, exist_ok=True)
    folder.chmod(0)
    try:
        entering = subprocess.run([*UNPRIVILEGED, "ls", f"{folder}/."], capture_output=True)
        assert entering.stderr.startswith(b"ls: "), entering
        yield
    finally:
        folder.chmod(0o700)


@contextlib.contextmanager
def read_only(root):
    folders = [root, *root.glob("*/")]
    for folder in folders:
        folder.chmod(0o500)
    try:
        yield
    finally:
        for folder in folders:
            folder.chmod(0o700)


def small_disk(folder):
    """A prefix that gives swapper a 16 MB disk of its own at `folder`, where Linux allows it."""
    folder.mkdir()
    mount = 'mount -t tmpfs -o size=16m tmpfs "$0" && exec "$@"'
    prefix = ["unshare", "--user", "--map-root-user", "--mount", "sh", "-c", mount, str(folder)]
    with contextlib.suppress(OSError):
        if subprocess.run([*prefix, "true"], capture_output=True).returncode == 0:
            return prefix
    return []


def ram_taken(folder):
    """The bytes of the RAM tiers in it, at one moment: each file is there before and after."""
    sizes = {}
    with contextlib.suppress(FileNotFoundError):
        for path in folder.glob("swapper-snapshots-*/*/*"):
            with contextlib.suppress(FileNotFoundError):
                sizes[path] = path.stat().st_size
    return sum(size for path, size in sizes.items() if path.exists())
