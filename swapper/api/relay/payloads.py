"""Reading a request's body: JSON in memory, and uploads spooled to disk."""

import re
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass
from tempfile import SpooledTemporaryFile
from typing import Any
from urllib.parse import unquote_plus

from starlette.datastructures import FormData, UploadFile
from starlette.requests import Request

from swapper.api.dialects.body import Body
from swapper.api.guards.limits import as_upload, read_json
from swapper.config.units import MIB
from swapper.errors import Refusal

MOST_PARTS = 100  # of each kind in a form; each may hold 1 MiB in memory
_MEDIA = ("audio/", "image/", "video/", "application/octet-stream")
_FORM_MODEL = re.compile(rb"(?:^|&)model=([^&]*)")

Options = dict[str, Any]  # for httpx.Request


@dataclass
class Form:
    parts: FormData
    model: str | None = None  # to send in place of the client's

    def options(self) -> Options:
        def part(name: str, value: UploadFile | str) -> tuple[Any, ...]:
            if isinstance(value, UploadFile):
                return value.filename, value.file, value.content_type
            return None, self.model if name == "model" and self.model else value

        return {"files": [(name, part(name, value)) for name, value in self.parts.multi_items()]}


@dataclass
class RawBody:
    file: UploadFile
    content_type: str | None

    def options(self) -> Options:
        headers = {"content-length": str(self.file.size)} if self.file.size else {}
        if self.content_type:
            headers["content-type"] = self.content_type
        return {"content": self._chunks() if self.file.size else None, "headers": headers}

    def read(self) -> Iterator[bytes]:
        """It blocks."""
        self.file.file.seek(0)
        while chunk := self.file.file.read(MIB):
            yield chunk

    async def _chunks(self) -> AsyncIterator[bytes]:
        await self.file.seek(0)
        while chunk := await self.file.read(MIB):
            yield chunk


Payload = Body | Form | RawBody


async def spool(request: Request) -> RawBody:
    file = UploadFile(SpooledTemporaryFile(MIB), size=0)  # type: ignore[arg-type]  # noqa: SIM115
    as_upload(request).push_async_callback(file.close)
    async for chunk in request.stream():
        await file.write(chunk)
    return RawBody(file, request.headers.get("content-type"))


async def read_payload(request: Request, *, must_be_json: bool) -> tuple[Payload, str | None]:
    """The body, and the model that it or the query names."""
    kind = request.headers.get("content-type", "").lower()
    name: object = None
    payload: Payload
    if request.method == "GET" or (kind.startswith(_MEDIA) and not must_be_json):
        payload = await spool(request)
    elif kind.startswith("multipart/form-data") and not must_be_json:
        form = request.form(max_files=MOST_PARTS, max_fields=MOST_PARTS)
        payload = Form(await as_upload(request).enter_async_context(form))
        name = payload.parts.get("model")
    else:
        data = await request.body()
        # `curl -d` calls JSON a form.
        if must_be_json or "json" in kind or data[:64].lstrip().startswith(b"{"):
            payload = await read_json(request)
            name = payload.get("model")
        else:
            payload = await spool(request)
            name = unquote_plus(m[1].decode("latin-1")) if (m := _FORM_MODEL.search(data)) else None
    if not isinstance(name, str | None):
        raise Refusal("invalid_request", "`model` must be a string.")
    return payload, name or request.query_params.get("model")
