"""Letting a real swapper work ahead, as a user who reads does."""

import re

from tests.support.servers import wait_until

_EVALUATED = re.compile(r"evaluated (\d+) tokens of a next turn ahead")


def evaluated_ahead(swapper):
    """The tokens of each stretch of work, as the log gives them."""
    return [int(tokens) for tokens in _EVALUATED.findall(swapper.log)]


class Reader:
    """It waits for work that has been done since it was made, or since it last waited."""

    def __init__(self, swapper):
        self._swapper = swapper
        self._seen = len(evaluated_ahead(swapper))

    def wait(self, conversations=1):
        wanted = self._seen + conversations
        wait_until(lambda: len(evaluated_ahead(self._swapper)) >= wanted, "work ahead")
        self._seen = len(evaluated_ahead(self._swapper))
