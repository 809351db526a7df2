"""Make the programs that swapper needs available in a folder, from PATH or from conda-forge.

usage: python -m tools.install_programs FOLDER llama-server [--build 9222]

FOLDER/bin ends up holding a link to each program, so that one PATH entry serves either source.
"""

import argparse
import asyncio
import shutil
import sys
from pathlib import Path

from rattler import VirtualPackage, install, solve

# The conda-forge package of each program, and the companions that are used when they are there.
PACKAGES = {"llama-server": ("llama.cpp", ["llama-fit-params"])}


async def install_package(spec: str, prefix: Path) -> None:
    records = await solve(["conda-forge"], [spec], virtual_packages=VirtualPackage.detect())
    await install(records, target_prefix=prefix, show_progress=sys.stderr.isatty())


def provide(program: str, folder: Path, build: str | None) -> Path:
    """Return the folder that holds the program. A pinned build never comes from PATH."""
    package, _ = PACKAGES[program]
    if build is None and (found := shutil.which(program)):
        return Path(found).parent
    prefix = folder / f"{package}-{build or 'latest'}"
    finished = prefix / ".installed"
    if not finished.exists():
        spec = f"{package} =={build}" if build else package
        print(f"Installing {spec} from conda-forge into {prefix} (about a minute)", flush=True)
        try:
            asyncio.run(install_package(spec, prefix))
        except Exception as error:  # rattler's errors share no base class
            sys.exit(
                f"Could not install {spec}: {error}\n"
                f"Install it with `conda install -c conda-forge '{spec}'`, and try again."
            )
        finished.touch()
    return prefix / "bin"


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("program", choices=PACKAGES)
    parser.add_argument("--build", help="install exactly this version")
    parser.add_argument("--links", default="bin", help="where the links go, under FOLDER")
    args = parser.parse_args()

    folder = args.folder.resolve()
    source = provide(args.program, folder, args.build)
    links = folder / args.links
    if source == links:
        return
    links.mkdir(parents=True, exist_ok=True)
    for name in (args.program, *PACKAGES[args.program][1]):
        (links / name).unlink(missing_ok=True)
        if (source / name).exists():
            (links / name).symlink_to(source / name)


if __name__ == "__main__":
    main()
