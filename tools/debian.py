"""A fresh Debian 12 system in a folder, and the booting of it, for the tests in tests/machine.

usage: python -m tools.debian --can-boot    fails, and says why, if this machine can't boot it

Nothing is installed on this machine: debootstrap is only unpacked, and the system is booted with
its own systemd-nspawn. It has a network of its own, which holds nothing but its loopback.
"""

import argparse
import contextlib
import hashlib
import os
import platform
import secrets
import shlex
import shutil
import stat
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Sequence
from pathlib import Path

import psutil

FOLDER = Path(__file__).parents[1] / ".local/machine"
RELEASE = "bookworm"
RELEASES_GLIBC = (2, 36)
PACKAGES = (
    *("systemd", "systemd-sysv", "systemd-container", "dbus", "dbus-user-session"),
    *("libpam-systemd", "polkitd", "sudo", "openssh-server", "openssh-client"),
    *("python3", "python3-venv", "pipx", "make", "curl", "procps", "libgomp1"),
)
REBOOTS = 133  # the exit status of systemd-nspawn when the system wants to boot again
_PREFIX = "swapper-machine-"  # of a run's folder and cgroups; its process id follows
_NSPAWN_OPTIONS = (
    *("--boot", "--private-network", "--register=no", "--keep-unit", "--link-journal=no"),
    *("--resolv-conf=off", "--timezone=off", "--console=read-only", "--machine=debian"),
)


def folder() -> Path:
    """Only root may enter it, as the system in it has setuid programs."""
    FOLDER.mkdir(mode=0o700, parents=True, exist_ok=True)
    FOLDER.chmod(0o700)
    return FOLDER.resolve()


@contextlib.contextmanager
def scratch_folder() -> Iterator[Path]:
    """A folder for layers. It lies beside the system, as not every /tmp can hold an overlay."""
    for abandoned in _abandoned_in(folder()):
        shutil.rmtree(abandoned)
    with tempfile.TemporaryDirectory(prefix=f"{_PREFIX}{os.getpid()}-", dir=folder()) as name:
        yield Path(name)


def _abandoned_in(parent: Path) -> Iterator[Path]:
    """The folders or cgroups of runs that were killed."""
    for path in parent.glob(f"{_PREFIX}*"):
        owner = path.name.removeprefix(_PREFIX).partition("-")[0]
        if not psutil.pid_exists(int(owner)):
            yield path


def build() -> Path:
    """The root of the system, which is installed at the first call. Nothing may write to it."""
    name = hashlib.sha256(" ".join([RELEASE, *PACKAGES]).encode()).hexdigest()[:8]
    root = folder() / f"{RELEASE}-{name}"
    if root.exists():
        return root
    for outdated in folder().glob(f"{RELEASE}-*"):
        shutil.rmtree(outdated)
    print(f"Installing Debian {RELEASE} into {root} (about three minutes)", flush=True)
    with scratch_folder() as scratch:
        _bootstrap(scratch).rename(root)
    return root


def _bootstrap(scratch: Path) -> Path:
    lists = scratch / "lists"
    (lists / "partial").mkdir(parents=True)
    own_lists = ["-o", f"Dir::State::Lists={lists}", "-o", f"Dir::Cache={scratch}"]
    apt = ["apt-get", "-qq", "-o", "APT::Sandbox::User=root", *own_lists]
    subprocess.run([*apt, "update"], check=False)  # a source other than Debian's may be down
    ask = ["indextargets", "--format", "$(REPO_URI)", "Origin: Debian", "Label: Debian"]
    sources = subprocess.check_output([*apt, *ask], text=True).split()
    if not sources:
        sys.exit("None of apt's Debian sources answers. See what `apt-get update` says.")
    subprocess.run([*apt, "download", "debootstrap"], cwd=scratch, check=True)
    subprocess.run(["dpkg", "-x", *scratch.glob("*.deb"), scratch / "tool"], check=True)

    root = scratch / "root"
    debootstrap = [f"{scratch}/tool/usr/sbin/debootstrap", "--variant=minbase"]
    debootstrap += [f"--include={','.join(PACKAGES)}", RELEASE, str(root), sources[0]]
    env = {**os.environ, "DEBOOTSTRAP_DIR": str(scratch / "tool/usr/share/debootstrap")}
    subprocess.run(["unshare", "--mount", *debootstrap], env=env, check=True)
    for package in root.glob("var/cache/apt/archives/*.deb"):
        package.unlink()
    return root


@contextlib.contextmanager
def booted(layers: Sequence[Path], scratch: Path) -> Iterator[subprocess.Popen[bytes]]:
    """systemd-nspawn, running the layers with the topmost first and the system's root last.

    What the system writes goes to `changes` in the scratch folder, which can be a layer later.
    """
    base = layers[-1]
    (libraries,) = base.glob("usr/lib/*-linux-gnu")
    (loader,) = libraries.glob("ld-linux*")
    nspawn = [str(loader), "--library-path", f"{libraries}:{libraries}/systemd"]
    nspawn += [f"{base}/usr/bin/systemd-nspawn", f"--directory={scratch}/root", *_NSPAWN_OPTIONS]
    with _own_cgroups() as cgroups, (scratch / "console.log").open("ab") as console:
        process = subprocess.Popen(
            _isolated(layers, scratch, cgroups, nspawn),
            stdin=subprocess.DEVNULL,
            stdout=console,
            stderr=subprocess.STDOUT,
            start_new_session=True,
        )
        try:
            yield process
        finally:
            _shut_down(process)


def _shut_down(nspawn: subprocess.Popen[bytes]) -> None:
    nspawn.terminate()  # which it passes on as an orderly shutdown
    try:
        nspawn.wait(60)
    except subprocess.TimeoutExpired:
        for init in psutil.Process(nspawn.pid).children():
            init.kill()  # and with it every process of the system
        nspawn.wait()


def _isolated(
    layers: Sequence[Path], scratch: Path, cgroups: Sequence[Path], argv: Sequence[str]
) -> list[str]:
    """The command in these cgroups, with mounts that end with it, and ending with this process."""
    for name in ("changes", "work", "root"):
        (scratch / name).mkdir(exist_ok=True)
    lower = ":".join(map(str, layers))
    overlay = f"lowerdir={lower},upperdir={scratch}/changes,workdir={scratch}/work"
    steps = [f"echo $$ > {shlex.quote(str(cgroup))}/cgroup.procs" for cgroup in cgroups]
    steps.append("mount -n -t tmpfs tmpfs /run")  # where nspawn would leave its locks
    steps.append(shlex.join(["mount", "-nt", "overlay", "-o", overlay, "root", f"{scratch}/root"]))
    steps.append(f"exec {shlex.join(argv)}")
    return ["setpriv", "--pdeathsig", "TERM", "unshare", "--mount", "sh", "-ec", "\n".join(steps)]


@contextlib.contextmanager
def _own_cgroups() -> Iterator[list[Path]]:
    """A new cgroup below this process's, in each hierarchy that systemd manages."""
    name = f"{_PREFIX}{os.getpid()}-{secrets.token_hex(4)}"
    with contextlib.ExitStack() as cleanup:
        cgroups = [parent / name for parent in _present_cgroups()]
        for cgroup in cgroups:
            for abandoned in _abandoned_in(cgroup.parent):
                with contextlib.suppress(OSError):  # its system may still be shutting down
                    _remove_cgroup(abandoned)
            cgroup.mkdir()
            cleanup.callback(_remove_cgroup, cgroup)
        yield cgroups


def _present_cgroups() -> list[Path]:
    lines = Path("/proc/self/cgroup").read_text().splitlines()
    paths = dict(line.split(":", 2)[1:] for line in lines)
    cgroups = []
    for mount in psutil.disk_partitions(all=True):
        if mount.mountpoint.startswith("/sys/fs/cgroup"):
            if mount.fstype == "cgroup2":
                cgroups.append(Path(mount.mountpoint + paths[""]))
            elif "name=systemd" in mount.opts:
                cgroups.append(Path(mount.mountpoint + paths["name=systemd"]))
    return cgroups


def _remove_cgroup(cgroup: Path) -> None:
    for inner, _, _ in os.walk(cgroup, topdown=False):
        Path(inner).rmdir()


def why_no_boot() -> str:
    """Empty if nothing is known to stand in the way."""
    if sys.platform != "linux" or platform.freedesktop_os_release()["ID"] != "debian":
        return "this is not Debian, whose package sources the system is installed from"
    if os.geteuid() != 0:
        return "that needs root"
    if tuple(map(int, platform.libc_ver()[1].split("."))) > RELEASES_GLIBC:
        return "a llama.cpp that is built here needs a newer C library than Debian 12 has"
    try:
        with scratch_folder() as scratch, _own_cgroups() as cgroups:
            (scratch / "layer").mkdir()
            os.mknod(scratch / "null", stat.S_IFCHR, os.makedev(1, 3))  # as debootstrap will
            namespaces = ["unshare", "--fork", "--pid", "--mount-proc", "--net", "--uts", "--ipc"]
            trial = _isolated([scratch / "layer"], scratch, cgroups, [*namespaces, "true"])
            done = subprocess.run(trial, capture_output=True, text=True, check=False)
    except OSError as error:
        return f"a trial of cgroups and device files has failed: {error}"
    if done.returncode:
        return f"a trial of namespaces and an overlay has failed: {done.stderr.strip()}"
    return "" if cgroups else "no cgroup hierarchy is mounted for systemd"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--can-boot", action="store_true", required=True)
    parser.parse_args()
    if reason := why_no_boot():
        sys.exit(f"This machine can't boot the Debian system of `make test-machine`, as {reason}.")


if __name__ == "__main__":
    main()
