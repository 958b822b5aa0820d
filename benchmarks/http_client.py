"""An HTTP client that costs almost nothing, since it shares the processor with the server."""

import asyncio
import json


async def exchange(port, path, body, hang_up_after=None):
    """Returns the reply's status and body. Bytes are sent as they are, and anything else as JSON.

    With `hang_up_after`, it reads only that many lines of the reply, and returns None.
    """
    payload = body if isinstance(body, bytes) else json.dumps(body).encode()
    reader, writer = await asyncio.open_connection("127.0.0.1", port)
    try:
        # HTTP/1.0: the reply is not chunked, and ends when the connection does.
        head = f"POST {path} HTTP/1.0\r\nContent-Type: application/json\r\n"
        writer.write(f"{head}Content-Length: {len(payload)}\r\n\r\n".encode() + payload)
        if hang_up_after is None:
            status = (await reader.readuntil(b"\r\n\r\n")).split()[1]
            return int(status), await reader.read()
        for _ in range(hang_up_after):
            await reader.readline()
        return None
    finally:
        writer.close()


async def post(port, path, body):
    """Returns the body of a reply that must hold no error."""
    status, reply = await exchange(port, path, body)
    if status != 200 or b'{"error"' in reply:
        raise RuntimeError(f"{path} answered {status}: {reply[-500:].decode()}")
    return reply
