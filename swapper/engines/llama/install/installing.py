"""Trying builds out, and keeping the first that works. It blocks, and raises CommandError."""

import contextlib
import os
import shutil
import tarfile
import tempfile
import zipfile
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

from swapper.config.units import format_size
from swapper.engines.llama.install import sight
from swapper.engines.llama.install.builds import OTHERWISE, Asset, Build, why_it_would_fail
from swapper.errors import CommandError
from swapper.system import links, locks, presence
from swapper.system.archives import unpack_together, unzip
from swapper.system.download import Download, check_room
from swapper.system.file_system import PROGRAM_SUFFIX, is_in_use, patiently
from swapper.system.hardware import Hardware
from swapper.system.storage import engine_folder, engine_pointer, engines_home, explain

SERVER = f"llama-server{PROGRAM_SUFFIX}"
_SCRATCH = "trial-"


@dataclass(frozen=True)
class Trial:
    """What a build does on this machine."""

    failure: str = ""  # why it does not run
    gpus: Sequence[sight.Gpu] = ()
    blindness: str = ""  # why it doesn't see the GPU that it should


@dataclass(frozen=True)
class Outcome:
    build: Build
    trial: Trial
    is_new: bool


def installed() -> str | None:
    return engine_folder().resolve().name if presence.exists(engine_folder() / SERVER) else None


@dataclass(frozen=True)
class Installer:
    hardware: Hardware
    tell: Callable[[str], None]  # hears a sentence on each step
    on_progress: Callable[[Asset, int], None]

    def install(self, builds: Sequence[Build]) -> Outcome:
        """Keep the first that sees the GPU, or else the last.

        The build that was installed before stays in use until then.
        """
        home = engines_home()
        try:
            home.mkdir(parents=True, exist_ok=True)
            with _alone_in(home):
                return self._first_that_works(builds, home)
        except (PermissionError, NotADirectoryError) as error:
            raise CommandError(f"llama.cpp was not installed. {explain(error)}") from None
        except (OSError, tarfile.TarError, zipfile.BadZipFile) as error:
            raise CommandError(f"Can't install llama.cpp in {home}: {error}.") from None

    def _first_that_works(self, builds: Sequence[Build], home: Path) -> Outcome:
        for build in builds:
            is_last = build is builds[-1]
            if is_last and len(builds) > 1 and build.backend == "cpu":
                self._spare_working_build(build)
            if build.name == installed():
                trial = self._try(build, engine_folder())
                if not trial.failure and (is_last or not trial.blindness):
                    return Outcome(build, trial, is_new=False)
            with _scratch_in(home) as scratch:
                folder = Path(scratch, "programs")
                trial = self._fetch_and_try(build, folder, home)
                if not trial.failure and (is_last or not trial.blindness):
                    if trial.blindness:
                        self._spare_working_build(build)
                    _put_in_place(build, folder, home)
                    return Outcome(build, trial, is_new=True)
            if trial.blindness:
                self.tell(f"{build.name} does not see the GPU: {trial.blindness}.")
            elif not is_last:
                self.tell(f"{build.name} does not run here: {trial.failure}.")
        cause = f"{build.name} does not run here, so it was not installed: {trial.failure}"
        raise CommandError(f"{cause}. {OTHERWISE}.")

    def _spare_working_build(self, successor: Build) -> None:
        """Raises CommandError if the installed build uses the GPU, which its successor won't."""
        name = installed()
        if name is None or why_it_would_fail(name, self.hardware):
            return
        gpus = sight.gpus_seen([str(engine_folder() / SERVER)], sight.unrestricted())
        if sight.has_best_gpu(gpus, self.hardware):
            cause = f"{name} stays installed, as it sees {sight.describe(gpus)}"
            fix = f"To replace it all the same, delete {engine_pointer()} first"
            raise CommandError(f"{cause}, and {successor.name} would not. {fix}.")

    def _fetch_and_try(self, build: Build, folder: Path, home: Path) -> Trial:
        check_room(home, 3 * build.size, "XDG_DATA_HOME")
        gpus = ", ".join(self.hardware.gpus) or "none"
        what = f"{build.name} ({format_size(build.size)})"
        self.tell(f"Fetching {what}, for {build.backend}. GPUs: {gpus}.")
        self._unpack(build.programs, folder, home)
        if not presence.exists(folder / SERVER):
            return Trial(f"it has no {SERVER}")
        if build.libraries:
            answer = sight.ask([str(folder / SERVER), "--version"], os.environ)
            if answer.needs_newer_system:  # which spares the larger download
                return Trial(answer.failure)
            libraries = folder.with_name("libraries")
            self._unpack(build.libraries, libraries, home)
            for path in libraries.iterdir():
                patiently(partial(path.replace, folder / path.name))  # where programs look first
        return self._try(build, folder)

    def _unpack(self, asset: Asset, folder: Path, home: Path) -> None:
        kind, _, digest = (asset.digest or "").partition(":")
        if kind != "sha256":
            raise CommandError(f"{asset.name} has no digest to check it by. {OTHERWISE}.")
        archive = home / f"{asset.name}.part"
        download = Download(asset.browser_download_url, archive, asset.size, digest)
        download.run(partial(self.on_progress, asset), self.tell)
        if asset.name.endswith(".zip"):
            unzip(archive, folder)
        else:
            unpack_together([archive], folder)
        with _unless_in_use():
            archive.unlink()

    def _try(self, build: Build, folder: Path) -> Trial:
        server = [str(folder / SERVER)]
        env = sight.unrestricted()
        if failure := sight.ask([*server, "--version"], env).failure:
            return Trial(failure)
        if build.backend == "cpu":
            return Trial()
        gpus = sight.gpus_seen(server, env)
        if sight.has_best_gpu(gpus, self.hardware):
            return Trial(gpus=gpus)
        return Trial(gpus=gpus, blindness=sight.why_unseen(server, env))


@contextlib.contextmanager
def _alone_in(home: Path) -> Iterator[None]:
    """Hold the folder, and clear away what a killed installation has unpacked there."""
    with locks.if_free(home) as is_free:
        if not is_free:
            raise CommandError("llama.cpp is being installed already. Wait for that.")
        for scratch in home.glob(f"{_SCRATCH}*/"):
            with _unless_in_use():
                shutil.rmtree(scratch)
        yield


def _scratch_in(home: Path) -> tempfile.TemporaryDirectory[str]:
    return tempfile.TemporaryDirectory(prefix=_SCRATCH, dir=home, ignore_cleanup_errors=True)


@contextlib.contextmanager
def _unless_in_use() -> Iterator[None]:
    """What another program has open is left for the next installation to delete."""
    try:
        yield
    except OSError as error:
        if not is_in_use(error):
            raise


def _put_in_place(build: Build, folder: Path, home: Path) -> None:
    """A build leaves by way of the scratch folder, so that one that is in use stays whole."""
    previous = installed()  # a running model may still need it
    scratch = folder.parent
    with contextlib.suppress(FileNotFoundError):
        patiently(partial((home / build.name).rename, scratch / build.name))
    patiently(partial(folder.rename, home / build.name))
    links.point_at(engine_pointer(), build.name, scratch)
    for old in home.glob("*llama-*bin-*"):
        is_old_build = presence.is_folder(old) and old.name not in (build.name, previous)
        if is_old_build or old.suffix == ".part":
            with _unless_in_use():
                old.rename(scratch / old.name)
