"""Pulling from repositories, and serving stores, that are laid out as real ones are."""

import shutil

import pytest

from tests.support import ggufs
from tests.support.hub import COMMIT, REPOSITORY, sha256
from tests.support.servers import fake

FOLDER = "models--acme--tiny-GGUF"
STEM = "tiny-q4_k_m"
WHOLE_AND_SPLIT = {f"{STEM}.gguf": ggufs.model(), **ggufs.split_model(STEM)}


def fetched(newcomer):
    return [name for name, *_ in newcomer.hub.downloads]


def files_by_name(swapper):
    """The name of the file that each name leads to."""
    files = {}
    for entry in swapper.http.get("/models").json()["data"]:
        if "-m" in (args := entry["status"]["args"]):
            file = args[args.index("-m") + 1].rpartition("/")[2]
            files |= dict.fromkeys([entry["id"], *entry["aliases"]], file)
    return files


def ids(swapper):
    return [model["id"] for model in swapper.http.get("/v1/models").json()["data"]]


def test_a_quantisation_with_three_letters_is_pulled(newcomer):
    newcomer.hub.files["tiny-UD-IQ3_XXS.gguf"] = ggufs.model()
    run = newcomer.cli("pull", f"{REPOSITORY}:UD-IQ3_XXS")
    assert run.stdout.startswith(f"{REPOSITORY}:UD-IQ3_XXS is ready"), run.stderr


def test_of_a_model_that_is_both_whole_and_split_the_whole_file_is_pulled(newcomer):
    newcomer.hub.files = WHOLE_AND_SPLIT
    newcomer.cli("pull", f"{REPOSITORY}:Q4_K_M").check_returncode()
    assert fetched(newcomer) == [f"{STEM}.gguf"]


def test_what_is_no_model_is_neither_chosen_nor_fetched(newcomer):
    padding = bytes(2 << 20)  # so that each is the largest
    newcomer.hub.files = {
        "tiny-mtp-kl-Q4_0.gguf": ggufs.model_with_head(),
        "MTP/tiny-Q8_0-MTP.gguf": ggufs.head("gemma4-assistant") + padding,
        "tiny-MTP-Q6_K.gguf": ggufs.head() + padding,
        "vision/tiny-vision-Q5_0.gguf": ggufs.projector() + padding,
        "tiny-Q3_K_M-00001-of-00002.gguf": ggufs.model() + padding,
    }
    assert "Chose Q4_0" in newcomer.cli("pull", REPOSITORY, "--budget", "1GiB").stderr
    assert "MTP.gguf is a draft head" in newcomer.cli("pull", f"{REPOSITORY}:Q8_0").stderr
    assert "lacks tiny-Q3_K_M-00002" in newcomer.cli("pull", f"{REPOSITORY}:Q3_K_M").stderr
    assert fetched(newcomer) == ["tiny-mtp-kl-Q4_0.gguf"]


def test_a_pulled_model_is_served_under_the_name_that_it_was_asked_by(serve, newcomer):
    hub = newcomer.hub
    hub.files = {"t-Q4_0.gguf": ggufs.model(1), "t-APEX-I-Mini.gguf": ggufs.model(2)}
    hub.former_names = ["old/tiny"]
    swapper = newcomer.serve(serve, {"own": fake()})
    names = {
        "old/tiny:q4_0": "t-Q4_0.gguf",
        f"{REPOSITORY}:I-Mini": "t-APEX-I-Mini.gguf",
        "ACME/Tiny-gguf:Q4_0": "t-Q4_0.gguf",
    }
    for name in (*names, REPOSITORY):
        swapper.http.post("/api/pull", json={"model": name, "stream": False}).raise_for_status()
    served = files_by_name(swapper)
    assert names.items() <= served.items()
    assert swapper.chat(REPOSITORY).text
    assert len(fetched(newcomer)) == 2
    newcomer.cli("models", "remove", "old/tiny:q4_0", "--yes").check_returncode()
    assert "t-Q4_0.gguf" not in files_by_name(swapper).values()


@pytest.mark.parametrize(
    ("refusal", "words"),
    [("bad token", "Correct HF_TOKEN"), ("disabled", "says why"), ("rate limit", "Wait a few")],
)
def test_the_hubs_refusals_are_told_apart(newcomer, refusal, words):
    newcomer.hub.refusal = refusal
    assert words in newcomer.cli("pull", REPOSITORY, HF_TOKEN="hf_old").stderr


def test_the_cache_is_where_the_library_has_it_and_its_shared_blobs_stay(newcomer):
    data = newcomer.hub.files["tiny-Q8_0.gguf"]
    shared = newcomer.put(f"moved/hub/blobs/ab/{'ab' * 32}", data)
    (blob := newcomer.home / f"moved/hub/{FOLDER}/blobs/{sha256(data)}").parent.mkdir(parents=True)
    blob.symlink_to(f"../../blobs/ab/{shared.name}")
    newcomer.env["HF_HOME"] = "~/moved"
    newcomer.cli("pull", f"{REPOSITORY}:Q8_0").check_returncode()
    assert fetched(newcomer) == []
    assert "deletes only" in newcomer.cli("models", "remove", REPOSITORY, "--yes").stderr
    assert (blob.parents[1] / f"snapshots/{COMMIT}/tiny-Q8_0.gguf").read_bytes() == data


def test_a_store_goes_by_what_its_files_are(serve, newcomer):
    files = {
        "big-mtp-kl-Q4_0.gguf": ggufs.model_with_head(),
        "big-Q2_K-imatrix.gguf": ggufs.model(),
        "MTP/big-Q4_0-MTP.gguf": ggufs.head(),
        "calibration.gguf": ggufs.importance_matrix(),
    }
    newcomer.put_in_hub_cache("acme/Big", files)
    swapper = newcomer.serve(serve, {"acme/Big:Q4_0": {"args": "--spec-type draft-mtp"}})
    assert ids(swapper) == ["acme/Big:Q2_K", "acme/Big:Q4_0"]
    swapper.wait_for_log("MTP.gguf: it is a draft head")
    swapper.wait_for_log("calibration.gguf: it is an importance matrix")
    commands = [" ".join(e["status"]["args"]) for e in swapper.http.get("/models").json()["data"]]
    assert ["MTP/big-Q4_0-MTP.gguf" in command for command in commands] == [False, True]


def test_lm_studios_models_keep_their_names_when_its_home_moves(serve, newcomer):
    old = newcomer.put(".lmstudio/models/acme/X-GGUF/X-Q8_0.gguf", ggufs.model())
    swapper = newcomer.serve(serve)
    newcomer.put("other disk/models/acme/X-GGUF/X-Q8_0.gguf", ggufs.model())
    newcomer.put(".lmstudio-home-pointer", f"{newcomer.home}/other disk\n".encode())
    shutil.rmtree(old.parents[1])
    swapper.http.post("/api/reload").raise_for_status()
    assert ids(swapper) == ["acme/X-GGUF:Q8_0"]
    assert swapper.chat("acme/X-GGUF").text


@pytest.mark.parametrize("release", ["5dd5b13"], indirect=True)
def test_what_a_release_has_pulled_keeps_its_name_and_loses_its_spare_copy(
    serve, newcomer, release
):
    newcomer.hub.files = WHOLE_AND_SPLIT | {"tiny-IQ3_XXS.gguf": ggufs.model(2)}
    newcomer.put_in_hub_cache("acme/Other", {"a-UD-IQ2_XXS.gguf": ggufs.model(2)})
    pulled = [f"{REPOSITORY}:Q4_K_M", f"{REPOSITORY}:tiny-IQ3_XXS"]
    for name in pulled:
        newcomer.cli("pull", name, **release).check_returncode()
    swapper = newcomer.serve(serve)
    assert ids(swapper) == ["acme/Other:UD-IQ2_XXS", *pulled]
    assert "acme/Other:a-UD-IQ2_XXS" in files_by_name(swapper)

    for quant in ("IQ3_XXS", "Q4_K_M"):
        newcomer.cli("pull", f"{REPOSITORY}:{quant}").check_returncode()
    assert ids(swapper) == ["acme/Other:UD-IQ2_XXS", *pulled]
    assert files_by_name(swapper)[f"{REPOSITORY}:IQ3_XXS"] == "tiny-IQ3_XXS.gguf"
    left = {path.name for path in (newcomer.cache / FOLDER).rglob("*.gguf")}
    assert left == {f"{STEM}.gguf", "tiny-IQ3_XXS.gguf"}


def test_a_file_that_its_repository_renames_hands_its_names_on(serve, newcomer):
    swapper = newcomer.serve(serve, {"own": fake()})
    newcomer.cli("pull", f"{REPOSITORY}:Q8_0").check_returncode()
    names = files_by_name(swapper)
    newcomer.hub.publish("d" * 40, {"better-Q8_0.gguf": ggufs.model(2)})
    del newcomer.hub.files["tiny-Q8_0.gguf"]
    newcomer.cli("pull", f"{REPOSITORY}:Q8_0").check_returncode()
    assert files_by_name(swapper).items() >= dict.fromkeys(names, "better-Q8_0.gguf").items()
