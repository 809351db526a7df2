"""What is remembered of a script's text holds only until the script changes."""

from swapper.config.types import Model
from swapper.engines import scripts
from tests.support.builds import script


def test_a_changed_script_is_read_again(tmp_path):
    path = script(tmp_path / "start.cmd", "exec llama-server")
    model = Model(cmd=(str(path),))
    assert not scripts.starts_container(model)
    script(path, "exec docker run llama.cpp")
    assert scripts.starts_container(model)
