"""What is done with a server before its first request: its port is tested, and it is set up."""

import contextlib

import anyio

from swapper.config.listed import Listed
from swapper.config.types import Model
from swapper.engines import model_lists
from swapper.engines.answers import Answers
from swapper.engines.base import Server, Start
from swapper.engines.capabilities import EngineError
from swapper.engines.launch import ReadyProcess
from swapper.engines.settings import Setting, with_setting
from swapper.telemetry.events import Events

SETTING_PATIENCE = 30  # seconds
LIST_PATIENCE = 10
LIST_TRIES = 3  # a second apart, as a server with no health check may not be listening yet


class Standing:
    """What holds for a model's server from one process to the next."""

    def __init__(self, events: Events) -> None:
        self._events = events
        self.settings: list[Setting] = []  # that clients have given it
        self.is_port_open: bool | None = None  # to anyone, at its latest start
        self.answers = Answers()
        self.listed: list[Listed] = []  # by a server that no engine knows

    async def ask_for_list(self, model: Model, server: Server) -> None:
        """Many servers have none, so a failure is no news."""
        if server.capabilities or model.capabilities.disable_auto:
            return
        url = f"{server.url.removesuffix('/v1')}/v1/models"
        for _ in range(LIST_TRIES):
            try:
                auth = server.access.auth
                self.listed = await model_lists.fetch(server.machine, url, auth, LIST_PATIENCE)
                return
            except EngineError as error:
                if error.status:
                    return
            await anyio.sleep(1)

    async def keep(self, setting: Setting, server: Server) -> None:
        """The server has accepted it, so the model's later processes must get it too."""
        self.settings = with_setting(self.settings, setting)
        with anyio.CancelScope(shield=True), anyio.move_on_after(SETTING_PATIENCE):
            await server.note_setting(setting)

    async def set_up(self, model: Model, server: Server) -> None:
        """Raises EngineError if the server doesn't answer."""
        for setting in list(self.settings):
            try:
                await server.apply(setting)
            except EngineError as error:
                if not error.status:
                    raise
                self.settings.remove(setting)
                what = f'What was set with {setting.path} no longer holds for "{model.id}"'
                self._events.warn(f"{what}: {error}.")

    def note_port(self, model: Model, server: Server) -> None:
        is_open = server.access.is_open is not False
        if is_open and not (model.open_port or self.is_port_open):
            self._events.warn(
                f'"{model.id}" answers anyone on its own port, as swapper could not close that. '
                f"{server.how_to_close_port()}. If that is as you want it, set `openPort: true`."
            )
        self.is_port_open = is_open


class Handshake:
    def __init__(
        self, model: Model, start: Start, started: ReadyProcess, server: Server, standing: Standing
    ) -> None:
        self._model = model
        self._start = start
        self._started = started
        self._server = server
        self._standing = standing
        self._lock = anyio.Lock()
        self._is_done = False

    async def do_after_load(self) -> None:
        """Raises EngineError. A server with no health check may not be listening yet."""
        if self._start.launch.health_path:
            await self._try_port()
            await self._finish()

    async def do_before_request(self, patience: float) -> None:
        """For a server with no health check. It must not answer before it has its settings."""
        if self._is_done:
            return
        async with self._lock:
            # After an error, the request will fail in the same way.
            with anyio.move_on_after(patience), contextlib.suppress(EngineError):
                while not self._is_done:
                    if await self._try_port():
                        await self._finish()
                    elif self._standing.settings:
                        await anyio.sleep(0.02)
                    else:
                        return

    async def _try_port(self) -> bool:
        """Returns whether the server has answered."""
        if self._server.access.is_open is None:
            self._server.access = await self._start.try_port(self._started)
        return self._server.access.is_open is not None

    async def _finish(self) -> None:
        self._standing.note_port(self._model, self._server)
        await self._standing.set_up(self._model, self._server)
        self._is_done = True
