"""swapper's own memory holds no text of a conversation that was forgotten, or that has ended."""

import re
import signal

from tests.support.reading import Reader
from tests.support.servers import ROOT, fake, llama, user, wait_until
from tests.support.texts import THINKS, prose, tool_loop

WORD = "xylophone"
SEARCHABLE = {"PYTHONPATH": str(ROOT / "tests/support/heap"), "HEAP_WORD": WORD}


def secret(number):
    return f"{WORD} {prose(number, 300)}"


def holders(swapper):
    """The chains of objects that hold the word, once swapper has no request left."""

    def answers():
        return re.findall(r"Held by: (.*)\n", swapper.log)

    wait_until(lambda: not swapper.status()["running"])
    before = len(answers())
    swapper.process.send_signal(signal.SIGUSR1)
    swapper.status()  # a handler runs only when the event loop wakes
    return wait_until(lambda: answers()[before:])[0]


def test_on_either_node_of_a_cluster(cluster, gate):
    models = {"a": llama("tiny-hybrid", "-np 1"), "b": llama(flags="-np 1"), "c": fake()}
    door, worker = cluster.start({}, models, env=SEARCHABLE)
    door.chat("c", secret(0))
    with door.stream("c", secret(0), gate=str(gate)):
        pass
    assert (holders(door), holders(worker)) == ("[]", "[]")
    assert door.post("c", secret(0), fault="die").status_code == 502
    assert (holders(door), holders(worker)) == ("[]", "[]")

    for name in "ab":
        for number in (1, 2, 1):
            door.chat(name, secret(number))
    with door.stream("b", secret(3), max_tokens=1500):
        pass
    assert "Record" in holders(worker)
    assert door.http.delete("/api/sessions").json()["forgotten"] >= 4
    assert (holders(door), holders(worker)) == ("[]", "[]")


def test_of_a_turn_that_is_evaluated_ahead(serve):
    swapper = serve({"a": llama(flags=f"-np 1 {THINKS}"), "b": llama()}, env=SEARCHABLE)
    reader = Reader(swapper)
    swapper.chat("a", [user(secret(0)), *tool_loop(0, 100)])
    reader.wait()
    swapper.chat("a", [user(secret(1)), *tool_loop(1, 100)])
    swapper.chat("b")  # so that this turn still waits for its work
    assert holders(swapper) != "[]"
    swapper.http.delete("/api/sessions").raise_for_status()
    assert holders(swapper) == "[]"
