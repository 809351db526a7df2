"""A stand-in for the `docker` commands that swapper uses, as Docker's reference describes them.

The server is no child of the client, gets only its image's variables and those that it is given,
outlives a client that is killed, and keeps its name until it has ended. Mounts are imitated by
rewriting paths. As for an ordinary user, only `exec` shows what a named volume holds.
`make test-podman` holds the same tests to a real container engine.

A test starts it dozens of times, so each command imports only the slow modules that it needs.
"""

import contextlib
import fcntl
import json
import os
import signal
import sys
from pathlib import Path

STATE = Path(os.environ["FAKE_DOCKER_STATE"])


def parse_run(words):
    import argparse

    parser = argparse.ArgumentParser()
    for repeated in ("-v", "-e", "--env-file"):
        parser.add_argument(repeated, action="append", default=[])
    for single in ("--name", "-p", "--user"):
        parser.add_argument(single, default="")
    for switch in ("--rm", "-d"):
        parser.add_argument(switch, action="store_true")
    parser.add_argument("image")
    parser.add_argument("args", nargs=argparse.REMAINDER)
    return parser.parse_args(words)


def read_image(name):
    """Its `program`, its `env`, and whether it `has_tools` such as `stat`."""
    return json.loads((STATE / f"{name.rpartition(':')[2]}.image").read_text())


def send(name, number):
    with contextlib.suppress(ProcessLookupError, ValueError):
        os.kill(int((STATE / name).read_text()), number)


def wait_for(name):
    with (STATE / name).open() as file:
        fcntl.flock(file, fcntl.LOCK_SH)


def is_running(name):
    with contextlib.suppress(FileNotFoundError), (STATE / name).open() as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return True
    return False


def on_host(text, volumes):
    for source, target, *_ in (volume.split(":") for volume in volumes):
        if text.startswith(target):
            return str(STATE / "volumes" / source) + text.removeprefix(target)
    return text


def variables(options):
    entries = read_image(options.image)["env"]
    entries += [line for name in options.env_file for line in Path(name).read_text().split()]
    pairs = (entry.partition("=") for entry in (*entries, *options.e))
    return {key: value if has else os.environ.get(key, "") for key, has, value in pairs}


def describe(name, options, env):
    import hashlib

    def mount(source, target, *_):
        return {"Source": str(Path("/var/lib/docker/volumes", source)), "Destination": target}

    return {
        "Id": name,
        "Image": hashlib.sha256(str(read_image(options.image)).encode()).hexdigest(),
        "Path": "/app/llama-server",
        "Args": options.args,
        "Config": {"Env": [f"{key}={value}" for key, value in env.items()], "WorkingDir": "/app"},
        "Mounts": [mount(*volume.split(":")) for volume in options.v],
        "NetworkSettings": {"Ports": {"8080/tcp": [{"HostPort": options.p.split(":")[-2]}]}},
    }


def run(options):
    import subprocess

    name = options.name or f"unnamed{os.getpid()}"
    lock = (STATE / name).open("a")
    try:
        fcntl.flock(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)
    except BlockingIOError:
        sys.exit(f'Conflict. The container name "/{name}" is already in use')
    env = variables(options)
    image = read_image(options.image)
    kept = {"inspect": describe(name, options, env), "volumes": options.v, "image": image}
    (STATE / f"{name}.container").write_text(json.dumps(kept))

    env = {key: on_host(value, options.v) for key, value in env.items()}
    args = [on_host(word, options.v) for word in options.args]
    argv = [image["program"], "--port", options.p.split(":")[-2], *args]
    stdin = None
    if options.d:  # the server starts once the client has left, and does not share its output
        stdin, _ = os.pipe()
        argv = ["/bin/sh", "-c", 'exec >/dev/null 2>&1; read -r _; exec "$@"', "sh", *argv]
    if (pid := os.fork()) == 0:
        server = subprocess.Popen(
            argv, env=env, stdin=stdin, pass_fds=[lock.fileno()], start_new_session=True
        )
        (STATE / name).write_text(str(server.pid))
        os._exit(0)
    os.waitpid(pid, 0)
    lock.close()
    if not options.d:
        signal.signal(signal.SIGTERM, lambda number, _: send(name, number))
        wait_for(name)


def container(name):
    if not is_running(name):
        sys.exit(f"Error: No such container: {name}")
    return json.loads((STATE / f"{name}.container").read_text())


def execute(name, program, *args):
    import subprocess

    found = container(name)
    if not found["image"]["has_tools"]:
        print(f'exec: "{program}": executable file not found in $PATH')
        sys.exit(127)
    paths = {on_host(word, found["volumes"]): word for word in args}
    done = subprocess.run([program, *paths], capture_output=True, text=True)
    for line in done.stdout.splitlines():
        start, bar, path = line.rpartition("|")
        print(start + bar + paths.get(path, path))
    sys.exit(done.returncode)


match sys.argv[1:]:
    case ["run", *words]:
        run(parse_run(words))
    case ["ps", "--quiet"]:
        print(*(path.stem for path in STATE.glob("*.container") if is_running(path.stem)))
    case ["container", "inspect", *names]:
        print(json.dumps([container(name)["inspect"] for name in names]))
    case ["image", "inspect", image]:
        print(json.dumps([{"Config": {"Env": read_image(image)["env"]}}]))
    case ["exec", *words]:
        execute(*words)
    case ["volume", "create", name]:
        (STATE / "volumes" / name).mkdir(parents=True)
    case ["volume", "inspect", "--format", "{{.Mountpoint}}", name]:
        print(STATE / "volumes" / name)
    case [("stop" | "kill") as verb, name]:
        send(name, signal.SIGKILL if verb == "kill" else signal.SIGTERM)
        wait_for(name)
    case words:
        sys.exit(f"The stand-in has no command {words}")
