// Keeps short texts in Web Storage, which writes at once, so that a reload loses no keystroke.
// Each is a plain string under a name of its own, so that tabs never overwrite each other's.

import { VERSION } from "./chat.js";
import { SCOPE } from "./database.js";
import { redraw } from "./views.js";

class Texts {
  values = new Map();
  unsaved = new Set();

  constructor(area, kind) {
    this.area = area;
    this.prefix = `${SCOPE}:${VERSION}:${kind}:`;
    try {
      for (const [key, value] of Object.entries(window[area])) this.#take(key, value);
    } catch {
      // Storage is blocked, which the page reports once there is something to lose.
    }
    addEventListener("storage", ({ key, newValue }) => {
      this.#take(key, newValue);
      redraw();
    });
  }

  #take(key, value) {
    if (key?.startsWith(this.prefix)) this.values.set(key.slice(this.prefix.length), value ?? "");
  }

  get(name) {
    return this.values.get(name) ?? "";
  }

  set(name, value) {
    this.values.set(name, value);
    this.unsaved.add(name);
    this.flush();
  }

  /** Writes whatever is not stored yet, as far as the browser allows. */
  flush() {
    for (const name of this.unsaved) {
      const value = this.get(name);
      try {
        if (value) window[this.area].setItem(this.prefix + name, value);
        else window[this.area].removeItem(this.prefix + name);
      } catch {
        if (value) continue;
      }
      this.unsaved.delete(name);
    }
  }
}

export const settings = new Texts("localStorage", "setting");
export const drafts = new Texts("localStorage", "draft"); // by their chats' ids

// The key ends with the tab: tomorrow another program may have this address, and so its storage.
export const secrets = new Texts("sessionStorage", "secret");
