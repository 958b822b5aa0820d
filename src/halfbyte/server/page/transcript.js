// Shows the current branch of the current chat, with the buttons under each message.

import { edit, regenerate } from "./answers.js";
import { $, button, element, isOutdated, onAction, patchChildren, sends } from "./dom.js";
import { copy } from "./export.js";
import { current, save } from "./library.js";
import { formatted } from "./markdown.js";
import { scrollToEnd } from "./scrolling.js";
import { addView, redraw } from "./views.js";

const turns = $("turns");
let editing = -1; // the index of the message that is being edited

/** Returns a button that is disabled while an answer is written. */
const idleButton = (action, text, attributes) =>
  button(action, { "aria-disabled": Boolean(current.running), ...attributes }, text);

function versionButtons(index, versions) {
  if (versions.length < 2) return [];
  const place = versions.indexOf(index);
  const step = (to, name, text) =>
    idleButton("version", text, { "aria-label": name, "data-to": to, ...(to === undefined && { "aria-disabled": true }) });
  return [
    step(versions[place - 1], "Previous version", "‹"),
    `${place + 1}/${versions.length}`,
    step(versions[place + 1], "Next version", "›"),
  ];
}

function editor({ content }) {
  return element("form", { class: "editor" },
    element("textarea", { "aria-label": "Edited text", dir: "auto" }, content),
    element("div", { class: "actions" },
      button("cancelEdit", {}, "Cancel"),
      idleButton("finishEdit", "Save and ask", { class: "main" })));
}

function question({ content, images }, versions, isLast) {
  return [
    element("div", { class: "bubble", dir: "auto" },
      ...images.map(({ url, name }) => element("img", { src: url, alt: name })),
      element("div", {}, content)),
    element("div", { class: "actions" },
      ...versions,
      isLast && idleButton("answer", "Answer"),
      idleButton("edit", "Edit")),
  ];
}

function describe({ adapter, tokens, rate, wait, ending }, isWriting) {
  return [
    adapter,
    tokens && `${tokens} token${tokens === 1 ? "" : "s"}`,
    rate && `${rate.toFixed(1)} tokens/s`,
    tokens && `first in ${wait.toFixed(2)} s`,
    !isWriting && ending,
  ].filter(Boolean).join(" · ");
}

function answer(message, versions, isWriting) {
  const { content, reasoning } = message;
  return [
    element("details", { class: "thought", hidden: !reasoning && "" },
      element("summary", {}, isWriting && !content ? "Reasoning…" : "Reasoning"),
      element("div", { dir: "auto" }, reasoning)),
    formatted(content),
    element("div", { class: "actions" },
      ...versions,
      button("copyAnswer", { "aria-label": "Copy answer" }, "Copy"),
      idleButton("regenerate", "Regenerate"),
      element("span", { class: "speed" }, describe(message, isWriting))),
  ];
}

function drawTurn(node, index) {
  const message = current.messages[index];
  const versions = current.versionsOf(index);
  const isLast = index === current.leaf;
  const isWriting = isLast && Boolean(current.running);
  const [isEdited, isStart] = [index === editing, index === current.start && message.parent >= 0];
  const state = [index, versions.length, current.running, isLast, isEdited, isStart];
  if (!isOutdated(node, [...state, ...Object.values(message)])) return;

  node.className = `turn ${message.role}${isWriting ? " writing" : ""}`;
  node.dataset.index = index;
  const parts = [];
  if (isStart) {
    parts.push(element("p", { class: "cut" }, "The model no longer sees the turns above.", idleButton("restore", "Include them")));
  }
  if (isEdited) parts.push(editor(message));
  else if (message.role === "user") parts.push(...question(message, versionButtons(index, versions), isLast));
  else parts.push(...answer(message, versionButtons(index, versions), isWriting));
  patchChildren(node, parts);
}

let running = null;

addView(() => {
  const isOtherChat = isOutdated(turns, [current]);
  if (isOtherChat) {
    turns.replaceChildren();
    editing = -1;
  }
  const path = current.pathTo(current.leaf);
  while (turns.children.length > path.length) turns.lastChild.remove();
  path.forEach((index, at) => drawTurn(turns.children[at] ?? turns.appendChild(element("article")), index));
  turns.ariaBusy = Boolean(current.running);
  if (isOtherChat || (current.running && current.running !== running)) scrollToEnd();
  running = current.running;
});

const indexOf = (node) => Number(node.closest(".turn").dataset.index);

function closeEditor() {
  editing = -1;
  redraw();
}

function finishEdit() {
  if (edit(current, editing, turns.querySelector("textarea").value)) closeEditor();
}

onAction(turns, {
  copyCode: (node) => copy(node.closest("figure").lastChild.textContent, node),
  copyAnswer: (node) => copy(current.messages[indexOf(node)].content, node),
  answer: (node) => regenerate(current, indexOf(node)),
  regenerate: (node) => regenerate(current, current.messages[indexOf(node)].parent),
  edit(node) {
    editing = indexOf(node);
    redraw();
    const field = turns.querySelector("textarea");
    field.focus();
    field.selectionStart = field.value.length;
  },
  cancelEdit: closeEditor,
  finishEdit,
  version(node) {
    current.show(Number(node.dataset.to));
    current.problem = null;
    save(current);
  },
  restore() {
    current.start = -1;
    save(current);
  },
});

turns.onkeydown = (event) => {
  if (!event.target.matches("textarea")) return;
  if (event.key === "Escape" && !event.isComposing) closeEditor();
  else if (sends(event)) finishEdit();
  else return;
  event.preventDefault();
};
