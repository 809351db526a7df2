"""Windows doesn't tell whether a part of a file is in its cache."""


def is_cached(descriptor: int, offset: int) -> bool:
    return False
