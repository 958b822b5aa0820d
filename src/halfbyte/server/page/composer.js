// The message box, with its buttons and the ways in which files reach it.

import { send } from "./answers.js";
import { attach } from "./attachments.js";
import { $, button, element, isOutdated, onAction, patchChildren, sends, showText } from "./dom.js";
import { current, save } from "./library.js";
import { server } from "./server.js";
import { drafts } from "./texts.js";
import { addView, redraw } from "./views.js";

const prompt = $("prompt");

function fitPrompt() {
  prompt.style.height = "auto";
  prompt.style.height = `${prompt.scrollHeight}px`;
}

function thumbnail({ name, url }, index) {
  const attributes = { "data-index": index, "aria-label": `Remove ${name}`, title: "Remove" };
  return button("remove", attributes, element("img", { src: url, alt: name }));
}

addView(() => {
  const draft = drafts.get(current.id);
  if (isOutdated(prompt, [draft])) {
    if (prompt.value !== draft) prompt.value = draft;
    fitPrompt();
  }
  if (isOutdated($("attached"), [...current.attachments])) {
    patchChildren($("attached"), current.attachments.map(thumbnail));
  }
  showText($("attach"), server.takesImages ? "Add image or file" : "Add file");
  // Stop appears beside Send, not in its place, where a double click would hit it.
  $("stop").hidden = !current.running;
  $("send").ariaDisabled = Boolean(current.running);
});

function addFiles(files) {
  attach(current, [...files]);
  prompt.focus();
}

$("composer").onsubmit = (event) => {
  event.preventDefault();
  prompt.focus();
  send(current);
};
$("stop").onclick = () => current.running?.abort();
prompt.oninput = () => {
  drafts.set(current.id, prompt.value);
  redraw();
};
prompt.onkeydown = (event) => {
  if (!sends(event)) return;
  event.preventDefault();
  send(current);
};
addEventListener("resize", fitPrompt);
addEventListener("keydown", (event) => {
  const closesSomething = event.defaultPrevented || event.isComposing || $("sidebar").matches(":popover-open");
  if (event.key === "Escape" && !closesSomething) current.running?.abort();
});

onAction($("attached"), {
  remove(node) {
    current.attachments = current.attachments.toSpliced(Number(node.dataset.index), 1);
    save(current);
  },
});
$("attach").onclick = () => $("files").click();
$("files").onchange = () => {
  addFiles($("files").files);
  $("files").value = "";
};
addEventListener("paste", (event) => {
  const { files, types } = event.clipboardData;
  // Office programs put a picture of the copied text beside it.
  if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
  event.preventDefault();
  addFiles(files);
});
for (const type of ["dragover", "dragleave", "drop"]) {
  addEventListener(type, (event) => {
    if (!event.dataTransfer.types.includes("Files")) return;
    event.preventDefault(); // or the browser would open the file
    document.body.classList.toggle("dropping", type === "dragover");
    if (type === "drop") addFiles(event.dataTransfer.files);
  });
}
