"""A booted Debian system, and the terminals of its ordinary user."""

import contextlib
import json
import re
import shlex
import subprocess

import pexpect
import psutil

from tests.machine.internet import Internet
from tests.support.servers import wait_until
from tools import debian

USER = "alice"
HOME = f"/home/{USER}"
PASSWORD = "only-for-this-test"
PATIENCE = 300  # for one command, which may be an installation
_PLAIN = {"PATH": "/usr/sbin:/usr/bin:/sbin:/bin", "LANG": "C.UTF-8", "TERM": "dumb"}
_PROMPT = r"<<(\d+)>>"
_QUESTIONS = {r"password( for \w+)?: ": PASSWORD, r"\[Y/n\]": "y"}


class System:
    def __init__(self, layers, scratch, engine):
        """`engine` is the archive that GitHub has of llama.cpp."""
        self.layers = layers
        self._scratch = scratch
        self._engine = engine
        self._running = contextlib.ExitStack()
        self._terminals = []

    def boot(self):
        self._nspawn = self._running.enter_context(debian.booted(self.layers, self._scratch))
        self._init = wait_until(self._find_init, "systemd to start")
        wait_until(lambda: self.holds("test -S /run/systemd/private"), "systemd to listen")
        self.holds("systemctl is-system-running --wait")
        internet = self._running.enter_context(Internet(self._init, self._engine))
        self.write("/etc/environment", internet.variables)

    def _find_init(self):
        assert self._nspawn.poll() is None, (self._scratch / "console.log").read_text()
        with contextlib.suppress(psutil.NoSuchProcess):
            for child in psutil.Process(self._nspawn.pid).children():
                if child.name() == "systemd":
                    return child.pid
        return None

    def shut_down(self):
        while self._terminals:
            self._terminals.pop().close()
        self._running.close()

    def reboot(self):
        self.holds("systemctl reboot")
        assert self._nspawn.wait(PATIENCE) == debian.REBOOTS
        self.shut_down()
        self.boot()

    def as_layers(self):
        """Shut it down, and return the layers of a system that begins as this one has ended."""
        self.shut_down()
        return [self._scratch / "changes", *self.layers]

    def _inside(self, *argv):
        return ["nsenter", "--target", str(self._init), "--all", *argv]

    def _run(self, command, text):
        options = {"env": _PLAIN, "input": text, "timeout": PATIENCE}
        argv = self._inside("bash", "-ec", command)
        return subprocess.run(argv, capture_output=True, text=True, **options)

    def root(self, command, text=""):
        """The output of a command that root runs, with no login."""
        done = self._run(command, text)
        assert done.returncode == 0, (command, done.stdout, done.stderr)
        return done.stdout

    def holds(self, command):
        return self._run(command, "").returncode == 0

    def write(self, path, text):
        """The file is the user's if it lies in the user's home."""
        writer = ["sh", "-c", 'mkdir -p "$(dirname "$0")" && cat >"$0"', path]
        if path.startswith(HOME):
            writer = ["setpriv", f"--reuid={USER}", f"--regid={USER}", "--init-groups", *writer]
        self.root(shlex.join(writer), text)

    def log_in(self):
        ssh = ["ssh", "-tt", "-o", "StrictHostKeyChecking=no", f"{USER}@127.0.0.1"]
        self._terminals.append(Terminal(self._inside(*ssh)))
        return self._terminals[-1]

    def log_out(self):
        """Leave every terminal. Unless the user lingers, wait until logind has tidied up."""
        lingers = self.holds(f"test -e /var/lib/systemd/linger/{USER}")
        self.root(f"install -o {USER} /dev/null /dev/shm/until-logout")
        while self._terminals:
            self._terminals.pop().leave()
        wait_until(lambda: not self.root("loginctl list-sessions --no-legend"), "the logout")
        if not lingers:
            wait_until(lambda: self.holds("! test -e /dev/shm/until-logout"), "logind's tidying")

    def is_serving(self, port=8080):
        return self.holds(f"curl -fs http://127.0.0.1:{port}/health")

    def get(self, path):
        return json.loads(self.root(f"curl -fsS http://127.0.0.1:8080{path}"))

    def model(self, name):
        return next(model for model in self.get("/api/status")["models"] if model["id"] == name)

    def chat(self, model, text, key=""):
        """The reply's HTTP status, and where its cache came from."""
        body = {"model": model, "messages": [{"role": "user", "content": text}]}
        said = "%{http_code} %header{x-swapper-cache}"
        curl = f"curl -sS -o /dev/null -w '{said}' -H 'Authorization: Bearer {key}' -d @-"
        return self.root(f"{curl} http://127.0.0.1:8080/v1/chat/completions", json.dumps(body))


def _as_seen(output):
    """Without colours, and without what was written over, such as the frames of a spinner."""
    plain = re.sub(r"\x1b\[[0-9;?]*\w|\r+(?=\n)", "", output)
    return "\n".join(line.rpartition("\r")[2] for line in plain.split("\n"))


class Terminal:
    """A login shell over SSH, whose user gives the password and agrees to every offer."""

    def __init__(self, argv):
        options = {"env": _PLAIN, "timeout": PATIENCE, "dimensions": (50, 500)}
        self._shell = pexpect.spawn(argv[0], argv[1:], encoding="utf-8", **options)
        self.read_until(r"\$ ")
        self.run("stty -echo; PS1='<<$?>>'; PS2=")

    def type(self, line):
        print(f"$ {line}")
        self._shell.sendline(line)

    def read_until(self, pattern):
        """What has been shown. The command must not end before the pattern has come."""
        shown = ""
        while True:
            found = self._shell.expect([pattern, _PROMPT, *_QUESTIONS])
            shown += _as_seen(self._shell.before)
            if found == 0:
                print(shown)
                return shown
            assert found > 1, f"it has ended before {pattern}:\n{shown}"
            self._shell.sendline(list(_QUESTIONS.values())[found - 2])

    def finish(self):
        """The exit status and the output of the command that runs."""
        shown = self.read_until(_PROMPT)
        return int(self._shell.match[1]), shown

    def attempt(self, command):
        self.type(command)
        return self.finish()

    def run(self, *commands):
        """Their output. Each must succeed."""
        output = ""
        for command in commands:
            status, shown = self.attempt(command)
            assert status == 0, f"`{command}` has failed:\n{shown}"
            output += shown
        return output

    @contextlib.contextmanager
    def serving(self, command):
        """Leave a server running meanwhile, and then press Ctrl-C."""
        self.type(command)
        self.read_until("is listening on")
        yield
        self._shell.sendintr()
        self.finish()

    def leave(self):
        self.type("exit")
        self._shell.expect(pexpect.EOF)
        self.close()

    def close(self):
        self._shell.close(force=True)
