"""The user who runs this process."""

import getpass


def has_account() -> bool:
    return True


def own_name() -> str:
    return getpass.getuser()
