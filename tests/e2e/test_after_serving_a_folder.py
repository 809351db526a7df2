"""A folder is served without the config beside it, and its usage is found once it has stopped."""

import json

from tests.support.newcomer import Newcomer, gguf
from tests.support.servers import free_port


def test_the_config_is_named_as_unread_and_the_usage_is_found(serve, tmp_path):
    user = Newcomer(tmp_path / "home")
    folder = user.put("models/a.gguf", gguf("tiny-a")).parent
    address = f"127.0.0.1:{free_port()}"
    swapper = serve(args=["serve", str(folder), "--listen", address], env=user.env)
    user.env["SWAPPER_URL"] = swapper.url
    loaded = user.cli("models", "load", "a", "--context", "128")
    assert loaded.returncode == 0
    assert "write 128k" in loaded.stderr
    swapper.chat("a")
    swapper.last_request()
    swapper.stop()

    def requests(*flags):
        rows = json.loads(user.cli("usage", "--json", *flags).stdout)["rows"]
        return {row["model"]: row["requests"] for row in rows}

    assert requests() == {"a": 1}
    user.put("swapper.yaml", b"apiKeys: [a-long-key]\n")
    assert requests("--since", "2020-01-31") == {"a": 1}
    assert requests("--config", "swapper.yaml") == {}
    assert "add --config swapper.yaml" in user.cli("config", "check", "models").stderr
    assert not user.cli("config", "check", "models", "swapper.yaml").stderr
