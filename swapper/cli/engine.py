"""swapper engine install"""

import os
import sys
from argparse import Namespace
from pathlib import Path

from swapper.cli.output import ask_yes
from swapper.cli.progress import Bars
from swapper.engines.llama.command.program import INSTALL_HINT
from swapper.engines.llama.install import builds, releases, sight, unmeasured
from swapper.engines.llama.install.installing import Installer, Outcome
from swapper.errors import CommandError
from swapper.models.catalog import missing_server
from swapper.system import hardware, programs
from swapper.system.storage import engine_folder


def install(args: Namespace) -> None:
    machine = hardware.read()
    choice = builds.choose(releases.latest_assets(_say), machine, getattr(args, "backend", None))
    for sentence in choice.left_out:
        _say(sentence)
    former_folder = engine_folder()
    with Bars() as bars:

        def show(asset: builds.Asset, done: int) -> None:
            bars.show(asset.name, done, asset.size)

        outcome = Installer(machine, bars.say, show).install(choice.builds)
    _replace_on_path(former_folder, engine_folder())
    name = outcome.build.name
    if outcome.is_new:
        _say(f"{name} has the right digest and runs, so it is installed in {engine_folder()}.")
    else:
        _say(f"{name} is the latest, and is installed already.")
    _say(_where_models_run(outcome, has_tried_others=outcome.build is not choice.builds[0]))
    unmeasured.find_unmeasured(())  # which is stored, so that the first start need not wait
    used = Path(programs.find("llama-server", os.environ) or "")
    if used.parent != engine_folder():
        _say(f"{used} is on PATH, and so is used in its place. Remove it to use this one.")


def _replace_on_path(old: Path, new: Path) -> None:
    """Where there are no links, each build has to be named by its own folder."""
    folders = [str(new) if folder == str(old) else folder for folder in os.get_exec_path()]
    os.environ["PATH"] = os.pathsep.join(folders)


def _where_models_run(outcome: Outcome, *, has_tried_others: bool) -> str:
    trial = outcome.trial
    if trial.blindness:
        where = sight.describe(trial.gpus) or "the CPU"
        return f"It does not see the GPU, so models will run on {where}: {trial.blindness}."
    if trial.gpus:
        return f"It sees {sight.describe(trial.gpus)}."
    if has_tried_others:
        fix = "Mend a cause above, and run `swapper engine install` again"
        return f"No build could use the GPU, so models will run on the CPU. {fix}."
    return "Models will run on the CPU."


def offer(args: Namespace) -> None:
    """Offer to install llama-server if it is missing. Raises CommandError if it stays so."""
    if missing_server():
        question = "llama-server is not installed. Fetch llama.cpp's own build for this machine?"
        if not (args.yes or ask_yes(question, default=True)):
            raise CommandError(f"llama-server is not installed. {INSTALL_HINT}. Or add --yes.")
        install(args)


def _say(text: str) -> None:
    print(text, file=sys.stderr)
