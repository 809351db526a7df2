"""swapper help and swapper version"""

from argparse import Namespace

from swapper import __version__


def show_help(args: Namespace) -> None:
    args.top.find(args.topic).print_help()


def show_version(args: Namespace) -> None:
    print(f"swapper {__version__}")
