"""Commands in which `env -i` or `env -u` keeps swapper's variables from llama-server. Pure.

Such a command shows the server's arguments, so a flag can carry what the variable would have.
"""

import re
from collections.abc import Sequence

from swapper.config.command import shell_script, split_script
from swapper.engines.llama import flags
from swapper.system.shell import program_name

_CLEARS_ALL = re.compile(r"-|-v*iv*|--ignore-environment")


def drops(argv: tuple[str, ...], variable: str) -> bool:
    """Whether an `env` before the server removes the variable, and no later word sets it."""
    script = shell_script(argv)
    words = argv if script is None else split_script(script)
    launchers = words[: flags.server_at(words)[0] or 0]
    names = [program_name(word) for word in launchers]
    if "env" not in names:
        return False
    is_dropped = False
    for at in range(names.index("env") + 1, len(launchers)):
        word = launchers[at]
        if word.startswith(f"{variable}="):
            is_dropped = False
        elif (
            _CLEARS_ALL.fullmatch(word)
            or word in (f"-u{variable}", f"--unset={variable}")
            or (word == variable and launchers[at - 1] in ("-u", "--unset"))
        ):
            is_dropped = True
    return is_dropped


def with_arguments(argv: Sequence[str], server: flags.Flags, words: Sequence[str]) -> list[str]:
    """The command with more words for its server, which must need no quotes.

    A shell's script is left as it is unless it names the server just once, and without quotes.
    """
    script = shell_script(argv)
    if script is None:
        return [*argv, *words]
    name = r"\s+".join(map(re.escape, [server.shell_program or "", *server.subcommand]))
    added = " ".join(words)
    changed, count = re.subn(rf"(?<!\S){name}(?=\s)", lambda found: f"{found[0]} {added}", script)
    return [*argv[:2], changed, *argv[3:]] if count == 1 else list(argv)
