"""What swapper reads from a container's command, and what it adds."""

from dataclasses import replace
from pathlib import Path

import pytest

from swapper.config.command import split_script
from swapper.config.types import Model
from swapper.config.units import MIB
from swapper.engines import containers, engine_for
from swapper.engines.launch import Setup
from swapper.engines.llama import flags
from swapper.engines.llama.command import resolve

IMAGE = "ghcr.io/ggml-org/llama.cpp:server-cuda"
HOST = Path("/host").absolute()
SLOTS = Path("/cache/a b").absolute()
SETUP = Setup(5800, SLOTS, snapshots=True, has_saved=True, can_write=True)


def model(command, **keys):
    return Model(cmd=split_script(command.replace("/host", HOST.as_posix())), **keys)


@pytest.mark.parametrize(
    "options",
    [
        "-v /host:/models:ro",
        "--rm -it --init --volume=/host:/models -m 4g -c 2",
        "-itv /host:/models -p8080:80 --gpus all",
        "--mount type=bind,src=/host,target=/models,readonly --security-opt label=disable",
        "-v /other:/ -v /host:/models -v /third:/models2 -v /anonymous",
    ],
)
def test_a_file_is_found_through_its_volume(options):
    server = resolve.server_of(
        model(f"sudo docker container run {options} {IMAGE} -m /models/a.gguf")
    )
    assert (server.value(flags.MODEL), server.value(flags.CONTEXT)) == (str(HOST / "a.gguf"), None)


def test_a_file_in_a_named_volume_is_not_taken_for_one_of_this_machine():
    server = resolve.server_of(model(f"docker run -v files:/etc {IMAGE} -m /etc/passwd"))
    assert resolve.input_files(server) == []


def test_variables_and_gpus_are_the_containers_own():
    options = "-e LLAMA_ARG_MODEL=/m/a.gguf -e LLAMA_ARG_CTX_SIZE -v /host:/m --gpus device=1"
    env = (("LLAMA_ARG_CTX_SIZE", "99"), ("LLAMA_ARG_N_PARALLEL", "2"))
    server = resolve.server_of(model(f"podman run {options} {IMAGE}", env=env))
    found = server.value(flags.MODEL), server.number(flags.CONTEXT), server.number(flags.PARALLEL)
    assert (*found, server.env["CUDA_VISIBLE_DEVICES"]) == (str(HOST / "a.gguf"), 99, None, "1")


@pytest.mark.parametrize(
    ("end", "gets_flag"),
    [
        (f"{IMAGE} -m a.gguf", True),
        ("my/image /app/llama-server -m a.gguf", True),
        ("--entrypoint /app/llama-server my/image -m a.gguf", True),
        ("ghcr.io/ggml-org/llama.cpp:full --server -m a.gguf", True),
        (f"--entrypoint sh {IMAGE} -c 'llama-server -m a.gguf'", False),
        ("my/image --model a.gguf", False),
    ],
)
def test_the_flag_is_added_only_where_llama_server_gets_it(end, gets_flag):
    command = engine_for(model(f"sudo docker run --name a {end}")).plan(SETUP).launch.command
    assert command.argv[:5] == ["sudo", "docker", "run", "-v", f"{SLOTS}:/swapper-slots:z"]
    assert (command.argv[-2:] == ["--slot-save-path", "/swapper-slots"]) == gets_flag
    assert command.kill_argv == ["sudo", "docker", "kill", "a"]


def test_a_folders_name_stays_one_word_in_a_shell():
    setup = replace(SETUP, slot_dir=Path("/it's $(here)"))
    argv = (
        engine_for(model(f"sh -c 'cd /; docker run {IMAGE} -m a | tee log'"))
        .plan(setup)
        .launch.command.argv
    )
    assert split_script(argv[2])[4:6] == ("-v", f"{setup.slot_dir}:/swapper-slots:z")


@pytest.mark.parametrize(
    "command",
    [
        "docker run my/image --model x",
        "docker --context box run vllm/vllm-openai --model x",
        "docker compose run llama",
        f"ssh box docker run {IMAGE}",
        f"docker --context box run {IMAGE}",
        f"sh -c 'docker run a; docker run {IMAGE}'",
        "docker run --llama",
    ],
)
def test_other_commands_are_left_as_they_are(command):
    assert engine_for(model(command)).plan(SETUP).launch.command.argv == list(split_script(command))


@pytest.mark.parametrize("end", ["ollama/ollama", "vllm/vllm-openai --model /llama/a.gguf"])
def test_another_servers_container_gets_only_a_name_to_kill_it_by(end):
    command = engine_for(model(f"docker run {end}")).plan(SETUP).launch.command
    name = command.kill_argv[-1]
    assert command.argv == ["docker", "run", "--name", name, *end.split()]
    assert (command.kill_argv, command.env) == (["docker", "kill", name], {})
    untouched = engine_for(model(f"docker run {end}", rewrite_container=False)).plan(SETUP)
    assert untouched.launch.command.argv == ["docker", "run", *end.split()]


def test_a_local_socket_is_not_another_machine():
    run = containers.read(("docker", "run", IMAGE))
    assert not run.is_remote({"DOCKER_HOST": "unix:///run/user/1000/docker.sock"})
    assert run.is_remote({"DOCKER_HOST": "tcp://box:2375"})


def test_a_containers_ram_cache_is_resized():
    plan = engine_for(model(f"docker run {IMAGE} -cram 99")).plan(Setup(1, spare_ram=3 * MIB))
    assert plan.launch.command.argv[-3:] == [IMAGE, "-cram", "3"]
