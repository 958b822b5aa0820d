// The list of chats. The address names the one that is shown, so Back and new tabs work as usual.

import { newId } from "./chat.js";
import { $, button, element, isOutdated, onAction, patchChildren } from "./dom.js";
import { download } from "./export.js";
import { current, listing, open, remove } from "./library.js";
import { addView } from "./views.js";

export function openAddressedChat() {
  if (!location.hash) history.replaceState(null, "", `#${newId()}`);
  open(location.hash.slice(1));
}

function goTo(id) {
  if (id !== current.id) history.pushState(null, "", `#${id}`);
  if ($("sidebar").matches(":popover-open")) $("sidebar").hidePopover();
  openAddressedChat();
}

function startChat() {
  goTo(newId());
  $("prompt").focus();
}

function row({ id, title }) {
  return element("li", { "data-id": id },
    element("a", { href: `#${id}`, title, "aria-current": id === current.id && "page" }, title),
    button("delete", { "aria-label": `Delete ${title}`, title: "Delete" }, "✕"));
}

addView(() => {
  const entries = listing();
  if (isOutdated($("chats"), [current.id, ...entries.flatMap(Object.values)])) {
    patchChildren($("chats"), entries.map(row));
  }
  $("download").hidden = current.isEmpty && !current.unreadable;
});

onAction($("chats"), {
  delete({ parentNode: item }) {
    const { id } = item.dataset;
    if (!confirm(`Delete “${item.firstChild.title}”? This cannot be undone.`)) return;
    remove(id);
    if (id === current.id) startChat();
  },
});
$("chats").addEventListener("click", (event) => {
  if (!event.target.matches("a") || event.ctrlKey || event.metaKey || event.shiftKey) return;
  event.preventDefault();
  goTo(event.target.parentNode.dataset.id);
  if (!event.detail) $("prompt").focus(); // by keyboard; after a tap, it would raise the phone's
});
$("new").onclick = startChat;
$("download").onclick = () => download(current.unreadable ?? current.toRecord(), `chat-${current.id}.json`);
addEventListener("hashchange", openAddressedChat);
