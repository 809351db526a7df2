"""A process that imports swapper once, and then runs `python -m swapper` in forks of itself.

Its input is a socket. Each message there brings four descriptors: a channel, and the command's
three streams. On the channel it reads the command as a line of JSON, and writes two lines: the
process id, and later the exit code. It ends with its input.
"""

import atexit
import contextlib
import functools
import gc
import importlib
import json
import os
import pkgutil
import resource
import runpy
import select
import shutil
import signal
import socket
import sys
import threading

# This library reads HF_ENDPOINT as it is imported, so a fork would miss its test's hub.
READS_VARIABLES = "huggingface_hub"
CHOOSES_LIBRARIES = ("LD_", "DYLD_", "GGML_")
SERVER_PID = os.getpid()
LIBRARIES = [
    "anyio._backends._asyncio",
    "anyio._core._fileio",
    "anyio._core._signals",
    "anyio._core._subprocesses",
    "encodings.idna",
    "filelock",
    "httpcore",
    "httpcore2",
    "httpx2",
    "tqdm.auto",
    "uvicorn.lifespan.off",
    "uvicorn.protocols.http.httptools_impl",
    "uvicorn.protocols.websockets.auto",
    "uvloop",
]


def import_all():
    """Whatever can't be imported is left to the command that needs it, which reports it."""
    package = importlib.import_module("swapper")
    own = [module.name for module in pkgutil.walk_packages(package.__path__, "swapper.")]
    for name in (*LIBRARIES, *own):
        if not name.startswith(("swapper.__main__", "swapper.system.windows.")):
            with contextlib.suppress(ImportError):
                importlib.import_module(name)


def share_parser():
    main = sys.modules["swapper.cli.main"]
    main.build_parser = functools.cache(main.build_parser)
    main.build_parser()


def share_help():
    """The llama-server on PATH is asked for its help here, and not again by each fork.

    A fork still asks any other program, and this one with a config.ini or with other libraries.
    """
    program = sys.modules["swapper.engines.llama.command.program"]
    ask = program._help
    answers = {}

    def help_of(asked, config):
        argv, variables, stamp = asked
        for_loader = tuple(item for item in variables if item[0].startswith(CHOOSES_LIBRARIES))
        key = (argv, for_loader, stamp, config)
        if key in answers:
            return answers[key]
        text = ask(asked, config)
        if os.getpid() == SERVER_PID:
            answers[key] = text
        return text

    program._help = help_of
    program.parse_help = functools.cache(program.parse_help)
    if server := shutil.which("llama-server"):
        program.options_of([server], os.environ)


def preload():
    sys.modules["httpx._main"] = None  # as the command does
    gc.disable()
    sys.modules[READS_VARIABLES] = None
    import_all()
    del sys.modules[READS_VARIABLES]
    for share in (share_parser, share_help):
        with contextlib.suppress(KeyError, AttributeError):  # an earlier release has other modules
            share()
    gc.freeze()
    gc.enable()


def report_exits(channels):
    for pid in list(channels):
        has_ended, status = os.waitpid(pid, os.WNOHANG)
        if has_ended:
            with channels.pop(pid) as channel, contextlib.suppress(OSError):
                channel.sendall(b"%d\n" % os.waitstatus_to_exitcode(status))


def serve():
    """Returns only in a fork, with the command that it is to run."""
    channels = {}
    requests = socket.socket(fileno=os.dup(0))
    exits, exits_writer = socket.socketpair()
    exits_writer.setblocking(False)
    signal.set_wakeup_fd(exits_writer.fileno())
    signal.signal(signal.SIGCHLD, lambda *_: None)  # a handler that did the work could nest
    while True:
        if exits in select.select([requests, exits], [], [])[0]:
            exits.recv(4096)
            report_exits(channels)
            continue
        descriptors = socket.recv_fds(requests, 1, 4)[1]
        if not descriptors:
            os._exit(0)
        channel = socket.socket(fileno=descriptors.pop(0))
        with channel.makefile() as lines:
            command = json.loads(lines.readline())
        pid = os.fork()
        if pid == 0:
            signal.set_wakeup_fd(-1)
            signal.signal(signal.SIGCHLD, signal.SIG_DFL)
            for inherited in (requests, exits, exits_writer, channel, *channels.values()):
                inherited.close()
            for number, descriptor in enumerate(descriptors):
                os.dup2(descriptor, number)
                os.close(descriptor)
            return command
        channels[pid] = channel
        channel.sendall(b"%d\n" % pid)
        for descriptor in descriptors:
            os.close(descriptor)


def run(command):
    """Returns the exit code."""
    os.setsid()
    os.chdir(command["folder"])
    os.environ.clear()
    os.environ.update(command["env"])
    for kind, limit in command["limits"]:
        resource.setrlimit(kind, (limit, limit))
    if command["patches"]:
        sys.path.insert(0, command["patches"])
        sys.modules.pop("sitecustomize", None)
        importlib.import_module("sitecustomize")
    sys.argv[1:] = command["args"]
    try:
        runpy.run_module("swapper", run_name="__main__", alter_sys=True)
    except SystemExit as end:
        if not isinstance(end.code, str):
            return end.code or 0
        print(end.code, file=sys.stderr)
        return 1
    return 0


def leave(code):
    """As Python exits, but without taking apart every module, which would copy all their pages."""
    threading._shutdown()
    atexit._run_exitfuncs()
    sys.stdout.flush()
    sys.stderr.flush()
    os._exit(code)


if __name__ == "__main__":
    preload()
    leave(run(serve()))
