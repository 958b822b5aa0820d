// Takes things out of the page: to the clipboard, or to a file.

import { element } from "./dom.js";

const MARK_MS = 1500;

/** Copies text, and marks the button that asked for it. */
export async function copy(text, button) {
  try {
    await navigator.clipboard.writeText(text);
  } catch {
    // Plain HTTP has that interface only on localhost.
    const field = element("textarea", { id: "clipboard", readonly: "" }, text);
    document.body.append(field);
    field.select();
    const isCopied = document.execCommand("copy");
    field.remove();
    button.focus();
    if (!isCopied) return;
  }
  button.dataset.copied = "";
  setTimeout(() => delete button.dataset.copied, MARK_MS);
}

export function download(value, name) {
  const href = URL.createObjectURL(new Blob([JSON.stringify(value, null, 2)], { type: "application/json" }));
  element("a", { href, download: name }).click();
  setTimeout(() => URL.revokeObjectURL(href), 60_000);
}
