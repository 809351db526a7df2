"""With this folder on PYTHONPATH, the function that $FAULTY names raises while a file exists."""

import os
import pkgutil
from pathlib import Path

if name := os.environ.pop("FAULTY", None):
    holder, _, attribute = name.rpartition(".")
    holder = pkgutil.resolve_name(holder)
    real = getattr(holder, attribute)

    def faulty(*args, **options):
        if Path(os.environ["FAULTY_WHILE"]).exists():
            raise RuntimeError("injected")
        return real(*args, **options)

    setattr(holder, attribute, faulty)
