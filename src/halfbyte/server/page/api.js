// Calls the server's routes. Paths are relative, because a proxy may serve the page under a prefix.

import { secrets } from "./texts.js";

/** A failed call. `status` is 0 if the server was not reached. */
export class ApiError extends Error {
  constructor(message, status, code) {
    super(message);
    Object.assign(this, { status, code });
  }
}

function errorIn(reply, status) {
  const message = reply?.error?.message ?? reply?.error ?? `The server answered ${status}.`;
  return new ApiError(message, status, reply?.error?.code);
}

/** Sends `body`, if any, and resolves to a successful response. */
export async function call(path, body, signal) {
  const headers = { "Content-Type": "application/json" };
  // A header holds bytes, and the server compares them with its key in UTF-8.
  const key = String.fromCharCode(...new TextEncoder().encode(secrets.get("key")));
  if (key) headers.Authorization = `Bearer ${key}`;
  const options = { method: body ? "POST" : "GET", body: JSON.stringify(body), headers, signal };
  const response = await fetch(path, { ...options, cache: "no-store" }).catch(() => {
    throw new ApiError(`The server at ${location.host} does not answer. Check that it is running.`, 0);
  });
  if (response.ok) return response;
  throw errorIn(await response.json().catch(() => null), response.status);
}

/** Yields the events of a streamed reply. */
export async function* events(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let partial = ""; ; ) {
    const { value, done } = await reader.read().catch(() => ({ done: true }));
    if (done) throw new ApiError("The connection to the server was lost before the answer was complete.", 0);
    const lines = (partial + value).split("\n");
    partial = lines.pop();
    for (const line of lines.filter((line) => line.startsWith("data:"))) {
      const data = line.slice(5).trim();
      if (data === "[DONE]") return;
      const event = JSON.parse(data);
      if (event.error) throw errorIn(event, response.status);
      yield event;
    }
  }
}
