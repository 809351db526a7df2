"""What a pull waits for, and the files that hold a model but can't be served under their names."""

from tests.support.hub import REPOSITORY
from tests.support.newcomer import gguf


def test_a_limit_on_requests_for_metadata_is_waited_for_unless_that_takes_too_long(newcomer):
    newcomer.hub.waits = [3600]
    assert "Wait a few minutes" in newcomer.cli("pull", REPOSITORY).stderr
    newcomer.hub.waits = [1]
    pulled = newcomer.cli("pull", REPOSITORY)
    assert pulled.returncode == 0 and "Waiting for that" in pulled.stderr, pulled.stderr


def test_pieces_and_a_suffix_in_capitals_are_passed_over_with_the_reason(serve, newcomer):
    odd = {"tiny.Q6_K.gguf.part1of2": gguf("tiny-a")[:999], "tiny.Q4_0.GGUF": gguf("tiny-a")}
    newcomer.hub.files |= odd
    joining = "Join the pieces in order into tiny.Q6_K.gguf"
    assert joining in newcomer.cli("pull", f"{REPOSITORY}:Q6_K").stderr
    del newcomer.hub.files["tiny-Q8_0.gguf"]
    assert "in lower case" in newcomer.cli("pull", REPOSITORY).stderr
    newcomer.put_in_hub_cache(REPOSITORY, odd)
    swapper = newcomer.serve(serve)
    swapper.wait_for_log(joining)
    swapper.wait_for_log("tiny.Q4_0.GGUF: .* in lower case")
