"""Windows has no limit of open files among which sockets would count."""


def present_limit() -> int | None:
    return None


def highest_limit() -> int | None:
    return None


def raise_limit() -> None:
    pass
