"""A server whose streams carry 50 tokens a second, each the time at which it was sent.

usage: paced_upstream.py --port PORT
"""

import asyncio
import json
import random
import re
import sys
import time

GAP = 0.02
CHUNK = {
    "created": 1,
    "id": "chatcmpl-" + "x" * 32,
    "model": "paced",
    "object": "chat.completion.chunk",
}


def chunk(data: str) -> bytes:
    return f"{len(data) + 8:x}\r\ndata: {data}\n\n\r\n".encode()


async def answer(reader: asyncio.StreamReader, writer: asyncio.StreamWriter) -> None:
    head = await reader.readuntil(b"\r\n\r\n")
    length = re.search(rb"content-length: (\d+)", head, re.IGNORECASE)
    body = json.loads(await reader.readexactly(int(length[1])) or "{}") if length else {}
    writer.write(
        b"HTTP/1.1 200 OK\r\ncontent-type: text/event-stream\r\ntransfer-encoding: chunked\r\n\r\n"
    )
    due = time.monotonic() + random.uniform(0, GAP)
    for _ in range(body.get("max_tokens", 0)):
        await asyncio.sleep((due := due + GAP) - time.monotonic())
        choice = {"finish_reason": None, "index": 0, "delta": {"content": f"@{time.monotonic()}@"}}
        writer.write(chunk(json.dumps({"choices": [choice], **CHUNK})))
    writer.write(chunk("[DONE]") + b"0\r\n\r\n")
    writer.close()


async def main() -> None:
    server = await asyncio.start_server(answer, "127.0.0.1", int(sys.argv[2]))
    await server.serve_forever()


asyncio.run(main())
