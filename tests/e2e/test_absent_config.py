"""A config that is away for a while, as on another branch, keeps its snapshots."""

import pytest

from tests.support.servers import llama
from tests.support.texts import prose

pytestmark = pytest.mark.disk_only
CHAT = prose(1, 300)


def test_another_config_at_its_address_neither_lists_nor_forgets_its_snapshots(serve):
    swapper = serve({"a": llama()})
    swapper.chat("a", CHAT)
    swapper.stop()
    own_path = swapper.config_path
    away = own_path.rename(swapper.folder / "away")

    others = {"other-id.yaml": {"other": llama()}, "other-file.yaml": {"a": llama("tiny-b")}}
    for name, models in others.items():
        swapper.config_path = swapper.args[2] = swapper.folder / name
        swapper.write_config({"models": models})
        swapper.start()
        assert swapper.http.get("/api/sessions").json()["sessions"] == []
        assert swapper.http.delete("/api/sessions").json()["forgotten"] == 0
        swapper.stop()

    swapper.config_path = swapper.args[2] = away.rename(own_path)
    swapper.start()
    assert swapper.chat("a", CHAT).cache == "restored"
