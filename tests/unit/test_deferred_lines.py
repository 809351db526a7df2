"""A log's history, with lines that are made only when it is read."""

from functools import partial

from swapper.telemetry.log import MOST_DEFERRED, Tail


def test_deferred_lines_keep_their_place_among_the_others():
    tail = Tail()
    tail.add_when_read(lambda: "first\n")
    position = tail.end
    tail.add_when_read(lambda: "second\n")
    tail.add("third\n")
    tail.add_when_read(lambda: "fourth\n")
    assert tail.after(position) == "second\nthird\nfourth\n"
    assert tail.text() == "first\nsecond\nthird\nfourth\n"


def test_only_the_lines_that_are_read_are_made_and_only_once():
    made = []

    def make(number):
        made.append(number)
        return f"{number}\n"

    tail = Tail()
    for number in range(MOST_DEFERRED + 10):
        tail.add_when_read(partial(make, number))
    assert made == []
    assert tail.text().startswith("10\n")
    assert tail.after(tail.end) == ""
    assert made == [*range(10, MOST_DEFERRED + 10)]
