"""llama.cpp's releases on GitHub. It blocks, and raises CommandError."""

import os
from urllib.parse import quote

import msgspec

from swapper.engines.llama.install.builds import OTHERWISE, Asset, has_builds
from swapper.errors import CommandError
from swapper.system.download import fetch
from swapper.system.retries import OnWait

RELEASES = "https://api.github.com/repos/ggml-org/llama.cpp/releases"


class _Release(msgspec.Struct):
    assets: list[Asset]


def latest_assets(on_wait: OnWait) -> list[Asset]:
    """The files of the latest release, or of the nightly one that has its programs."""
    base = os.environ.get("SWAPPER_RELEASES_URL", RELEASES).rstrip("/")
    try:
        return _assets_at(base, on_wait)
    except (CommandError, ValueError) as error:
        cause = f"{base} did not list llama.cpp's builds: {str(error).rstrip('.')}"
        raise CommandError(f"{cause}. {OTHERWISE}.") from None


def _assets_at(base: str, on_wait: OnWait) -> list[Asset]:
    latest = msgspec.json.decode(fetch(f"{base}/latest", on_wait), type=_Release).assets
    pointer = next((asset for asset in latest if asset.name == "nightly-tag.txt"), None)
    if pointer:
        tag = quote(fetch(pointer.browser_download_url, on_wait).strip(), safe="")
        return msgspec.json.decode(fetch(f"{base}/tags/{tag}", on_wait), type=_Release).assets
    if has_builds(latest):
        return latest
    # A numbered release names no nightly one if none was made from its commit.
    newest = msgspec.json.decode(fetch(f"{base}?per_page=5", on_wait), type=list[_Release])
    with_builds = [release.assets for release in newest if has_builds(release.assets)]
    return max(with_builds, key=len, default=[])  # the first may still be being uploaded
