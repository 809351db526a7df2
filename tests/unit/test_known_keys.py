"""The stored note of a config's keys. Its name and its digests are part of its format."""

from pathlib import Path

import pytest

from swapper.config.problems import ConfigError
from swapper.service import known_keys
from swapper.service.guarded_source import GuardedSource

NOTE = """{"version": 1, "known": {
  "files": {"FILE": {"digest": "", "key_count": 1}},
  "rights": {"8a7bda525ae14ce7d1e78f233bac120238141edb007da8b55c2af99715dec704":
    {"role": "user", "models": ["a"]}},
  "traces": {"8a7bda525ae14ce7d1e78f233bac120238141edb007da8b55c2af99715dec704":
    {"length": 6, "marks": []},
    "the digest of sk-admin-0123456789": {"length": 19, "marks": [22, 17]}},
  "cluster_secret": "", "cluster_trace": null}}"""


@pytest.mark.unix("what was stored has Unix's paths")
def test_version_1_is_found_and_read(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_STATE_HOME", str(tmp_path))
    usual = known_keys.path_for(Path("/etc/swapper/config.yaml"), None)
    assert usual == tmp_path / "swapper/known-keys/b2524166eef513a87d84531bd4696b45.json"
    usual.parent.mkdir(parents=True)
    file = tmp_path / "c.yaml"
    file.write_text("apiKeys:\n- key: sk-kid\n")
    known_keys.path_for(file, None).write_text(NOTE.replace("FILE", str(file)))
    with pytest.raises(ConfigError, match="where its last key had `models`"):
        GuardedSource(file).read()

    port = usual.with_name("port-8080.json")
    port.write_text(f'{{"version": 1, "note": "{known_keys.path_for(file, None).name}"}}')
    moved = file.rename(tmp_path / "d.yaml")
    moved.write_text("apiKeys: [sk-admin-012345678]\n")
    with pytest.raises(ConfigError, match="may be only the start"):
        GuardedSource(moved, port=8080).read()
