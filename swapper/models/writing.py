"""Found models as a config file that a person can go on editing."""

import json
from collections.abc import Sequence

from swapper.config.macros import PORT
from swapper.errors import printable
from swapper.models.catalog import Entry
from swapper.system import shell

_HEAD = """\
# Made by `swapper config init`. Serve it with `swapper serve --config FILE`.

# A size such as 22GiB, or auto: each device's memory less a reserve and what others hold.
budget: {budget}

# What each model needs is estimated and then measured. `swapper models plan` shows what fits.
# A model can also have `ttl: 10m` to unload when idle, or `resident: true` to stay loaded.
models:"""


def as_yaml(entries: Sequence[Entry], notes: Sequence[str], budget: str) -> str:
    lines = [_HEAD.format(budget=budget)]
    for entry in entries:
        model = entry.model
        command = " ".join(word if word == PORT else shell.join([word]) for word in model.cmd)
        lines.append(f"  # {printable(entry.remark)}")
        lines.append(f"  {json.dumps(model.id, ensure_ascii=False)}:\n    cmd: |\n      {command}")
        if model.aliases:
            lines.append(f"    aliases: {json.dumps(model.aliases, ensure_ascii=False)}")
        lines.append("")
    return "\n".join([*lines, *(f"# {printable(note)}" for note in notes)]).rstrip() + "\n"
