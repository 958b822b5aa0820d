// Knows what the server serves, and notices when it goes, or comes back with another model.

import { call } from "./api.js";
import { redraw } from "./views.js";

const POLL_MS = 2000;

export const server = {
  model: null, // its card in /v1/models
  adapters: [], // their names
  error: null, // why it cannot be used now
  get needsKey() {
    return this.error?.status === 401;
  },
  get takesImages() {
    return Boolean(this.model?.input_modalities?.includes("image"));
  },
};

/** Asks the server for its models, and resolves to whether it answered. */
export async function refresh(signal) {
  try {
    const { data } = await (await call("v1/models", undefined, signal)).json();
    server.model = data[0];
    server.adapters = data.filter((card) => card.parent).map((card) => card.id);
    server.error = null;
  } catch (error) {
    if (signal?.aborted) return false;
    server.error = error;
  }
  redraw();
  return !server.error;
}

// Unlike /v1/models, a health check leaves no line in the server's log.
async function poll() {
  try {
    if (!document.hidden) {
      await call("health");
      if (server.error && !server.needsKey) await refresh();
    }
  } catch (error) {
    // A proxy that keeps this route to itself says nothing about the server.
    if (error.status === 0 || error.status >= 500) server.error = error;
    redraw();
  }
  setTimeout(poll, POLL_MS);
}

export function watchServer() {
  refresh();
  setTimeout(poll, POLL_MS);
  document.addEventListener("visibilitychange", () => document.hidden || refresh());
}
