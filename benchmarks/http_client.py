"""An HTTP client that costs almost nothing, since it shares the processor with the server."""

import asyncio
import json


async def post(port, path, body, hang_up=False):
    """The reply's body; or, with `hang_up`, only as much as its first line."""
    payload = json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        # HTTP/1.0: the reply is not chunked, and ends when the connection does.
        head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
        status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
        reply = await (reader.readline() if hang_up else reader.read())
    finally:
        writer.close()
    if status != b"200" or b'{"error"' in reply:
        raise RuntimeError(f"{path} answered {status.decode()}: {reply[-500:].decode()}")
    return reply
